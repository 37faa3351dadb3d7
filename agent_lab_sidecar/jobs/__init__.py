"""The job store, the scheduler, and the protocols of planners and executors."""
