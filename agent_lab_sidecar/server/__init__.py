"""The HTTP API and the entry point of the sidecar."""
