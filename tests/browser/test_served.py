"""The page served by `agent-lab serve`."""

import re

from msgspec.structs import replace
from playwright.sync_api import expect

from agent_lab_sidecar.checks.registry import CHECK_TYPES
from agent_lab_sidecar.checks.tools import NoTool
from agent_lab_sidecar.common.codec import encode_json
from agent_lab_sidecar.records.files import RunFiles
from agent_lab_sidecar.snapshots.store import SnapshotStore
from agent_lab_sidecar.store.check_files import decode_checks, write_checks
from agent_lab_sidecar.store.index import RunIndex
from agent_lab_sidecar.tasks.operations import read_task_checks, save_checks
from tests.browser.locators import (
    expect_trace,
    find_button,
    find_dialog,
    find_run_card,
    find_trace_rows,
)
from tests.support.builders import build_call, build_run


def test_long_trace_supports_keyboard_and_minimap_navigation(open_served_page):
    shared_calls = [build_call("read", {"file_path": f"file-{n}.py"}, "text") for n in range(3000)]
    code = build_call("run_code", {"code": "go()"})
    nested = build_call("bash", {"command": "make"}, "built", parent=code.call_id)
    a = build_run(code, nested, *shared_calls, build_call("grep", {"pattern": "old"}))
    b = build_run(code, replace(nested, outcome="exit"), *shared_calls, build_call("grep", {"pattern": "new"}))
    page = open_served_page(a, b)
    page.get_by_role("button", name="1 nested call, 1 differing").click()
    expect(find_button(find_trace_rows(page), "bash")).to_have_count(0)
    assert find_trace_rows(page).count() < 60

    page.keyboard.press("n")
    expect(find_button(find_trace_rows(page), "bash")).to_be_focused()
    page.keyboard.press("n")
    expect(find_button(find_trace_rows(page), "grep")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".row-detail ins")).to_have_text("new")
    expect(page.locator(".row-detail ins")).to_be_in_viewport()
    expect(page.locator(".row-detail dt").first).to_contain_text("changed")

    page.get_by_role("img", name="Trace minimap").click()
    expect(page.locator("[aria-current=true]")).to_contain_text(re.compile(r"file-1(49|50)\d"))
    page.get_by_label("Differences only").check()
    expect_trace(page, ("Same", "run_code"), ("Outcome changed", "bash"), ("Arguments", "grep"))


def test_difference_among_baseline_repeats_is_marked_as_baseline_variation(open_served_page):
    read, glob = build_call("read"), build_call("glob")
    page = open_served_page(
        build_run(read), build_run(read, glob, build_call("write"), variant="acme/large@high"), build_run(read, glob)
    )
    expect(find_trace_rows(page).filter(has_text="Baseline variation").locator(".row-toggle")).to_have_text(["glob"])


def test_runs_can_be_searched_imported_by_drop_and_deleted(open_served_page, store):
    page = open_served_page(*(build_run(prompt=f"Task number {n}.") for n in range(250)))
    expect(page.get_by_text("No DSH: no sessions or replays")).to_be_visible()
    expect(find_run_card(page, "Baseline")).to_contain_text("Task number 0.")
    expect(find_button(page, "Replay")).to_have_count(0)

    find_run_card(page, "Candidate").get_by_text("Task number 1.").click()
    expect(find_dialog(page).get_by_text("Task number 249.")).to_be_visible()
    find_dialog(page).get_by_role("list").hover(position={"x": 50, "y": 50})
    page.mouse.wheel(0, 20_000)
    expect(find_dialog(page).get_by_text("Task number 2.")).to_be_visible()
    find_dialog(page).get_by_role("searchbox").fill("number 137.")
    find_dialog(page).get_by_text("Task number 137.").click()
    expect(find_run_card(page, "Candidate")).to_contain_text("Task number 137.")

    dropped_run = build_run(prompt="Dropped in.")
    files = page.evaluate_handle(
        """(text) => {
            const files = new DataTransfer()
            files.items.add(new File(['not a log'], 'notes.txt'))
            files.items.add(new File([text], 'run.json'))
            return files
        }""",
        encode_json(dropped_run).decode(),
    )
    page.get_by_role("tabpanel").dispatch_event("drop", {"dataTransfer": files})
    expect(find_run_card(page, "Baseline")).to_contain_text("Dropped in.")
    expect(page.get_by_role("alert")).to_contain_text("notes.txt")

    find_button(page, "Delete this run").click()
    find_button(find_dialog(page), "Delete").click()
    expect(find_run_card(page, "Baseline")).to_contain_text("Choose the baseline")
    assert not store.get_run_path(dropped_run.id).exists()


def test_cell_dialog_shows_failure_features_and_opens_comparison(open_served_page):
    passing_runs = [build_run(build_call("bash", {"command": "pytest"})) for _ in range(3)]
    page = open_served_page(*passing_runs, *(build_run(reason="max-tokens") for _ in range(2)))
    page.get_by_role("tab", name="Compare").press("ArrowRight")
    cell = page.get_by_role("button", name="60% 3/5 23–88%")
    cell.press("Enter")
    expect(find_dialog(page).get_by_role("row", name="Used bash")).to_contain_text("3/30/2")
    page.keyboard.press("Escape")
    expect(cell).to_be_focused()

    cell.click()
    runs = find_dialog(page).get_by_role("list", name="Runs").get_by_role("listitem")
    find_button(runs.last, "Use as A").click()
    find_button(runs.first, "Use as B").click()
    find_button(find_dialog(page), "Compare A and B").click()
    expect_trace(page, ("Only in A", "bash"))


def test_unchecked_run_is_not_displayed_as_passed(open_served_page, store):
    unchecked, checked = build_run(prompt="Say anything."), build_run(prompt="Use no tool.")
    write_checks(store, checked.task_key, None, [NoTool()])
    page = open_served_page(unchecked, checked)
    expect(find_run_card(page, "Baseline").locator(".tag")).to_have_text("Finished")
    expect(find_run_card(page, "Candidate").locator(".tag")).to_have_text("Passed")
    find_button(find_run_card(page, "Baseline"), "Checks").click()
    expect(page.get_by_role("region", name="Preview").locator(".tag")).to_have_text("Finished")
    page.keyboard.press("Escape")
    page.get_by_role("tab", name="Matrix").click()
    for prompt, tone in (("Say anything.", "--muted"), ("Use no tool.", "--success")):
        expect(page.get_by_role("row", name=prompt).locator(".cell")).to_have_attribute("style", re.compile(tone))


def test_checks_editor_saves_every_check_type(open_served_page, store):
    baseline = build_run(build_call("bash"), final_text="done")
    page = open_served_page(baseline)
    find_button(page, "Checks").click()
    tags = [check_type.__struct_config__.tag for check_type in CHECK_TYPES]
    for tag in tags:
        find_dialog(page).get_by_label("Type of check").select_option(tag)
        find_button(find_dialog(page), "Add a check").click()
    find_button(find_dialog(page), "Save").click()
    expect(find_dialog(page).locator("textarea:invalid").first).to_be_focused()

    for field in find_dialog(page).locator("[required]").all():
        field.fill("5")
    find_dialog(page).get_by_label("Tools", exact=True).fill("read\n\n bash \n")
    find_dialog(page).get_by_label("Task name").fill("Everything")
    find_button(find_dialog(page), "Save").click()
    expect(find_dialog(page)).to_have_count(0)
    saved = read_task_checks(RunIndex(store), baseline.task_key)
    checks = {check.type: check for check in saved.checks}
    assert (saved.name, list(checks)) == ("Everything", tags)
    assert (checks["tool-order"].names, checks["max-total-tokens"].include_cache) == (("read", "bash"), True)


def test_checks_editor_warns_about_weak_checks_and_rejects_stale_revision(open_served_page, store):
    baseline = build_run(build_call("bash"))
    page = open_served_page(baseline)
    find_button(page, "Checks").click()
    find_dialog(page).get_by_role("button", name="Add “Max tool calls").click()
    expect(find_dialog(page)).to_contain_text("An agent that does nothing would pass these checks too.")
    index, key = RunIndex(store), baseline.task_key
    concurrent_edit = save_checks(index, key, [NoTool()], read_task_checks(index, key).revision)

    for _ in range(2):
        with page.expect_response(lambda response: response.request.method == "PUT"):
            find_button(find_dialog(page), "Save").click()
        expect(find_dialog(page).get_by_role("alert")).to_contain_text("were changed since you read them")
    assert read_task_checks(index, key) == concurrent_edit
    find_button(find_dialog(page), "Discard changes").click()
    expect(find_dialog(page).get_by_role("group")).to_contain_text("Calls no tool")


def test_page_uses_browser_language_and_color_scheme(open_served_page):
    page = open_served_page(
        build_run(build_call("bash")), build_run(reason="interrupted"), locale="zh-CN", color_scheme="dark"
    )
    expect(find_run_card(page, "候选")).to_contain_text("DSH 在一轮进行中停止了。")
    expect(page.locator(".page")).to_have_css("background-color", "rgb(21, 21, 23)")
    find_button(page, "English").click()
    expect_trace(page, ("Only in A", "bash"))


def test_check_details_and_import_errors_are_translated_except_quoted_text(open_served_page, store, tmp_path):
    (project := tmp_path / "project").mkdir()
    start = SnapshotStore(store).create(project)
    (project / "甲").write_text("一")
    (project / "乙").write_text("二")
    end = SnapshotStore(store).create(project)
    files = RunFiles(start, end, SnapshotStore(store).list_changes(start, end))
    failing = build_run(
        build_call("读", {"键": "值"}, outcome="error"), reason="max-tokens", files=files, final_text="Done. Try again."
    )
    checks = [
        *({"type": "file-contains", "path": path, "text": "丙"} for path in ("甲", "丁", "../丁")),
        {"type": "file-exists", "path": "丁"},
        {"type": "file-not-exists", "path": "甲"},
        *({"type": "changed-files", "allow": allow} for allow in ([], ["丁"])),
        {"type": "final-contains", "text": "丙"},
        {"type": "final-regex", "pattern": "丙"},
        {"type": "no-tool"},
        {"type": "tool-called", "name": "写"},
        {"type": "tool-not-called", "name": "读"},
        *({"type": "tool-args-contains", "name": name, "text": "丙"} for name in "读写"),
        {"type": "tool-order", "names": ["读", "写"]},
        *({"type": tag, "max": 0} for tag in ("max-failures", "max-tool-calls")),
    ]
    write_checks(store, failing.task_key, None, decode_checks(encode_json(checks), "checks").checks)
    page = open_served_page(failing, locale="zh-CN")
    find_run_card(page, "基线").locator("summary").click()
    details = page.locator(".results p")
    expect(details).to_have_count(len(checks) + 1)
    assert re.findall("[A-Za-z][A-Za-z. ]*", "".join(details.all_inner_texts())) == ["Done. Try again."] * 2

    find_button(page, "导入").click()
    find_dialog(page).locator("[type=file]").set_input_files(
        {"name": "a.txt", "mimeType": "text/plain", "buffer": b"No."}
    )
    expect(page.get_by_role("alert")).to_contain_text("不是 DSH 会话日志")


def test_moved_run_is_graded_by_target_task_checks(open_served_page, store):
    moved, other = build_run(build_call("bash")), build_run(prompt="Use no tool.")
    write_checks(store, other.task_key, None, [NoTool()])
    page = open_served_page(moved, other)
    find_button(find_run_card(page, "Baseline"), "Move to another task").click()
    expect(find_button(find_dialog(page), "Move")).to_be_disabled()
    find_dialog(page).get_by_role("radio", name="Use no tool.").check()
    find_button(find_dialog(page), "Move").click()
    expect(find_run_card(page, "Baseline")).to_contain_text("Failed: Calls no tool")
    assert store.read_run(moved.id).task_key == other.task_key
