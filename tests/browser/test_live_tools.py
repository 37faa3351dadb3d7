"""The replay dialog lists the tools that act outside the sandbox, and can allow them."""

from playwright.sync_api import expect

from tests.browser.locators import build_comparison_link, find_button, find_dialog, find_run_card
from tests.host.test_external_tools import REGISTER_TOOL
from tests.support.dsh_environment import script_responses


def test_blocked_tool_can_be_allowed_in_the_dialog(dsh, open_dsh_page):
    dsh.evaluate_in_host(REGISTER_TOOL, name="deploy")
    dsh.script = script_responses("Done.")
    page = open_dsh_page(dsh, build_comparison_link(dsh.record_baseline()))
    dsh.script = script_responses(("deploy", {}), "Done.")

    find_button(page, "Replay the baseline").click()
    expect(find_dialog(page)).to_contain_text("so they are blocked: deploy.")
    find_button(find_dialog(page), "Start").click()
    expect(page.get_by_text("The agent called deploy").first).to_be_visible()
    assert dsh.evaluate_in_host("return state.callCount") == 0

    find_button(page, "Replay the baseline").click()
    find_dialog(page).get_by_text("Advanced options").click()
    find_dialog(page).get_by_label("Live tools").fill("other, dep*")
    expect(find_dialog(page)).to_contain_text("in every trial: deploy.")
    find_button(find_dialog(page), "Start").click()
    expect(find_run_card(page, "Candidate")).to_contain_text("Finished")
    assert dsh.evaluate_in_host("return state.callCount") == 1
