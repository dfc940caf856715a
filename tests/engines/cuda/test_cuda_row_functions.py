"""Row functions give on a GPU what they give on NumPy, in one launch."""

import sys
from math import inf
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpusmooth._engines.cuda.device import get_cuda_device
from gpusmooth._engines.cuda.engine import CudaEngine
from gpusmooth._engines.formulas.robust import compute_bisquare
from gpusmooth._engines.fusion import fuse_rows
from gpusmooth._engines.matrix.engine import MatrixEngine
from gpusmooth._lib.arrays import row_dot, safe_divide


class Range(NamedTuple):
    minimum: object
    maximum: object


@fuse_rows
def compute_range(engine, values):
    return Range(
        *(reduce(values, axis=1, keepdims=True) for reduce in (engine.xp.min, engine.xp.max))
    )


@fuse_rows
def use_every_operation(engine, y, x, targets, scale, *, factor, lag=1):
    xp, rows = engine.xp, engine.rows
    columns = rows.get_column_indices(y)
    count = rows.count_true(y > 0.0)
    mean = safe_divide(row_dot(y, xp.ones_like(y)), xp.astype(count, y.dtype))
    residuals = abs(y - mean) * (1.0 - factor)
    widths, max_rank = rows.count_true(y == y), count - xp.sign(count)
    median = rows.select_ranks(xp.where(y > 0.0, residuals, inf), widths, max_rank)
    previous = rows.gather(y, xp.where(columns >= lag, columns - lag, 0))
    elementwise = xp.exp(-(y**2)) + xp.log(abs(y) ** 0.5) + xp.round(y) + xp.floor(2 / y) + 2.0**y
    return (
        compute_range(engine, residuals),
        median,
        compute_bisquare(residuals, median + 1.0, xp.ones_like(y)),
        xp.cumulative_sum(y - previous, axis=1) / scale,
        xp.maximum(elementwise, 1.0) * xp.sign(y),
        ~xp.isnan(y) & (columns % 3 == 1) | (y != previous),
        x - xp.sum(x, axis=1, keepdims=True),
        targets * mean + columns.dtype.itemsize,
        xp.sqrt(scale),
        rows.shift(rows.shift(xp.where(columns % 2 == 0, residuals, y), 1, inf) * y, 2, 0.0),
    )


def flatten_result(result):
    return [*result[0], *result[1:]]


@pytest.mark.parametrize(
    ("dtype", "width"), [("float64", 1), ("float64", 75), ("float64", 9000), ("float32", 75)]
)
def test_row_function_matches_numpy(cupy, rng, dtype, width):
    row_count = 1 if width > 1000 else 7
    arrays = [
        rng.standard_normal((row_count, width + 2)).astype(dtype),
        rng.random((1, width)),
        rng.random((row_count, 300)).astype(dtype),
        1 + rng.random((row_count, 1)).astype(dtype),
    ]

    def call_function(engine, y, *others):
        return use_every_operation(engine, y[:, 2:], *others, factor=0.25, lag=2)

    engine = CudaEngine(get_cuda_device(), use_float32=dtype == "float32")
    actual = call_function(engine, *map(cupy.asarray, arrays))
    expected = call_function(MatrixEngine.from_namespace(np, "cpu"), *arrays)
    assert isinstance(actual[0], Range)
    tolerance = 1e-4 if dtype == "float32" else 1e-10
    for actual_array, array in zip(*map(flatten_result, (actual, expected)), strict=True):
        assert actual_array.shape == array.shape
        assert actual_array.dtype == array.dtype or dtype == "float32"
        assert_allclose(actual_array.get(), array, rtol=tolerance, atol=tolerance)


def test_row_function_takes_one_launch_and_propagates_nan(cupy, install_device):
    engine, values = CudaEngine(get_cuda_device()), cupy.asarray([[1.0, 3.0], [np.nan, 2.0]])
    with sys.modules["emulated_cuda"].count_operations() as counts:
        actual = compute_range(engine, values)
    assert counts.launches == {"compute_range_kernel": 1}
    assert_allclose(cupy.concatenate(actual, axis=1).get(), [[1, 3], [np.nan, np.nan]])


def test_row_function_cannot_branch_on_a_value(cupy):
    clip_if_positive = fuse_rows(lambda engine, values, limit: values if limit > 0 else -values)
    with pytest.raises(ValueError, match="cannot branch"):
        clip_if_positive(CudaEngine(get_cuda_device()), cupy.ones((1, 3)), 1.0)
