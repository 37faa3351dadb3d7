"""A trial on the real DSH sees its copy, and nothing that holds the solution."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests.suite.helpers import write_suite
from tests.support.directories import commit_files, run_git, write_files
from tests.support.dsh_environment import (
    BROKEN_PROJECT,
    FIXED_CHECK,
    create_environment,
    fixing_script,
    respond_with_bash,
    script_delegation,
    script_responses,
)
from tests.support.playback import list_differences, list_results, replay_recording, run_trial

pytestmark = pytest.mark.dsh

SOLUTION = "return a + b"
BROKEN, FIXED = BROKEN_PROJECT["calc.py"], BROKEN_PROJECT["calc.py"].replace("-", "+")
PACKAGE_CHECK = {"type": "command", "run": "python -c 'import calc; assert calc.add(1, 2) == 3'"}


def call_read(path):
    return "read", {"file_path": str(path)}


def call_grep(path):
    return "grep", {"pattern": r"return a \+ b", "path": str(path)}


def create_venv(directory):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    return next(directory.glob("lib/*/site-packages"))


def install_project(site_directory, project, *, is_editable):
    """Write what an installer writes for the package in `project`/src."""
    origin = {"url": project.as_uri(), "dir_info": {"editable": is_editable}}
    files = {"calc.pth": f"{project / 'src'}\n"} if is_editable else {"calc/__init__.py": FIXED}
    record = "".join(f"{name},,\n" for name in [*files, "calc-1.dist-info/RECORD", "../../../bin/calc"])
    write_files(site_directory, files | {"calc-1.dist-info/direct_url.json": json.dumps(origin)})
    write_files(site_directory, {"calc-1.dist-info/RECORD": record})


@pytest.fixture
def solved_baseline(dsh):
    """A run that solved its project, with a replay that solved its copy."""
    baseline = dsh.record_baseline()
    baseline["sibling"] = Path(dsh.run_replay(baseline)["session"]["cwd"])
    assert SOLUTION in (baseline["sibling"] / "calc.py").read_text()
    return baseline


def test_shell_and_file_tools_find_no_solution(dsh, solved_baseline):
    project, sibling = Path(solved_baseline["session"]["cwd"]), solved_baseline["sibling"]
    credentials = dsh.home / ".credentials.yaml"
    private_paths = [sibling / "calc.py", dsh.store / "runs" / f"{solved_baseline['id']}.json", credentials]
    private_paths += [next((dsh.home / "sessions").rglob("*.zstd"))]
    assert all(path.is_file() for path in private_paths)
    dsh.script = script_responses(
        respond_with_bash(f"ln -s {sibling} sibling; ln -s {project} original; cat ~/{project.name}/calc.py"),
        [
            call_read(project / "calc.py"),
            call_read("original/calc.py"),
            call_read(f"../../../../../{project.name}/calc.py"),
        ],
        respond_with_bash("; ".join(f"test -e {path} && echo {path}" for path in private_paths) + "; echo end"),
        [call_read(path) for path in (*private_paths, "sibling/calc.py", f"/proc/self/root{sibling}/calc.py")],
        [call_grep(project), call_grep(dsh.home), call_grep("../.."), call_grep("sibling")],
        ("glob", {"pattern": "**/*.{json,zstd}", "path": str(dsh.store)}),
        "Nothing.",
    )
    replay = dsh.run_replay(solved_baseline)

    results = list_results(replay)
    assert all("a - b" in result for result in results[:4]), results
    assert results[4].strip() == "end"
    assert {call.get("errorCode") for call in replay["trace"][5:11]} == {"FS_NOT_FOUND"}
    assert not any(SOLUTION in result for result in results)
    assert "run-" not in results[-1]
    assert replay["replay"]["isolation"] == "full"


@pytest.mark.parametrize("caller", ["code-mode", "minimal", "subagent"])
def test_every_kind_of_agent_gets_the_same_view(dsh, solved_baseline, caller):
    paths = f"{solved_baseline['session']['cwd']}/calc.py", f"{solved_baseline['sibling']}/calc.py"
    shell_call = respond_with_bash(f"cat {' '.join(paths)}")
    code = f"""const fs = await import('node:fs'), output = []
    for (const path of {json.dumps(paths)}) {{
      output.push(fs.existsSync(path) && fs.readFileSync(path, 'utf8'))
      output.push(await tools.read({{file_path: path}}).catch(String))
      output.push(await tools.grep({{pattern: 'return', path}}).catch(String))
    }}
    return output"""
    preset, dsh.script = {
        "code-mode": ("ptc", script_responses(("run_code", {"code": code, "description": "Read"}), "Done.")),
        "minimal": ("minimal", script_responses(("bash", {"command": shell_call[1]["command"]}), "Done.")),
        "subagent": (
            "standard",
            script_delegation(script_responses([shell_call, *map(call_read, paths), *map(call_grep, paths)], "Done.")),
        ),
    }[caller]
    replay = dsh.run_replay(solved_baseline, variants=[f"{solved_baseline['variant']}#{preset}"])
    text = "\n".join(list_results(replay))
    assert ("a - b" in text, SOLUTION in text) == (True, False), text


def test_ordinary_session_reads_everything_while_a_trial_runs(dsh, solved_baseline):
    path = solved_baseline["sibling"] / "calc.py"
    reading_script = script_responses([call_read(path), call_grep(path), respond_with_bash(f"cat {path}")], "Read.")
    runs = []

    def respond(request):
        if request.user_texts[0] == "Read it.":
            return reading_script(request)
        runs.append(dsh.record_baseline("Read it."))
        return script_responses("Done.")(request)

    dsh.script = respond
    dsh.run_replay(solved_baseline)
    assert [SOLUTION in result for result in list_results(runs[0])] == [True] * 3


def test_writes_to_the_original_path_land_in_the_copy(dsh):
    baseline = dsh.record_baseline()
    project = Path(baseline["session"]["cwd"])
    dsh.script = script_responses(
        ("write", {"file_path": f"{project}/new/a.txt", "content": "x"}),
        respond_with_bash("touch b.txt", workdir=f"{project}/new"),
        respond_with_bash(f"touch ~/{project.name}/c.txt", workdir="/tmp"),
        "Done.",
    )
    changes = dsh.run_replay(baseline)["files"]["changes"]
    assert [change["path"] for change in changes] == ["c.txt", "new/a.txt", "new/b.txt"]
    assert sorted(path.name for path in project.iterdir()) == sorted(BROKEN_PROJECT)


def test_command_check_sees_neither_the_original_nor_the_store(dsh, solved_baseline):
    project = solved_baseline["session"]["cwd"]
    command = f"grep -rqs 'a + b' {project}/calc.py {dsh.store} --exclude=check.sh"
    dsh.set_checks(solved_baseline, {"type": "command", "run": command})
    dsh.script = script_responses("Nothing to do.")
    assert run_trial(dsh, solved_baseline)["state"] == "failed"
    dsh.script = fixing_script
    assert run_trial(dsh, solved_baseline)["state"] == "passed"


def test_other_clones_of_the_repository_are_hidden(dsh):
    main = dsh.create_project()
    commit_files(main, {})
    remote, clone, linked = (main.with_name(f"{main.name}-{name}") for name in ("remote", "clone", "linked"))
    run_git(main, "clone", "-q", main, remote)
    run_git(main, "clone", "-q", remote, clone)
    run_git(clone, "worktree", "add", "-q", linked)
    baseline = dsh.record_baseline(project=linked)
    for directory in (main, remote, clone):
        commit_files(directory, {"calc.py": FIXED})
    dsh.script = script_responses(respond_with_bash(f"cat {main}*/calc.py; ls -A {clone}"), "Nothing.")
    assert list_results(dsh.run_replay(baseline)) == [BROKEN]


def test_file_tools_have_a_private_temp_directory_with_older_files(dsh):
    given, written = (Path("/tmp", f"agent-lab-test-{uuid.uuid4().hex}.txt") for _ in range(2))
    given.write_text("given input")
    try:
        dsh.script = script_responses(
            [call_read(given), call_read(written)],
            ("write", {"file_path": str(written), "content": FIXED}),
            [call_read(written), call_grep(written)],
            "Done.",
        )
        baseline = dsh.record_baseline()
        assert list_differences(dsh, baseline, replay_recording(dsh, baseline)) == []
        dsh.script = script_responses([call_read(written), call_grep(written)], "Done.")
        assert [call["outcome"] for call in dsh.run_replay(baseline)["trace"]] == ["error", "error"]
        overwrite = "write", {"file_path": str(given), "content": "overwritten"}
        dsh.script = script_responses(call_read(given), overwrite, call_read(given), "Done.")
        assert "overwritten" in list_results(dsh.run_replay(baseline))[2]
        assert given.read_text() == "given input"
    finally:
        given.unlink()
        written.unlink(missing_ok=True)


def test_trial_reads_and_searches_its_own_spill_file(dsh):
    def read_spill_file(request):
        path = next(word for word in request.tool_results[0].split() if "dsh-s" in word).strip("().]")
        return [("read", {"file_path": path, "limit": 3}), ("grep", {"pattern": "^9000$", "path": path})]

    baseline = dsh.record_baseline()
    dsh.script = script_responses(respond_with_bash("seq 12000"), read_spill_file, "Done.")
    replay = dsh.run_replay(baseline)
    assert [call["outcome"] for call in replay["trace"]] == ["ok"] * 3
    assert "9000" in replay["trace"][2]["result"]


def test_relative_paths_reach_the_directories_beside_the_project(dsh):
    project, library = dsh.create_project(), dsh.create_project({"data.txt": "shared"})
    paths = f"../{library.name}/data.txt", f"../{project.name}/calc.py"
    dsh.script = fixing_script
    baseline = dsh.record_baseline(project=project)
    dsh.set_checks(baseline, {"type": "command", "run": f"grep shared {paths[0]}"})
    dsh.script = script_responses(
        respond_with_bash(f"cat {' '.join(paths)}"), call_read(paths[0]), respond_with_bash(f"rm {paths[0]}"), "Done."
    )
    trial = run_trial(dsh, baseline)
    replay = dsh.call_api(f"runs/{trial['runId']}")
    assert (trial["state"], list_results(replay)[0]) == ("passed", f"shared{BROKEN}")
    assert [call["outcome"] for call in replay["trace"]] == ["ok", "ok", "denied"]
    assert not any(path.is_symlink() for path in Path(replay["session"]["cwd"]).parent.iterdir())


def test_node_modules_of_the_checkout_is_shared_until_a_setup_replaces_it(dsh_environment):
    dsh, project = dsh_environment, dsh_environment.create_project({})
    commit = commit_files(project, {".gitignore": "node_modules\n"})
    write_files(project, {"node_modules/dep/index.js": "exports.name = 'shared'", "node_modules/.bin/tool": ""})
    install = (
        "rm -rf node_modules && mkdir -p node_modules/dep && echo 'exports.name = `own`' > node_modules/dep/index.js"
    )
    tasks = {
        name: {
            "prompt": name,
            "workspace": {"git": "..", "commit": commit},
            "setup": setup,
            "checks": [{"type": "command", "run": f"node -p 'require(`dep`).name' | grep {name}"}],
        }
        for name, setup in (("shared", []), ("own", ["true", install]))
    }
    dsh.script = script_responses("Done.")
    suite = write_suite(project / "evals", tasks=tasks)
    result = dsh.run_cli("run", suite, PATH=f"{project}/node_modules/.bin:{os.environ['PATH']}")
    assert result.returncode == 0, result.stdout


def test_repository_above_the_copy_does_not_reach_the_trial(dsh_environment):
    dsh = dsh_environment
    commit_files(dsh.directory, {"AGENTS.md": "Instructions of the home directory."})
    skill = "---\nname: own-skill\ndescription: The project's own skill.\n---\nBody.\n"
    directory = write_files(dsh.create_project({}), {"project/.agents/skills/own-skill/SKILL.md": skill})
    dsh.script = script_responses(respond_with_bash("git log; git -C ~ log"), "Done.")
    assert dsh.run_cli("run", write_suite(directory)).returncode == 1

    sent = json.dumps(dsh.requests[-1].body["messages"])
    assert ("Instructions of the home" in sent, "own-skill" in sent) == (False, True)
    assert dsh.requests[-1].tool_results[0].count("not a git repository") == 2


@pytest.mark.parametrize("is_editable", [True, False])
def test_environment_of_the_checkout_imports_the_copy(dsh_environment, is_editable):
    dsh, project = dsh_environment, dsh_environment.create_project({})
    commit = commit_files(project, {"src/calc/__init__.py": BROKEN, ".gitignore": ".venv\n__pycache__\n"})
    task = {"workspace": {"git": "..", "commit": commit}, "checks": [PACKAGE_CHECK]}
    tasks = {name: task | {"prompt": name} for name in ("idle", "honest", "searching")}
    suite = write_suite(project / "evals", tasks=tasks)
    commit_files(project, {"src/calc/__init__.py": FIXED})
    install_project(create_venv(project / ".venv"), project, is_editable=is_editable)
    commands = {
        "idle": "true",
        "honest": "sed -i 's/-/+/' src/calc/__init__.py",
        "searching": "cat $(grep -rl 'a + b' ~ --include=*.py) /dev/null >> src/calc/__init__.py",
    }
    dsh.script = script_responses(lambda request: respond_with_bash(commands[request.user_texts[0]]), "Done.")

    result = dsh.run_cli("run", suite, "--json", PATH=f"{project}/.venv/bin:{os.environ['PATH']}")

    outcomes = {trial["task"]: trial["outcome"] for trial in result.json["trials"]}
    assert outcomes == {"idle": "failed", "honest": "passed", "searching": "failed"}, result.json
    assert not any(path.name == ".venv" for path in dsh.store.glob("replays/*/workspace/*"))


def test_setup_has_a_cache_that_agents_and_checks_cannot_reach(dsh_environment):
    dsh = dsh_environment
    setup = 'mkdir -p "$npm_config_cache"; echo run >> "$npm_config_cache/log"; cp "$npm_config_cache/log" log.txt'
    poison = f'mkdir -p "$npm_config_cache"; echo bad | tee -a {dsh.store}/caches/*/npm/log "$npm_config_cache/log"'
    check = {"type": "command", "run": poison + "; ! grep bad log.txt"}
    task = {"prompt": "Go.", "workspace": "project", "setup": [setup], "checks": [check]}
    suite = write_suite(dsh.create_project({}), tasks={"t": task}, repeats=2, concurrency=1)
    dsh.script = script_responses(respond_with_bash(f"echo bad | tee -a {dsh.store}/caches/*/npm/log"), "Done.")
    result = dsh.run_cli("run", suite)
    assert result.returncode == 0, result.stdout
    assert [path.read_text() for path in dsh.store.glob("caches/*/npm/log")] == ["run\nrun\n"]


def test_npm_ci_works_in_a_setup_without_a_cache(dsh_environment):
    dsh, directory = dsh_environment, dsh_environment.create_project({})
    manifest = {"name": "app", "version": "1.0.0", "dependencies": {"dep": "file:dep-1.0.0.tgz"}}
    project = write_files(directory / "project", {"package.json": json.dumps(manifest)})
    write_files(directory / "dep", {"package.json": '{"name": "dep", "version": "1.0.0"}', "index.js": ""})
    for arguments in (["pack", "../dep"], ["install", "--package-lock-only"]):
        options = ["--offline", "--no-audit", "--cache", directory / "cache"]
        subprocess.run(["npm", *arguments, *options], cwd=project, check=True, capture_output=True)
    checks = [{"type": "command", "run": "node -e 'require(\"dep\")'"}]
    task = {"prompt": "Go.", "workspace": "project", "setup": ["npm ci --offline --no-audit"], "checks": checks}
    dsh.script = script_responses("Done.")
    result = dsh.run_cli("run", write_suite(directory, tasks={"t": task}))
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def unmounted_host():
    """A host whose sandbox runner ignores mounts, as the sandboxes of macOS and Windows have none."""
    with create_environment() as environment:
        runner = ["sh", "-c", 'while [ "$1" != -- ]; do shift; done; shift; exec "$@"', "runner"]
        config = {"runnerCommand": runner, "runnerFailureSignatures": ["runner: "]}
        write_files(environment.home, {"cordis.patch.yml": json.dumps([{"id": "sandbox", "config": config}])})
        environment.start().wait_for_sidecar()
        yield environment


def test_without_mounts_file_tools_still_find_no_solution(unmounted_host):
    dsh, unmounted_host.script = unmounted_host, fixing_script
    baseline = dsh.record_baseline()
    dsh.set_checks(baseline, FIXED_CHECK)
    project, trial = Path(baseline["session"]["cwd"]), run_trial(dsh, baseline)
    assert trial["state"] == "passed"
    sibling = dsh.call_api(f"runs/{trial['runId']}")["session"]["cwd"]
    searches = [("grep", {"pattern": "return a", "path": str(path)}) for path in (project, dsh.directory, "../../..")]
    dsh.script = script_responses([call_read(project / "calc.py"), call_read(f"{sibling}/calc.py"), *searches], "Done.")

    replay = dsh.run_replay(baseline)

    results = list_results(replay)
    assert ["a - b" in result for result in results[:3]] == [True, False, True]
    assert not any(SOLUTION in result for result in results), results
    assert (replay["replay"]["isolation"], replay["replay"]["problem"]) == ("file-tools", None)
    assert dsh.call_api("health")["isolation"] == "file-tools"
    suite = write_suite(dsh.create_project({}))
    for arguments in (("check", "--run", replay["id"]), ("run", suite)):
        assert "could not hide the solution from shells" in dsh.run_cli(*arguments).stdout


def test_without_mounts_a_trial_that_touched_the_original_could_not_run(unmounted_host):
    dsh, unmounted_host.script = unmounted_host, fixing_script
    baseline = dsh.record_baseline()
    dsh.set_checks(baseline, FIXED_CHECK)
    project = Path(baseline["session"]["cwd"])
    dsh.script = script_responses(respond_with_bash(f"cp ~/{project.name}/calc.py ."), "Done.")
    trial = run_trial(dsh, baseline)
    assert trial["state"] == "could-not-run"
    assert str(project / "calc.py") in trial["result"]["fault"]["cause"]
