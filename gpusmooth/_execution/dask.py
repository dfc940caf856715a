"""Running a statistic lazily on Dask arrays, with each block of whole series as one batch."""

import dask.array as da
import numpy as np

from .._inputs.batch import Batch
from .._lib.typing import Array
from .block import BlockFunction
from .frameworks.operation import TENSOR_PLACEHOLDER, Operation
from .statistic import BoundStatistic


def _regularize_chunks(sizes: tuple[int, ...]) -> tuple[int, ...] | int:
    """Return chunks for one axis that Zarr accepts: all equal, except for a smaller last one."""
    if len(set(sizes[:-1])) > 1 or not 0 < sizes[-1] < 2 * sizes[0]:
        return max(sizes)
    return sizes if sizes[-1] <= sizes[0] else sizes[0]  # only the last chunk is split


def _rechunk_series(y: da.Array) -> da.Array:
    """Return `y` in regular blocks of whole series, of about the size that the user chose."""
    chunks = y.chunks
    if y.numblocks[-1] > 1 and y.size:
        max_block_bytes = max(int(np.prod(y.chunksize)), y.shape[-1], 2**20) * y.dtype.itemsize
        auto_chunks = ("auto",) * (y.ndim - 1) + (-1,)
        chunks = da.core.normalize_chunks(auto_chunks, y.shape, max_block_bytes, y.dtype, y.chunks)
    return y.rechunk((*map(_regularize_chunks, chunks[:-1]), -1))


def run_with_dask(batch: Batch, statistic: BoundStatistic) -> list[Array]:
    """Return the outputs of `statistic` as Dask arrays."""
    y: da.Array = batch.y
    if any(np.isnan(length) for length in y.shape):
        raise ValueError("y has chunks of unknown size. Call y.compute_chunk_sizes() first.")
    y = _rechunk_series(y)

    def chunk_like_y(array: Array) -> Array:
        chunks = [c if n != 1 else -1 for c, n in zip(y.chunks, array.shape[:-1], strict=False)]
        if isinstance(array, da.Array):
            return array.rechunk((*chunks, -1))
        return da.from_array(array, (*chunks, -1), asarray=False)

    # Dask runs the blocks in parallel, so each takes one thread. It has its own progress bars.
    execution = batch.with_execution(workers=batch.execution.workers or 1, progress=False).execution
    # Each task holds the operation, so that must not reference the arrays.
    template, outputs = batch.arrays.map(lambda _: TENSOR_PLACEHOLDER), statistic.outputs
    operation = Operation(statistic.with_dtypes(str), template, batch.model, execution, ())
    input_signature = ",".join(f"(in{i})" for i in range(len(batch.arrays.flatten())))
    output_signature = ",".join(f"(out{i})" for i in range(len(outputs)))
    meta = np.asarray(y._meta) if isinstance(y._meta, np.ndarray) else y._meta
    metas = tuple(meta.astype(output.dtype) for output in outputs)
    results = da.apply_gufunc(
        BlockFunction(operation),
        f"{input_signature}->{output_signature}",
        y,
        *map(chunk_like_y, batch.arrays.flatten()[1:]),
        output_sizes={f"out{i}": output.width for i, output in enumerate(outputs)},
        meta=metas if len(metas) > 1 else metas[0],
    )
    return list(results) if len(outputs) > 1 else [results]
