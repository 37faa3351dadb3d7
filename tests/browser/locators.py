"""Locators, actions and assertions that the browser tests share."""

from playwright.sync_api import expect


def find_button(parent, name):
    return parent.get_by_role("button", name=name, exact=True)


def find_run_card(page, side):
    return page.get_by_role("region", name=side, exact=True)


def find_dialog(page):
    return page.get_by_role("dialog")


def build_comparison_link(*runs):
    return "#agent-lab=" + ",".join(run["id"] if isinstance(run, dict) else run.id for run in runs)


def find_trace_rows(page):
    return page.get_by_role("table", name="Tool calls").locator("[role=row][data-status]")


def expect_trace(page, *rows):
    """Assert that the trace consists of `rows`, each a (status label, tool name) pair."""
    expect(find_trace_rows(page).locator(".row-toggle")).to_have_text([tool for _, tool in rows])
    expect(find_trace_rows(page).locator("[role=cell]:first-child .truncate")).to_have_text(
        [status for status, _ in rows]
    )


def select_only_variant(page, variant):
    models = find_dialog(page).get_by_role("group", name="Models and efforts")
    models.get_by_role("checkbox", checked=True).click()
    models.get_by_label(variant).check()


def open_lab_panel(page):
    find_button(page.get_by_role("navigation", name="Global panels"), "Agent Lab").click()
