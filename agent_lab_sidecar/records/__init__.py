"""Frozen structs, keys and settings that the other packages share. No I/O."""
