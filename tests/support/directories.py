"""Creates and reads directory trees for tests."""

import os
import stat
import subprocess

import pytest

posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX modes, links or signals")


def write_files(directory, files):
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def run_git(directory, *args, check=True):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "protocol.file.allow=always"]
    result = subprocess.run([*command, *map(str, args)], cwd=directory, capture_output=True, check=check)
    return os.fsdecode(result.stdout).rstrip()


def commit_files(directory, files, message="change"):
    write_files(directory, files)
    if not (directory / ".git").exists():
        run_git(directory, "init", "-q", "-b", "main")
    run_git(directory, "add", "-A")
    run_git(directory, "commit", "-qm", message)
    return run_git(directory, "rev-parse", "HEAD")


def read_tree(directory, with_git=False):
    """Return the mode, contents, mtime or symlink target of each path under `directory`."""
    entries = {}
    for parent, subdirectories, files in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if with_git or name != ".git"]
        for name in subdirectories + files:
            path = os.path.join(parent, name)
            status = os.lstat(path)
            content = os.readlink(path) if stat.S_ISLNK(status.st_mode) else None
            if stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    content = file.read(), status.st_mtime_ns
            if with_git or name != ".git":
                entries[os.path.relpath(path, directory)] = status.st_mode, content, with_git and status.st_ctime_ns
    return entries


def list_changes(snapshots, old_id, new_id):
    return {change.path: change.kind for change in snapshots.list_changes(old_id, new_id)}
