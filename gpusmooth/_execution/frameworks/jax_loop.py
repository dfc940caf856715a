"""A batch under `jax.jit`. A Python loop over chunks would be unrolled, so JAX runs the loop."""

import dataclasses
import math

import jax

from ..._engines.base import Engine
from ..._inputs.chunk import SharedFlags
from ..._lib.typing import Array
from ..chunking import slice_chunk
from ..statistic import ChunkEvaluator


def run_under_jit(evaluator: ChunkEvaluator, engine: Engine, point_count: int) -> list[Array]:
    """Return the outputs, computed by `jax.lax.map` over series of `point_count` points."""
    shape, series_count = evaluator.batch.shape, math.prod(evaluator.batch.shape)
    full_slices = tuple(slice(0, length) for length in shape)
    all_rows = evaluator.batch.arrays.map(lambda array: slice_chunk(array, full_slices))
    arrays = evaluator.make_chunk(all_rows, engine).to_engine_arrays()
    per_series_arrays = {i: a for i, a in enumerate(arrays.flatten()) if len(a) == series_count}
    evaluator = dataclasses.replace(evaluator, shared_flags=SharedFlags())

    def compute_series(rows: dict[int, Array]) -> list[Array]:
        row_arrays = (rows[i][None, :] if i in rows else a for i, a in enumerate(arrays.flatten()))
        return evaluator.compute_chunk(arrays.unflatten(row_arrays), engine)

    batch_size = min(max(1, 2**23 // point_count**2), series_count)
    results = jax.lax.map(compute_series, per_series_arrays, batch_size=batch_size)
    return [
        result.reshape(*shape, output.width).astype(output.dtype)
        for result, output in zip(results, evaluator.statistic.outputs, strict=True)
    ]
