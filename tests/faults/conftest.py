import json
import os
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from agent_lab_sidecar.common.codec import encode_indented
from tests.support.builders import build_run


@pytest.fixture
def mount_filesystem(dsh_environment):
    """A function that mounts a file system until the test ends. It skips the test if the mount fails."""
    with ExitStack() as stack:

        def mount_directory(directory, *options):
            directory.mkdir(parents=True, exist_ok=True)
            argv = ["mount", *options, directory]
            if not shutil.which("mount") or subprocess.run(argv, capture_output=True).returncode:
                pytest.skip("this user cannot mount a file system")
            stack.callback(subprocess.run, ["umount", "--lazy", directory], check=True)

        yield mount_directory


@pytest.fixture
def make_store_read_only(dsh_environment, mount_filesystem):
    def remove_write_access():
        if os.geteuid() == 0:  # File modes do not apply to root.
            mount_filesystem(dsh_environment.store, "--bind", "-o", "ro", dsh_environment.store)
        else:
            subprocess.run(["chmod", "-R", "a-w", dsh_environment.store], check=True)

    yield remove_write_access
    subprocess.run(["chmod", "-R", "u+w", dsh_environment.store], capture_output=True)


@pytest.fixture
def build_run_json():
    """A function that returns the JSON value of a run file, for an import."""
    return lambda name, **fields: json.loads(encode_indented(build_run(id=f"run-{name}", **fields)))
