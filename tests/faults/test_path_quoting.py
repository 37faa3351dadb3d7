"""Spaces, shell metacharacters and Chinese characters in the paths of DSH's home, the workspace and its files."""

import json
import subprocess

import pytest

from agent_lab_sidecar.common.path_rewriting import build_path_rewriter
from agent_lab_sidecar.trials.shell_quoting import quote_directory
from tests.support.dsh_environment import FLASH, PRO, create_environment, respond_with_bash, script_responses
from tests.support.playback import list_differences, replay_recording

SOURCE_FILE, CHECK_SCRIPT = "源 代码/加 法.py", "检 查.sh"


@pytest.fixture(scope="module")
def running_environment():
    with create_environment("我的 电脑 (旧)") as environment:
        assert environment.run_cli("install").returncode == 0
        environment.start().wait_for_sidecar()
        yield environment


@pytest.fixture(params=["我的 项目", "ascii"])
def project(request, dsh):
    """The path of `ascii` has no space, so its recorded commands have no quotes, although its copy needs them."""
    with create_environment() as ascii_environment:
        directory = (ascii_environment if request.param == "ascii" else dsh).create_project(
            {SOURCE_FILE: "a - b\n", CHECK_SCRIPT: f"grep -q 'a + b' '{SOURCE_FILE}'\n"}
        )
        directory = directory.rename(directory.with_name(f"{request.param}{directory.name}"))
        for args in (["init", "-q"], ["add", "."]):
            subprocess.run(["git", "-C", directory, *args], check=True)
        yield directory


def escape_shell_path(path):
    return "".join(f"\\{character}" if character in " ()" else character for character in str(path))


def test_record_replay_and_check_accept_special_characters_in_paths(dsh, project):
    source_path = f"{project}/{SOURCE_FILE}"
    fixing_script = script_responses(
        ("read", {"file_path": source_path}),
        respond_with_bash(
            f"cd {escape_shell_path(project)} && cat '{source_path}' \"{source_path}\" && sed -i s/-/+/ '{SOURCE_FILE}'"
        ),
        respond_with_bash(f"sh {escape_shell_path(project / CHECK_SCRIPT)}"),
        "修好了。",
    )
    dsh.script = lambda request: (fixing_script if request.model in FLASH else script_responses("不用改。"))(request)
    baseline = dsh.record_baseline(f"修复{project}/{SOURCE_FILE}里的错误", project=project)
    assert baseline["files"]["changes"] == [{"path": SOURCE_FILE, "kind": "changed"}]
    dsh.set_checks(
        baseline,
        {"type": "command", "run": f"sh '{CHECK_SCRIPT}'", "protect": [CHECK_SCRIPT]},
        {"type": "file-contains", "path": SOURCE_FILE, "text": "a + b"},
        {"type": "changed-files", "allow": ["源 代码"]},
    )

    recorded = replay_recording(dsh, baseline)
    assert [call["outcome"] for call in recorded["trace"]] == ["ok"] * 3
    assert list_differences(dsh, baseline, recorded) == []
    (idle_run,) = dsh.run_cli("replay", baseline["id"], "--variant", PRO, "--json").json["runs"]
    assert f"修复{dsh.store}/replays/" in dsh.requests[-1].user_texts[0]
    assert [dsh.run_cli("check", "--run", run["id"]).returncode for run in (baseline, recorded, idle_run)] == [0, 0, 1]


def test_code_mode_command_replays_with_special_characters_in_paths(dsh, project):
    command = json.dumps(f"cd {escape_shell_path(project)} && echo > 新", ensure_ascii=False)
    code = f"""await tools.read({{file_path: "{project}/{SOURCE_FILE}"}})
    return await tools.bash({{command: {command}, description: "x"}})"""
    dsh.script = script_responses(("run_code", {"code": code, "description": "Make it"}), "Done.")
    baseline = dsh.record_baseline(project=project, preset="ptc")
    recorded = replay_recording(dsh, baseline)
    assert recorded["files"]["changes"] == baseline["files"]["changes"] == [{"path": "新", "kind": "added"}]
    assert list_differences(dsh, baseline, recorded) == []


@pytest.mark.parametrize("copy_path", ["/my copy", "/O'Brien (旧) & co", '/a"b$HOME'])
@pytest.mark.parametrize(
    "command",
    [
        "printf %s /old/f",
        "printf %s '/old/f'",
        'printf %s "/old/f"',
        'x=/old; printf %s "$x"/f # it\'s /old',
        'printf %s "$(printf %s /old)/f"',
        'printf %s "$(printf %s "/old/f")"',
        ": \\' \"'\"; printf %s /old/f",
        "cat <<'END' | tail -n 1\nit's\n/old/f\nEND\n: /old",
    ],
)
def test_rewritten_path_is_quoted_for_its_shell_context(command, copy_path):
    args = quote_directory("bash", {"command": build_path_rewriter(["/old"], copy_path)(command)}, copy_path)
    assert subprocess.check_output(["bash", "-c", args["command"]], text=True).strip() == f"{copy_path}/f"


@pytest.mark.parametrize("quoted_path", [r"/home/me/my\ proj", "/home/me/'my proj'", '~/"my proj"', r"$HOME/my\ proj"])
def test_path_rewriter_replaces_every_quoted_form(quoted_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert build_path_rewriter(["/home/me/my proj"], "/copy")(f"cat {quoted_path}/f") == "cat /copy/f"
