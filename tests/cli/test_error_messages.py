"""Invalid input gets a coded message that names its file once, and no text of a parser or of Python."""

import pytest

from tests.support.builders import build_run

SUITE = "variants: {v: {provider: a, model: b}}\ntasks: {t: {prompt: Go.}}\n"


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (f"{SUITE}---\n{SUITE}", "yaml.several-documents"),
        (f'name: "C:\\Users\\me"\n{SUITE}', "yaml.invalid-escape"),
        (f'name: "\\UFFFFFFFF"\n{SUITE}', "yaml.invalid-escape"),
        (f'name: "\\U00110000"\n{SUITE}', "yaml.invalid-escape"),
    ],
)
def test_yaml_error_has_the_code_of_its_cause_and_its_source(cli, tmp_path, text, code):
    (path := tmp_path / "suite.yml").write_text(text)
    error = cli("run", path, "--dry-run", "--json").json["error"]

    assert (error["messageCode"], error["parameters"]["source"].startswith(str(path))) == (code, True)


@pytest.mark.parametrize(
    ("value", "code", "key_path"),
    [("0", "validation.", "snapshots.keepDays"), ("9" * 5000, "store.number-too-long", None)],
    ids=["zero", "long"],
)
def test_invalid_setting_has_the_code_and_the_key_path_of_its_cause(cli, store, value, code, key_path):
    store.root.mkdir(parents=True)
    (store.root / "settings.toml").write_text(f"[snapshots]\nkeepDays = {value}\n")
    error = cli("gc", "--json").json["error"]

    assert (error["messageCode"].startswith(code), error["parameters"].get("key_path")) == (True, key_path)


@pytest.mark.parametrize("content", [b"{}", "{}".encode("utf-16")], ids=["unknown-format", "utf-16"])
def test_import_error_names_the_file_once(cli, tmp_path, content):
    (path := tmp_path / "data.json").write_bytes(content)
    result = cli("import", path)

    assert (result.exit_code, result.stderr.count(path.name)) == (2, 1)


def test_unwritable_output_names_the_path_and_the_reason(cli, store, tmp_path):
    store.write_run(run := build_run())
    path = tmp_path / "absent" / "run.json"

    assert cli("export", run.id, "-o", path).stderr == f"agent-lab: Cannot access {path}: No such file or directory.\n"
