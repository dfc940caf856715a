"""The divisor that normalizes a predictor of a surface.

A GPU computes it in one kernel. For a few long rows it runs the elementwise steps as one kernel
each, and leaves the sums between them to CuPy.
"""

from typing import NamedTuple

from ..._engines.base import Engine
from ..._engines.fusion import fuse_rows
from ..._lib.typing import Array


class _TrimmedRows(NamedTuple):
    """The sorted values between two ranks."""

    offsets: Array  # from the lowest, so that equal values give exactly 0; 0 outside `mask`
    mask: Array
    size: Array  # (B, 1)


@fuse_rows
def _trim_rows(engine: Engine, sorted_x: Array, point_count: Array) -> list[_TrimmedRows]:
    """Return all of the `point_count` values, and then those without the outer deciles."""
    xp, ranks, results = engine.xp, engine.rows.get_column_indices(sorted_x), []
    for trim_count in (0 * point_count, (point_count + 9) // 10):
        mask = (ranks >= trim_count) & (ranks < point_count - trim_count)
        count = point_count - 2 * trim_count
        min_x = engine.rows.gather(sorted_x, xp.where(count > 0, trim_count, 0))
        offsets = xp.where(mask, sorted_x - min_x, 0.0)
        results.append(_TrimmedRows(offsets, mask, xp.astype(count, engine.value_dtype)))
    return results


@fuse_rows
def _square_deviations(
    engine: Engine, samples: list[_TrimmedRows], sums: list[Array]
) -> list[Array]:
    deviations = (
        engine.xp.where(sample.mask, sample.offsets - total / sample.size, 0.0)
        for sample, total in zip(samples, sums, strict=True)
    )
    return [deviation * deviation for deviation in deviations]


@fuse_rows
def _select_last_positive_std(
    engine: Engine, counts: list[Array], square_sums: list[Array]
) -> Array:
    scale = engine.arrays.scalar(1.0)
    for count, square_sum in zip(counts, square_sums, strict=True):
        std = engine.xp.sqrt(square_sum / (count - 1.0))
        scale = engine.xp.where(std > 0.0, std, scale)
    return scale


@fuse_rows
def compute_trimmed_std(engine: Engine, sorted_x: Array, point_count: Array) -> Array:
    """Return the standard deviation without the outer deciles, or with them if that is 0, or 1.

    Each row of `sorted_x` has `point_count` ascending values, followed by inf.
    """
    xp, samples = engine.xp, _trim_rows(engine, sorted_x, point_count)
    sums = [xp.sum(sample.offsets, axis=1, keepdims=True) for sample in samples]
    squares = _square_deviations(engine, samples, sums)
    square_sums = [xp.sum(square, axis=1, keepdims=True) for square in squares]
    return _select_last_positive_std(engine, [sample.size for sample in samples], square_sums)
