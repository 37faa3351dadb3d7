"""Suggests checks that a given run passes and that an idle agent would fail."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from ..checks.files import ChangesOnly, CommandPasses, FileContains, FileExists, FileNotExists
from ..checks.limits import MaxDuration, MaxFailures, MaxToolCalls, MaxTotalTokens
from ..checks.registry import Check
from ..checks.tools import NoTool, ToolCalled
from ..common.codec import Record
from ..common.errors import InvalidInputError, NotFoundError
from ..common.globs import normalize_relative_path
from ..common.messages import Message
from ..grading.grader import grade_run
from ..masking.masker import Masker
from ..records.files import UserEdit
from ..records.placeholders import has_placeholder
from ..records.run import Run
from ..snapshots.store import SnapshotStore
from ..store.index import RunIndex

_LIMIT_FACTOR = 2
_MAX_FILE_CHECKS = 5
_MAX_ALLOWED_PATHS = 50
_MAX_COMMAND_CHARS = 1000
_MAX_COMPARED_CHARS = 2**20
_SHELL_TOOLS = ("bash", "pwsh")
_TEST_DIRECTORIES = ("tests", "test", "spec", "__tests__")
# Stops at the first pipe or `;`, because `pytest | tail` exits with 0 even if tests fail.
_TEST_COMMAND = re.compile(
    r"(?:cd [^\s&|;]+ && )?(?:\w+=\S* )*(?:(?:uv|poetry|pipenv) run |npx |bundle exec |\S*python[\d.]* -m )?"
    r"(?:\S*\b(?:pytest|unittest|tox|nox|jest|vitest|mocha|rspec|phpunit|ctest)"
    r"|(?:npm|pnpm|yarn|bun|deno|cargo|go|dotnet|mvn|mix|make|\S*gradlew?) (?:run )?(?:test|check)[\w:-]*|node --test"
    r"|(?:(?:ba)?sh |\S*python[\d.]* |node |\./)\S*(?:test|check|verify)\S*\.(?:sh|py|m?js))"
    r"""(?: (?:"[^"]*"|'[^']*'|(?!\d?>)[^\s|;&<>"'])+)*(?=$|[\s|;&<>])"""
)


class Suggestion(Record, frozen=True):
    """A suggested check."""

    check: Check
    reason: Message


class Suggestions(Record, frozen=True):
    """The checks that are suggested for one run."""

    suggestions: list[Suggestion]


def suggest_checks(index: RunIndex, run_id: str) -> Suggestions:
    """Return checks that the run `run_id` in `index` passes, or whose evidence has not been collected for it yet."""
    store, run = index.store, index.store.read_run(run_id)
    snapshots = SnapshotStore(store)
    candidates = [*_suggest_tool_checks(run), *_suggest_limits(run)]
    start_id, end_id = run.files.start, run.files.end
    if start_id and end_id and snapshots.exists(start_id) and snapshots.exists(end_id):
        candidates[:0] = [
            *_suggest_test_command(run, snapshots, start_id),
            *_suggest_file_checks(run, snapshots, start_id, end_id, store.masker.with_runs(run)),
        ]
    results = grade_run(store, run, [candidate.check for candidate in candidates]).results[1:]
    return Suggestions(
        [
            candidate
            for candidate, result in zip(candidates, results, strict=True)
            if result.ok or (result.status == "could-not-run" and candidate.check.list_evidence_requests())
        ]
    )


def _suggest_test_command(run: Run, snapshots: SnapshotStore, start_id: str) -> Iterator[Suggestion]:
    for call in reversed(run.trace):
        command = call.args.get("command") if call.name in _SHELL_TOOLS and isinstance(call.args, dict) else None
        if call.outcome != "ok" or not isinstance(command, str):
            continue
        if len(command) > _MAX_COMMAND_CHARS or has_placeholder(command):
            continue
        if run.session.cwd:
            command = re.sub(rf"{re.escape(run.session.cwd)}(?![\w.-])", ".", command)
        if match := _TEST_COMMAND.match(re.sub(r"""^cd (["']?)\.\1 && """, "", command.strip())):
            paths = dict.fromkeys(filter(None, map(normalize_relative_path, [*match[0].split(), *_TEST_DIRECTORIES])))
            protect = tuple(path for path in paths if _is_unchanged_test_path(run, snapshots, start_id, path))
            yield Suggestion(CommandPasses(match[0], protect=protect), Message("tasks.suggest-command"))
            return


def _is_unchanged_test_path(run: Run, snapshots: SnapshotStore, start_id: str, path: str) -> bool:
    """Restoring a path that `run` changed could undo the work that is being tested."""
    if not re.search("test|spec|check|verify", path, re.IGNORECASE):
        return False
    if any(f"{change.path}/".startswith(f"{path}/") for change in run.files.changes or ()):
        return False
    with suppress(InvalidInputError):
        snapshot_ids = (start_id, *(edit.after for edit in run.files.user_edits if snapshots.exists(edit.after)))
        return any(snapshots.get_path_kind(snapshot_id, path) in ("file", "folder") for snapshot_id in snapshot_ids)
    return False


def _suggest_file_checks(
    run: Run, snapshots: SnapshotStore, start_id: str, end_id: str, masker: Masker
) -> Iterator[Suggestion]:
    changes = run.files.changes or ()
    if len(changes) <= _MAX_ALLOWED_PATHS:
        allow = tuple(change.path for change in changes if normalize_relative_path(change.path.replace("../", "")))
        yield Suggestion(ChangesOnly(allow), Message("tasks.suggest-changed-files"))
    for change in [change for change in changes if not change.path.startswith("../")][:_MAX_FILE_CHECKS]:
        if change.kind == "added":
            yield Suggestion(FileExists(change.path), Message("tasks.suggest-file-exists"))
        elif change.kind == "deleted":
            yield Suggestion(FileNotExists(change.path), Message("tasks.suggest-file-not-exists"))
        elif line := _find_added_line(snapshots, start_id, end_id, change.path, run.files.user_edits, masker):
            yield Suggestion(FileContains(change.path, line), Message("tasks.suggest-file-contains"))


def _find_added_line(
    snapshots: SnapshotStore, start_id: str, end_id: str, path: str, user_edits: Sequence[UserEdit], masker: Masker
) -> str | None:
    """Return a line that the agent added to `path`, as opposed to one of `user_edits`."""

    def read_text(snapshot_id: str) -> str:
        return (snapshots.read_file(snapshot_id, path) or b"").decode()

    try:
        before, after = read_text(start_id), read_text(end_id)
        for edit in user_edits:
            before += "\n".join(
                ["", *set(read_text(edit.after).splitlines()) - set(read_text(edit.before).splitlines())]
            )
    except InvalidInputError, NotFoundError, UnicodeDecodeError:
        return None
    if len(before) + len(after) > _MAX_COMPARED_CHARS:
        return None
    # The entire file is masked, because a single line of a private key is not recognized as a secret.
    masked_lines = masker.mask(after).splitlines()
    old_lines = set(before.splitlines())
    lines = (line.strip() for line in masked_lines if line not in old_lines and not has_placeholder(line))
    return next((line for line in islice(lines, 100) if 4 <= len(line) <= 120 and line not in before), None)


def _suggest_tool_checks(run: Run) -> Iterator[Suggestion]:
    if not run.trace:
        yield Suggestion(NoTool(), Message("tasks.suggest-no-tool"))
    elif not run.files.changes:
        name = Counter(call.name for call in run.trace).most_common(1)[0][0]
        yield Suggestion(ToolCalled(name), Message("tasks.suggest-tool-called"))


def _suggest_limits(run: Run) -> Iterator[Suggestion]:
    stats = run.stats
    if run.trace:
        max_calls = max(stats.tool_calls * _LIMIT_FACTOR, stats.tool_calls + 5)
        yield Suggestion(MaxToolCalls(max_calls), Message("tasks.suggest-max-tool-calls", call_count=stats.tool_calls))
        max_failures = stats.failures * _LIMIT_FACTOR + 2
        yield Suggestion(MaxFailures(max_failures), Message("tasks.suggest-max-failures", failure_count=stats.failures))
    if stats.total_tokens:
        max_tokens = math.ceil(stats.total_tokens * _LIMIT_FACTOR / 1000) * 1000
        reason = Message("tasks.suggest-max-total-tokens", token_count=stats.total_tokens)
        yield Suggestion(MaxTotalTokens(max_tokens, include_cache=True), reason)
    if stats.duration_ms:
        # The factor is doubled, because a provider's latency varies far more than an agent's work.
        max_seconds = math.ceil(stats.duration_ms * 2 * _LIMIT_FACTOR / 60_000) * 60.0
        reason = Message("tasks.suggest-max-duration", seconds=stats.duration_ms / 1000)
        yield Suggestion(MaxDuration(max_seconds), reason)
