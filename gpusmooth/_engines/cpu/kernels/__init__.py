"""Kernel source that only Numba compiles.

A kernel processes the work items from `item_start` to `item_stop`. Its arrays have one row for each
of B series, or one row that all share. A series has N points and M targets, including padding.
"""
