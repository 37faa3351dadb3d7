"""Measures Agent Lab against reference implementations. See `python -m benchmarks --help`."""
