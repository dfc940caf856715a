"""The base adapter for the ragged groups of a long table, independent of its library.

Groups are padded to equal length. Each range of lengths is a separate batch, called a bucket, so
that one long group does not inflate all the others.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from .._inputs import arrays
from .._inputs.objects import format_value, mask_missing
from .._lib.caching import cached
from .._lib.typing import Array
from .base import DISTANCE_ARGUMENTS, Adapter, unwrap_values
from .group_index import GroupIndex, GroupTargets, ResultWrapper, split_by_length
from .result_kind import DIMENSIONLESS, ResultKind
from .x_ambiguity import RowSequence, XProperty
from .x_encoding import XEncoding


@dataclass
class ResolvedArgument:
    """An argument that the parent adapter has converted once, for the buckets to index."""

    values: Any
    original: object = None  # the caller's `at`, which labels the result


@dataclass
class PartialResult:
    """One bucket's values, and their destination in the joined result."""

    indices: np.ndarray  # row indices or group IDs
    values: Array
    total_length: int  # the length of the joined result
    wrapper: ResultWrapper  # labels the joined result
    result_kind: ResultKind = DIMENSIONLESS


def _remove_padding(
    array: Array, rows: np.ndarray, valid_mask: np.ndarray, row_count: int, wrapper: ResultWrapper
) -> PartialResult:
    """Pair `array` with its `rows` where `valid_mask` is set. All have shape (groups, width)."""
    if valid_mask.all():
        return PartialResult(rows.ravel(), np.ravel(np.asarray(array)), row_count, wrapper)
    return PartialResult(rows[valid_mask], array[valid_mask], row_count, wrapper)


class GroupBucket(Adapter):
    """Groups of similar lengths, padded to shape (groups, longest length)."""

    valid_mask: np.ndarray
    part_key: Hashable

    def __init__(
        self,
        parent: "GroupedAdapter",
        part_key: Hashable,
        group_ids: np.ndarray,
        min_width: int = 0,
    ) -> None:
        self.parent, self.part_key, self.group_ids = parent, part_key, group_ids
        group_index = parent.group_index
        self.row_indices, self.valid_mask = group_index.make_padded_indices(group_ids, min_width)
        values = self.gather_padded_values()
        if np.ma.isMaskedArray(values) and values.dtype.kind in "biu":
            values = np.ma.filled(values.astype(float), np.nan)
        super().__init__(values, -1)

    @cached
    def x_encoding(self) -> XEncoding:
        return self.parent.column_adapter.x_encoding

    def select_groups(self, indices: np.ndarray, subset_key: int) -> "GroupBucket":
        """Return the groups at `indices` as a bucket of equal width, identified by `subset_key`."""
        subset = copy.copy(self)
        subset.part_key, subset.group_ids = (self.part_key, subset_key), self.group_ids[indices]
        subset.row_indices, subset.valid_mask = self.row_indices[indices], self.valid_mask[indices]
        subset.values = self.values[indices]
        return subset

    def gather_padded_values(self) -> np.ndarray:
        """Return the grouped column in its original dtype, padded with missing values."""
        return mask_missing(self.parent.column_adapter.values[self.row_indices], ~self.valid_mask)

    def resolve_x(self, x: object) -> object:
        x_column = self.parent.resolve_argument("x", x).values
        if x_column is None:
            return None
        x = x_column[self.row_indices]
        # Groups that have the same x share their windows, which is several times faster.
        is_possibly_shared = len(x) > 1 and not np.ma.isMaskedArray(x) and (x[1] == x[0]).all()
        return x[0] if is_possibly_shared and (x == x[0]).all() else x

    def check_x(self, *properties: XProperty) -> None:
        self.parent.check_x(*properties)

    def align_per_point(self, name: str, value: object) -> object:
        if not isinstance(value, ResolvedArgument):
            value = self.parent.read_column(name, value)
        return value.values[self.row_indices]

    def align_per_series(self, name: str, value: object) -> object:
        values = self.parent.resolve_argument(name, value).values
        return values[self.group_ids] if np.ndim(values) else values

    def convert_distance(self, name: str, distance: object) -> object:
        return distance  # the parent has converted it

    def encode_targets(self, at: object) -> object:
        targets = self.parent.resolve_argument("at", at)
        if isinstance(targets, GroupTargets):
            return targets.values[targets.group_index.make_padded_indices(self.group_ids)[0]]
        return targets.values

    def resolve_predictors(self, x: object) -> object:
        return self.parent.resolve_predictors(x)

    def find_group_targets(self, table: object) -> GroupTargets | None:
        return self.parent.find_group_targets(table)

    def wrap_points(self, array: Array) -> object:
        row_count, wrapper = len(self.parent.group_index), self.parent.wrap_points
        return _remove_padding(array, self.row_indices, self.valid_mask, row_count, wrapper)

    def wrap_targets(self, array: Array, at: object, axis_name: str | None = None) -> object:
        if array.ndim == 1:
            return self.wrap_series(array)
        at = at if axis_name else self.parent.resolve_argument("at", at)
        if isinstance(at, GroupTargets):
            rows, valid_mask = at.group_index.make_padded_indices(self.group_ids)
            return _remove_padding(array, rows, valid_mask, len(at.group_index), at.wrapper)
        at = at.original if isinstance(at, ResolvedArgument) else at
        wrapper = partial(self.parent.wrap_grid, at=at, name=axis_name)
        return PartialResult(self.group_ids, array, self.parent.group_count, wrapper)

    def wrap_series(self, array: Array) -> object:
        parent = self.parent
        return PartialResult(self.group_ids, array, parent.group_count, parent.wrap_series)

    def attach_metadata(self, result: PartialResult, result_kind: ResultKind) -> object:
        return replace(result, result_kind=result_kind)

    def iterate_unpadded_matrices(
        self, matrices: np.ndarray, at: object
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each group's ID and its matrix of shape (targets, points), without padding."""
        target_index = at.group_index if isinstance(at, GroupTargets) else self.parent.group_index
        for group, matrix in zip(self.group_ids.tolist(), matrices, strict=True):
            target_count = None if isinstance(at, ResolvedArgument) else target_index.sizes[group]
            yield group, matrix[:target_count, : self.parent.group_index.sizes[group]].copy()

    def format_title(self, batch_index: tuple[int, ...]) -> str:
        return str(self.parent.get_keys()[self.group_ids[batch_index[0]]])


class GroupedAdapter(Adapter, ABC):
    """One column of a table, and the groups of its rows."""

    is_ragged = True

    def __init__(self, column_adapter: Adapter, group_index: GroupIndex, axis: object) -> None:
        if axis not in (None, 0, -1, "index"):
            raise ValueError(f"axis={axis!r} is not an axis of a grouped column. Leave it out.")
        self.column_adapter, self.group_index = column_adapter, group_index
        self.group_count = len(group_index.sizes)

    @classmethod
    def get_values(cls, name: str, value: object) -> object:
        raise TypeError(
            f"{name} is grouped. Only the y of a top-level gpusmooth function may be grouped. Pass "
            "the other arguments as columns of the table."
        )

    @abstractmethod
    def get_keys(self) -> Sequence[Hashable]:
        """Return the key of each group, as a tuple if there are several key columns."""

    @abstractmethod
    def align_per_group(self, name: str, value: object) -> object:
        """Return `value` in group order if it is labeled by the keys, or else unchanged."""

    @abstractmethod
    def wrap_grid(self, values: np.ndarray, at: object, name: str | None) -> object:
        """Wrap `values`, of shape (groups, shared targets). `name` renames the target axis."""

    @abstractmethod
    def find_column(self, name: str, value: object) -> object:
        """Return the column that `value` names or is, or else None."""

    def get_default_x(self) -> object:
        """Return the column to use if x is None, or None to use the indices within each group."""
        return None

    def format_group(self, group_id: int) -> str:
        """Return the phrase that names the group `group_id` in an error message."""
        return f" in group {format_value(self.get_keys()[group_id])}"

    def get_row_sequence(self) -> RowSequence:
        """Return the rows of each group that has an observed value."""
        sizes, values = self.group_index.sizes, self.column_adapter.values
        rows = self.group_index.get_grouped_rows()
        group_ids = np.repeat(np.arange(self.group_count), sizes)
        if values.dtype.kind in "biuf":
            is_observed = np.ma.filled(np.isfinite(values), False)[rows]
            observed_counts = np.bincount(group_ids[is_observed], minlength=self.group_count)
            is_group_observed = np.repeat(observed_counts > 0, sizes)
            rows, group_ids = rows[is_group_observed], group_ids[is_group_observed]
        return RowSequence(rows, group_ids, self.format_group)

    def _check_weights(self, weights: np.ndarray) -> None:
        """Raise if a weight is negative or infinite in a group that has an observed value."""
        is_invalid = np.ma.filled((weights < 0) | np.isinf(weights), False)
        if is_invalid.any():
            rows, group_ids, _ = self.get_row_sequence()
            for index in np.flatnonzero(is_invalid[rows])[:1]:
                group_phrase = self.format_group(group_ids[index])
                raise arrays.make_weights_error(weights[rows[index]], group_phrase)

    def use_column_as_x(self) -> None:
        """Use the grouped column as x, for the functions that have no y."""
        self.column_adapter.labeled_x = vars(self.column_adapter)["y"]

    def get_parts(self) -> Sequence[GroupBucket]:
        buckets = split_by_length(self.group_index.sizes)
        return [GroupBucket(self, bucket_id, group_ids) for bucket_id, group_ids in buckets.items()]

    def _as_row_values(self, name: str, value: object, *dtype_kinds: str) -> np.ndarray:
        """Return `value` as an array of one of `dtype_kinds`, with one item for each row."""
        values = arrays.as_array(name, value, *dtype_kinds)
        if values.shape != (len(self.group_index),):
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}. Pass a column of the table, with its "
                f"{len(self.group_index)} rows."
            )
        return np.asanyarray(values)

    def _resolve_column(self, name: str, value: object) -> object:
        """Return the column that `value` refers to, or else `value` unchanged."""
        return value if (column := self.find_column(name, value)) is None else column

    def read_column(self, name: str, value: object) -> ResolvedArgument:
        """Return the validated values of `value`, a column or its name, in row order."""
        dtype_kinds = ("bool",) if name == "during" else arrays.NUMERIC_KINDS
        column = self.column_adapter.align_per_point(name, self._resolve_column(name, value))
        values = self._as_row_values(name, column, *dtype_kinds)
        if name == "weights":
            self._check_weights(values)
        return ResolvedArgument(values)

    def _read_x(self, x: object) -> ResolvedArgument:
        """Return x for each row, and sort each group's rows by x if the groups share it."""
        x = self.get_default_x() if x is None else self._resolve_column("x", x)
        if x is None:
            return ResolvedArgument(None)
        x = self.column_adapter.resolve_x(x)
        values = self._as_row_values("x", x, *arrays.NUMERIC_KINDS, "time")
        self.group_index.sort_by_shared_x(values)
        return ResolvedArgument(values)

    def resolve_targets(self, at: Any) -> ResolvedArgument | GroupTargets:
        """Return one target per row if `at` is x or a column, or else targets for all groups."""
        x = self.column_adapter.labeled_x
        column = x if at is x else self.find_column("at", at)
        if column is None and np.ndim(at) > 1:
            raise ValueError(f"at has {np.ndim(at)} axes. Pass one vector for all groups.")
        values: Any = self.column_adapter.encode_targets(at if column is None else column)
        is_aligned = column is x or isinstance(at, str) or hasattr(at, "iloc")
        if (column is None or not is_aligned) and np.shape(values) == (len(self.group_index),):
            column = self._infer_target_column(at, np.asarray(values), column)
        if column is None:
            return ResolvedArgument(values, at)
        return GroupTargets(self.group_index, self.wrap_points, np.asanyarray(values))

    def _infer_target_column(self, at: object, targets: np.ndarray, column: object) -> object:
        """Return the column that `at` is, or None if it holds targets for all groups.

        `column` is the result of `find_column`. If it is None, `at` is still a column if its
        encoded `targets` equal an x with ties. Raise if they are x's values in another order.
        """
        x = np.asarray(unwrap_values("x", self.column_adapter.labeled_x))
        equal_nan = x.dtype.kind in "fmM" and x.dtype.kind == targets.dtype.kind
        if np.array_equal(targets, x, equal_nan=equal_nan):
            return at if column is None and len(np.unique(x)) < len(x) else column
        is_comparable = column is not None and x.ndim == 1 and x.dtype.kind == targets.dtype.kind
        if is_comparable and np.array_equal(np.unique(targets), np.sort(x), equal_nan=equal_nan):
            raise ValueError(
                "at holds the values of x in another order, so it may be a column of the table or "
                "targets for all groups. Pass the column's name, or at.to_numpy() for all groups."
            )
        return column

    def _read_span(self, name: str, value: Any) -> ResolvedArgument:
        """Return the span or distance `value` as a scalar, or as a vector in group order."""
        is_distance = name in DISTANCE_ARGUMENTS
        span = self.column_adapter.convert_distance(name, value) if is_distance else value
        aligned_span = self.align_per_group(name, span)
        if aligned_span is span and np.ndim(value):
            raise ValueError(
                f"{name} has shape {np.shape(value)} and no group keys. Pass a number, or one for "
                "each group, labeled like the result of select_frac."
            )
        if not np.ndim(spans := unwrap_values(name, aligned_span)):
            return ResolvedArgument(spans)
        if (spans := np.asanyarray(spans)).ndim == 1 and spans.dtype.kind in "iufm":
            for group_id in np.flatnonzero(np.asarray(arrays.find_invalid_spans(name, spans)))[:1]:
                arrays.check_span(name, spans[group_id : group_id + 1], self.format_group(group_id))
        return ResolvedArgument(spans)

    def resolve_argument(self, name: str, argument: object) -> Any:
        if isinstance(argument, ResolvedArgument | GroupTargets):
            return argument
        if name == "x":
            return self._read_x(argument)
        if argument is None:
            return None
        if name in ("frac", "neighbors", *DISTANCE_ARGUMENTS):
            return self._read_span(name, argument)
        return self.resolve_targets(argument) if name == "at" else self.read_column(name, argument)

    def wrap_points(self, array: Array) -> object:
        return self.column_adapter.wrap_points(array)

    def join_results(self, results: Sequence[PartialResult]) -> object:
        first = results[0]
        joined = np.empty((first.total_length, *first.values.shape[1:]), first.values.dtype)
        if sum(len(result.indices) for result in results) < first.total_length:  # rows of no group
            joined[...] = np.nan
        for result in results:
            joined[result.indices] = result.values
        return self.column_adapter.attach_metadata(first.wrapper(joined), first.result_kind)
