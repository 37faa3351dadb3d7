"""Creates, restores and removes working copies of snapshots."""
