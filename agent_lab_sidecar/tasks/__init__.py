"""A task's checks, suggestions, gate and matrix."""
