"""The `gc` command."""

import click

from ..common.messages import Message
from ..service.cleanup import CleanupReport, CopyState, clean_store
from ..store.store import Store
from .formatting import format_columns
from .output import json_option, print_json, print_text

_RETAINED_COPY_CODES: dict[CopyState, str] = {
    "fresh": "cli.copies-within-limits",
    "in-use": "cli.copies-in-use",
    "changed": "cli.copies-changed",
    "checked": "cli.copies-read-by-check",
    "unknown": "cli.copies-unknown-state",
}


@click.command("gc")
@click.option("--dry-run", is_flag=True, help="Show what would be removed, and remove nothing.")
@json_option
def gc_command(dry_run: bool, as_json: bool) -> None:
    """Show and free the disk space of snapshots and replay copies.

    Removes unreferenced ones that are older than snapshots.keepDays. While the total size exceeds
    snapshots.capMegabytes, also removes newer ones, oldest first.
    """
    store = Store()
    report = clean_store(store, dry_run=dry_run)
    if as_json:
        print_json(report)
    else:
        print_text(_format_report(report))


def _format_report(report: CleanupReport) -> str:
    removed_count = sum(copy.state == "removed" for copy in report.copies)
    rows = [
        ("", "Retained", "To remove" if report.dry_run else "Removed"),
        ("Snapshots", f"{report.snapshots_retained:,}", f"{report.snapshots_removed:,}"),
        ("Copies", f"{len(report.copies) - removed_count:,}", f"{removed_count:,}"),
        ("Size", _format_megabytes(report.used_bytes), _format_megabytes(report.freed_bytes)),
    ]
    lines = [format_columns(rows), "", Message("cli.storage-quota", size=_format_megabytes(report.quota_bytes))]
    for state, code in _RETAINED_COPY_CODES.items():
        if sizes := [copy.bytes for copy in report.copies if copy.state == state]:
            lines.append(Message(code, copy_count=len(sizes), size=_format_megabytes(sum(sizes))))
    return "\n".join([*lines, *report.notes])


def _format_megabytes(byte_count: int) -> str:
    return f"{byte_count / 1_000_000:,.1f} MB"
