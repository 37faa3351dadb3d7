import importlib
import pkgutil
import subprocess
import sys

import msgspec

from agent_lab_sidecar import checks
from agent_lab_sidecar.checks.base import BaseCheck, EvidenceRequest
from agent_lab_sidecar.checks.registry import CHECK_TYPES, localize_schemas
from agent_lab_sidecar.grading.collection import COLLECTORS


def find_subclasses(base):
    """Returns the subclasses of `base` in all modules of the package, including modules that nothing imports."""
    modules = [
        importlib.import_module(info.name) for info in pkgutil.iter_modules(checks.__path__, f"{checks.__name__}.")
    ]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    return {cls for cls in classes if issubclass(cls, base) and cls is not base}


def test_registry_lists_every_concrete_check_type_sorted_by_tag():
    concrete_types = [cls for cls in find_subclasses(BaseCheck) if cls.evaluate is not BaseCheck.evaluate]

    assert list(CHECK_TYPES) == sorted(concrete_types, key=lambda cls: cls.__struct_config__.tag)


def test_every_request_type_has_a_collector():
    assert find_subclasses(EvidenceRequest) == set(COLLECTORS)


def test_localize_schemas_replaces_descriptions_by_messages():
    _, schemas = msgspec.json.schema_components(CHECK_TYPES)
    schemas = {"MaxTotalTokens": schemas["MaxTotalTokens"], "Other": {"description": "Not a check."}}
    localize_schemas(schemas)
    schema = schemas["MaxTotalTokens"]

    assert schema["description"].code == "check-types.max-total-tokens"
    assert {key: field["description"].code for key, field in schema["properties"].items() if key != "type"} == {
        "max": "check-types.max-total-tokens.max",
        "includeCache": "check-types.max-total-tokens.includeCache",
        "hard": "check-types.hard",
    }
    assert schema["properties"]["max"]["description"].render("zh") == "最多允许的 token 数。"
    assert schemas["Other"] == {"description": "Not a check."}


def test_importing_checks_does_not_load_the_check_type_catalog():
    script = """
import sys
sys.addaudithook(lambda event, args: print(args[0]) if event == "open" else None)
import agent_lab_sidecar.checks.evaluation
"""
    opened_paths = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout

    assert "registry" in opened_paths
    assert "check-types" not in opened_paths
