"""Writes fixtures/v0.5 with Agent Lab 0.5.0 (commit b922113), the real DSH and the scripted model.

The fixtures contain absolute paths, so everything runs under /home/user, which must be empty and writable:

    git clone REPOSITORY /home/user/agent-lab && cd /home/user/agent-lab && git checkout b922113
    uv sync --frozen --all-extras --python 3.14
    PYTHONPATH=. .venv/bin/python REPOSITORY/tests/released/generate_v05.py OUTPUT_DIRECTORY

Ids and timestamps differ on each execution. Never regenerate the fixtures to make a test pass: users have such files.
"""

import json
import os
import re
import shutil
import sqlite3
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path

import psutil
from tests.real_dsh import BROKEN, FIX, FIXED, FLASH, PRO, bash, fixing, steps
from tests.real_dsh import World as Environment
from tests.real_dsh import until as wait_until

from tests import real_dsh
from tests.suite import helpers as suite_helpers

HOME = Path("/home/user")
PASSWORD = "sunshine2019"
DOTENV = "SMTP_PASSWORD=maple-otter-42\nADMIN_PASSWORD=Tr0ub4dor3xyz\nLOG_LEVEL=debug\n"
TOKEN = "ghp" + "_" + "Zq7Lm2Xc9Vb4Nk8Rt5Yw1Hs6Jd3Fg0Pa2Ue4"
PROMPTS = {
    "fix": [FIX],
    "subagent": ["Delegate the fix of add() to a subagent."],
    "git": ["Fix add() and show the repository status."],
    "two-turns": ["How many lines does colours.txt have?", "Write that number to count.txt."],
    "shared-directory": ["Wait while another session edits calc.py."],
    "concurrent-writer": ["Replace the minus sign in calc.py."],
    "password": [f"Write the database password {PASSWORD} to login.txt."],
    "dotenv": ["Show the settings in .env."],
}
COMMAND_CHECK = {"type": "command", "run": "sh check.sh", "protect": ["check.sh"]}
FIX_COMMAND = "sed -i 's/a - b/a + b/' calc.py"
CHILD_PROMPT = "Child: fix calc.py."
SCRIPTS = {
    "git": steps(bash(FIX_COMMAND), bash("git status --short"), "Fixed add()."),
    "two-turns": suite_helpers.counting,
    "concurrent-writer": steps(bash(FIX_COMMAND), "Replaced."),
    "password": steps(bash(f"echo {PASSWORD} > login.txt"), "Written."),
    "dotenv": steps(bash("cat .env"), "The file has three settings."),
}


def respond_to_request(request):
    if CHILD_PROMPT in request.user_texts[0]:
        return steps(bash(f"sleep 1; {FIX_COMMAND}"), "Fixed.")(request)
    for name, script in SCRIPTS.items():
        if PROMPTS[name][0] in request.user_texts:
            return script(request)
    return real_dsh.only_flash_fixes(request)


def list_checks(reference_run_id):
    """Return one check of each type but `no-tool`. The `fix` run passes all of them."""
    return [
        COMMAND_CHECK,
        FIXED | {"hard": True},
        {"type": "changed-files", "allow": ["calc.py"]},
        {"type": "file-exists", "path": "check.sh"},
        {"type": "file-not-exists", "path": "calc.py.orig"},
        {"type": "final-contains", "text": "Fixed"},
        {"type": "final-regex", "pattern": "(?i)check passes"},
        {"type": "max-duration", "seconds": 600},
        {"type": "max-failures", "max": 0},
        {"type": "max-tool-calls", "max": 3},
        {"type": "max-total-tokens", "max": 5000, "includeCache": True},
        {"type": "min-similarity", "run": reference_run_id, "min": 75},
        {"type": "tool-args-contains", "name": "edit", "text": "a + b", "key": "new_string"},
        {"type": "tool-called", "name": "edit", "min": 1, "max": 2},
        {"type": "tool-not-called", "name": "web_fetch"},
        {"type": "tool-order", "names": ["read", "edit", "bash"]},
        {"type": "turn-completed"},
    ]


def run_cli(environment, *args):
    result = environment.cli(*args, "--json")
    assert result.json, result.stderr
    assert "error" not in result.json, result.json
    return result.json


def select_keys(mapping, *keys):
    return {key: mapping[key] for key in keys}


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def create_project(name, files=BROKEN):
    return suite_helpers.write(HOME / "fixture-projects" / name, files)


def record_when_idle(environment, session_id):
    environment.drive("await state[args.id].agent.whenIdle()", id=session_id)
    return environment.record(session_id)


def record_sessions(environment):
    repository = create_project("git", BROKEN | {".gitignore": "*.log\n", ".gitattributes": "*.txt -text\n"})
    suite_helpers.write(repository, {"windows.txt": "CRLF\r\n", "run.sh": "#!/bin/sh\nsh check.sh\n"})
    (repository / "run.sh").chmod(0o755)
    (repository / "latest.txt").symlink_to("windows.txt")
    (repository / "logs").mkdir()
    suite_helpers.commit_all(repository)
    projects = {
        "fix": create_project("fix"),
        "git": repository,
        "two-turns": create_project("two-turns", {"colours.txt": "red\ngreen\nblue\n"}),
        "password": create_project("password"),
        "dotenv": create_project("dotenv", BROKEN | {".env": DOTENV}),
    }
    runs = {name: environment.baseline(*PROMPTS[name], project=project) for name, project in projects.items()}

    notified = threading.Event()
    delegation = ("subagent", {"description": "Fix", "prompt": CHILD_PROMPT})
    SCRIPTS["subagent"] = steps(delegation, "Delegated.", lambda _: notified.set() or "Done.")
    session_id = environment.session(create_project("subagent"), *PROMPTS["subagent"])
    assert notified.wait(60)
    runs["subagent"] = record_when_idle(environment, session_id)

    project, started, released = create_project("shared"), threading.Event(), threading.Event()
    SCRIPTS["shared-directory"] = steps(lambda _: (started.set(), released.wait(60)) and "Nothing to do.")
    session_id = environment.session(project, *PROMPTS["shared-directory"], wait=False)
    assert started.wait(60)
    runs["concurrent-writer"] = environment.baseline(*PROMPTS["concurrent-writer"], project=project)
    released.set()
    runs["shared-directory"] = record_when_idle(environment, session_id)
    assert "Another session" in runs["shared-directory"]["files"]["problem"]
    return runs


def save_checks(environment, runs):
    checks = {
        "fix": list_checks(runs["fix"]["id"]),
        "subagent": [FIXED, {"type": "tool-called", "name": "bash"}],
        "git": [COMMAND_CHECK, {"type": "changed-files", "allow": ["calc.py"]}],
        "two-turns": [{"type": "file-contains", "path": "count.txt", "text": "3"}],
        "shared-directory": [FIXED, COMMAND_CHECK, {"type": "changed-files", "allow": []}, {"type": "no-tool"}],
        "concurrent-writer": [{"type": "no-tool"}, {"type": "changed-files", "allow": ["check.sh"]}],
        "password": [{"type": "file-exists", "path": "login.txt"}],
    }
    for name, task_checks in checks.items():
        environment.set_checks(runs[name], *task_checks)
    environment.api(f"tasks/{runs['fix']['taskKey']}/name", {"name": "Fix add()"}, "PUT")


def block_second_session(environment):
    """Return an event that is set when a second session calls the model, which then does not respond."""
    session_ids, blocked = set(), threading.Event()

    def respond_to_first_session(request):
        session_ids.add(request.session_id)
        if len(session_ids) > 1:
            blocked.set()
            threading.Event().wait()
        return fixing(request)

    environment.script = respond_to_first_session
    return blocked


def kill_process_tree(process):
    processes = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for method in (psutil.Process.suspend, psutil.Process.kill):
        for member in processes:
            with suppress(psutil.NoSuchProcess):
                method(member)
    process.wait()
    psutil.wait_procs(processes, timeout=2)


def interrupt_replay_job(environment, run):
    blocked = block_second_session(environment)
    job_id = environment.start_job(run, repeats=3, concurrency=1)
    assert blocked.wait(60)
    wait_until(lambda: environment.api(f"jobs/{job_id}")["trials"][1]["state"] == "running")
    kill_process_tree(environment.process)
    return job_id


def interrupt_suite_job(environment, run, output_directory):
    directory = HOME / "interrupted-suite"
    task = {
        "prompt": f"{FIX} The deploy token is @TOKEN@.",
        "workspace": "project",
        "setup": ["touch prepared"],
        "checks": [check for check in list_checks(run["id"]) if check["type"] != "min-similarity"],
    }
    variants = {"current": suite_helpers.FLASH | {"systemPrompt": "Be brief."}}
    suite = suite_helpers.write_suite(
        directory, name="released/interrupted", repeats=2, variants=variants, tasks={"deploy": task}
    )
    shutil.copytree(directory, output_directory / directory.name)
    suite.write_text(suite.read_text().replace("@TOKEN@", TOKEN))
    blocked = block_second_session(environment)
    process = suite_helpers.start_run(environment, suite, "--concurrency", 1)
    assert blocked.wait(90)
    job_id = run_cli(environment, "jobs")["jobs"][0]["id"]
    kill_process_tree(process)
    return job_id


def run_promoted_suite(environment, runs, output_directory):
    suite = HOME / "promoted-suite" / "suite.yml"
    for name in ("fix", "git", "two-turns"):
        run_cli(environment, "promote", runs[name]["id"], "--suite", suite, "--name", name)
    shutil.copytree(suite.parent, output_directory / suite.parent.name, symlinks=True)
    report = run_cli(environment, "run", suite, "--repeats", 1, "--out", HOME / "suite-output")
    assert report["verdict"] == "passed", report
    shutil.copytree(HOME / "suite-output", output_directory / "suite-output")
    return report


def describe_runs(environment):
    descriptions = {}
    for run in run_cli(environment, "list")["runs"]:
        report = run_cli(environment, "check", "--run", run["id"])
        verdict = {
            "status": report["status"],
            "results": [select_keys(result, "type", "status") for result in report["results"]],
        }
        descriptions[run["id"]] = select_keys(run, "taskKey", "variant") | {"verdict": verdict}
    return descriptions


def describe_matrix(environment):
    return {
        task["key"]: select_keys(task, "name", "checks")
        | {"cells": {key: select_keys(cell, "total", "passed", "couldNotRun") for key, cell in task["cells"].items()}}
        for task in run_cli(environment, "matrix")["tasks"]
    }


def describe_comparison(environment, baseline_id, candidate_id):
    comparison = run_cli(environment, "compare", baseline_id, candidate_id)
    return select_keys(comparison, "counts", "firstDivergence", "files") | {
        "a": {"id": baseline_id},
        "b": {"id": candidate_id},
        "rows": [select_keys(row, "name", "status") for row in comparison["rows"]],
    }


def describe_job(environment, job_id):
    job = run_cli(environment, "jobs", job_id)
    trials = [select_keys(trial, "number", "state", "runId", "taskKey", "variant") for trial in job["trials"]]
    return select_keys(job, "id", "kind", "state", "spentTokens") | {"trials": trials}


def describe_commands(environment):
    """Return the options of each command, as `--help` lists them."""
    names = re.findall(r"^  (\w+) ", environment.cli("--help").stdout.partition("Commands:")[2], re.MULTILINE)
    sections = {name: environment.cli(name, "--help").stdout.partition("Options:")[2] for name in names}
    return {name: re.findall(r"(?:^  |(?<=^  -\w), )(-[\w-]+)", text, re.MULTILINE) for name, text in sections.items()}


def copy_store(environment, destination):
    for path in (environment.store / "jobs" / "jobs.db", environment.store / "index.sqlite"):
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    ignore = shutil.ignore_patterns("replays", "tokens", "sidecar.json", "lock", "*.lock", "*-wal", "*-shm")
    shutil.copytree(environment.store, destination, ignore=ignore)


def copy_installed_profile(environment, destination):
    """Return the target of the bundle's symbolic link, which is not copied."""
    dsh_home = HOME / "installed" / ".dsh"
    assert environment.cli("install", DSH_HOME=str(dsh_home)).returncode == 0
    profile = dsh_home / "profiles" / "web"
    shutil.copytree(profile, destination, ignore=shutil.ignore_patterns("node_modules"))
    return os.readlink(profile / "node_modules" / "agent-lab")


def write_fixtures(environment, output_directory):
    environment.start().wait_for_sidecar()
    runs = record_sessions(environment)
    save_checks(environment, runs)
    ignore = shutil.ignore_patterns("*.lock")
    shutil.copytree(environment.home / "sessions", output_directory / "sessions", ignore=ignore)
    write_json(output_directory / "openapi.json", environment.api("openapi.json"))

    run_ids = {name: run["id"] for name, run in runs.items()}
    finished_job = environment.wait_for(environment.start_job(runs["fix"], variants=[FLASH, PRO]))
    run_ids["live-passed"], run_ids["live-failed"] = (trial["runId"] for trial in finished_job["trials"])
    run_ids["recorded-model"] = environment.replay(runs["fix"], recordedModel=True)["id"]
    suite_report = run_promoted_suite(environment, runs, output_directory)
    job_ids = {
        "finished-replay": finished_job["id"],
        "finished-suite": suite_report["job"],
        "interrupted-replay": interrupt_replay_job(environment, runs["fix"]),
        "interrupted-suite": interrupt_suite_job(environment, runs["fix"], output_directory),
    }
    expected = {
        "runIds": run_ids,
        "sessionIds": {name: run["session"]["id"] for name, run in runs.items()},
        "runs": describe_runs(environment),
        "matrix": describe_matrix(environment),
        "comparisons": [
            describe_comparison(environment, run_ids["fix"], run_ids[name])
            for name in ("live-passed", "live-failed", "recorded-model", "git")
        ],
        "jobs": {name: describe_job(environment, job_id) for name, job_id in job_ids.items()},
        "promotedSuite": select_keys(suite_report, "taskKeys", "variantKeys"),
        "commands": describe_commands(environment),
        "profileLinkTarget": copy_installed_profile(environment, output_directory / "profile"),
    }
    write_json(output_directory / "expected.json", expected)
    copy_store(environment, output_directory / "store")


def main():
    output_directory = Path(sys.argv[1]).resolve()
    output_directory.mkdir(parents=True)
    with real_dsh.scripted_model(lambda request: environment.answer(request)) as model_url:
        environment = Environment(HOME, model_url)
        environment.script = respond_to_request
        inherited = {name: value for name, value in environment.env.items() if name.startswith(("DSH_", "DEEPSEEK_"))}
        environment.env = inherited | {"HOME": str(HOME), "PATH": "/usr/bin:/bin", "DB_PASSWORD": PASSWORD}
        try:
            write_fixtures(environment, output_directory)
        finally:
            environment.stop()


if __name__ == "__main__":
    main()
