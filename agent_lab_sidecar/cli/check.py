"""agent-lab check"""

from collections.abc import Sequence
from pathlib import Path

import click

from ..checks.registry import Check
from ..common.errors import InvalidInputError, LabError
from ..common.messages import Message, join_messages
from ..common.text import add_label
from ..store.store import Store
from ..tasks.gate import GatePaths, GateReport, run_gate
from ..tasks.run_selection import RunSelector
from .formatting import format_age, print_problems
from .options import profile_option
from .output import json_option, print_json, print_text
lazy from ..reports.junit import JunitSuite, build_error_suite, build_grade_cases, render_junit
lazy from .connection import collect_run_evidence

_EXIT_CODES = frozendict({"passed": 0, "failed": 1, "could-not-run": 2})
_STATUS_LABELS = frozendict({"passed": "PASS", "failed": "FAIL", "could-not-run": "COULD NOT RUN"})
_SUMMARY_CODES = frozendict(
    {"passed": "tasks.gate-passed", "failed": "tasks.gate-failed", "could-not-run": "tasks.gate-inconclusive"}
)


def _parse_path(text: str) -> Path:
    if not text:  # An unset variable in a CI script, which Path would treat as the current directory.
        raise ValueError(Message("tasks.empty-path"))
    return Path(text)


@click.command("check")
@click.option("--run", "run_id", metavar="RUN", help="The run to grade.")
@click.option("--task", "task_key", metavar="KEY", help="Grade this task's latest run of --variant.")
@click.option("--variant", metavar="KEY", help="Such as deepseek-official/deepseek-flash@high.")
@click.option("--checks", "checks_file", type=_parse_path, metavar="FILE", help="Use these checks, not the task's.")
@click.option("--runs-dir", type=_parse_path, metavar="DIR", help="Read runs from here, not from the store.")
@click.option("--checks-dir", type=_parse_path, metavar="DIR", help="Read checks from here, not from the store.")
@click.option("--workspace", type=_parse_path, metavar="DIR", help="Read files from here if no snapshot has them.")
@click.option("--junit", "junit_path", type=_parse_path, metavar="FILE", help="Also write the results as JUnit XML.")
@profile_option
@json_option
@click.pass_context
def check_command(
    ctx: click.Context,
    run_id: str | None,
    task_key: str | None,
    variant: str | None,
    checks_file: Path | None,
    runs_dir: Path | None,
    checks_dir: Path | None,
    workspace: Path | None,
    junit_path: Path | None,
    as_json: bool,
) -> None:
    """Grade one run by its task's checks. Exits 0 if it passed, 1 if it failed, 2 if that is undetermined."""
    try:
        for flag, directory in (("--runs-dir", runs_dir), ("--checks-dir", checks_dir), ("--workspace", workspace)):
            if directory and not directory.is_dir():
                raise InvalidInputError(add_label(flag, Message("common.not-a-directory", path=directory)))
        report, checks_path = run_gate(
            RunSelector(run_id, task_key, variant),
            GatePaths(runs_dir, checks_dir, checks_file, workspace),
            _collect_evidence,
            always_mask=junit_path is not None,
        )
    except LabError as error:
        if junit_path:  # Otherwise CI would show the report of an earlier check, which may have passed.
            _write_junit(junit_path, build_error_suite(error))
        raise
    if junit_path:
        suite_name = f"{report.task_key} {report.variant.key}"
        _write_junit(junit_path, JunitSuite(suite_name, build_grade_cases(report), {"run": report.run_id}))
    print_problems(report.problems)
    if as_json:
        print_json(report)
    else:
        print_text(_format_report(report, checks_path))
    ctx.exit(_EXIT_CODES[report.status])


def _collect_evidence(store: Store, run_id: str, checks: Sequence[Check]) -> None:
    """Passing `collect_run_evidence` itself would resolve its lazy import, which loads the whole server."""
    collect_run_evidence(store, run_id, checks)


def _format_report(report: GateReport, checks_path: Path) -> str:
    variant, age = report.variant.key, format_age(report.age_ms)
    lines: list[str] = [
        Message("tasks.gate-run", run_id=report.run_id, task_key=report.task_key, variant=variant, age=age)
    ]
    for result in report.results:
        text = join_messages(result.detail, result.remedy).replace("\n", "\n      ")
        lines.append(f"  {_STATUS_LABELS[result.status]}  {result.type}: {text}")
    if report.fault:
        lines.append(Message("tasks.gate-fault", fault=report.fault.to_message()))
    else:
        passed_count = sum(result.ok for result in report.results)
        lines.append(Message(_SUMMARY_CODES[report.status], passed_count=passed_count, check_count=len(report.results)))
    if report.has_other_start_state:
        lines.append(Message("tasks.gate-other-start-state", run_id=report.run_id))
    if report.isolation == "file-tools":
        lines.append(Message("isolation.file-tools-only"))
    if report.unchecked:
        lines.append(Message("tasks.gate-unchecked", path=checks_path))
    return "\n".join(lines)


def _write_junit(path: Path, suite: JunitSuite) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(render_junit([suite]))
