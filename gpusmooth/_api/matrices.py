"""The `kernel_matrix` and `smoother_matrix` functions."""

import math
from typing import TYPE_CHECKING, NamedTuple, cast

import array_api_compat as compat
import numpy as np

from .._adapters import get_adapter_class, unwrap_values
from .._execution.schedule import run_statistic
from .._inputs.arrays import NUMERIC_KINDS, as_array
from .._inputs.options import Device, ExecutionOptions, Kernel, ModelOptions, Side
from .._lib.arrays import get_namespace
from .._stats import smoother
from .call import ParsedCall, resolve_span
from .docstrings import Data, Result, expand_docstring

if TYPE_CHECKING:
    from .._adapters.groups import GroupedAdapter

MAX_MATRIX_ENTRIES = 2**30  # 8 GiB


class _MatrixArguments(NamedTuple):
    x: Data
    at: Data
    span: Data
    period: Data
    max_gap: Data
    weights: Data = None


def _make_placeholder_y(x: Data) -> object:
    """Return zeros with the shape, the labels and the device of `x`."""
    if (placeholder := get_adapter_class(x).make_placeholder_y(x)) is not None:
        return placeholder
    array = as_array("x", unwrap_values("x", x), *NUMERIC_KINDS, "time")
    if array.ndim == 0:
        raise ValueError(f"x={x!r} is a scalar. Pass a vector, or an array of vectors.")
    xp, device = get_namespace(array), None if compat.is_dask_array(array) else compat.device(array)
    return xp.broadcast_to(xp.zeros((), device=device), array.shape)


def _compute_batch_matrix(
    arguments: _MatrixArguments, model: ModelOptions, device: Device | None, is_smoother: bool
) -> Result:
    """Return the `smoother_matrix` if `is_smoother`, or else the `kernel_matrix`, of ungrouped x.

    Each target is computed as a separate series of zeros, which gives one row of the matrix.
    """
    x, at, span, period, max_gap, weights = arguments
    y, execution = _make_placeholder_y(x), ExecutionOptions(device)
    call = ParsedCall.from_arguments(y, -1, model, execution, x, weights, span)
    (part,) = call.with_window_options(period, max_gap).parts
    batch = part.with_targets(at).batch
    (targets,), xp = batch.arrays.at or batch.arrays.x, get_namespace(batch.y)
    shape = (*batch.shape, targets.shape[-1], batch.y.shape[-1])
    size_error = MemoryError(
        f"x and at give a matrix of shape {shape}, which exceeds the available memory or the limit "
        f"of {MAX_MATRIX_ENTRIES:,} entries. Select fewer rows with at, or call lowess."
    )
    if math.prod(shape) > MAX_MATRIX_ENTRIES:
        raise size_error
    arrays = batch.arrays.map(lambda array: array[..., None, :])
    arrays = arrays._replace(y=xp.broadcast_to(arrays.y, shape), at=(targets[..., None],))
    batch = batch.with_arrays(arrays)
    try:
        matrix = run_statistic(batch, smoother.compute_matrix_row, is_equivalent_kernel=is_smoother)
    except MemoryError as error:
        raise size_error from error
    matrix = np.ascontiguousarray(matrix) if xp is np else matrix
    return get_adapter_class(x).label_matrix(matrix, x, at)


def _compute_matrices(
    arguments: _MatrixArguments, model: ModelOptions, device: Device | None, is_smoother: bool
) -> Result:
    """Return the matrix, or for grouped x a dict of matrices in the table's row order."""
    x, at, span, period, max_gap, weights = arguments
    if not (adapter_class := get_adapter_class(x)).is_ragged:
        if len(shape := tuple(getattr(x, "shape", ()))) == 2 and shape[1] == 1 < shape[0]:
            raise ValueError(f"x has shape {shape}, so each row has one point. Pass a vector.")
        return _compute_batch_matrix(arguments, model, device, is_smoother)
    adapter = cast("GroupedAdapter", adapter_class.from_y(x, None, None))
    adapter.use_column_as_x()
    at, weights = adapter.resolve_argument("at", at), adapter.resolve_argument("weights", weights)
    span = adapter.resolve_argument(model.span_kind, span)
    matrices: dict[int, np.ndarray] = {}
    for bucket in adapter.get_parts():
        padded_arguments = _MatrixArguments(
            bucket.gather_padded_values(),
            None if at is None else bucket.encode_targets(at),
            bucket.align_per_series(model.span_kind, span),
            None if period is None else bucket.align_per_series("period", period),
            None if max_gap is None else bucket.align_per_series("max_gap", max_gap),
            None if weights is None else bucket.align_per_point("weights", weights),
        )
        padded_matrices = _compute_batch_matrix(padded_arguments, model, device, is_smoother)
        matrices.update(bucket.iterate_unpadded_matrices(padded_matrices, at))
    return {key: matrices[group_id] for group_id, key in enumerate(adapter.get_keys())}


@expand_docstring
def kernel_matrix(
    x: Data,
    *,
    at: Data = None,
    frac: Data = None,
    neighbors: Data = None,
    bandwidth: Data = None,
    kernel: Kernel = "tricube",
    period: Data = None,
    side: Side = "both",
    max_gap: Data = None,
    device: Device | None = None,
) -> Result:
    """Return the kernel weight of each point in each target's window.

    Parameters
    ----------
    {matrix_x, matrix_at, spans, kernel, period, side, max_gap, device}

    Returns
    -------
    array or table, shape (..., M, N)
        A row for each target and a column for each point, in the order given. A missing point has
        a column of 0, and a missing target a row of NaN.

    Raises
    ------
    MemoryError
        For more than 2³⁰ entries.

    Examples
    --------
    >>> import gpusmooth
    >>> gpusmooth.kernel_matrix([0, 1, 2, 3], at=[1], bandwidth=2).round(2)
    array([[0.67, 1.  , 0.67, 0.  ]])
    """
    span_kind, span = resolve_span(frac, neighbors, bandwidth, side)
    model = ModelOptions(span_kind, kernel=kernel, side=side)
    arguments = _MatrixArguments(x, at, span, period, max_gap)
    return _compute_matrices(arguments, model, device, is_smoother=False)


@expand_docstring
def smoother_matrix(
    x: Data,
    *,
    at: Data = None,
    frac: Data = None,
    neighbors: Data = None,
    bandwidth: Data = None,
    degree: int = 1,
    kernel: Kernel = "tricube",
    weights: Data = None,
    period: Data = None,
    side: Side = "both",
    max_gap: Data = None,
    device: Device | None = None,
) -> Result:
    """Return the matrix whose product with y is ``lowess(y, it=0)``.

    Parameters
    ----------
    {matrix_x, matrix_at, spans, degree, kernel, weights, period, side, max_gap, device}

    Returns
    -------
    array or table, shape (..., M, N)
        Each target's equivalent kernel, laid out like `kernel_matrix`. A window with no weight has
        a row of NaN.

    Raises
    ------
    MemoryError
        For more than 2³⁰ entries.

    Examples
    --------
    >>> import numpy as np, gpusmooth
    >>> x, y = np.random.default_rng(0).random((2, 50))
    >>> rows = gpusmooth.smoother_matrix(x, frac=0.4)
    >>> np.allclose(rows @ y, gpusmooth.lowess(y, x=x, frac=0.4, it=0))
    True
    """
    span_kind, span = resolve_span(frac, neighbors, bandwidth, side)
    model = ModelOptions(span_kind, 0, degree, kernel, side=side)
    arguments = _MatrixArguments(x, at, span, period, max_gap, weights)
    return _compute_matrices(arguments, model, device, is_smoother=True)
