"""Reference implementations, generated cases and data for the tests and benchmarks."""
