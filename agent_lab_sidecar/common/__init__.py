"""Code that knows nothing about runs or DSH, one topic per module."""
