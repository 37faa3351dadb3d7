"""A store from 0.6 opens, and its interrupted jobs resume. generate_v06.py lists what the 0.5 fixtures lack."""

import json
import shutil

from tests.released.helpers import FIXTURE_DIRECTORY, PASSWORD, SUITE_TOKEN, copy_interrupted_suite, drop_added_keys

V06_DIRECTORY = FIXTURE_DIRECTORY.with_name("v0.6")
EXPECTED = json.loads((V06_DIRECTORY / "expected.json").read_bytes())


def assert_output_is_unchanged(environment, expected, *args):
    result = environment.run_cli(*args, "--json")
    assert drop_added_keys(result.json, expected) == expected, result.stderr


def resume_job(environment, expected_job, *args):
    """Run the command `args`, which must resume `expected_job`, and return the first model request that it makes."""
    environment.requests.clear()
    result = environment.run_cli(*args, expected_job["id"])
    assert result.returncode == 0, result.stdout + result.stderr

    job = environment.run_cli("jobs", expected_job["id"], "--json").json
    finished_trial = expected_job["trials"][0]
    assert (job["state"], job["spentTokens"]) == ("finished", 2 * expected_job["spentTokens"])
    assert job["trials"][0]["runId"] == finished_trial["runId"]
    assert [trial["state"] for trial in job["trials"]] == ["passed"] * 2
    assert len({request.session_id for request in environment.requests}) == 1
    new_run = environment.run_cli("show", job["trials"][1]["runId"], "--json").json
    assert (new_run["taskKey"], new_run["variant"]) == (finished_trial["taskKey"], finished_trial["variant"])
    return environment.requests[0]


def test_store_opens_and_interrupted_jobs_resume(dsh_environment):
    dsh_environment.env.pop("DB_PASSWORD", None)
    shutil.copytree(V06_DIRECTORY / "store", dsh_environment.store)
    shutil.copytree(V06_DIRECTORY / "sessions", dsh_environment.home / "sessions")
    suite_path = copy_interrupted_suite(dsh_environment.directory / "suite", V06_DIRECTORY)

    listing = dsh_environment.run_cli("list", "--json").json
    assert ({run["id"] for run in listing["runs"]}, listing["problems"]) == (set(EXPECTED["runs"]), [])
    for run_id, run in EXPECTED["runs"].items():
        stored_run = json.loads((V06_DIRECTORY / "store" / "runs" / f"{run_id}.json").read_bytes())
        assert_output_is_unchanged(dsh_environment, stored_run, "show", run_id)
        assert_output_is_unchanged(dsh_environment, run["verdict"], "check", "--run", run_id)
    for job in EXPECTED["jobs"].values():
        assert_output_is_unchanged(dsh_environment, job, "jobs", job["id"])

    request = resume_job(dsh_environment, EXPECTED["jobs"]["interrupted-replay"], "jobs", "--resume")
    assert any(PASSWORD in text for text in request.user_texts)

    request = resume_job(dsh_environment, EXPECTED["jobs"]["interrupted-suite"], "run", suite_path, "--resume")
    assert any(SUITE_TOKEN in text for text in request.user_texts)
    assert "Run the check." in json.dumps(request.body)  # Added by the patch.
    assert "Be brief." in json.dumps(request.body)
