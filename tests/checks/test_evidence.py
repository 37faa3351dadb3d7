"""The evidence cache, and a check type that is defined only here and uses nothing but the extension points."""

import hashlib
import json

import anyio
import pytest

from agent_lab_sidecar.checks.base import BaseCheck, CheckOutcome, EvidenceEntry, EvidenceRequest, compute_cache_key
from agent_lab_sidecar.checks.files import CommandPasses, FileContains
from agent_lab_sidecar.checks.limits import MinSimilarity
from agent_lab_sidecar.checks.reply import FinalContains
from agent_lab_sidecar.common.codec import encode_json_with_codes
from agent_lab_sidecar.common.errors import UnavailableError
from agent_lab_sidecar.common.messages import Message
from agent_lab_sidecar.grading.collection import COLLECTORS, collect_evidence, needs_collection
from agent_lab_sidecar.grading.grader import grade_run, mask_details, store_evidence, store_outcomes
from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.records.files import RunFiles
from agent_lab_sidecar.store.check_files import get_evidence_directory, set_unapproved_checks
from agent_lab_sidecar.store.store import Store
from agent_lab_sidecar.suite.results import StoredResults, SuiteTrial, write_results
from tests.support.builders import build_run

TOKEN = "ghp_" + "a1B2" * 9


class RubricRequest(EvidenceRequest, frozen=True):
    criterion: str

    @property
    def key(self):
        return compute_cache_key(["rubric", self.criterion])


class Rubric(BaseCheck, frozen=True, tag="rubric"):
    criterion: str

    def list_evidence_requests(self):
        return (RubricRequest(self.criterion),)

    def evaluate(self, evidence):
        return evidence.get_collected(RubricRequest(self.criterion)).to_outcome()


@pytest.fixture
def graded_criteria(monkeypatch):
    """Registers a collector in place of a grader model, and returns the criteria that it was called with."""
    criteria = []

    async def collect_rubric_grade(context, request):
        criteria.append(request.criterion)
        if request.criterion == "unavailable":
            raise UnavailableError(Message.from_text("The grader has no API key."))
        reply = context.run.final_text
        return EvidenceEntry.from_outcome(CheckOutcome(request.criterion in reply, Message.from_text(f"Read {reply}")))

    monkeypatch.setitem(COLLECTORS, RubricRequest, collect_rubric_grade)
    return criteria


def collect_without_host(store, run, checks):
    anyio.run(collect_evidence, store, None, Masker(), run, checks)


def list_statuses(store, run, checks):
    return [result.status for result in grade_run(store, run, checks).results[1:]]


def read_cache_files(store, run):
    return {path.stem: path.read_text() for path in get_evidence_directory(store, run.id).glob("*.json")}


def test_new_check_type_is_collected_once_and_evaluated_from_the_cache(store, graded_criteria):
    run, checks = build_run(final_text="polite"), [Rubric("polite"), Rubric("brief"), Rubric("polite", hard=True)]
    assert needs_collection(checks)
    assert not needs_collection([FinalContains("polite")])
    assert list_statuses(store, run, checks) == ["could-not-run"] * 3
    assert graded_criteria == []

    for _ in range(2):
        collect_without_host(store, run, checks)

    assert graded_criteria == ["polite", "brief"]
    assert list_statuses(store, run, checks) == ["passed", "failed", "passed"]


def test_collector_error_is_not_cached(store, graded_criteria):
    run, checks = build_run(), [Rubric("brief"), Rubric("unavailable")]
    with pytest.raises(UnavailableError):
        collect_without_host(store, run, checks)

    assert list_statuses(store, run, checks) == ["failed", "could-not-run"]


@pytest.mark.parametrize("padding", ["", "x" * 99_999], ids=["short", "long"])
def test_collected_evidence_is_masked_and_bounded(store, graded_criteria, padding):
    run = build_run(final_text=f"{padding} {TOKEN}")
    collect_without_host(store, run, [Rubric("brief")])
    (content,) = read_cache_files(store, run).values()

    assert "[secret:" in content
    assert "a1B2" not in content
    assert len(content) < 17_000


@pytest.mark.parametrize(("needs_approval", "expected_criteria"), [(True, []), (False, ["brief"])])
def test_imported_request_is_collected_only_if_it_needs_no_approval(
    store, graded_criteria, monkeypatch, needs_approval, expected_criteria
):
    monkeypatch.setattr(RubricRequest, "needs_approval", needs_approval)
    run, checks = build_run(), [Rubric("brief")]
    set_unapproved_checks(store, run.task_key, checks)
    collect_without_host(store, run, checks)

    assert graded_criteria == expected_criteria


def test_suite_output_includes_new_evidence_under_the_key_of_the_masked_check(
    store, add_run, graded_criteria, tmp_path
):
    run, check = add_run(), Rubric(f"omits {TOKEN}")
    collect_without_host(store, run, [check])
    trial = SuiteTrial("task", "variant", 0, "failed", run_id=run.id)
    results = StoredResults(mode="live", repeats=1, tasks={}, task_keys=(), trials=(trial,))
    write_results(store, Masker(), tmp_path / "out", results, {run.task_key: ("task", [check])})
    output, masked_check = Store(tmp_path / "out"), Masker().mask_all(check)

    assert list(read_cache_files(output, run)) == masked_check.list_cache_keys() != check.list_cache_keys()
    assert list_statuses(output, run, [masked_check]) == ["failed"]


def test_command_result_has_the_released_key_and_format(store):
    run, check = build_run(), CommandPasses("make", 60, ("tests", "Makefile"))
    key = hashlib.sha256(b'["make",60.0,["Makefile","tests"]]').hexdigest()[:16]
    store_evidence(store, Masker(), run, check.request, EvidenceEntry(2, output="error", duration_ms=5))
    set_unapproved_checks(store, run.task_key, [check])

    content = '{\n "exitCode": 2,\n "timedOut": false,\n "output": "error",\n "durationMs": 5\n}\n'
    assert read_cache_files(store, run) == {key: content}
    assert (store.root / "held-commands" / run.task_key).read_text() == key


@pytest.mark.parametrize("text", ["a + b", "a * b"])
def test_stored_outcome_keeps_its_message_code(store, add_fix_run, text):
    run, checks = add_fix_run(), [FileContains("calc.py", text)]
    grade = grade_run(store, run, checks)
    store_outcomes(store, run, grade)
    run_without_files = build_run(id=run.id, files=RunFiles(end="snap-elsewhere"))
    expected, actual = grade.results[1], grade_run(store, run_without_files, checks).results[1]

    assert actual == expected
    assert actual.detail.render("zh") == expected.detail.render("zh") != expected.detail
    (content,) = read_cache_files(store, run).values()
    assert json.loads(content)["output"] == expected.detail


def test_mask_details_masks_the_parameters_and_keeps_the_code(store):
    run = build_run(final_text=f"Use {TOKEN}")
    detail = mask_details(store, run, grade_run(store, run, [FinalContains(f"Revoke {TOKEN}")])).results[1].detail

    assert detail.code == "checks.reply-lacks-text"
    assert b"a1B2" not in encode_json_with_codes(detail)
    assert detail.render("zh").count("[secret:") == 2


def test_relativize_paths_keeps_the_dot_only_in_a_command():
    assert CommandPasses("$ROOT/check.sh $ROOT").relativize_paths("$ROOT") == CommandPasses("./check.sh .")
    assert FileContains("$ROOT/a", "cd $ROOT", hard=True).relativize_paths("$ROOT") == FileContains(
        "a", "cd .", hard=True
    )


def test_replace_reference_run_ids_changes_only_references():
    checks = [MinSimilarity("old", 50), MinSimilarity("other", 50), CommandPasses("old")]

    assert [check.replace_reference_run_ids({"old": "new"}) for check in checks] == [
        MinSimilarity("new", 50),
        *checks[1:],
    ]
