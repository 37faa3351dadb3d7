"""A store, session logs and an --out directory from 0.5 give the results that 0.5 reported. No DSH is started."""

import json
from unittest.mock import ANY

import pytest

from tests.released.helpers import (
    DOTENV_PASSWORDS,
    EXPECTED,
    FIXTURE_DIRECTORY,
    PASSWORD,
    RUN_IDS,
    copy_fixture,
    copy_session_logs,
    copy_store,
    drop_added_keys,
    read_stored_run,
)
from tests.support.dsh_environment import BROKEN_PROJECT

EXIT_CODES = {"passed": 0, "failed": 1, "could-not-run": 2}
RECORDED_RUN_NAMES = list(EXPECTED["sessionIds"])
SECRET_FREE_RUN_NAMES = [name for name in RECORDED_RUN_NAMES if name not in ("password", "dotenv")]


@pytest.fixture
def store_directory(home):
    return copy_store(home)


def ignore_secret_texts(value):
    """Replace each string that has a secret or a placeholder with ANY, because masking may change."""
    if isinstance(value, dict):
        return {key: ignore_secret_texts(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(ignore_secret_texts, value))
    has_secret = isinstance(value, str) and any(text in value for text in ("[secret:", *DOTENV_PASSWORDS))
    return ANY if has_secret else value


def read_files(directory):
    """Omit the index, which is derived, the masking key, SQLite's shared memory, and empty files such as locks."""
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
        and path.stat().st_size
        and not path.name.startswith(("index", "masking.key"))
        and not path.name.endswith("-shm")
    }


def list_runs(cli):
    listing = cli("list", "--json").json
    assert listing["problems"] == []
    return {run["id"]: run for run in listing["runs"]}


def import_directory(cli, directory):
    result = cli("import", directory, "--json")
    assert (result.exit_code, result.json["problems"]) == (0, [])
    return {run["session"]["id"]: run for run in (cli("show", run["id"], "--json").json for run in result.json["runs"])}


def assert_verdict_is_unchanged(cli, run_id):
    expected = EXPECTED["runs"][run_id]["verdict"]
    result = cli("check", "--run", run_id, "--json")
    assert drop_added_keys(result.json, expected) == expected
    assert result.exit_code == EXIT_CODES[expected["status"]]


@pytest.mark.parametrize("has_index", [True, False], ids=["0.5 index", "no index"])
def test_run_list_and_the_matrix_are_unchanged(cli, store_directory, has_index):
    if not has_index:
        (store_directory / "index.sqlite").unlink()

    assert {run_id: (run["taskKey"], run["variant"]) for run_id, run in list_runs(cli).items()} == {
        run_id: (run["taskKey"], run["variant"]) for run_id, run in EXPECTED["runs"].items()
    }
    matrix = cli("matrix", "--json").json
    tasks = {task["key"]: task for task in matrix["tasks"]}
    assert matrix["problems"] == []
    assert drop_added_keys(tasks, EXPECTED["matrix"]) == EXPECTED["matrix"]
    assert {key: set(task["cells"]) for key, task in tasks.items()} == {
        key: set(task["cells"]) for key, task in EXPECTED["matrix"].items()
    }


@pytest.mark.parametrize("run_id", EXPECTED["runs"])
def test_each_stored_field_of_a_run_is_returned(cli, store_directory, run_id):
    expected = ignore_secret_texts(read_stored_run(run_id))
    assert drop_added_keys(cli("show", run_id, "--json").json, expected) == expected


@pytest.mark.parametrize("run_id", EXPECTED["runs"])
def test_result_of_each_check_is_unchanged(cli, store_directory, run_id):
    assert_verdict_is_unchanged(cli, run_id)


@pytest.mark.parametrize("expected", EXPECTED["comparisons"], ids=lambda comparison: comparison["b"]["id"])
def test_comparison_is_unchanged(cli, store_directory, expected):
    comparison = cli("compare", expected["a"]["id"], expected["b"]["id"], "--json").json
    assert drop_added_keys(comparison, expected) == expected


@pytest.mark.parametrize("name", EXPECTED["jobs"])
def test_state_of_a_job_is_unchanged(cli, store_directory, name):
    expected = EXPECTED["jobs"][name]
    assert drop_added_keys(cli("jobs", expected["id"], "--json").json, expected) == expected


def test_reading_modifies_no_file(cli, store_directory):
    files_before = read_files(store_directory)
    commands = [["list"], ["matrix"], ["jobs"], ["gc", "--dry-run"], ["compare", RUN_IDS["fix"], RUN_IDS["git"]]]
    commands += [[command, run_id] for run_id in EXPECTED["runs"] for command in ("show", "export")]
    for command in commands:
        assert cli(*command).exit_code == 0, command
    for run_id in EXPECTED["runs"]:
        assert_verdict_is_unchanged(cli, run_id)

    assert read_files(store_directory) == files_before


def test_file_checks_do_not_read_a_directory_that_another_session_modified(cli, store_directory, tmp_path):
    """The directory must exist: without it, the result is could-not-run even if `files.problem` is not recognized."""
    run = read_stored_run("shared-directory")
    project = tmp_path / "project"
    project.mkdir()
    (project / "calc.py").write_text(BROKEN_PROJECT["calc.py"].replace("a - b", "a + b"))
    run["session"]["cwd"] = str(project)
    (store_directory / "runs" / f"{run['id']}.json").write_text(json.dumps(run))

    assert_verdict_is_unchanged(cli, run["id"])


@pytest.mark.parametrize("password", [PASSWORD, ""], ids=["DB_PASSWORD set", "DB_PASSWORD empty"])
def test_importing_the_logs_again_adds_no_run(cli, home, store_directory, monkeypatch, password):
    monkeypatch.setenv("DB_PASSWORD", password)
    runs = import_directory(cli, copy_session_logs(home))

    assert {run["id"] for run in runs.values()} == {RUN_IDS[name] for name in RECORDED_RUN_NAMES}
    assert list_runs(cli).keys() == EXPECTED["runs"].keys()


def test_logs_without_secrets_give_the_same_runs_in_an_empty_store(cli, home):
    runs = import_directory(cli, copy_session_logs(home))

    for name in SECRET_FREE_RUN_NAMES:
        expected = read_stored_run(name)
        del expected["files"]
        assert drop_added_keys(runs[EXPECTED["sessionIds"][name]], expected) == expected


def test_import_finds_the_snapshots_that_were_taken_around_each_turn(cli, home, store_directory):
    for name in RECORDED_RUN_NAMES:
        assert cli("rm", RUN_IDS[name]).exit_code == 0
    runs = import_directory(cli, copy_session_logs(home))

    for name in RECORDED_RUN_NAMES:
        expected = read_stored_run(name)["files"]
        actual = drop_added_keys(runs[EXPECTED["sessionIds"][name]]["files"], expected)
        assert bool(actual.pop("problem")) == bool(expected.pop("problem")), name
        assert actual == expected, name


def test_output_directory_is_imported_with_its_verdicts(cli, tmp_path):
    import_directory(cli, copy_fixture("suite-output", tmp_path / "suite-output"))

    run_ids = {trial["runId"] for trial in EXPECTED["jobs"]["finished-suite"]["trials"]}
    assert list_runs(cli).keys() == run_ids
    # 0.5 omitted the reference run of the min-similarity check from the directory.
    assert cli("import", FIXTURE_DIRECTORY / "store" / "runs" / f"{RUN_IDS['fix']}.json").exit_code == 0
    for run_id in run_ids:
        assert_verdict_is_unchanged(cli, run_id)
