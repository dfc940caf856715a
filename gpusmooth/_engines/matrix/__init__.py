"""The matrix engine: array API code that supports every statistic on every backend."""
