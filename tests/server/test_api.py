"""The HTTP API. Every JSON response is validated against the API's own OpenAPI document."""

import asyncio
import json
import re
import time
from contextlib import ExitStack, closing, contextmanager
from urllib.parse import quote

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from yarl import URL

from agent_lab_sidecar.checks.registry import CHECK_TYPES
from agent_lab_sidecar.common.messages import Message
from agent_lab_sidecar.jobs.limits import Budget
from agent_lab_sidecar.jobs.state import Job
from agent_lab_sidecar.jobs.store import JobStore, generate_job_id
from agent_lab_sidecar.records.faults import NO_API_KEY
from agent_lab_sidecar.records.keys import Variant
from agent_lab_sidecar.server.app import create_app
from agent_lab_sidecar.server.routes import ROUTES, get_openapi_document
from agent_lab_sidecar.server.tokens import grant_token, revoke_tokens
from agent_lab_sidecar.service.lab import open_server_lab
from agent_lab_sidecar.trials.spec import TrialResult, TrialSpec
from tests.support import builders

BASE_PATH = "/agent-lab/api"
READ_HEADERS = {"Authorization": "Bearer read"}
ERROR_KEYS = {"code", "message", "remedy", "messageCode", "parameters"}
VALIDATOR_TEXTS = ("Expected `", "$.")
CHINESE_CHARACTER = re.compile(r"[\u4e00-\u9fff]")

parametrize_languages = pytest.mark.parametrize(
    ("headers", "language"),
    [({}, "en"), ({"X-Agent-Lab-Language": "zh"}, "zh"), ({"Accept-Language": "zh-CN,zh;q=0.9"}, "en")],
    ids=["no-header", "language-header", "accept-language"],
)


@pytest.fixture
def runs(store):
    runs = [
        builders.build_run(builders.build_call("bash", {"command": "make"}, "ok"), final_text="Built."),
        builders.build_run(builders.build_call("bash", {"command": "make"}, "no", "exit"), variant="acme/large@high"),
    ]
    for run in runs:
        store.write_run(run)
    return runs


@pytest.fixture
async def client(aiohttp_client, store):
    # pytest-asyncio sets a fixture up and tears it down in different tasks, but one task must own the Lab's task group.
    started, finished = asyncio.Future(), asyncio.Event()

    async def run_lab():
        async with open_server_lab(store) as lab:
            started.set_result(lab)
            await finished.wait()

    task = asyncio.create_task(run_lab())
    yield await aiohttp_client(create_app(await started, "read", "write"))
    finished.set()
    await task


@pytest.fixture
def call_api(client):
    async def call_api(method, template, body=None, token="write", query=None, headers=None, **path_values):
        path = template.format(**{name: quote(value, safe="") for name, value in path_values.items()})
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        url = URL(BASE_PATH + path, encoded=True).with_query(query or {})
        headers = {"Authorization": f"Bearer {token}"} | (headers or {})
        response = await client.request(method, url, data=data, headers=headers)
        content, document = json.loads(await response.read()), get_openapi_document()
        documented = document["paths"][template][method.lower()]["responses"]["200" if response.ok else "default"]
        schema = documented["content"].get("application/json", {}).get("schema", {})
        jsonschema.Draft202012Validator({**schema, "components": document["components"]}).validate(content)
        if not response.ok:
            assert_error_body(content)
        return response.status, content

    return call_api


def assert_error_body(content):
    error = content["error"]
    assert set(error) == ERROR_KEYS
    assert error["messageCode"] not in ("", "text"), error
    assert isinstance(error["parameters"], dict)


def assert_language(texts, language):
    assert {"zh" if CHINESE_CHARACTER.search(text) else "en" for text in texts} == {language}, texts


@contextmanager
def create_running_job(store, trial_count):
    variant = Variant(provider="acme", model="large", preset="standard")
    trial = TrialSpec(
        kind="replay", task_key="task", title="Task", variant=variant, prompts=("Go.",), start_snapshot="start"
    )
    job = Job(generate_job_id(), "replay", Message("replay.job-title", task_count=2), 0, Budget(), 4)
    with closing(JobStore(store)) as job_store, ExitStack() as exit_stack:
        exit_stack.callback(job_store.lock_job(job.id).release)
        job_store.create_job(job, [trial] * trial_count)
        yield job_store, job_store.read_job(job.id)


async def read_events(stream):
    lines = (await stream.text()).splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]


async def test_events_of_large_job_are_throttled_and_include_final_state(client, store):
    with create_running_job(store, 5000) as (job_store, job):
        start_time = time.monotonic()
        stream = await client.get(f"{BASE_PATH}/events?job={job.id}", headers=READ_HEADERS)
        first_line = await stream.content.readline()  # The first event is sent before the job changes.
        job_store.save_job(replace(job, state="cancelled"))
    events = await read_events(stream)
    assert time.monotonic() - start_time >= 0.9
    assert (first_line, [event["state"] for event in events]) == (b"event: job\n", ["running", "cancelled"])


async def test_cli_json_output_matches_api_responses(call_api, cli, runs):
    a, b = (run.id for run in runs)
    assert await call_api("GET", "/runs") == (200, cli("list", "--json").json)
    assert await call_api("GET", "/runs/{run_id}", run_id=a) == (200, cli("show", a, "--json").json)
    assert await call_api("GET", "/compare", query={"a": a, "b": b}) == (200, cli("compare", a, b, "--json").json)
    assert await call_api("GET", "/matrix") == (200, cli("matrix", "--json").json)
    assert await call_api("GET", "/jobs") == (200, cli("jobs", "--json").json)
    assert await call_api("GET", "/storage") == (200, cli("gc", "--dry-run", "--json").json)
    _, report = await call_api("GET", "/check", query={"run": a})
    assert report | {"ageMs": 0} == cli("check", "--run", a, "--json").json | {"ageMs": 0}


async def test_api_supports_every_editing_workflow_of_page(call_api, runs):
    passing, failing = runs
    task = {"task_key": passing.task_key}
    checks = [{"type": "max-failures", "max": 0}]
    _, preview = await call_api("POST", "/runs/{run_id}/preview", {"checks": checks}, run_id=failing.id)
    assert (preview["judgement"]["status"], preview["idle"]["status"]) == ("failed", "passed")
    assert (await call_api("GET", "/runs/{run_id}/suggestions", run_id=passing.id))[1]["suggestions"]

    edit = {"checks": checks, "revision": (await call_api("GET", "/tasks/{task_key}/checks", **task))[1]["revision"]}
    assert (await call_api("PUT", "/tasks/{task_key}/checks", edit, **task))[0] == 200
    assert (await call_api("PUT", "/tasks/{task_key}/checks", edit | {"checks": []}, **task))[0] == 409
    assert (await call_api("PUT", "/tasks/{task_key}/name", {"name": "Build"}, **task))[1]["name"] == "Build"
    assert (await call_api("GET", "/tasks/{task_key}/idle", **task))[1]["status"] == "passed"
    _, cell = await call_api("GET", "/matrix/cell", query={"taskKey": passing.task_key, "variant": failing.variant})
    assert [run["judgement"]["status"] for run in cell["runs"]] == ["failed"]
    _, row = await call_api("GET", "/compare/row", query={"a": passing.id, "b": failing.id, "aIndex": 0, "bIndex": 0})
    assert row["result"]["same"] is False

    _, atif = await call_api("GET", "/runs/{run_id}/atif", run_id=failing.id)
    assert (await call_api("DELETE", "/runs/{run_id}", run_id=failing.id))[0] == 200
    _, imported = await call_api("POST", "/import", atif, query={"name": "run.json"})
    move = {"taskKey": "task-0123456789ab"}
    assert (await call_api("PUT", "/runs/{run_id}/task", move, run_id=imported["runs"][0]["id"]))[
        1
    ].items() >= move.items()
    _, second_page = await call_api("GET", "/runs", query={"offset": 1, "limit": 1})
    assert (len(second_page["runs"]), second_page["total"]) == (1, 2)


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: f"{route.method} {route.path}")
async def test_route_requires_token_and_read_token_allows_only_get(call_api, route):
    path_values = dict.fromkeys(route.path_names, "x")
    for token in ("", "wrong"):
        assert (await call_api(route.method, route.path, token=token, **path_values))[0] == 401
    if route.method != "GET":
        assert (await call_api(route.method, route.path, token="read", **path_values))[0] == 403


async def test_granted_token_allows_writes_until_revoked_and_is_not_stored(call_api, store, runs):
    token = grant_token(store)
    file_names = [path.name for path in store.root.rglob("*")]
    assert not any(token in name for name in file_names)
    assert (await call_api("POST", "/storage/gc", token=next((store.root / "tokens").iterdir()).name))[0] == 401
    assert (await call_api("POST", "/storage/gc", token=token))[0] == 200
    revoke_tokens(store)
    assert (await call_api("POST", "/storage/gc", token=token))[0] == 401


@pytest.mark.parametrize("header", [{"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": "example.com"}])
async def test_foreign_origin_is_rejected_despite_valid_token(client, header):
    response = await client.get(f"{BASE_PATH}/runs", headers={"Authorization": "Bearer write", **header})
    content = await response.json()
    assert (response.status, content["error"]["code"]) == (403, "forbidden")
    assert_error_body(content)


async def test_page_requires_token_and_api_ignores_token_in_url(client):
    paths = ["/agent-lab/", "/agent-lab/?token=read", f"{BASE_PATH}/runs?token=write"]
    assert [(await client.get(path)).status for path in paths] == [401, 200, 401]


@pytest.mark.parametrize("name", ["../sidecar", "..", "a/b", "a\\b", "\0", "x" * 300])
async def test_ids_cannot_traverse_out_of_store_directories(call_api, store, runs, name):
    (store.root / "sidecar.json").write_text("{}")
    for method, template in (
        ("GET", "/runs/{run_id}"),
        ("DELETE", "/runs/{run_id}"),
        ("GET", "/tasks/{task_key}/checks"),
    ):
        assert (await call_api(method, template, run_id=name, task_key=name))[0] in (400, 404)
    assert (await call_api("GET", "/compare", query={"a": name, "b": name}))[0] == 400
    assert (store.root / "sidecar.json").exists()


@pytest.mark.parametrize(
    ("body", "expected_status", "expected_message"),
    [
        (b" " * (5 << 20), 413, "larger than 4 MiB"),
        (b'{"checks": ' + b"[" * 100_000, 400, "The request body"),
        (b'{"checks": [{"type": "max-failures", "max": 0, "mxa": 1}]}', 400, "Unknown key checks[0].mxa."),
        (b"\xff\xfe", 400, "The request body"),
    ],
    ids=["large", "deep", "unknown-key", "binary"],
)
async def test_invalid_body_is_rejected_with_cause(call_api, runs, body, expected_status, expected_message):
    status, content = await call_api("POST", "/runs/{run_id}/preview", body, run_id=runs[0].id)
    assert status == expected_status
    assert expected_message in content["error"]["message"]


async def test_invalid_query_and_unknown_route_use_standard_error_body(call_api, client):
    assert "Unknown key serch." in (await call_api("GET", "/runs", query={"serch": "x"}))[1]["error"]["message"]
    assert (await call_api("GET", "/runs", query={"limit": "-1"}))[0] == 400
    assert (await call_api("GET", "/compare"))[0] == 400
    response = await client.get(f"{BASE_PATH}/nothing", headers=READ_HEADERS)
    assert response.status == 404
    assert_error_body(await response.json())


async def test_starting_job_without_host_returns_503(call_api, runs):
    status, content = await call_api("POST", "/jobs", {"runs": [runs[0].id]})
    assert (status, content["error"]["message"]) == (503, "This needs a running DSH.")


async def test_unexpected_exception_uses_standard_error_body(call_api, monkeypatch):
    monkeypatch.setattr(JobStore, "get_page", lambda *_: 1 / 0)
    status, content = await call_api("GET", "/jobs")
    assert (status, content["error"]["messageCode"]) == (500, "common.unexpected-error")


@parametrize_languages
async def test_language_header_selects_language_of_errors(call_api, headers, language):
    error = (await call_api("GET", "/jobs/{job_id}", headers=headers, job_id="job-1"))[1]["error"]
    assert (error["code"], error["messageCode"]) == ("not-found", "jobs.not-found")
    assert error["parameters"] == {"job_id": "job-1"}
    assert "job-1" in error["message"]
    _, unauthorized = await call_api("GET", "/runs", token="wrong", headers=headers)
    _, invalid_query = await call_api("GET", "/runs", query={"limit": "0"}, headers=headers)
    texts = [error["message"], error["remedy"], unauthorized["error"]["message"]]
    assert_language([*texts, invalid_query["error"]["message"]], language)
    assert invalid_query["error"]["parameters"].items() >= {"source": "The query", "key_path": "limit"}.items()


@parametrize_languages
async def test_language_header_selects_language_of_check_details(call_api, runs, headers, language):
    body = {"checks": [{"type": "max-failures", "max": 0}, {"type": "file-exists", "path": "out.txt"}]}
    _, preview = await call_api("POST", "/runs/{run_id}/preview", body, headers=headers, run_id=runs[1].id)
    results = preview["judgement"]["results"]
    assert [result["status"] for result in results] == ["passed", "failed", "could-not-run"]
    assert_language([*(result["detail"] for result in results), results[2]["remedy"]], language)


@parametrize_languages
async def test_language_header_selects_language_of_job_events(client, store, headers, language):
    with create_running_job(store, 1) as (job_store, job):
        trial = replace(job.trials[0], state="could-not-run", result=TrialResult("could-not-run", fault=NO_API_KEY))
        job_store.save_job(replace(job, state="could-not-run"), [trial])
    (event,) = await read_events(await client.get(f"{BASE_PATH}/events?job={job.id}", headers=READ_HEADERS | headers))
    fault = event["trials"][0]["result"]["fault"]
    assert_language([event["title"], fault["cause"], fault["remedy"]], language)


@parametrize_languages
async def test_language_header_selects_language_of_check_descriptions(call_api, headers, language):
    _, document = await call_api("GET", "/openapi.json", headers=headers)
    schemas = [document["components"]["schemas"][check_type.__name__] for check_type in CHECK_TYPES]
    fields = [field for schema in schemas for key, field in schema["properties"].items() if key != "type"]
    assert_language([schema["description"] for schema in (*schemas, *fields)], language)


@pytest.mark.parametrize(
    ("option", "value"), [("--timeout", "0"), ("--repeats", "0"), ("--concurrency", "99"), ("--max-minutes", "nan")]
)
def test_replay_command_names_invalid_option_and_value(cli, runs, option, value):
    result = cli("replay", runs[0].id, option, value)
    assert result.exit_code == 2
    assert re.fullmatch(rf"agent-lab: Expected {option} to be .+, but found {value}(\.0)?\.\n", result.stderr)


def generate_fuzz_requests():
    """Return seeded requests that use each route's real parameter names with unusual values."""
    texts = (
        st.sampled_from(["RUN", "TASK", "acme/small@high", "", "0", "-1", "1e99", "9" * 30, "true", "%", "\0", "中"])
        | st.text()
    )
    keys = st.sampled_from(["checks", "type", "name", "taskKey", "revision", "max", "path", "text", "trial", "pattern"])
    check_types = st.sampled_from(["max-failures", "file-contains", "final-regex", "file-exists"])
    bodies = st.recursive(
        texts | check_types | st.integers() | st.none(), lambda inner: st.lists(inner) | st.dictionaries(keys, inner)
    )
    routes = st.sampled_from([route for route in ROUTES if route.path != "/events" and route.method != "DELETE"])

    @st.composite
    def draw_request(draw):
        route = draw(routes)
        path_values = {name: draw(texts.filter(bool)) for name in route.path_names}
        query = {name: draw(texts) for name in route.query_type.__struct_encode_fields__ if draw(st.integers(0, 3))}
        return route, path_values, query, draw(bodies) if route.body_type else None

    requests = []

    @given(draw_request())
    @settings(max_examples=400, suppress_health_check=list(HealthCheck))
    def collect_request(request):
        requests.append(request)

    collect_request()
    return requests


async def test_fuzzed_requests_cause_no_server_error_and_no_validator_text(call_api, runs):
    stored_ids = {"RUN": runs[0].id, "TASK": runs[0].task_key}
    for route, path_values, query, body in generate_fuzz_requests():
        path_values, query = (
            {key: stored_ids.get(text, text) for key, text in values.items()} for values in (path_values, query)
        )
        status, content = await call_api(route.method, route.path, body, query=query, **path_values)
        context = route.path, path_values, query, body, content
        assert status != 500, context
        assert not any(text in json.dumps(content) for text in VALIDATOR_TEXTS), context
