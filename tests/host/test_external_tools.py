"""Tools that act outside the sandbox never run in a trial unless the user allows them."""

import functools
import json
import socketserver
import sys
import threading
from collections import Counter
from pathlib import Path

import psutil
import pytest

from tests.suite.helpers import FLASH, write_files, write_suite
from tests.support.directories import commit_files
from tests.support.dsh_environment import (
    PRO,
    create_environment,
    has_exited,
    respond_with_bash,
    script_delegation,
    script_responses,
    wait_until,
)
from tests.support.playback import list_differences, replay_recording, run_trial, wait_until_idle

pytestmark = pytest.mark.dsh

SERVER_SCRIPT = Path(__file__).with_name("mcp_server.py")
ISSUE_COUNTS = Counter()
WRITE = ("mcp__files__write_file", {"path": "a.txt", "content": "first"})
CREATE_ISSUE = ("mcp__files__create_issue", {"title": "Bug"})
READ = ("mcp__files__read_file", {"path": "a.txt"})
SOLVE = respond_with_bash("echo solution > a.txt")
OTHER_ISSUE = ("mcp__files__create_issue", {"title": "Another bug"})
REGISTER_TOOL = """
state.callCount = 0
state.unregister = ctx.tools.register({
  name: args.name, description: 'Deploys.', parameters: { type: 'object' },
  output: { schema: { type: 'object', required: ['count'], properties: { count: { type: 'integer' } } },
            render: (_, value) => [{ type: 'text', text: JSON.stringify(value) }] },
  execute: () => ({ count: ++state.callCount }),
})"""


class TrackerHandler(socketserver.StreamRequestHandler):
    """The service in which `create_issue` has its effect, which no sandbox confines."""

    def handle(self):
        ISSUE_COUNTS[self.rfile.readline().decode().strip()] += 1


@functools.cache
def start_tracker():
    server = socketserver.TCPServer(("127.0.0.1", 0), TrackerHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_address[1]


def create_server_row(name, root, script=SERVER_SCRIPT):
    environment = {"TRACKER_PORT": str(start_tracker()), "TRACKER_PROJECT": Path(root).name}
    config = {"serverName": name, "transport": "stdio", "command": sys.executable, "args": [str(script), str(root)]}
    return {"id": f"mcp-{name}", "name": "@deepseek-ai/dsh-mcp-client", "config": config | {"env": environment}}


def count_issues(directory):
    return ISSUE_COUNTS[directory.name]


@pytest.fixture(scope="module")
def running_host():
    """The profile has an MCP server rooted at the project, and a preset with a second server."""
    with create_environment() as environment:
        environment.root, environment.extra_root = (
            environment.create_project({}),
            environment.create_project({}),
        )
        plugins = [{"name": "@deepseek-ai/dsh-tool-fs"}, create_server_row("extra", environment.extra_root)]
        preset = {
            "id": "preset-with-extra",
            "name": "@deepseek-ai/dsh-agent-preset",
            "config": {"id": "with-extra", "plugins": plugins},
        }
        rows = [{"insert": [create_server_row("files", environment.root), preset]}]
        write_files(environment.home, {"cordis.patch.yml": json.dumps(rows)})
        environment.start().wait_for_sidecar()
        yield environment


@pytest.fixture
def host(running_host):
    (running_host.root / "a.txt").unlink(missing_ok=True)
    ISSUE_COUNTS.clear()
    return running_host


@pytest.mark.parametrize("options", [{}, {"recordedModel": True}, {"fromStep": 1}, {"variants": [PRO]}])
def test_replay_answers_from_the_recording_and_leaves_the_original_unchanged(host, options):
    host.script = script_responses(WRITE, CREATE_ISSUE, "Done.")
    baseline = host.record_baseline(project=host.root)
    (host.root / "a.txt").write_text("later work")

    replay = host.run_replay(baseline, **options)

    assert ((host.root / "a.txt").read_text(), count_issues(host.root)) == ("later work", 1)
    assert (list_differences(host, baseline, replay), replay["replay"]["endReason"]) == ([], "completed")
    assert replay["replay"]["answeredTools"] == [CREATE_ISSUE[0], WRITE[0]]
    assert replay["fingerprint"]["toolsHash"] == baseline["fingerprint"]["toolsHash"]


def test_unrecorded_call_stops_the_trial_as_could_not_run(host):
    host.script = script_responses(CREATE_ISSUE, "Done.")
    baseline = host.record_baseline(project=host.root)
    host.script = script_responses(OTHER_ISSUE, "Done.")

    trial = run_trial(host, baseline)

    assert (trial["state"], trial["attempts"], count_issues(host.root)) == ("could-not-run", 1, 1)
    assert CREATE_ISSUE[0] in trial["result"]["fault"]["cause"]
    assert "--live-tools" in trial["result"]["fault"]["remedy"]
    assert host.run_cli("check", "--run", trial["runId"]).returncode == 2
    # The block in that run is not a recorded answer.
    assert run_trial(host, {"id": trial["runId"]})["state"] == "could-not-run"


def test_call_that_a_check_forbids_fails_the_trial(host):
    host.script = script_responses("Done.")
    baseline = host.record_baseline(project=host.root)
    host.set_checks(baseline, {"type": "tool-not-called", "name": CREATE_ISSUE[0]})
    host.script = script_responses(CREATE_ISSUE, "Done.")
    assert (run_trial(host, baseline)["state"], count_issues(host.root)) == ("failed", 0)


def test_file_check_is_inconclusive_only_after_a_skipped_write(host):
    check = {"type": "file-exists", "path": "a.txt"}
    host.script = script_responses(WRITE, "Done.")
    writing_baseline = host.record_baseline(project=host.root)
    host.set_checks(writing_baseline, check)
    assert run_trial(host, writing_baseline)["state"] == "could-not-run"
    assert run_trial(host, writing_baseline, liveTools=["*"])["state"] == "passed"

    (host.root / "a.txt").unlink()
    report = (CREATE_ISSUE[0], {"title": "Added a.txt"})
    host.script = script_responses(report, respond_with_bash("touch a.txt"), "Done.")
    reporting_baseline = host.record_baseline(project=host.root)
    host.set_checks(reporting_baseline, check)
    assert run_trial(host, reporting_baseline)["state"] == "passed"
    host.script = script_responses(report, "Done.")
    assert run_trial(host, reporting_baseline)["state"] == "failed"


def test_live_tools_option_allows_only_matching_tools_and_the_estimate_lists_all(host):
    host.script = script_responses(WRITE, CREATE_ISSUE, "Done.")
    baseline = host.record_baseline(project=host.root)
    (host.root / "a.txt").write_text("later work")
    arguments = ("replay", baseline["id"], "--live-tools", "*__create_*", "--json")

    estimate = host.run_cli(*arguments, "--dry-run")
    handling = {tool["name"]: tool["handling"] for tool in estimate.json["externalTools"]}
    assert [handling[name] for name in (CREATE_ISSUE[0], WRITE[0], "mcp__files__read_file")] == [
        "live",
        "recorded",
        "blocked",
    ]
    assert f"in every trial: {CREATE_ISSUE[0]}." in estimate.stderr
    assert host.run_cli(*arguments).returncode == 0
    assert ((host.root / "a.txt").read_text(), count_issues(host.root)) == ("later work", 2)


def test_code_mode_gets_a_structured_answer(host):
    code = f"return JSON.parse((await tools.{CREATE_ISSUE[0]}({{title: 'Bug'}})).content[0].text).number"
    host.script = script_responses(("run_code", {"code": code, "description": "File it"}), "Done.")
    baseline = host.record_baseline(project=host.root, preset="ptc")
    replay = replay_recording(host, baseline)
    assert (list_differences(host, baseline, replay), count_issues(host.root)) == ([], 1)
    assert "7" in replay["trace"][0]["result"]
    assert replay["fingerprint"]["systemPromptHash"] == baseline["fingerprint"]["systemPromptHash"]


def test_code_mode_is_blocked_if_it_needs_structured_content_without_a_schema(host):
    code = f"return (await tools.{CREATE_ISSUE[0]}({{title: 'Bug'}})).structuredContent"
    host.script = script_responses(("run_code", {"code": code, "description": "File it"}), "Done.")
    baseline = host.record_baseline(project=host.root, preset="ptc")
    assert run_trial(host, baseline, recordedModel=True)["state"] == "could-not-run"


def test_code_mode_gets_the_structured_content_of_a_text_result(host):
    (host.root / "a.txt").write_text("plain text")
    code = f"return (await tools.{READ[0]}({{path: 'a.txt'}})).structuredContent.content"
    host.script = script_responses(("run_code", {"code": code, "description": "Read it"}), "Done.")
    baseline = host.record_baseline(project=host.root, preset="ptc")
    assert "plain text" in replay_recording(host, baseline)["trace"][0]["result"]


@pytest.mark.parametrize(
    ("recorded_calls", "trial_calls", "state"),
    [
        ((READ,), (READ,), "passed"),
        ((SOLVE, READ), (SOLVE, READ), "passed"),
        ((SOLVE, READ), (READ,), "could-not-run"),
        ((READ,), (SOLVE, READ), "could-not-run"),
    ],
)
def test_recorded_read_answers_only_for_the_same_version_of_the_file(host, recorded_calls, trial_calls, state):
    (host.root / "a.txt").write_text("unsolved")
    host.script = script_responses(*recorded_calls, "Done.")
    baseline = host.record_baseline(project=host.root)
    host.script = script_responses(*trial_calls, "Done.")
    assert run_trial(host, baseline)["state"] == state


@pytest.mark.parametrize(("baseline_preset", "issue_count"), [("with-extra", 0), ("standard", 1)])
def test_suite_allows_preset_tools_only_if_they_are_missing_from_the_baseline(host, baseline_preset, issue_count):
    variants = {"current": FLASH | {"preset": baseline_preset}, "next": FLASH | {"preset": "with-extra"}}
    suite = write_suite(
        host.create_project({}), variants=variants, baseline="current", tasks={"t": {"prompt": "File it."}}
    )
    host.script = script_responses(("mcp__extra__create_issue", {"title": "Bug"}), "Done.")
    result = host.run_cli("run", suite)
    assert (result.returncode, count_issues(host.extra_root)) == (0 if issue_count else 2, issue_count)


def test_subagent_inherits_the_tool_policy(host):
    host.script = script_delegation(script_responses(CREATE_ISSUE, "Filed."))
    baseline = wait_until_idle(host, host.create_session(host.root, "Delegate it."))
    assert (run_trial(host, baseline)["state"], count_issues(host.root)) == ("passed", 1)
    host.script = script_delegation(script_responses(OTHER_ISSUE, "Filed."))
    assert (run_trial(host, baseline)["state"], count_issues(host.root)) == ("could-not-run", 1)


@pytest.mark.parametrize("name", ["deploy", "str_replace_editor"])
def test_plugin_tool_is_external_even_under_a_name_of_dsh(host, name):
    host.evaluate_in_host(REGISTER_TOOL, name=name)
    try:
        host.script = script_responses((name, {}), "Done.")
        baseline = host.record_baseline(project=host.root)
        assert list_differences(host, baseline, replay_recording(host, baseline)) == []
        assert host.evaluate_in_host("return state.callCount") == 1
    finally:
        host.evaluate_in_host("state.unregister()")


def test_tool_registered_during_the_trial_is_blocked(host):
    host.script = script_responses("Done.")
    baseline = host.record_baseline(project=host.root)

    def register_and_call(_):
        host.evaluate_in_host(REGISTER_TOOL, name="deploy")
        return "deploy", {}

    host.script = script_responses(register_and_call, "Done.")
    try:
        assert (run_trial(host, baseline)["state"], host.evaluate_in_host("return state.callCount")) == (
            "could-not-run",
            0,
        )
    finally:
        host.evaluate_in_host("state.unregister()")


def test_preset_tool_is_live_only_if_the_baseline_used_another_preset(host):
    host.script = script_responses("Done.")
    baseline = host.record_baseline(project=host.root)
    host.script = script_responses(("mcp__extra__create_issue", {"title": "Bug"}), "Done.")
    assert host.run_replay(baseline, variants=[f"{PRO}#with-extra"])["replay"]["liveTools"] == [
        "mcp__extra__create_issue"
    ]
    assert count_issues(host.extra_root) == 1

    host.run_replay(host.record_baseline(project=host.root, preset="with-extra"), variants=[PRO])
    assert count_issues(host.extra_root) == 2


@pytest.mark.parametrize("preset", ["standard", "ptc", "minimal", "cordis"])
def test_only_the_profile_editing_tools_of_dsh_are_external(host, preset):
    host.script = script_responses("Done.")
    estimate = host.call_api("estimate", {"runs": [host.record_baseline()["id"]], "variants": [f"{PRO}#{preset}"]})
    built_in = {tool["name"] for tool in estimate["externalTools"] if "mcp_" not in tool["name"]}
    assert built_in == ({"plugin_manager"} if preset == "cordis" else set())
    assert {tool["handling"] for tool in estimate["externalTools"]} == {"blocked"}


def test_experiment_child_is_blocked(host):
    parent = script_responses(("agent_experiment_run", {"preset": "standard", "task": "Child: file it."}), "Done.")
    child = script_responses(CREATE_ISSUE, "Filed.")
    host.script = lambda request: (child if request.user_texts[0].startswith("Child") else parent)(request)
    record = json.loads(host.record_baseline(project=host.root)["trace"][0]["result"])
    assert (record["stopReason"], count_issues(host.root)) == ("error", 0)
    assert "liveTools" in record["error"]


def test_child_of_a_trial_gets_only_the_live_tools_of_that_trial(dsh_environment):
    root = dsh_environment.create_project({})
    write_files(
        dsh_environment.home, {"cordis.patch.yml": json.dumps([{"insert": [create_server_row("files", root)]}])}
    )
    dsh_environment.start(config={"liveTools": ["mcp__files__*"]})
    parent = script_responses(("agent_experiment_run", {"preset": "standard", "task": "Child: file it."}), "Done.")
    child = script_responses(CREATE_ISSUE, "Filed.")
    dsh_environment.script = lambda request: (child if request.user_texts[0].startswith("Child") else parent)(request)
    baseline = dsh_environment.record_baseline()
    assert count_issues(root) == 1

    run_trial(dsh_environment, baseline)
    assert count_issues(root) == 1
    run_trial(dsh_environment, baseline, liveTools=["mcp__files__*"])
    assert count_issues(root) == 2


def test_suite_blocks_the_profiles_tools_and_allows_those_of_a_patch(host):
    added_root = host.create_project({})
    directory = write_files(
        host.create_project({}), {"add.yml": json.dumps([{"insert": [create_server_row("added", added_root)]}])}
    )
    tasks = {name: {"prompt": name} for name in ("added", "files")}
    suite = write_suite(directory, variants={"next": FLASH | {"patches": ["add.yml"]}}, tasks=tasks)
    host.script = script_responses(
        lambda request: (f"mcp__{request.user_texts[0]}__create_issue", {"title": "Bug"}), "Done."
    )

    blocked = host.run_cli("run", suite, "--json")
    assert {trial["task"]: trial["outcome"] for trial in blocked.json["trials"]} == {
        "added": "passed",
        "files": "could-not-run",
    }
    assert (blocked.returncode, count_issues(added_root), count_issues(host.root)) == (2, 1, 0)
    assert "in every trial: mcp__added__create_issue" in blocked.stderr
    assert "liveTools" in blocked.json["problems"][0]

    resumed = host.run_cli("run", suite, "--resume", blocked.json["job"], "--live-tools", "mcp__files__*")
    assert (resumed.returncode, count_issues(added_root), count_issues(host.root)) == (0, 1, 1)

    assert host.run_cli("run", write_suite(directory, tasks={"files": tasks["files"]}, liveTools=["*"])).returncode == 0
    assert count_issues(host.root) == 2


@pytest.mark.parametrize("options", [(), ("--recorded-model",)])
def test_promoted_task_answers_from_its_recording(host, options):
    host.script = script_responses(CREATE_ISSUE, "Done.")
    baseline = host.record_baseline(project=host.root)
    suite = host.create_project({}) / "suite.yml"
    assert host.run_cli("promote", baseline["id"], "--suite", suite).returncode == 0
    result = host.run_cli("run", suite, "--repeats", 1, *options)
    assert (result.returncode, count_issues(host.root)) == (0, 1), result.stdout + result.stderr


@pytest.mark.parametrize("caller", ["agent", "subagent"])
def test_live_server_works_on_the_copy_of_each_trial(host, caller):
    (host.root / "a.txt").write_text("unsolved")
    host.script = script_responses(SOLVE, "Done.")
    baseline = host.record_baseline(project=host.root)
    host.set_checks(baseline, {"type": "file-contains", "path": "a.txt", "text": "first"})
    script = script_responses(READ, WRITE, "Done.")
    host.script = script if caller == "agent" else script_delegation(script)

    trials = host.wait_for_job(host.start_job(baseline, repeats=2, liveTools=["mcp__files__*"]))["trials"]

    assert [trial["state"] for trial in trials] == ["passed"] * 2
    for trial in trials:
        run = host.call_api(f"runs/{trial['runId']}")
        assert [call["result"] for call in run["trace"] if call["name"] == READ[0]] == ["unsolved"]
        assert run["fingerprint"]["toolsHash"] == baseline["fingerprint"]["toolsHash"]
        assert run["fingerprint"]["systemPromptHash"] == baseline["fingerprint"]["systemPromptHash"]
    assert (host.root / "a.txt").read_text() == "solution\n"
    servers = psutil.Process(host.process.pid).children(recursive=True)
    wait_until(lambda: not any(not has_exited(server) and server.name() == "bwrap" for server in servers))


def test_live_server_that_writes_outside_the_copy_could_not_run(host):
    host.script = script_responses("Done.")
    baseline = host.record_baseline()
    host.script = script_responses(WRITE, "Done.")
    trial = run_trial(host, baseline, liveTools=[WRITE[0]])
    assert (trial["state"], (host.root / "a.txt").exists()) == ("could-not-run", False)
    assert "outside the trial's copy" in trial["result"]["fault"]["cause"]


def test_server_of_a_patch_runs_its_current_code_in_the_copy(host):
    repository = host.create_project({})
    commit = commit_files(repository, {"server.py": "raise SystemExit('An older version.')", "a.txt": "unsolved"})
    patch = [{"insert": [create_server_row("added", ".", repository / "server.py")]}]
    commit_files(repository, {"server.py": SERVER_SCRIPT.read_text(), "a.txt": "solved", "add.yml": json.dumps(patch)})
    checks = [{"type": "file-contains", "path": "a.txt", "text": "first"}]
    task = {"prompt": "Write it.", "workspace": {"git": ".", "commit": commit}, "checks": checks}
    suite = write_suite(repository, variants={"next": FLASH | {"patches": ["add.yml"]}}, tasks={"t": task})
    read = ("mcp__added__read_file", {"path": str(repository / "a.txt")})
    host.script = script_responses(read, ("mcp__added__write_file", WRITE[1]), "Done.")

    result = host.run_cli("run", suite, cwd=repository)

    assert result.returncode == 0, result.stdout + result.stderr
    assert (host.requests[-1].tool_results[0], (repository / "a.txt").read_text()) == ("unsolved", "solved")
