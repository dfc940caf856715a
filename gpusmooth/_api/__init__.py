"""The public functions: signatures, docstrings, argument parsing and result wrapping."""
