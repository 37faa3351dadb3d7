"""Confines the processes and the file tools that work in a copy, so that they cannot see the solution."""
