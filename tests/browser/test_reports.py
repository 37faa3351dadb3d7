"""Single-file HTML reports."""

import re

from playwright.sync_api import expect

from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.records.files import RunFiles
from agent_lab_sidecar.reports import html
from agent_lab_sidecar.snapshots.store import SnapshotStore
from agent_lab_sidecar.store.index import RunIndex
from tests.browser.locators import expect_trace, find_button, find_run_card, find_trace_rows
from tests.suite.helpers import FLASH, PRO, TASK, write_suite
from tests.support.builders import build_call, build_run
from tests.support.dsh_environment import FIX_PROMPT, fix_with_flash_only, script_responses

MARKUP = "</script><!-- <img src=x> <b>中文</b> &amp; $& {n}"
SECRET = "a-secret-value-for-this-test"


def store_runs(store, *runs):
    for run in runs:
        store.write_run(run, {})
    return runs


def test_comparison_report_shows_escaped_and_masked_diffs_without_requests(
    store, cli, open_page, tmp_path, monkeypatch
):
    monkeypatch.setenv("SOME_API_KEY", SECRET)
    project, report = tmp_path / "project", tmp_path / "out" / "report.html"
    project.mkdir()
    empty_snapshot = SnapshotStore(store).create(project)
    (project / "settings.txt").write_text(f"uses {SECRET}")
    a, b = store_runs(
        store,
        build_run(build_call("bash", {"command": "ls"}, "text"), files=RunFiles(empty_snapshot, empty_snapshot)),
        build_run(
            build_call("bash", {"command": "ls"}, MARKUP),
            title=MARKUP,
            files=RunFiles(empty_snapshot, SnapshotStore(store).create(project)),
        ),
    )
    assert cli("compare", a.id, b.id, "--html", report).exit_code == 0
    assert SECRET not in report.read_text("utf-8")

    page = open_page(report.as_uri())
    expect(find_run_card(page, "Candidate")).to_contain_text(MARKUP)
    find_button(find_trace_rows(page), "bash").click()
    expect(page.locator(".row-detail [data-kind=added] code")).to_have_text(MARKUP)
    expect(page.get_by_role("region", name="Resulting files")).to_contain_text("uses [secret:")
    assert (page.locator("img").count(), page.requested_urls) == (0, [report.as_uri()])
    # Without the policy, reading a data: URL succeeds.
    assert page.evaluate("fetch('data:,x').then(() => 'allowed', () => 'blocked')") == "blocked"


def test_suite_report_links_regression_to_comparison_and_switches_language(dsh_environment, open_page):
    tasks = {"greet": {"prompt": "Say hello."}, "fix-add": TASK}
    variants = {"current": FLASH, "next": PRO}
    suite = write_suite(
        dsh_environment.directory / "s", name=MARKUP, baseline="current", repeats=2, variants=variants, tasks=tasks
    )
    dsh_environment.script = lambda request: (
        fix_with_flash_only if FIX_PROMPT in request.user_texts else script_responses("Hello.")
    )(request)
    assert dsh_environment.run_cli("run", suite, "--html", "report.html").returncode == 1

    page = open_page((dsh_environment.directory / "report.html").as_uri())
    assert page.title().startswith(f"{MARKUP}: regressed")
    expect(page.locator("tbody tr")).to_contain_text(["fix-addRegressed", "greetFinished2/22/2"])
    expect(page.get_by_text("any completed turn passes: greet.")).to_be_visible()
    find_button(page, "View comparison").click()
    expect(page.get_by_label("Comparison")).to_have_text("fix-add · next")
    expect_trace(page, ("Same", "read"), ("Only in A", "edit"), ("Outcome changed", "bash"))
    expect(find_run_card(page, "Candidate")).to_contain_text("Failed: File contains")
    page.get_by_role("tab", name="Matrix").click()
    expect(page.get_by_role("row", name="fix-add").get_by_role("cell")).to_have_text(
        [re.compile("^100%"), re.compile("^0%")]
    )
    expect(page.get_by_role("row", name="All tasks").get_by_role("cell")).to_contain_text(
        [re.compile("^100%.*4 trials$"), re.compile("^50%.*4 trials$")]
    )

    page.get_by_role("tab", name="Verdict").click()
    candidate = page.get_by_role("region", name="next")
    expect(candidate).to_contain_text('Additional repeats confirmed a regression in "fix-add".')
    find_button(page, "中文").click()
    expect(candidate).to_contain_text('追加的试验确认 "fix-add" 出现退步。')
    expect(page).to_have_title(re.compile("：退步（"))
    expect(page.get_by_role("heading", level=1)).to_contain_text("：退步（")
    words = set(re.findall("[a-z-]{2,}", page.get_by_role("tabpanel").inner_text()))
    assert words == {*tasks, *variants, "token"}
    find_button(page, "查看对比").click()
    find_run_card(page, "候选").locator("summary").click()
    expect(find_run_card(page, "候选")).to_contain_text("要求 calc.py 包含“a + b”。")


def test_large_report_retains_differences_and_marks_omissions(store, open_page, tmp_path, monkeypatch):
    monkeypatch.setattr(html, "DETAIL_BYTES", 50_000)
    monkeypatch.setattr(html, "ROW_BYTES", 20_000)
    shared_calls = [build_call("read", {"file_path": f"{n}.py"}, "text " * 2000) for n in range(300)]
    a, b = store_runs(
        store,
        build_run(*shared_calls),
        build_run(*shared_calls[:10], build_call("bash", result="the difference"), *shared_calls[10:]),
    )
    report = tmp_path / "large.html"
    report.write_text(html.render_comparison_html(RunIndex(store), Masker(), a.id, b.id), "utf-8")
    assert report.stat().st_size < len(html.render_standalone_page().encode()) + 80_000

    page = open_page(report.as_uri())
    expect(page.get_by_text("rows are omitted")).to_be_visible()
    find_button(find_trace_rows(page), "bash").click()
    expect(page.locator(".row-detail")).to_contain_text("the difference")
    find_trace_rows(page).filter(has_text="9.py").first.get_by_role("button").click()
    expect(page.get_by_text("Open Agent Lab to view it.")).to_be_visible()
