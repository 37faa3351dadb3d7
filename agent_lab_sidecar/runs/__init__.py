"""Import, export, search and comparison of stored runs."""
