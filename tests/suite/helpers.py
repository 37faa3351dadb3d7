import json
import os
import stat
import subprocess
from contextlib import suppress

import psutil

from agent_lab_sidecar.records.files import RunFiles
from agent_lab_sidecar.records.run import Reply
from agent_lab_sidecar.snapshots.store import SnapshotStore
from tests.support import builders
from tests.support.dsh_environment import BROKEN_PROJECT, FIX_PROMPT, fixing_script, respond_with_bash, script_responses

FLASH = {"provider": "deepseek-official", "model": "deepseek-flash", "effort": "high"}
PRO = FLASH | {"model": "deepseek-v4-pro"}
FIXED_CHECK = {"type": "file-contains", "path": "calc.py", "text": "a + b"}
TASK = {"prompt": FIX_PROMPT, "workspace": "project", "checks": [FIXED_CHECK]}


def run_git(directory, *arguments):
    argv = ["git", "-C", directory, "-c", "user.name=Test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout.strip()


def commit_all(directory):
    run_git(directory, "init", "-q")
    run_git(directory, "add", "-A")
    run_git(directory, "commit", "-qm", "Work")
    return run_git(directory, "rev-parse", "HEAD")


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def write_suite(directory, **content):
    write_files(directory / "project", BROKEN_PROJECT)
    content = {"repeats": 1, "variants": {"current": FLASH}, "tasks": {"fix-add": TASK}} | content
    return write_files(directory, {"suite.yml": json.dumps(content, indent=1)}) / "suite.yml"


def read_tree(directory):
    """Return the content and mode of each file, and the target of each symlink, outside .git."""
    entries = {}
    for path in directory.rglob("*"):
        name = path.relative_to(directory)
        if ".git" not in name.parts:
            is_regular = path.is_file() and not path.is_symlink()
            link = os.readlink(path) if path.is_symlink() else None
            entries[name.as_posix()] = (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) if is_regular else link
    return entries


def store_project_run(store, project, *trace, **fields):
    """Store a run whose start snapshot is the current content of `project`."""
    replies = (Reply(turn=1, calls=tuple(call.call_id for call in trace)), Reply(turn=1, text="Done."))
    files = RunFiles(SnapshotStore(store).create(project))
    run = builders.build_run(*trace, **{"cwd": str(project), "files": files, "replies": replies} | fields)
    store.write_run(run)
    return run


count_lines_script = script_responses(
    respond_with_bash("wc -l < colours.txt"),
    "It has 3 lines.",
    ("write", {"file_path": "count.txt", "content": "3\n"}),
    "Done.",
)


def script_example_agent(request):
    return (fixing_script if any("calc.py" in text for text in request.user_texts[:1]) else count_lines_script)(request)


def list_processes(dsh_environment):
    """Return the DSH host processes whose DSH_HOME is inside `dsh_environment`."""
    hosts = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_host = "--profile" in process.cmdline()
            if is_host and str(dsh_environment.directory) in process.environ().get("DSH_HOME", ""):
                hosts.append(process)
    return hosts


def start_suite_process(dsh_environment, *args, **env):
    argv = [*dsh_environment.command, "run", *map(str, args), "--json"]
    return subprocess.Popen(
        argv, env=dsh_environment.env | env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def list_outcomes(report):
    return sorted((trial["task"], trial["variant"], trial["repeat"], trial["outcome"]) for trial in report["trials"])
