"""The use cases that need a host or a job, and the task group that they run in."""
