"""The docs and the package metadata are consistent with the code."""

import json
import os
import re
import subprocess
import sys
import tomllib

import pytest

from agent_lab_sidecar import __version__
from agent_lab_sidecar.dsh.bundle import BUNDLE_ROOT
from scripts.reference import render_pages

PAGES = [*BUNDLE_ROOT.glob("*.md"), *BUNDLE_ROOT.glob("docs/*.md")]


def test_generated_references_are_up_to_date():
    stale_pages = [page.name for page, text in render_pages().items() if page.read_text("utf-8") != text]
    assert not stale_pages, "Run scripts/reference.py"


def test_manifests_have_the_package_version():
    assert tomllib.loads((BUNDLE_ROOT / "pyproject.toml").read_text())["project"]["version"] == __version__
    assert json.loads((BUNDLE_ROOT / "package.json").read_text())["version"] == __version__


@pytest.mark.parametrize(
    "platform",
    ["aarch64-apple-darwin", "x86_64-apple-darwin", "aarch64-manylinux_2_28", "x86_64-manylinux_2_28", "windows"],
)
def test_dependencies_have_wheels_for_the_oldest_supported_platforms(platform, tmp_path):
    options = ["--frozen", "--offline", "--dry-run", "--no-build", "--no-dev", "--all-extras", "--no-install-project"]
    subprocess.run(
        ["uv", "sync", *options, "--python", sys.executable, "--python-platform", platform],
        cwd=BUNDLE_ROOT,
        env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": "15.0", "UV_PROJECT_ENVIRONMENT": str(tmp_path / "unused")},
        check=True,
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target_path = page.parent / target if target else page
        assert target_path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor
