"""The content-addressed snapshot database."""
