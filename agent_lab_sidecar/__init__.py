"""Agent Lab: record, replay, compare and gate DeepSeek Harness sessions."""

__version__ = "0.7.0"
