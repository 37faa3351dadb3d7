"""Collects the evidence that checks request, caches it by key, and grades runs."""
