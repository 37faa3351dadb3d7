"""The key files of a workspace as ignore rules."""

from ..common.globs import compile_ignore_rules
from .key_files import KEY_DIRECTORIES, KEY_FILE_GLOBS, TEMPLATE_FILES

KEY_FILE_PATTERNS = compile_ignore_rules(
    [*KEY_FILE_GLOBS, *(f"{name}/" for name in KEY_DIRECTORIES), *(f"!{name}" for name in TEMPLATE_FILES)]
)
"""Matching files are never stored in a snapshot, even if git tracks them."""
