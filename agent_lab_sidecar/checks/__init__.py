"""The check types, their registry, and their synchronous evaluation against evidence."""
