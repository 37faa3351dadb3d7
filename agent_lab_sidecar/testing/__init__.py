"""A scripted model for the demo and for tests."""
