"""What a suite may not do when it is started over HTTP.

An agent can write a suite file, and a request only names it. So nothing in that file may act outside the sandbox.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..common.errors import ForbiddenError, InvalidInputError
from ..common.globs import matches_wildcard
from ..common.messages import Message
from ..common.yaml_reader import KeyPath
from ..store.store import Store
from ..trials.tool_policy import ExternalTool
from .format import GitWorkspace, Suite
from .preparation import PreparedTask
from .start_state import is_url


def require_absolute_paths(suite_path: Path, baseline_directory: str | None) -> None:
    """Reject a `suite_path` or `baseline_directory` that would depend on the sidecar's working directory."""
    if not suite_path.is_absolute() or not suite_path.is_file():
        raise InvalidInputError(Message("suite-jobs.invalid-suite-path", path=suite_path))
    if baseline_directory and not Path(baseline_directory).is_absolute():
        raise InvalidInputError(Message("suite-jobs.relative-baseline-path", path=baseline_directory))


def forbid_remote_workspaces(suite: Suite, task_names: Iterable[str]) -> None:
    """Reject a git URL in `task_names` of `suite`. A fetch runs ssh and credential helpers outside the sandbox."""
    for name in task_names:
        workspace = suite.content.tasks[name].workspace
        if isinstance(workspace, GitWorkspace) and is_url(workspace.git):
            raise _build_error(suite, ("tasks", name, "workspace", "git"), Message("suite-jobs.git-url-forbidden"))


def forbid_patches(suite: Suite, variant_names: Iterable[str]) -> None:
    """Reject patches in `variant_names` of `suite`. A patch is code that runs in DSH, with its API keys."""
    for name in variant_names:
        if suite.content.variants[name].patches:
            raise _build_error(suite, ("variants", name, "patches"), Message("suite-jobs.patches-forbidden"))


def forbid_new_reference_runs(store: Store, suite: Suite, tasks: Mapping[str, PreparedTask]) -> None:
    """Reject a reference run of `tasks` in `suite` that `store` lacks. Once stored, it could pass any task's gate."""
    for name, task in tasks.items():
        for run in task.reference_runs:
            if not store.get_run_path(run.id).exists():
                message = Message("suite-jobs.reference-run-forbidden", run_id=run.id)
                raise _build_error(suite, ("tasks", name, "checks"), message)


def forbid_unrequested_patterns(suite: Suite, requested_patterns: Sequence[str]) -> None:
    """Reject the liveTools of `suite` that are not also in `requested_patterns`."""
    if patterns := [pattern for pattern in suite.content.live_tools if pattern not in requested_patterns]:
        raise _build_error(suite, ("liveTools",), Message("suite-jobs.live-tools-forbidden", tools=patterns))


def forbid_unrequested_tools(tools: Iterable[ExternalTool], requested_patterns: Sequence[str]) -> None:
    """Reject those of `tools` that a variant's preset would run live, unless `requested_patterns` match them."""
    live_names = {tool.name for tool in tools if tool.handling == "live"}
    requested_names = {name for name in live_names for pattern in requested_patterns if matches_wildcard(name, pattern)}
    if names := sorted(live_names - requested_names):
        raise ForbiddenError(Message("suite-jobs.live-tools-forbidden", tools=names))


def _build_error(suite: Suite, key_path: KeyPath, message: Message) -> ForbiddenError:
    error = suite.source.build_error(key_path, message)
    return ForbiddenError(error.message, error.remedy)
