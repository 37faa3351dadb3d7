"""Renders JUnit XML, which CI systems display as test results."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from ..checks.evaluation import RunGrade
from ..common.ci_commands import escape_ci_commands_in_xml
from ..common.errors import LabError
from ..common.messages import join_messages
from ..records.status import Status

# XML 1.0 cannot represent these characters, not even as character references.
_INVALID_XML_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class JunitCase(NamedTuple):
    """A `testcase` element. The status `could-not-run` becomes an `error` child."""

    name: str
    status: Status
    detail: str = ""
    duration_seconds: float = 0.0


class JunitSuite(NamedTuple):
    """A `testsuite` element."""

    name: str
    cases: Sequence[JunitCase]
    properties: Mapping[str, str] = frozendict()


def build_grade_cases(grade: RunGrade) -> list[JunitCase]:
    """Return a case for each check in `grade`, or a single error case if the run could not run."""
    if fault := grade.fault:
        return [JunitCase("run", "could-not-run", fault.to_message())]
    return [
        JunitCase(f"{number}. {result.type}", result.status, join_messages(result.detail, result.remedy))
        for number, result in enumerate(grade.results, 1)
    ]


def build_error_suite(error: LabError) -> JunitSuite:
    """Return a suite whose only case reports `error`."""
    return JunitSuite("agent-lab", [JunitCase(error.code, "could-not-run", str(error))])


def render_junit(suites: Sequence[JunitSuite]) -> bytes:
    """Return the XML document of `suites`, with CI commands escaped."""
    root = ElementTree.Element("testsuites", _count_cases([case for suite in suites for case in suite.cases]))
    for suite in suites:
        suite_element = _add_element(root, "testsuite", name=suite.name, **_count_cases(suite.cases))
        if suite.properties:
            properties = _add_element(suite_element, "properties")
            for name, value in suite.properties.items():
                _add_element(properties, "property", name=name, value=value)
        for case in suite.cases:
            case_element = _add_element(
                suite_element, "testcase", classname=suite.name, name=case.name, time=f"{case.duration_seconds:.3f}"
            )
            if case.status == "passed":
                body = _add_element(case_element, "system-out")
            else:
                tag = "failure" if case.status == "failed" else "error"
                body = _add_element(case_element, tag, type=case.status, message=case.detail.partition("\n")[0])
            body.text = _escape_invalid_characters(case.detail)
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return escape_ci_commands_in_xml(document) + b"\n"


def _count_cases(cases: Iterable[JunitCase]) -> dict[str, str]:
    statuses = [case.status for case in cases]
    return {
        "tests": str(len(statuses)),
        "failures": str(statuses.count("failed")),
        "errors": str(statuses.count("could-not-run")),
    }


def _add_element(parent: ElementTree.Element, tag: str, **attributes: str) -> ElementTree.Element:
    return ElementTree.SubElement(
        parent, tag, {name: _escape_invalid_characters(value) for name, value in attributes.items()}
    )


def _escape_invalid_characters(text: str) -> str:
    return _INVALID_XML_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
