"""Writes the report files of `agent-lab run`."""

import html
from pathlib import Path
from typing import NamedTuple

from ..common.codec import encode_indented
from ..common.errors import InvalidInputError, LabError
from ..common.messages import Message
from ..masking.masker import Masker
from ..store.store import Store
from ..suite.results import VERDICT_FILE, SuiteReport
from .junit import build_error_suite, render_junit
from .markdown import render_error_markdown, render_suite_markdown
from .suite_html import render_suite_html
from .suite_junit import render_suite_junit


class ReportFiles(NamedTuple):
    """The paths of `--out`, `--junit`, `--markdown` and `--html`. A report whose path is None is not written."""

    output_directory: Path | None
    junit: Path | None
    markdown: Path | None
    html: Path | None

    def require_distinct_paths(self, store: Store, suite_path: Path, baseline_directory: Path | None) -> None:
        """Reject a path that equals `store`, `suite_path`, `baseline_directory` or the path of another report."""
        codes_by_path = {
            suite_path.resolve(): "reports.overwrites-suite",
            store.root.resolve(): "reports.overwrites-store",
        }
        if baseline_directory:
            codes_by_path[baseline_directory.resolve()] = "reports.overwrites-baseline"
        for path in filter(None, self):
            if code := codes_by_path.get(path.resolve()):
                raise InvalidInputError(Message(code, path=path), Message("reports.choose-another-path"))
            codes_by_path[path.resolve()] = "reports.overwrites-report"

    def write_error(self, error: LabError) -> None:
        """Write `error` to every report file.

        This is also the files' content while the suite runs, so that a killed run leaves no earlier report.
        """
        page = f'<!doctype html><meta charset="utf-8"><title>Could not run</title><p>{html.escape(str(error))}</p>\n'
        contents = (
            encode_indented({"verdict": "could-not-run", "tasks": [], "error": error.to_dict()}),
            render_junit([build_error_suite(error)]),
            render_error_markdown(error).encode(),
            page.encode(),
        )
        write_errors = []
        for path, content in zip(self.paths, contents, strict=True):
            try:
                if path and not (path.is_fifo() or path.is_char_device()):
                    _write_file(path, content)
            except InvalidInputError as write_error:
                write_errors.append(write_error)
        if write_errors:
            raise write_errors[0]

    def write_report(self, store: Store, masker: Masker, report: SuiteReport, baseline_directory: Path | None) -> None:
        """Write `report` to every report file. `baseline_directory` contains the runs of a stored baseline."""
        verdict_path, junit_path, markdown_path, html_path = self.paths
        if html_path:
            _write_file(html_path, render_suite_html(store, masker, report, baseline_directory).encode())
        if markdown_path:
            _write_file(markdown_path, render_suite_markdown(report).encode())
        if junit_path:
            _write_file(junit_path, render_suite_junit(report))
        if verdict_path:
            _write_file(verdict_path, encode_indented(report))

    @property
    def paths(self) -> tuple[Path | None, ...]:
        """The paths of the JSON, JUnit, Markdown and HTML files."""
        return (
            self.output_directory / VERDICT_FILE if self.output_directory else None,
            self.junit,
            self.markdown,
            self.html,
        )


def _write_file(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise InvalidInputError(Message("common.write-failed", path=path, reason=error.strerror)) from None
