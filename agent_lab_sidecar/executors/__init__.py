"""Host connections, and the local and Dask executors."""
