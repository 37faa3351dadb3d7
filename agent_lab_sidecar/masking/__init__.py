"""Detects secrets and replaces them with placeholders."""
