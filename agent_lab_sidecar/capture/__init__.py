"""Parses DSH session logs, ATIF trajectories and dsh-agent-lab 0.4 files into runs."""
