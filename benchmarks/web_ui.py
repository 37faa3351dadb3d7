"""Benchmarks the web UI in Chromium, from a user action until its result is painted."""

import shutil

lazy from playwright.sync_api import sync_playwright

from benchmarks.inputs import create_comparison_runs, populate_store
from benchmarks.measurement import Measurement
from benchmarks.processes import start_server, time_reference
lazy from tests.browser.conftest import CHROMIUM_ARGS

_TIME_PAINT_SCRIPT = """([action, selector]) => new Promise((resolve) => {
  const startTime = performance.now()
  const resolveDuration = () => resolve(performance.now() - startTime)
  const pollSelector = () => requestAnimationFrame(document.querySelector(selector) ? resolveDuration : pollSelector)
  new Function(action)()
  pollSelector()
})"""


def run_benchmarks(context):
    """Yield the measurements of this group."""
    shape = context.shapes[0]
    store = context.get_store(shape)
    populate_store(context, store, shape)
    scan_ms = time_reference("scan", store.runs_directory)
    baseline, edited, *_ = create_comparison_runs(context, store, shape)
    align_ms = time_reference("align", baseline.log_path, edited.log_path) if context.scale <= 1 else None
    with start_server(store) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_ARGS)

        def time_paint(action, selector):
            with browser.new_page() as page:
                page.goto(server.url)
                page.wait_for_selector(".picker")
                page.wait_for_timeout(1000)
                return page.evaluate(_TIME_PAINT_SCRIPT, [action, selector])

        run_list_ms, matrix_ms, comparison_ms = context.measure_medians(
            lambda: time_paint("document.querySelector('.picker').click()", ".list-item"),
            lambda: time_paint("document.querySelectorAll('[role=tab]')[1].click()", ".cell"),
            lambda: time_paint(f"location.hash = '#agent-lab={baseline.id},{edited.id}'", ".row-toggle"),
        )
    run_count, call_count = context.scale_count(10_000), context.scale_count(5000)
    yield Measurement(f"UI: run list, {run_count:,} runs, {shape}", run_list_ms, scan_ms)
    yield Measurement(f"UI: matrix, {run_count:,} runs, {shape}", matrix_ms, scan_ms)
    yield Measurement(f"UI: compare {call_count:,} calls per run, 10% edits, {shape}", comparison_ms, align_ms)
