import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.locators import build_comparison_link
from tests.support.dsh_environment import wait_until

CHROMIUM_ARGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
TIMEOUT_MS = 30_000


# Playwright's event loop must be closed before the async tests of another module start.
@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
        chromium = playwright.chromium.launch(executable_path=path, args=CHROMIUM_ARGS)
        yield chromium
        chromium.close()


@pytest.fixture
def open_page(browser):
    """Return a function that opens a URL in a new context. An uncaught error on the page fails the test."""
    contexts, errors = [], []

    def open_url(url, **options):
        context = browser.new_context(**{"locale": "en-US", "viewport": {"width": 1280, "height": 800}} | options)
        contexts.append(context)
        context.set_default_timeout(TIMEOUT_MS)
        # DSH blocks while `navigator.onLine` is false, although it needs only the loopback interface.
        context.add_init_script("Object.defineProperty(Navigator.prototype, 'onLine', { get: () => true })")
        page = context.new_page()
        page.requested_urls = []
        page.on("request", lambda request: page.requested_urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        return page

    yield open_url
    for context in contexts:
        context.close()
    assert not errors


@pytest.fixture
def open_dsh_page(open_page):
    def open_dsh(dsh_environment, link="", **options):
        page = open_page(dsh_environment.login_url + link, **options)
        continue_button = page.get_by_role("button", name="Continue", exact=True)
        page.add_locator_handler(continue_button, lambda: continue_button.click())
        return page

    return open_dsh


@pytest.fixture
def launch_server(tmp_path):
    """Return a context manager that runs an agent-lab server command and yields the URL that it prints."""

    @contextmanager
    def run_command(*args, env=None):
        stdout_path = tmp_path / "stdout.txt"
        with stdout_path.open("w") as stdout:
            process = subprocess.Popen([sys.executable, "-m", "agent_lab_sidecar", *args], stdout=stdout, env=env)
        try:
            wait_until(lambda: stdout_path.read_text().endswith("\n") or process.poll() is not None, 120)
            assert process.poll() is None
            yield stdout_path.read_text().strip()
        finally:
            process.terminate()
            process.wait(30)

    return run_command


@pytest.fixture
def open_served_page(store, launch_server, open_page):
    """Return a function that stores runs, and opens the comparison of the first two in `agent-lab serve`."""
    with launch_server("serve") as url:

        def open_comparison(*runs, **options):
            for run in runs:
                store.write_run(run, {})
            return open_page(url + (build_comparison_link(*runs[:2]) if runs else ""), **options)

        yield open_comparison
