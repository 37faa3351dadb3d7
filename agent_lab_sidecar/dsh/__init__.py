"""Finds DeepSeek Harness, installs the plugin into it, launches it and calls it."""
