"""The HTTP API and the command line still have everything that 0.5 had."""

import json
import re
import subprocess
import urllib.parse
import urllib.request

import pytest

from tests.released.helpers import EXPECTED, FIXTURE_DIRECTORY
from tests.support.dsh_environment import AGENT_LAB


def fetch_openapi_document():
    with subprocess.Popen([*AGENT_LAB, "serve"], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = urllib.parse.urlsplit(server.stdout.readline().strip())
            (token,) = urllib.parse.parse_qs(address.query)["token"]
            url = f"http://{address.netloc}/agent-lab/api/openapi.json"
            request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as response:
                return json.load(response)
        finally:
            server.terminate()


class ApiSurface:
    """An OpenAPI document as a set of key paths. References are resolved, so the names of schemas may change."""

    def __init__(self, document):
        self._schemas = document["components"]["schemas"]
        self.key_paths = set()
        self.required_inputs = set()
        for route, operations in document["paths"].items():
            for method, operation in operations.items():
                self._add_operation((f"{method.upper()} {route}",), operation)

    def _add_operation(self, key_path, operation):
        self.key_paths |= {key_path, (*key_path, f"operationId={operation['operationId']}")}
        for parameter in operation.get("parameters", []):
            parameter_path = (*key_path, f"{parameter['in']}:{parameter['name']}")
            self._add_schema(parameter_path, parameter["schema"], is_input=True)
            if parameter.get("required"):
                self.required_inputs.add(parameter_path)
        for status, response in operation["responses"].items():
            for media_type, content in response.get("content", {}).items():
                self._add_schema((*key_path, f"{status} {media_type}"), content.get("schema", {}), is_input=False)
        body = operation.get("requestBody", {})
        for media_type, content in body.get("content", {}).items():
            body_path = (*key_path, f"body {media_type}")
            self._add_schema(body_path, content.get("schema", {}), is_input=True)
            if body.get("required"):
                self.required_inputs.add(body_path)

    def _add_schema(self, key_path, schema, *, is_input, ancestors=()):
        if not isinstance(schema, dict):
            return
        self.key_paths.add(key_path)
        if reference := schema.get("$ref"):
            if reference not in ancestors:
                target = self._schemas[reference.rpartition("/")[2]]
                self._add_schema(key_path, target, is_input=is_input, ancestors=(*ancestors, reference))
            return
        if "type" in schema:
            self.key_paths.add((*key_path, f"type={schema['type']}"))
        self.key_paths |= {(*key_path, f"enum={value}") for value in schema.get("enum", [])}
        if is_input:
            self.required_inputs |= {(*key_path, name) for name in schema.get("required", [])}
        tags = {reference: tag for tag, reference in schema.get("discriminator", {}).get("mapping", {}).items()}
        children = [((name,), child) for name, child in schema.get("properties", {}).items()]
        children += [((f"[{index}]",), child) for index, child in enumerate(schema.get("prefixItems", []))]
        children += [(("[]",), schema.get("items")), (("{}",), schema.get("additionalProperties"))]
        for member in schema.get("anyOf", []) + schema.get("oneOf", []):
            tag = tags.get(member.get("$ref"))
            children.append(((f"<{tag}>",) if tag else (), member))
        for keys, child in children:
            self._add_schema((*key_path, *keys), child, is_input=is_input, ancestors=ancestors)


def test_http_api_removes_nothing_and_requires_nothing_new():
    released = ApiSurface(json.loads((FIXTURE_DIRECTORY / "openapi.json").read_bytes()))
    current = ApiSurface(fetch_openapi_document())

    assert sorted(released.key_paths - current.key_paths) == []
    # A new route, or a new optional object, may have required inputs of its own.
    new_inputs = current.required_inputs - released.required_inputs
    assert sorted(key_path for key_path in new_inputs if key_path[:-1] in released.key_paths) == []


@pytest.mark.parametrize("command", EXPECTED["commands"])
def test_command_has_its_options(cli, command):
    result = cli(command, "--help")
    options = re.findall(r"(?:^  |, | / )(--?[a-z][\w-]*)", result.stdout.partition("Options:")[2], re.MULTILINE)

    assert result.exit_code == 0
    assert set(EXPECTED["commands"][command]) - set(options) == set()
