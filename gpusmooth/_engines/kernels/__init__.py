"""Kernel source that the CPU and CUDA engines share, written in the operations of `intrinsics`.

The functions run only after `specialize.bind` has copied them for a compiler. Numba and `cupyx.jit`
must both accept this source, so it has no default arguments, chained comparisons, `~`,
comprehensions or local arrays, and each variable keeps one type.
"""
