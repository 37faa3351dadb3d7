"""Which DSH profile a command uses."""

import json
from contextlib import ExitStack

import pytest

from agent_lab_sidecar.common.errors import InvalidInputError
from agent_lab_sidecar.dsh.profile import select_profile
from tests.suite.helpers import write_files, write_suite
from tests.suite.test_dask import Cluster
from tests.support.dsh_environment import ApiError, script_responses

WEB_BUNDLES = ["@deepseek-ai/dsh-base", "@deepseek-ai/dsh-web-app"]
ACME = {"provider": "acme", "model": "small"}


def write_manifest(home, name, bundles):
    write_files(home, {f"profiles/{name}/package.json": json.dumps({"dsh": {"profile": {"bundles": bundles}}})})


def install_with_provider(dsh_environment, home, name):
    """Install the plugin in the profile `name` of `home`, which alone has the provider `acme`."""
    assert dsh_environment.run_cli("install", "--profile", name, DSH_HOME=str(home)).returncode == 0
    base_url = dsh_environment.env["DEEPSEEK_BASE_URL"]
    provider = {
        "api": "anthropic-messages",
        "baseURL": base_url,
        "apiKeyEnv": "DEEPSEEK_API_KEY",
        "models": [{"id": "small"}],
    }
    rows = [{"id": "llm-pi-ai", "config": {"providers": {"acme": provider}}}]
    write_files(home, {f"profiles/{name}/cordis.patch.yml": json.dumps(rows)})
    dsh_environment.script = script_responses("Done.")


@pytest.mark.parametrize(
    ("installed", "running", "expected"),
    [
        ([], None, "web"),
        ([], "other", "other"),
        (["work"], None, "work"),
        (["work"], "web", "work"),
        (["web", "work"], None, "web"),
        (["web", "work"], "work", "work"),
        (["home", "work"], "work", "work"),
        (["terminal", "work"], None, "work"),
        (["terminal"], None, "terminal"),
    ],
)
def test_default_is_the_profile_with_the_plugin(home, installed, running, expected):
    write_manifest(home, "other", WEB_BUNDLES)
    write_files(home, {"profiles/corrupt/package.json": "{", "profiles/.staging/package.json": "{}"})
    for name in installed:
        write_manifest(home, name, [*([] if name == "terminal" else WEB_BUNDLES), "agent-lab"])
    assert select_profile(home, None, running).name == expected
    assert select_profile(home, "other", running).name == "other"


def test_several_installed_profiles_require_the_option(home, cli, tmp_path):
    for name in ("home", "work"):
        write_manifest(home, name, [*WEB_BUNDLES, "agent-lab"])
    result = cli("run", write_suite(tmp_path / "s"))
    assert result.exit_code == 2
    assert "several profiles: home, work. Select one with --profile." in result.stderr


@pytest.mark.parametrize("name", ["nope", "../web", ""])
def test_invalid_profile_name_is_rejected(home, name):
    with pytest.raises(InvalidInputError):
        select_profile(home, name)


def test_web_command_rejects_a_profile_without_the_web_app(home, cli):
    write_manifest(home, "terminal", ["@deepseek-ai/dsh-base"])
    result = cli("web", "--profile", "terminal")
    assert (result.exit_code, "does not have DSH's web app" in result.stderr) == (2, True)


def test_commands_use_the_installed_profile_beside_a_running_dsh_of_another(dsh_environment):
    dsh_environment.start().wait_for_sidecar()
    baseline = dsh_environment.record_baseline()
    write_manifest(dsh_environment.home, "work", WEB_BUNDLES)
    install_with_provider(dsh_environment, dsh_environment.home, "work")
    replay_args = "replay", baseline["id"], "--variant", "acme/small"

    overridden = dsh_environment.run_cli(*replay_args, "--profile", "web")
    assert overridden.returncode == 2
    assert "DSH has no provider acme." in overridden.stderr
    assert "runs with the profile web; --profile selects another" in overridden.stderr

    options = "--repeats", 2, "--concurrency", 1, "--max-tokens", 1, "--json"
    job = dsh_environment.run_cli(*replay_args, *options).json["job"]
    assert (job["state"], job["profile"], dsh_environment.requests[-1].model) == ("out-of-budget", "work", "small")

    with pytest.raises(ApiError) as exception_info:
        dsh_environment.call_api(f"jobs/{job['id']}/resume", {})
    assert exception_info.value.message_code == "executors.job-of-other-profile"

    assert dsh_environment.run_cli("uninstall").returncode == 0
    resumed = dsh_environment.run_cli("jobs", job["id"], "--resume", "--max-tokens", 10_000, "--json").json["job"]
    assert (resumed["profile"], [trial["state"] for trial in resumed["trials"]]) == ("work", ["passed"] * 2)


def test_profile_without_the_web_app_supplies_its_providers(dsh_environment):
    install_with_provider(dsh_environment, dsh_environment.home, "headless")
    suite = write_suite(dsh_environment.directory / "s", variants={"acme": ACME}, tasks={"t": {"prompt": "Hello."}})

    result = dsh_environment.run_cli("run", suite)

    assert result.returncode == 0, result.stdout + result.stderr
    assert [request.model for request in dsh_environment.requests] == ["small"]
    diagnoses = {check["name"]: check for check in dsh_environment.run_cli("doctor", "--json").json["checks"]}
    assert all(diagnosis["ok"] for diagnosis in diagnoses.values())
    assert "with the provider settings of headless" in diagnoses["profile"]["detail"]
    assert "acme" in diagnoses["key"]["detail"]
    assert diagnoses["isolation"]["detail"].startswith("full")


def test_worker_uses_its_installed_profile_unless_one_is_requested(dsh_environment):
    files = write_files(dsh_environment.directory / "s", {"patch.yml": "- {id: tool-web, disabled: true}"})
    variants = {"acme": ACME | {"patches": ["patch.yml"]}}
    suite = write_suite(files, variants=variants, tasks={"t": {"prompt": "Hello."}})
    with ExitStack() as exit_stack:
        cluster = Cluster(dsh_environment, exit_stack)
        write_manifest(cluster.worker.dsh_home, "work", WEB_BUNDLES)
        install_with_provider(dsh_environment, cluster.worker.dsh_home, "work")
        result, overridden = cluster.run_cli("run", suite), cluster.run_cli("run", suite, "--profile", "nope")

    assert result.returncode == 0, result.stdout + result.stderr
    (request,) = dsh_environment.requests
    assert (request.model, {"bash", "web_search"} & {tool["name"] for tool in request.body["tools"]}) == (
        "small",
        {"bash"},
    )
    assert overridden.returncode == 2
    assert f"{cluster.worker.dsh_home}/profiles/nope is not a DSH profile" in overridden.stderr
