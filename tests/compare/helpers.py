from agent_lab_sidecar.compare.comparison import build_comparison
from agent_lab_sidecar.records.settings import CompareSettings
from tests.support.builders import build_call, build_run

DEFAULT_SETTINGS = CompareSettings()


def build_bash_call(command, result="", outcome="ok", **fields):
    return build_call("bash", {"command": command}, result, outcome, **fields)


def build_read_call(path, result="", **fields):
    return build_call("read", {"file_path": path}, result, **fields)


def build_write_call(path, content, **fields):
    return build_call("write", {"file_path": path, "content": content}, **fields)


def list_row_statuses(a, b, settings=DEFAULT_SETTINGS):
    """Return the row statuses of `a` and `b`, each of which is a run or a list of calls."""
    a, b = (build_run(*side) if isinstance(side, list) else side for side in (a, b))
    return [row.status for row in build_comparison(a, b, settings).rows]


def get_diff_side(diff, kind):
    """Reconstruct the text of one side of `diff`. `kind` is "removed" for A and "added" for B."""
    lines = [line for section in diff.sections for line in section.lines if line.kind in ("same", kind)]
    return "\n".join("".join(line.parts) for line in lines)


def list_changed_parts(diff):
    return [(line.kind, line.parts) for section in diff.sections for line in section.lines if line.kind != "same"]
