"""The statistics. Each takes a `Chunk` of arrays, and returns arrays or a NamedTuple of them.

A result has a row for each series, or one row for all. No statistic depends on containers, threads
or devices. Each is declared by a `spec.StatisticSpec`.

In shapes, B counts the series, N their points and M their targets. An array that all series share
may have 1 in place of B. "Engine order" is sorted by x and compacted; "input order" is the user's.
"""
