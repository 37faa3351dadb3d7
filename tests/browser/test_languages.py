"""Server messages are displayed in the page's language, also after it changes at run time."""

import re

from playwright.sync_api import expect

from agent_lab_sidecar.checks.tools import NoTool
from agent_lab_sidecar.common.messages import Message
from agent_lab_sidecar.records.files import RunFiles
from agent_lab_sidecar.snapshots.store import SnapshotStore
from agent_lab_sidecar.store.check_files import write_checks
from tests.browser.locators import build_comparison_link, find_button, find_dialog, find_run_card
from tests.support.builders import build_call, build_run


def test_error_with_parameters_follows_language(open_served_page):
    page = open_served_page(locale="zh-CN")
    page.evaluate("location.hash = 'agent-lab=run-missing'")
    alert = page.get_by_role("alert").first
    expect(alert).to_contain_text("中没有运行 run-missing。 请查看 agent-lab list。")
    find_button(page, "English").click()
    expect(alert).to_contain_text(re.compile(r"^[ -~]*run-missing[ -~]*agent-lab list[ -~]*$"))


def test_check_detail_follows_language(open_served_page, store):
    run = build_run(build_call("bash"))
    write_checks(store, run.task_key, None, [NoTool()])
    page = open_served_page(run, locale="zh-CN")
    find_run_card(page, "基线").locator("summary").click()
    expect(page.locator(".results p")).to_contain_text("要求不调用工具。智能体调用了 bash")
    find_button(page, "English").click()
    find_run_card(page, "Baseline").locator("summary").click()
    expect(page.locator(".results p")).to_contain_text("The agent called bash")


def test_stored_run_note_follows_language(open_served_page):
    note = Message("capture.missing-events", line_number=7)
    page = open_served_page(build_run(), build_run(notes=(note,)), locale="zh-CN")
    expect(page.locator(".notice")).to_have_text("B：日志中有事件缺失，第一处在第 7 行之前。")
    find_button(page, "English").click()
    expect(page.locator(".notice")).to_have_text(f"B: {note}")


def test_check_type_and_field_descriptions_follow_language(open_served_page):
    page = open_served_page(build_run(), locale="zh-CN")
    find_button(page, "检查").click()
    find_button(find_dialog(page), "添加检查").click()
    check = find_dialog(page).get_by_role("group")
    expect(check).to_contain_text("某个文件包含一段文本。")
    expect(check.get_by_title("在套件中，此检查失败一次，整个套件即不通过。")).to_be_visible()
    expect(check).to_contain_text("相对于工作区的路径。")
    page.keyboard.press("Escape")
    find_button(page, "English").click()
    find_button(page, "Checks").click()
    expect(check).to_contain_text(Message("check-types.file-contains"))
    expect(check).to_contain_text(Message("check-types.file-contains.path"))


def test_file_failure_feature_is_translated(open_served_page, store, tmp_path):
    (project := tmp_path / "project").mkdir()
    snapshots = SnapshotStore(store)
    start = snapshots.create(project)
    (project / "notes.txt").write_text("text")
    end = snapshots.create(project)
    passing_runs = [build_run(files=RunFiles(start, end, snapshots.list_changes(start, end))) for _ in range(3)]
    failing_runs = [build_run(files=RunFiles(start, start, ()), reason="max-tokens") for _ in range(3)]
    page = open_served_page(*passing_runs, *failing_runs, locale="zh-CN")
    page.get_by_role("tab", name="矩阵").click()
    page.get_by_role("button", name="50% 3/6").click()
    expect(find_dialog(page).get_by_role("rowheader")).to_have_text("文件 notes.txt 新增")


def test_import_error_is_cleared_when_language_changes(open_served_page):
    page = open_served_page(locale="zh-CN")
    find_button(page, "导入").click()
    find_dialog(page).locator("[type=file]").set_input_files(
        {"name": "a.txt", "mimeType": "text/plain", "buffer": b"No."}
    )
    expect(page.get_by_role("alert")).to_contain_text("a.txt：")
    find_button(page, "English").click()
    expect(find_button(page, "Import")).to_be_enabled()
    expect(page.get_by_role("alert")).to_have_count(0)


# The language setting is stored in DSH's home, so this test cannot use the shared DSH.
def test_job_fault_and_event_stream_follow_dsh_language_setting(dsh_environment, open_dsh_page):
    dsh = dsh_environment.start()
    baseline = dsh.record_baseline()
    dsh.wait_for_job(dsh.start_job(baseline, budget={"tokens": 1}))
    page = open_dsh_page(dsh, build_comparison_link(baseline))
    page.get_by_role("tab", name="Replays").click()
    job = page.get_by_role("article")
    expect(job).to_contain_text(Message("records.budget-exhausted"))

    page.get_by_text("More", exact=True).click()
    page.get_by_role("menuitem", name="Settings").click()
    find_button(find_dialog(page), "English").click()
    with page.expect_request("**/api/events") as request:
        page.get_by_role("menuitem", name="中文").click()
    assert request.value.headers["x-agent-lab-language"] == "zh"
    page.keyboard.press("Escape")
    expect(job).to_contain_text("作业的预算已用尽。")
