"""The page inside the real DSH."""

import json
import re
import sys
import threading
import zipfile

from msgspec.structs import replace
from playwright.sync_api import expect

from agent_lab_sidecar.store.store import Store
from tests.browser.locators import (
    build_comparison_link,
    expect_trace,
    find_button,
    find_dialog,
    find_run_card,
    find_trace_rows,
    open_lab_panel,
    select_only_variant,
)
from tests.suite.helpers import FLASH as FLASH_VARIANT
from tests.suite.helpers import write_files, write_suite
from tests.support.builders import build_run
from tests.support.dsh_environment import (
    BROKEN_PROJECT,
    FIX_PROMPT,
    FIXED_CHECK,
    FLASH,
    PRO,
    fixing_script,
    respond_with_bash,
    script_responses,
    wait_until,
)


def test_session_is_recorded_replayed_compared_and_gated(dsh, open_dsh_page):
    project = dsh.create_project()
    page = open_dsh_page(dsh)
    find_button(page, "Add workspace").first.click()
    find_button(page, "Edit path").click()
    find_dialog(page).get_by_role("textbox").fill(str(project))
    page.keyboard.press("Enter")
    expect(find_dialog(page).get_by_text(project.name).first).to_be_visible()
    find_button(find_dialog(page), "Open").click()
    expect(page.get_by_role("treeitem", name=project.name)).to_be_visible()
    expect(find_dialog(page)).to_have_count(0)
    page.locator("[contenteditable=true]").press_sequentially(FIX_PROMPT)
    page.keyboard.press("Enter")
    expect(page.get_by_text("Fixed add(); the check passes.")).to_be_visible()
    expect(page.get_by_text("Completed in")).to_be_visible()
    assert "a + b" in (project / "calc.py").read_text()

    find_button(page, "Record").click()
    expect(find_run_card(page, "Baseline")).to_contain_text("deepseek-flash@high")
    find_button(find_run_card(page, "Baseline"), "Checks").click()
    find_dialog(page).get_by_role("button", name=re.compile("Add “File contains: calc.py")).click()
    expect(page.get_by_role("region", name="Preview")).to_contain_text("a + b")
    find_button(find_dialog(page), "Save").click()

    find_button(page, "Replay the baseline").click()
    select_only_variant(page, PRO)
    expect(find_dialog(page).get_by_role("status")).to_contain_text("1 trial · about 440 tokens")
    find_button(find_dialog(page), "Start").click()

    expect_trace(page, ("Same", "read"), ("Only in A", "edit"), ("Outcome changed", "bash"))
    expect(find_run_card(page, "Baseline")).to_contain_text("Passed")
    expect(find_run_card(page, "Candidate")).to_contain_text("Failed: File contains")
    files = page.get_by_role("region", name="Resulting files")
    expect(files.locator("[data-kind=removed]")).to_contain_text("return a + b")
    expect(files.locator("[data-kind=added]")).to_contain_text("return a - b")
    run_ids = {
        run["variant"]: run["id"]
        for run in dsh.call_api("runs", search=FIX_PROMPT)["runs"]
        if run["prompt"] == FIX_PROMPT
    }
    assert [dsh.run_cli("check", "--run", run_ids[variant]).returncode for variant in (FLASH, PRO)] == [0, 1]

    page.get_by_text("Ungrouped").click()
    expect(page.get_by_role("treeitem", name=re.compile("^Lab: Fix add")).first).to_be_visible()
    find_button(find_run_card(page, "Candidate"), "Open the session").click()
    expect(page.get_by_role("tabpanel", name="Compare")).to_have_count(0)
    expect(page.get_by_text("It looks fine to me.")).to_be_visible()
    open_lab_panel(page)
    expect(find_trace_rows(page)).to_have_count(3)


def test_replay_persists_across_navigation_and_can_be_cancelled_and_resumed(dsh, open_dsh_page):
    baseline = dsh.record_baseline()
    release = threading.Event()
    dsh.script = script_responses(respond_with_bash("true"), lambda _: release.wait(60) and "Done at last.")
    page = open_dsh_page(dsh, build_comparison_link(baseline))
    find_button(page, "Replay the baseline").click()
    find_dialog(page).get_by_label("Prompt", exact=True).fill("Do it another way.")
    page.reload()
    open_lab_panel(page)
    expect(find_dialog(page).get_by_label("Prompt", exact=True)).to_have_value("Do it another way.")
    find_button(find_dialog(page), "Start").click()

    job = page.get_by_role("article")
    expect(job).to_contain_text("1 call · 110 tokens")
    find_button(job, "Cancel").click()
    expect(job).to_contain_text("Cancelled")
    find_button(job, "Resume").click()
    expect(job).to_contain_text("Running")
    find_button(page, "Plugins").click()
    release.set()
    wait_until(lambda: dsh.call_api("jobs")["jobs"][0]["state"] == "finished")
    open_lab_panel(page)
    expect(page.get_by_text("The prompts differ")).to_be_visible()
    expect(find_run_card(page, "Candidate")).to_contain_text("+prompt-")


def test_out_of_budget_job_resumes_with_larger_budget(dsh, open_dsh_page):
    page = open_dsh_page(dsh, build_comparison_link(dsh.record_baseline()))
    find_button(page, "Replay the baseline").click()
    find_dialog(page).get_by_label("Budget in tokens").fill("100")
    find_button(find_dialog(page), "Start").click()
    job = page.get_by_role("article")
    expect(job).to_contain_text("Out of budget")
    job.get_by_label("Budget in tokens").fill("5000")
    find_button(job, "Resume").click()
    expect_trace(page, ("Same", "read"), ("Same", "edit"), ("Same", "bash"))


def test_suite_job_can_be_cancelled_and_resumed(dsh, open_dsh_page):
    release = threading.Event()
    dsh.script = script_responses(respond_with_bash("true"), lambda _: release.wait(60) and "Done.")
    suite = write_suite(dsh.create_project({}), name="resumable", tasks={"wait": {"prompt": "Wait."}})
    dsh.call_api("suites/jobs", {"suite": str(suite)})
    page = open_dsh_page(dsh)
    open_lab_panel(page)
    page.get_by_role("tab", name="Replays").click()
    job = page.get_by_role("article", name="resumable")
    expect(job).to_contain_text("1 call · 110 tokens")
    find_button(job, "Cancel").click()
    expect(job.locator("header")).to_contain_text("Cancelled")
    release.set()
    find_button(job, "Resume").click()
    expect(job.locator("header")).to_contain_text("Finished")
    page.get_by_role("tab", name="Compare").click()
    expect(find_run_card(page, "Baseline").locator("strong")).to_have_text("wait")


def test_resuming_suite_with_patches_shows_error_and_remedy(dsh, open_dsh_page):
    directory = write_files(dsh.create_project({}), {"patch.yml": "[]"})
    suite = write_suite(directory, name="patched", variants={"next": FLASH_VARIANT | {"patches": ["patch.yml"]}})
    dsh.run_cli("run", suite, "--max-tokens", 1)
    page = open_dsh_page(dsh)
    open_lab_panel(page)
    page.get_by_role("tab", name="Replays").click()
    job = page.get_by_role("article", name="patched")
    job.get_by_label("Budget in tokens").fill("5000")
    with page.expect_response("**/resume") as response:
        find_button(job, "Resume").click()
    assert response.value.status == 403
    expect(job.get_by_role("alert")).to_contain_text(re.compile("outside the sandbox.*agent-lab run"))


def test_replay_from_call_plays_back_preceding_steps(dsh, open_dsh_page):
    baseline = dsh.record_baseline()
    page = open_dsh_page(dsh, build_comparison_link(baseline, baseline))
    find_button(find_trace_rows(page), "bash").click()
    find_button(page, "Replay from here").click()
    dsh.requests.clear()
    find_button(find_dialog(page), "Start").click()
    expect(find_run_card(page, "Candidate")).to_contain_text("+from-step-2")
    assert [request.step for request in dsh.requests] == [2, 3]


def test_replay_without_start_snapshot_requires_directory_and_reports_missing_preset(dsh, open_dsh_page):
    run = dsh.record_baseline()
    run |= {"id": "run-from-elsewhere", "files": {}, "fingerprint": run["fingerprint"] | {"preset": "removed"}}
    run["session"]["id"] = "session-from-elsewhere"
    (dsh.store / "runs" / "run-from-elsewhere.json").write_text(json.dumps(run))
    page = open_dsh_page(dsh, build_comparison_link(run))
    find_button(page, "Open the session").click()
    expect(find_run_card(page, "Baseline")).to_contain_text("Session not found in DSH")

    find_button(page, "Replay the baseline").click()
    expect(find_dialog(page)).to_contain_text("preset “removed” is not available")
    expect(find_dialog(page)).to_contain_text("may already contain the solution")
    expect(find_button(find_dialog(page), "Start")).to_be_disabled()
    find_dialog(page).get_by_label("Absolute directory path").fill(str(dsh.create_project(BROKEN_PROJECT)))
    page.keyboard.press("Enter")
    find_button(find_dialog(page), "Start").click()
    expect(page.get_by_text("B started from a copy of the directory")).to_be_visible()


def test_matrix_fills_cell_runs_command_checks_and_downloads_suite(dsh, open_dsh_page):
    baseline = dsh.record_baseline("Matrix: fix the first.", preset="ptc")
    dsh.record_baseline("Matrix: fix the second.")
    dsh.set_checks(baseline, FIXED_CHECK)
    page = open_dsh_page(dsh, build_comparison_link(baseline))
    page.get_by_role("tab", name="Matrix").click()
    page.get_by_role("searchbox").fill("Matrix:")
    rows = page.get_by_role("table", name="Matrix").locator("tbody tr")
    expect(rows).to_have_count(2)
    row = rows.filter(has_text="the first")
    dsh.script = fixing_script
    find_button(row, "Replay this variant").click()
    find_dialog(page).get_by_label("Repeats").fill("2")
    find_button(find_dialog(page), "Start").click()
    # The column has no preset in its key, and the trials must not inherit the baseline's preset.
    expect(row.get_by_role("cell").first).to_contain_text("100%2/2")

    find_button(row, "1 check").click()
    find_dialog(page).get_by_label("Type of check").select_option("command")
    find_button(find_dialog(page), "Add a check").click()
    find_dialog(page).get_by_label("Run", exact=True).fill("echo broken; exit 3")
    find_button(find_dialog(page), "Run commands").click()
    expect(page.get_by_role("region", name="Preview")).to_contain_text("exited with 3")
    find_button(find_dialog(page), "Save").click()
    expect(row.get_by_role("cell").first).to_contain_text("0%0/2")

    with page.expect_download() as download:
        find_button(row, "Download as a suite").click()
    assert any(name.endswith("calc.py") for name in zipfile.ZipFile(download.value.path()).namelist())


def test_unchecked_replay_is_labelled_finished_and_matches_baseline_configuration(dsh, open_dsh_page):
    baseline = dsh.record_baseline("Unchecked: fix it.")
    assert (baseline["fingerprint"]["approval"], dsh.run_replay(baseline)["fingerprint"]["approval"]) == (
        "ask",
        "never",
    )
    page = open_dsh_page(dsh, build_comparison_link(baseline))
    page.get_by_role("tab", name="Replays").click()
    job = page.get_by_role("article").first
    expect(job).to_contain_text("1 of 1 done · 0 passed · 0 failed · 1 without checks")
    expect(job.locator(".trial-state")).to_have_text("Finished")
    page.get_by_role("tab", name="Matrix").click()
    row = page.get_by_role("row", name="Unchecked: fix it.")
    expect(row).to_contain_text("2/2")
    expect(row).not_to_contain_text("Configurations differ")


def test_column_fill_includes_matching_tasks_from_all_pages(dsh, open_dsh_page):
    store = Store(dsh.store)
    oldest_run = store.read_run(dsh.record_baseline("Column: the oldest.")["id"])
    for n in range(31):
        store.write_run(
            build_run(
                prompt=f"Column: number {n}.",
                variant=PRO,
                session=replace(oldest_run.session, id=f"s{n}", updated_at=oldest_run.session.updated_at + 1),
            )
        )
    page = open_dsh_page(dsh, build_comparison_link(oldest_run))
    page.get_by_role("tab", name="Matrix").click()
    page.get_by_role("searchbox").fill("Column:")
    expect(page.get_by_text("32 tasks × 2 variants")).to_be_visible()
    expect(page.get_by_role("row", name="the oldest")).to_have_count(0)
    page.get_by_role("columnheader", name="deepseek-v4-pro").get_by_role("button").click()
    expect(find_dialog(page)).to_contain_text("Column: the oldest.")
    page.keyboard.press("Escape")
    page.get_by_role("columnheader", name="deepseek-flash").get_by_role("button").click()
    find_dialog(page).get_by_label("number 30.").uncheck()
    expect(find_dialog(page).get_by_role("heading")).to_have_text("Replay 30 tasks")


def test_session_menu_and_import_dialog_record_finished_and_running_sessions(dsh, open_dsh_page):
    finished_run = dsh.record_baseline("Menu task")
    dsh.call_api(f"runs/{finished_run['id']}", method="DELETE")
    release = threading.Event()
    dsh.script = script_responses(respond_with_bash("true"), lambda _: release.wait(60) and "Done.")
    dsh.requests.clear()
    running_session_id = dsh.create_session(dsh.create_project(), "Slow task", wait=False)
    wait_until(lambda: len(dsh.requests) == 2)
    page = open_dsh_page(dsh)
    page.get_by_text("Ungrouped").click()
    item = page.get_by_role("treeitem", name=re.compile("^Menu task"))
    item.hover()
    item.get_by_role("button").first.click()
    page.get_by_role("menuitem", name="Record in Agent Lab").click()
    expect(find_run_card(page, "Baseline")).to_contain_text("Menu task")

    find_button(page, "Import").click()
    find_dialog(page).get_by_role("searchbox").fill(running_session_id)
    expect(find_dialog(page).get_by_role("listitem")).to_have_count(1)
    find_dialog(page).get_by_role("checkbox", name="Running").check()
    find_button(find_dialog(page), "Record 1 session").click()
    expect(page.get_by_text("B was still running when it was recorded.")).to_be_visible()
    release.set()


def test_experiment_card_opens_comparison(dsh, open_dsh_page):
    arguments = {"baseline_preset": "standard", "candidate_preset": "minimal", "task": FIX_PROMPT}
    caller_script = script_responses(("agent_experiment_compare", arguments), "Both are done.")
    dsh.script = lambda request: (fixing_script if FIX_PROMPT in request.user_texts[0] else caller_script)(request)
    page = open_dsh_page(dsh, build_comparison_link(dsh.record_baseline("Try two presets.")))
    find_button(page, "Open the session").click()
    page.get_by_text("Completed in").click()
    page.get_by_text("Called tools").click()
    find_button(page, "Open the comparison").click()
    expect(page.get_by_text("Preset: standard → minimal")).to_be_visible()


def test_error_boundary_isolates_render_error_from_dsh(dsh, open_dsh_page):
    page = open_dsh_page(dsh)
    page.route("**/api/matrix?*", lambda route: route.fulfill(json={"tasks": None, "variants": []}))
    open_lab_panel(page)
    page.get_by_role("tab", name="Matrix").click()
    expect(page.get_by_text("This Agent Lab component crashed.")).to_be_visible()
    expect(find_button(page, "Plugins")).to_be_visible()
    find_button(page, "Reset").click()
    expect(page.get_by_text("Start from a successful session")).to_be_visible()


def test_page_shows_sidecar_startup_error_and_recovers(dsh_environment, open_dsh_page):
    interpreter = dsh_environment.directory / "python"
    dsh_environment.start(config={"python": str(interpreter)})
    page = open_dsh_page(dsh_environment)
    open_lab_panel(page)
    expect(page.get_by_role("tabpanel").get_by_role("alert")).to_contain_text(
        re.compile("could not be run.*agent-lab install")
    )
    interpreter.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    interpreter.chmod(0o755)
    expect(page.get_by_text("Start from a successful session")).to_be_visible()


def test_demo_url_opens_comparison(dsh_environment, launch_server, open_page):
    with launch_server("demo", "--no-open", env=dsh_environment.env) as url:
        page = open_page(url)
        expect(find_run_card(page, "Candidate")).to_contain_text(re.compile(r"\(scripted model\).*Failed"))
        expect(find_run_card(page, "Baseline")).to_contain_text("Passed")
        # An open DSH dialog would intercept these clicks.
        find_button(find_trace_rows(page), "write").click()
        find_button(page, "Swap A and B").click()
        expect(find_run_card(page, "Baseline")).to_contain_text("hasty-script")
        expect(page.get_by_text("Model: hasty-script → careful-script")).to_be_visible()
        expect(find_dialog(page)).to_have_count(0)
