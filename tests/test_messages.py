"""The catalogs are complete, and agree with each other and with the source."""

import ast
from string import Formatter

import msgspec
import pytest

from agent_lab_sidecar.checks.registry import CHECK_TYPES, localize_schemas
from agent_lab_sidecar.common.messages import CATALOG_DIRECTORY, list_namespaces, load_catalog

SOURCE_NODES = [
    (path, node)
    for path in CATALOG_DIRECTORY.parent.rglob("*.py")
    for node in ast.walk(ast.parse(path.read_bytes()))
    if isinstance(node, ast.Call | ast.Constant)
]
LITERALS = {node.value for _, node in SOURCE_NODES if isinstance(node, ast.Constant)}
NAMESPACES = sorted(list_namespaces())


def list_placeholders(template):
    return {name for _, name, _, _ in Formatter().parse(template) if name is not None}


def list_literal_codes(node):
    if isinstance(node, ast.IfExp):
        return list_literal_codes(node.body) + list_literal_codes(node.orelse)
    assert not isinstance(node, ast.JoinedStr), f"Line {node.lineno}: a code must be a literal, so that grep finds it"
    return [node.value] if isinstance(node, ast.Constant) else []


def list_check_descriptions(*, localize):
    """The codes of these descriptions are derived from the registry, so they are not literals."""
    _, schemas = msgspec.json.schema_components(CHECK_TYPES)
    if localize:
        localize_schemas(schemas)
    fields = [field for schema in schemas.values() for key, field in schema["properties"].items() if key != "type"]
    return [schema["description"] for schema in (*schemas.values(), *fields)]


def find_call_errors(call):
    keywords = {keyword.arg for keyword in call.keywords}
    for code in list_literal_codes(call.args[0]):
        namespace = code.partition(".")[0]
        catalog = load_catalog(namespace, "en") if namespace in NAMESPACES else {}
        if code not in catalog:
            yield f"{code} is not in the catalog"
        elif None not in keywords:
            required = list_placeholders(catalog[code]) | list_placeholders(catalog.get(f"{code}.remedy", ""))
            yield from (f"{code} needs the parameter {name}" for name in required - keywords)


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_chinese_catalog_has_every_code_with_the_same_parameters(namespace):
    english, chinese = (load_catalog(namespace, language) for language in ("en", "zh"))

    assert {code: list_placeholders(chinese[code]) for code in chinese} == {
        code: list_placeholders(english[code]) for code in english
    }
    assert [code for code in english if not code.startswith(f"{namespace}.")] == []
    assert [code for code in english if not all(map(str.isidentifier, list_placeholders(english[code])))] == []


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_catalog_has_no_unused_code(namespace):
    used_codes = LITERALS | {description.code for description in list_check_descriptions(localize=True)}

    assert [code for code in load_catalog(namespace, "en") if code.removesuffix(".remedy") not in used_codes] == []


def test_check_type_catalog_equals_the_descriptions_in_the_source():
    assert list_check_descriptions(localize=True) == list_check_descriptions(localize=False)


def test_every_message_in_the_source_is_in_the_catalog_with_its_parameters():
    calls = [
        (path, node)
        for path, node in SOURCE_NODES
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Message" and node.args
    ]

    assert calls
    assert [f"{path.name}:{call.lineno}: {error}" for path, call in calls for error in find_call_errors(call)] == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("Message('common.absent')", ["common.absent is not in the catalog"]),
        ("Message('common.read-failed', path=1)", ["common.read-failed needs the parameter reason"]),
    ],
)
def test_invalid_message_call_is_detected(source, expected):
    assert list(find_call_errors(ast.parse(source, mode="eval").body)) == expected
