"""Normalization, alignment and scoring of two runs. No I/O."""
