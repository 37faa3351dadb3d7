"""Suite files, the planner of suite jobs, and promotion of runs to tasks."""
