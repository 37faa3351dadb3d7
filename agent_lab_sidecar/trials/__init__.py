"""The specification of a trial, and its execution in one host."""
