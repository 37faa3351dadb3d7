"""The agent_experiment_* tools, with which a model runs and compares presets."""
