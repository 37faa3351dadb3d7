"""Instruction files and skills are recorded, compared and pooled."""

import itertools
import json

from msgspec.structs import replace

from agent_lab_sidecar.runs.importer import store_run
from agent_lab_sidecar.store.index import RunIndex
from agent_lab_sidecar.tasks.matrix import build_matrix
from tests.support.logs import LogBuilder, build_text_blocks

_serial_numbers = itertools.count(1)


def add_files(log, files, heading="Instructions from: {}\n\n"):
    sections = [heading.format(path) + text for path, text in files.items()]
    text = "<system-reminder>\n" + "\n\n".join(["Introduction.", *sections]) + "\n</system-reminder>"
    source = {"kind": "agent-instructions", "changes": [{"action": "set", "path": path} for path in files]}
    return log.add_event("user/message", "append", content=build_text_blocks(text), source=source)


def build_log(files=None, skill_body=None):
    serial = next(_serial_numbers)
    log = LogBuilder(f"session-{serial}", createdAt=serial)
    source = {"kind": "skill-catalog", "entries": [{"name": "deploy", "description": "Deploys."}]}
    log.add_event("user/message", "append", content=build_text_blocks("Skills."), source=source)
    if files:
        add_files(log, files)
    if skill_body:
        result = (
            f'<skill_content name="deploy">\n<skill_resources>\nBase directory: /copy-{serial}\n</skill_resources>\n\n'
            f"<skill_instructions>\n{skill_body}\n</skill_instructions>\n</skill_content>"
        )
        log.add_call("skill", {"name": "deploy"}, result)
    return log


def record_log(store, log, **options):
    run = store_run(store, log.add_final_reply().build_captured_run(**options))
    # Every built log has the same event times.
    store.write_run(run := replace(run, session=replace(run.session, updated_at=run.session.created_at)))
    return run


def list_part_sizes(store):
    (cell,) = build_matrix(RunIndex(store)).tasks[0].cells.values()
    return cell.total, [(part.differences, part.total) for part in cell.parts.values()]


def test_edited_file_is_compared_and_pooled_separately(cli, store):
    home_text = "Be brief.\n\nInstructions from: elsewhere\n\nQuoted."
    first = record_log(store, build_log({"~/.dsh/AGENTS.md": home_text, "AGENTS.md": "Use tabs."}))
    record_log(store, build_log({"$DSH_HOME/AGENTS.md": home_text, "AGENTS.md": "Use tabs.\r\n"}))
    edited = record_log(store, build_log({"~/.dsh/AGENTS.md": home_text, "AGENTS.md": "Use spaces."}))
    assert store.read_text(first.fingerprint.instructions[0].text_hash) == home_text
    assert list_part_sizes(store) == (1, [((), 1), (("instructions",), 2)])
    comparison = cli("compare", first.id, edited.id, "--json").json
    assert [difference["field"] for difference in comparison["fingerprint"]] == ["instructions"]
    assert [(change["name"], change["kind"]) for change in comparison["instructionChanges"]] == [
        ("AGENTS.md", "changed")
    ]
    assert "AGENTS.md: differs\n      - Use tabs.\n      + Use spaces." in cli("compare", first.id, edited.id).stdout


def test_loading_a_skill_is_no_difference_but_its_body_is(cli, store):
    first, unloaded, same = (record_log(store, build_log(skill_body=body)) for body in ("Run make.", None, "Run make."))
    assert list_part_sizes(store) == (3, [])
    assert [cli("compare", first.id, run.id, "--json").json["fingerprint"] for run in (unloaded, same)] == [[], []]
    edited = record_log(store, build_log(skill_body="Run just."))
    record_log(store, build_log())
    assert list_part_sizes(store) == (2, [((), 2), (("instructions",), 3)])
    assert "deploy: differs\n      - Run make.\n      + Run just." in cli("compare", first.id, edited.id).stdout


def test_later_update_of_a_file_is_no_difference(store):
    record_log(store, build_log({"AGENTS.md": "Use tabs."}))
    log = build_log({"AGENTS.md": "Use tabs."}).add_call("edit", {})
    add_files(log, {"AGENTS.md": "The agent's text."}, "Updated instructions from: {}\n\nThis file changed.\n\n")
    add_files(log, {"src/AGENTS.md": "Nested."}, "Additional instructions from: {}\n\nThese apply to src.\n\n")
    run = record_log(store, log)
    texts = {item.name: store.read_text(item.text_hash) for item in run.fingerprint.instructions}
    assert texts == {"AGENTS.md": "Use tabs.", "src/AGENTS.md": "Nested.", "deploy": "Deploys."}
    assert list_part_sizes(store) == (2, [])


def test_unknown_instructions_are_no_difference(cli, store):
    released = record_log(store, build_log())
    store.write_run(replace(released, fingerprint=replace(released.fingerprint, instructions=None)))
    run = record_log(store, build_log({"AGENTS.md": "Use tabs."}))
    comparison = cli("compare", released.id, run.id, "--json").json
    assert (comparison["fingerprint"], comparison["instructionChanges"], list_part_sizes(store)) == ([], [], (2, []))
    assert cli("matrix", "--split", "--json").json["tasks"][0]["cells"][run.variant]["fingerprints"] == 1


def test_secret_in_a_file_changes_no_id_and_no_hash(store):
    def build_secret_log(secret):
        return add_files(LogBuilder(), {"AGENTS.md": f"Log in with {secret}."})

    first, second = (
        build_secret_log(secret).add_final_reply().build_captured_run(secrets=[secret])
        for secret in ("maple-otter-42", "sunshine2019")
    )
    assert first.run == second.run
    assert first.run.id == build_secret_log("nothing").add_final_reply().build_run().id
    assert "maple-otter-42" not in json.dumps(first.texts)


def test_instructions_in_a_log_of_an_early_dsh_release_are_unknown():
    source = {"kind": "plugin", "plugin": "dsh-tool-skill"}
    log = LogBuilder().add_event("user/message", "append", content=build_text_blocks("Skills."), source=source)
    assert log.add_final_reply().build_run().fingerprint.instructions is None
