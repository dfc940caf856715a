"""Kernel source in the subset of Python that `cupyx.jit` accepts.

There, `and` and `or` may evaluate both operands, so neither can guard an index.
"""
