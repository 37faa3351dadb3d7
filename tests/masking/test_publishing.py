"""Published output cannot confirm a guessed secret, and still compares correctly."""

import json

import pytest

from agent_lab_sidecar.capture.dsh_session import assemble_session
from agent_lab_sidecar.capture.run_builder import compute_content_id
from agent_lab_sidecar.common.hashing import compute_hex_digest
from agent_lab_sidecar.masking.masker import Masker
from agent_lab_sidecar.records.keys import compute_task_key
from agent_lab_sidecar.records.placeholders import PLACEHOLDER
from agent_lab_sidecar.store.store import Store
from tests.masking.samples import read_all_files
from tests.released.helpers import DOTENV_PASSWORDS, PASSWORD, RUN_IDS, copy_store, find_session_log, read_stored_run
from tests.support import builders
from tests.support.logs import LogBuilder, build_text_blocks

UNKEYED_PLACEHOLDER = Masker([PASSWORD], key=None).mask(PASSWORD)


def create_log(password, session_id="session-1") -> LogBuilder:
    log = LogBuilder(session_id, prompt=None).add_event(
        "system/message", message={"content": build_text_blocks(f"Use {password}.")}
    )
    return (
        log.add_prompt(f"Log in with {password}.")
        .add_call("bash", {"command": "cat .env"}, f"DB_PASSWORD={password}")
        .add_final_reply()
    )


@pytest.fixture
def import_log(cli, tmp_path):
    def save_and_import(log: LogBuilder):
        return cli("import", log.write_file(tmp_path / "logs"), "--json").json["runs"][0]["id"]

    return save_and_import


def get_statuses(cli, *run_ids):
    return [row["status"] for row in cli("compare", *run_ids, "--json").json["rows"]]


def test_no_hash_in_a_run_or_its_export_confirms_a_guess(cli, store, import_log):
    log = create_log(PASSWORD)
    run_id = import_log(log)
    published = cli("export", run_id).stdout + read_all_files(store.runs_directory, store.texts_directory)

    guesses = [
        PASSWORD,
        UNKEYED_PLACEHOLDER[-13:-1],
        Masker([PASSWORD]).mask(PASSWORD)[-13:-1],
        compute_task_key(f"Log in with {PASSWORD}."),
        compute_hex_digest(f"Use {PASSWORD}."),
        compute_content_id(assemble_session(log.encode_lines(), "log", lambda _: None).run),
    ]
    assert [guess for guess in guesses if guess in published] == []
    assert (store.root / "masking.key").stat().st_mode & 0o777 == 0o600


def test_different_secrets_differ_and_equal_ones_do_not(cli, import_log):
    first, same, other = (
        import_log(create_log(password, f"s-{index}"))
        for index, password in enumerate((PASSWORD, PASSWORD, "rainfall2020"))
    )
    assert (get_statuses(cli, first, same), get_statuses(cli, first, other)) == (["same"], ["result"])


def test_runs_from_two_machines_compare_without_differences(cli, import_log, tmp_path, monkeypatch):
    first = import_log(create_log(PASSWORD))
    cli("export", first, "-o", tmp_path / "first.json")
    first_placeholder = PLACEHOLDER.search(Store().read_run(first).prompt)[0]
    monkeypatch.setenv("DSH_HOME", str(tmp_path / "other-machine"))
    second = import_log(create_log(PASSWORD, "session-2"))
    assert cli("import", tmp_path / "first.json", "--json").json["runs"][0]["id"] == first

    comparison = cli("compare", first, second, "--json").json
    assert first_placeholder not in Store().read_run(second).prompt
    assert (comparison["score"], comparison["fingerprint"], comparison["notes"]) == (100, [], [])
    checks = tmp_path / "checks.json"
    checks.write_text(json.dumps([{"type": "min-similarity", "run": first, "min": 100}]))
    assert cli("check", "--run", second, "--checks", checks).exit_code == 0


@pytest.mark.parametrize("known_first", [True, False])
def test_session_is_one_run_whether_or_not_its_secret_is_known(cli, import_log, monkeypatch, known_first):
    log, run_ids = LogBuilder().add_final_reply(f"It is {PASSWORD}."), set()
    for is_known in (known_first, not known_first):
        monkeypatch.setenv("DB_PASSWORD", PASSWORD if is_known else "")
        run_ids.add(import_log(log))
    assert (len(run_ids), cli("list", "--json").json["total"]) == (1, 1)


@pytest.mark.parametrize("name", ["password", "dotenv"])
def test_run_of_release_0_5_is_masked_again_wherever_it_is_published(cli, home, tmp_path, name):
    copy_store(home)
    run_id, output_directory = RUN_IDS[name], tmp_path / "published"
    stored = json.dumps(read_stored_run(name))
    forbidden = [UNKEYED_PLACEHOLDER, *DOTENV_PASSWORDS]
    assert any(text in stored for text in forbidden)

    results = [
        cli("promote", run_id, "--suite", output_directory / "suite.yml"),
        cli("export", run_id, "-o", output_directory / "run.json"),
        cli("compare", run_id, RUN_IDS["fix"], "--raw", "--html", output_directory / "report.html"),
    ]

    assert [result.exit_code for result in results] == [0, 0, 0]
    published = read_all_files(output_directory) + "".join(result.output for result in results)
    forbidden += [read_stored_run(name)["taskKey"]] * (name == "password")
    assert [text for text in forbidden if text in published] == []
    assert run_id not in read_all_files(output_directory / "suite-tasks") + (output_directory / "run.json").read_text()


@pytest.mark.parametrize("name", ["password", "dotenv"])
def test_run_of_release_0_5_equals_its_session_as_masked_now(cli, home, tmp_path, monkeypatch, name):
    store = Store(copy_store(home))
    monkeypatch.setenv("DB_PASSWORD", PASSWORD)
    (stored_path := store.get_run_path(RUN_IDS[name])).rename(tmp_path / "old.json")
    new_id = cli("import", find_session_log(name), "--json").json["runs"][0]["id"]
    (tmp_path / "old.json").rename(stored_path)
    assert new_id != RUN_IDS[name]
    assert set(get_statuses(cli, RUN_IDS[name], new_id)) == {"same"}


def test_label_of_an_edited_prompt_confirms_no_guess(cli, store):
    prompt = f"Log in with {PASSWORD}."
    run = builders.build_run(
        prompt=f"Log in with {UNKEYED_PLACEHOLDER}.",
        id=f"run-{'a' * 16}",
        variant=f"a/b@high+prompt-{compute_hex_digest(prompt)[:6]}",
    )
    store.write_run(run)
    exported = cli("export", run.id).stdout
    assert ("a/b@high+prompt-" in exported, compute_hex_digest(prompt)[:6] in exported) == (True, False)
