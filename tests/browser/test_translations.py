"""Completeness of the page's locale catalogs."""

import json
import re

from agent_lab_sidecar.dsh.bundle import BUNDLE_ROOT


def read_placeholders(language):
    catalog = json.loads((BUNDLE_ROOT / "client" / "src" / "locale" / f"{language}.json").read_text("utf-8"))
    return {key: set(re.findall(r"\{(\w+)\}", template)) for key, template in catalog.items()}


def test_catalogs_have_same_keys_and_placeholders():
    assert read_placeholders("zh") == read_placeholders("en")
