"""Writes fixtures/v0.6 with Agent Lab 0.6.0 (commit 033fcf5), the real DSH and the scripted model.

It has only what differs from 0.5: `masking.key`, keyed placeholders, 18-digit run ids, and the `liveTools`,
`baselinePreset` and `literalSecrets` of stored jobs. Its suite also has a patch, which the job's digest covers.

Run it as generate_v05.py describes, but with commit 033fcf5 and Python 3.15.
"""

import shutil
import sys
from pathlib import Path

from generate_v05 import (
    COMMAND_CHECK,
    HOME,
    PASSWORD,
    TOKEN,
    block_second_session,
    copy_store,
    create_project,
    describe_job,
    describe_runs,
    kill_process_tree,
    run_cli,
    write_json,
)
from tests.real_dsh import FIX, FIXED
from tests.real_dsh import World as Environment
from tests.real_dsh import until as wait_until

from tests import real_dsh
from tests.suite import helpers as suite_helpers

PATCH_FILES = {
    "patch.yml": "- insert:\n    - {id: advice, name: ./advice.mjs}\n",
    "advice.mjs": """export const inject = ['systemPrompt']
export const apply = (ctx) => { ctx.systemPrompt.section({ name: 'advice', order: 9000, text: 'Run the check.' }) }
""",
}


def interrupt_replay_job(environment, run):
    blocked = block_second_session(environment)
    job_id = environment.start_job(run, repeats=2, concurrency=1, liveTools=["mcp__notes__*"])
    assert blocked.wait(60)
    wait_until(lambda: environment.api(f"jobs/{job_id}")["trials"][1]["state"] == "running")
    kill_process_tree(environment.process)
    return job_id


def interrupt_suite_job(environment, output_directory):
    directory = suite_helpers.write(HOME / "interrupted-suite", PATCH_FILES)
    task = {"prompt": f"{FIX} The deploy token is @TOKEN@.", "workspace": "project", "checks": [FIXED, COMMAND_CHECK]}
    variants = {"patched": suite_helpers.FLASH | {"patches": ["patch.yml"], "systemPrompt": "Be brief."}}
    suite_path = suite_helpers.write_suite(
        directory, name="released/patched", repeats=2, liveTools=["mcp__a__*"], variants=variants, tasks={"fix": task}
    )
    shutil.copytree(directory, output_directory / directory.name)
    suite_path.write_text(suite_path.read_text().replace("@TOKEN@", TOKEN))
    blocked = block_second_session(environment)
    process = suite_helpers.start_run(environment, suite_path, "--concurrency", 1, "--live-tools", "mcp__b__*")
    assert blocked.wait(90)
    job_id = run_cli(environment, "jobs")["jobs"][0]["id"]
    kill_process_tree(process)
    return job_id


def write_fixtures(environment, output_directory):
    environment.start().wait_for_sidecar()
    run = environment.baseline(f"{FIX} The database password is {PASSWORD}.", project=create_project("password"))
    environment.set_checks(run, FIXED, COMMAND_CHECK)
    ignore = shutil.ignore_patterns("*.lock")
    shutil.copytree(environment.home / "sessions", output_directory / "sessions", ignore=ignore)
    job_ids = {
        "interrupted-replay": interrupt_replay_job(environment, run),
        "interrupted-suite": interrupt_suite_job(environment, output_directory),
    }
    expected = {
        "runs": describe_runs(environment),
        "jobs": {name: describe_job(environment, job_id) for name, job_id in job_ids.items()},
    }
    write_json(output_directory / "expected.json", expected)
    copy_store(environment, output_directory / "store")


def main():
    output_directory = Path(sys.argv[1]).resolve()
    output_directory.mkdir(parents=True)
    with real_dsh.scripted_model(lambda request: environment.answer(request)) as model_url:
        environment = Environment(HOME, model_url)
        inherited = {name: value for name, value in environment.env.items() if name.startswith(("DSH_", "DEEPSEEK_"))}
        environment.env = inherited | {"HOME": str(HOME), "PATH": "/usr/bin:/bin", "DB_PASSWORD": PASSWORD}
        try:
            write_fixtures(environment, output_directory)
        finally:
            environment.stop()


if __name__ == "__main__":
    main()
