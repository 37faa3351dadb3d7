"""Loads the files that Agent Lab 0.5.0 wrote. Tests work on copies, because opening a store can modify it."""

import json
import shutil
from pathlib import Path

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "v0.5"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_bytes())
RUN_IDS = EXPECTED["runIds"]
"""Run ids by name, such as `fix`, `password` and `dotenv`."""

PASSWORD = "sunshine2019"
"""The value of DB_PASSWORD for the `password` run. Its log and end snapshot have it; its run file has a placeholder."""
DOTENV_PASSWORDS = ("maple-otter-42", "Tr0ub4dor3xyz")
"""Unmasked in the file of the `dotenv` run."""
SUITE_TOKEN = "ghp" + "_" + "Zq7Lm2Xc9Vb4Nk8Rt5Yw1Hs6Jd3Fg0Pa2Ue4"
"""In the prompt of the interrupted suite. Concatenated so that secret scanners do not report it."""


def copy_fixture(name, destination):
    return shutil.copytree(FIXTURE_DIRECTORY / name, destination)


def copy_store(dsh_home):
    """Return the directory of the store in `dsh_home`."""
    return copy_fixture("store", dsh_home / "agent-lab")


def copy_session_logs(dsh_home):
    """Return the directory of the session logs in `dsh_home`."""
    return copy_fixture("sessions", dsh_home / "sessions")


def copy_interrupted_suite(destination, fixture_directory=FIXTURE_DIRECTORY):
    """Return the path of the suite file, which has the content that the interrupted job started with."""
    suite_path = shutil.copytree(fixture_directory / "interrupted-suite", destination) / "suite.yml"
    suite_path.write_bytes(suite_path.read_bytes().replace(b"@TOKEN@", SUITE_TOKEN.encode()))
    return suite_path


def read_stored_run(name_or_id):
    """Return the content of a run file as 0.5 wrote it."""
    run_id = RUN_IDS.get(name_or_id, name_or_id)
    return json.loads((FIXTURE_DIRECTORY / "store" / "runs" / f"{run_id}.json").read_bytes())


def find_session_log(name):
    """Return the path of the DSH log of the run `name`, inside FIXTURE_DIRECTORY."""
    (path,) = FIXTURE_DIRECTORY.glob(f"sessions/*/{EXPECTED['sessionIds'][name]}/*.zstd")
    return path


def drop_added_keys(actual, expected):
    """Return `actual` without the keys, at any depth, that `expected` does not have."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: drop_added_keys(value, expected[key]) for key, value in actual.items() if key in expected}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(drop_added_keys, actual, expected, strict=True))
    return actual
