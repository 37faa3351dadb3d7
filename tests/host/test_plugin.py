"""Process lifecycle and access control of the shim and the sidecar."""

import http.client
import json
import sys
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.dsh_environment import API_KEY, FIX_PROMPT, ApiError, has_exited, wait_until


def get_http_status(origin, path, **headers):
    connection = http.client.HTTPConnection(urlsplit(origin).netloc)
    connection.request("GET", f"/agent-lab/{path}", headers=headers)
    with connection.getresponse() as response:
        return response.status


def test_proxy_serves_only_requests_that_dsh_authorizes(dsh):
    (cookie_jar,) = [handler.cookiejar for handler in dsh.browser.handlers if hasattr(handler, "cookiejar")]
    cookie_header = "; ".join(f"{cookie.name}={cookie.value}" for cookie in cookie_jar)
    assert get_http_status(dsh.origin, "api/runs", Cookie=cookie_header) == 200
    assert get_http_status(dsh.origin, "api/runs") == 401
    assert get_http_status(dsh.origin, "api/events") == 401
    assert get_http_status(dsh.origin, "api/runs", Cookie=cookie_header, Origin="https://example.com") == 403
    assert get_http_status(dsh.origin, "api/runs", Cookie=cookie_header, Host="example.com") == 403


def test_sidecar_listens_on_loopback_requires_a_token_and_has_no_api_key(dsh):
    sidecar, address = dsh.get_sidecar_process(), json.loads((dsh.store / "sidecar.json").read_text())
    listening_addresses = [
        connection.laddr.ip for connection in sidecar.net_connections() if connection.status == psutil.CONN_LISTEN
    ]
    assert listening_addresses == ["127.0.0.1"]
    assert get_http_status(address["url"], "api/runs") == 401
    assert get_http_status(address["url"], "api/runs", Authorization=f"Bearer {address['token']}") == 200
    assert API_KEY not in json.dumps([sidecar.environ(), sidecar.cmdline()])
    assert dsh.store.stat().st_mode & 0o077 == 0


def test_turn_that_starts_during_a_sidecar_restart_gets_a_snapshot(dsh):
    old_sidecar = dsh.get_sidecar_process()
    old_sidecar.kill()
    wait_until(lambda: has_exited(old_sidecar))
    run = dsh.record_baseline()
    assert dsh.get_sidecar_process().pid != old_sidecar.pid
    assert run["files"]["changes"] == [{"path": "calc.py", "kind": "changed"}], run["files"]


def test_rpc_transfers_lone_surrogates_and_line_separators(dsh):
    run = dsh.record_baseline("中文\ud83d and\u2028more")
    assert run["prompt"] == dsh.run_replay(run)["prompt"] == "中文\ufffd and\u2028more"


def test_doctor_passes_all_checks(dsh):
    result = dsh.run_cli("doctor", "--json")
    assert [(check["name"], check["ok"]) for check in result.json["checks"]] == [
        (name, True) for name in ("host", "profile", "store", "sandbox", "isolation", "key", "tools")
    ]
    assert result.returncode == 0


def test_doctor_reports_a_remedy_for_each_failed_check(dsh_environment):
    (dsh_environment.store / "runs").mkdir(parents=True)
    (dsh_environment.store / "runs" / "run-1.json").write_text("{")
    del dsh_environment.env["DEEPSEEK_API_KEY"]
    result = dsh_environment.run_cli("doctor", "--json", PATH=str(dsh_environment.directory))
    remedies = {check["name"]: check["remedy"] for check in result.json["checks"] if not check["ok"]}
    assert (result.returncode, set(remedies)) == (2, {"store", "sandbox", "key"})
    assert "apt-get install bubblewrap" in remedies["sandbox"]


@pytest.mark.parametrize("stop_method", ["terminate", "kill"])
def test_sidecar_exits_with_the_host(dsh_environment, stop_method):
    dsh_environment.start().wait_for_sidecar()
    sidecar = dsh_environment.get_sidecar_process()
    getattr(dsh_environment.process, stop_method)()
    wait_until(lambda: has_exited(sidecar), 10)
    assert not list(dsh_environment.store.glob("sidecar*"))


@pytest.mark.parametrize(
    ("python", "cause"),
    [("/no/such/python", "could not be run"), (sys._base_executable, "agent_lab_sidecar")],
    ids=["missing-interpreter", "missing-package"],
)
def test_python_startup_failure_reports_a_remedy_and_dsh_keeps_working(dsh_environment, python, cause):
    dsh_environment.start(config={"python": python})
    with pytest.raises(ApiError, match="Run `agent-lab install`") as error:
        dsh_environment.call_api("runs")
    assert (error.value.status, error.value.code, cause in str(error.value)) == (503, "sidecar-down", True)
    project = dsh_environment.create_project()
    dsh_environment.create_session(project, FIX_PROMPT)
    assert "a + b" in (project / "calc.py").read_text()
