"""Pass rates, matrix aggregation and regression tests. No I/O."""
