"""Plans replay jobs."""
