"""The page shows what a cell does not count, changes a task's start state, and compares instructions."""

from playwright.sync_api import expect

from agent_lab_sidecar.capture.instructions import add_instructions
from tests.browser.locators import find_button, find_dialog
from tests.suite.helpers import store_project_run, write_files
from tests.support.builders import build_run


def test_start_state_is_changed_in_the_cell_dialog(open_served_page, store, tmp_path):
    for text, reason in (("broken", "max-tokens"), ("broken", "completed"), ("fixed", "completed")):
        store_project_run(store, write_files(tmp_path / "project", {"calc.py": text}), reason=reason)
    page = open_served_page()
    page.get_by_role("tab", name="Matrix").click()
    cell = page.locator("button.cell")
    expect(cell).to_contain_text("50%1/2")
    expect(cell.locator(".cell-part")).to_have_text("≠ Other start state1/1")
    cell.click()
    find_button(find_dialog(page), "Use its start state for this task").click()
    expect(find_dialog(page).locator(".metrics")).to_contain_text("100% (1/1)")
    expect(cell.locator(".cell-part")).to_have_text("≠ Other start state1/2")


def test_configuration_shows_the_diffs_of_instructions_and_skills(open_served_page, store):
    runs = []
    for style, tool in (("tabs", "make"), ("spaces", "just")):
        added = {("file", "AGENTS.md"): f"Use {style}", ("skill", "deploy"): f"Run {tool}"}
        run, texts = add_instructions(build_run(), {}, added)
        store.write_run(run, texts)
        runs.append(run)
    page = open_served_page(*runs)
    configuration = page.locator("details", has=page.get_by_role("heading", name="Configuration"))
    expect(configuration.locator("summary .tag")).to_have_text(["Instructions: AGENTS.md", "Skills: deploy"])
    configuration.locator("summary").click()
    expect(configuration.locator("ins")).to_have_text(["spaces", "just"])
