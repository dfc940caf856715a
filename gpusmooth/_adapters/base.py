"""The adapter interface, whose default methods handle unlabeled arrays.

Throughout this package, a parameter `name` is the argument's name, such as "x" or "at". It appears
in error messages, and selects the rules that are specific to that argument.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from .._inputs.arrays import NUMERIC_KINDS, as_array
from .._inputs.objects import find_first_item, has_dates, mask_missing, parse_dates
from .._inputs.times import is_duration
from .._lib.caching import cached
from .._lib.typing import Array
from .group_index import GroupTargets
from .registry import import_adapter_resolver
from .result_kind import ResultKind
from .unlabeled import as_unlabeled_array, find_lost_metadata, format_type_name
from .x_ambiguity import XAmbiguity, XProperty
from .x_encoding import DEFAULT_ENCODING, DurationEncoding, TimeZoneEncoding, XEncoding

T = TypeVar("T")
DISTANCE_ARGUMENTS = ("bandwidth", "period", "max_gap")  # the arguments that are measured along x
_UNLABELED_TYPES = {np.ndarray, np.ma.MaskedArray, np.float64, np.timedelta64, float, int, str}


class PredictorColumns(NamedTuple):
    """A table of predictors."""

    columns: list[object]
    names: list[object] | None  # None if the columns are unnamed
    row_labels: Any


def _is_numpy_or_scalar(value: object) -> bool:
    """Return whether `value` needs no adapter lookup, which would slow down a small call."""
    if type(value) is np.ndarray:
        return value.dtype.kind in "biufM"
    return value is None or type(value) in (float, int)


def get_adapter_class(value: object) -> type["Adapter"]:
    """Return the class that reads `value`. For a list, that of its items if it `accepts_lists`."""
    if _is_numpy_or_scalar(value):
        return Adapter
    value_type: type = type(value)
    if (resolver := import_adapter_resolver(value_type)) is not None:
        return resolver(value)
    first_item = find_first_item(value)
    item_class = Adapter if first_item is value else get_adapter_class(first_item)
    return item_class if item_class.accepts_lists else Adapter


def unwrap_values(name: str, value: object) -> Any:
    """Return the values of `value` without its labels, and without aligning them with y."""
    return value if _is_numpy_or_scalar(value) else get_adapter_class(value).get_values(name, value)


def get_x_encoding(value: object) -> XEncoding:
    """Return the time zone, calendar or unit of `value`, which its unwrapped array omits."""
    if _is_numpy_or_scalar(value):
        return DEFAULT_ENCODING
    return get_adapter_class(value).get_x_encoding(value)


def _unwrap_rows(name: str, rows: Sequence[object]) -> object:
    """Return `rows` with each array in it unwrapped. Raise if that would drop metadata."""
    row_types = set(map(type, rows)) - {str}
    if not any(hasattr(row_type, "__len__") for row_type in row_types):
        return rows
    for row in rows:
        if type(row) not in _UNLABELED_TYPES and (
            metadata := get_adapter_class(row).get_metadata_lost_in_list(row)
        ):
            raise TypeError(
                f"{name} is a list that holds {format_type_name(row)}, which would lose its "
                f"{metadata}. Concatenate the rows with their library, or pass unlabeled arrays."
            )
    return [unwrap_values(name, row) for row in rows]


def decode_categories(name: str, categories: object, codes: np.ndarray) -> np.ndarray:
    """Return `categories[codes]` as numbers or times. A code of -1 gives a missing value."""
    adapter_class = get_adapter_class(categories)
    if adapter_class.accepts_lists and adapter_class.get_metadata_lost_in_list(
        find_first_item(categories)
    ):
        raise TypeError(f"{name} holds quantities. Pass them as one array with its unit.")
    values = adapter_class.get_values(name, categories)
    values = np.asanyarray(as_array(name, values, *NUMERIC_KINDS, "time"))
    return mask_missing(values[codes], codes < 0) if len(values) else np.full(len(codes), np.nan)


def stack_columns(
    name: str, columns: Iterable[tuple[Hashable, T]], read_column: Callable[[str, T], np.ndarray]
) -> np.ndarray:
    """Return the (label, column) pairs in `columns` as an array of shape (rows, columns)."""
    arrays = []
    for label, column in columns:
        arrays.append(read_column(f"{name}'s column {label!r}", column))
        if name == "y" and arrays[-1].dtype.kind in "mM":
            raise TypeError(f"y's column {label!r} holds times. Pass x={label!r}, or leave it out.")
    if not arrays:
        return np.empty((0, 0))
    return (np.ma if any(map(np.ma.isMaskedArray, arrays)) else np).stack(arrays).T


class Adapter:
    """Extracts y's values and axis, aligns other arguments with y, and wraps results like y.

    The class methods read an object of the adapter's library that is passed as any argument. An
    adapter of several batches, such as a Dataset's, delegates to the adapters from `get_parts`.
    """

    container_kind: ClassVar[str] = "array"  # selects the stored state in `_storage/containers.py`
    part_key: Hashable = None  # identifies this part within its parent adapter
    is_ragged = False  # whether this is a `GroupedAdapter`, whose series differ in length
    valid_mask: np.ndarray | None = None  # False at padding, or None if there is no padding
    accepts_lists: ClassVar[bool] = False  # whether it also reads lists of its library's objects
    x_ambiguity: XAmbiguity | None = None  # set if the default x has a second interpretation

    def __init__(self, y: Any, axis: Any) -> None:
        self.values, self.axis = self.get_values("y", y), axis
        self.labeled_x: Any = None  # x, with its labels

    @classmethod
    def from_y(cls, y: Any, axis: Any, x: Any) -> "Adapter":
        """Return the adapter for `y`. Override this if `x` affects which series `y` contains."""
        return cls(y, axis)

    @classmethod
    def get_values(cls, name: str, value: Any) -> Any:
        """Return `value` as an unlabeled array, list or scalar."""
        if type(value) in _UNLABELED_TYPES:
            return value
        if isinstance(value, list | tuple):
            return _unwrap_rows(name, value)
        return as_unlabeled_array(name, value)

    @classmethod
    def get_x_encoding(cls, value: Any) -> XEncoding:
        """Return the time zone, calendar or unit of `value`, which `get_values` omits."""
        first_item = find_first_item(value)
        if isinstance(first_item, str) or getattr(first_item, "tzinfo", None) is not None:
            array = np.asarray(value)
            if has_dates(array) and (parsed_dates := parse_dates("at", array)).zones:
                return TimeZoneEncoding(parsed_dates.zones, parsed_dates)
        elif first_item is not value and hasattr(first_item, "__len__"):  # a list of rows
            return get_x_encoding(first_item)
        elif is_duration(first_item):
            return DurationEncoding()
        return DEFAULT_ENCODING

    @classmethod
    def get_metadata_lost_in_list(cls, row: Any) -> str | None:
        """Return the name of the metadata that `row` would lose as a list item, or None."""
        return find_lost_metadata(row)

    @classmethod
    def split_columns(cls, table: Any, y_adapter: "Adapter") -> PredictorColumns:
        """Split `table`, of shape (N, d) or (N,), into its predictor columns."""
        table = table[:, None] if table.ndim == 1 else table
        columns = [table[:, i] for i in range(table.shape[1])]
        return PredictorColumns(columns, None, np.arange(table.shape[0]))

    @staticmethod
    def make_placeholder_y(x: Any) -> object:
        """Return zeros with the labels of `x`, for functions without y. None if `x` has none."""
        return None

    @staticmethod
    def label_matrix(matrix: Array, x: Any, at: Any) -> object:
        """Label `matrix`, of shape (..., targets, points), with the labels of `at` and `x`."""
        return matrix

    def get_parts(self) -> Sequence["Adapter"]:
        """Return one adapter for each batch."""
        return [self]

    def join_results(self, results: Sequence[Any]) -> object:
        """Combine `results`, one for each part, into the result of the call."""
        return results[0]

    def resolve_argument(self, name: str, argument: object) -> object:
        """Preprocess `argument` once for all parts."""
        return self.resolve_targets(argument) if name == "at" else argument

    def resolve_targets(self, at: object) -> object:
        """Replace an `at` that refers to x or to another column with that column."""
        return at

    def select_for_part(self, argument: object) -> object:
        """Return the portion of `argument` that belongs to this part."""
        return argument

    def resolve_x(self, x: object) -> object:
        """Return the values of `x`, or else of y's coordinate, or None for the indices."""
        self.labeled_x = x
        return None if x is None else self.align_per_point("x", x)

    def check_x(self, *properties: XProperty) -> None:
        """Raise if the interpretations of an ambiguous default x differ in any of `properties`."""
        if self.x_ambiguity and self.x_ambiguity.properties.intersection(properties):
            raise ValueError(self.x_ambiguity.message)

    def align_per_point(self, name: str, value: object) -> object:
        """Return the values of `value`, which has one for each point, in y's order."""
        return unwrap_values(name, value)

    def align_per_series(self, name: str, value: object) -> object:
        """Return the values of `value`, which has one for each series, in y's order."""
        return unwrap_values(name, value)

    @cached
    def x_encoding(self) -> XEncoding:
        """The encoding of x. Access it only after `resolve_x` has been called."""
        return get_x_encoding(self.labeled_x)

    def convert_distance(self, name: str, distance: object) -> object:
        """Convert `distance`, one of `DISTANCE_ARGUMENTS`, to the unit of x."""
        return self.x_encoding.convert_distance(name, distance, get_adapter_class(distance))

    def encode_targets(self, at: Any) -> object:
        """Return the values of `at` in the unit, time zone or calendar of x's array."""
        if _is_numpy_or_scalar(at) and self.x_encoding is DEFAULT_ENCODING:
            return at
        return self.x_encoding.encode_targets(at, get_adapter_class(at))

    def resolve_predictors(self, x: object) -> object:
        """Return the table of predictors that a surface's `x` refers to."""
        return x

    def find_group_targets(self, table: object) -> GroupTargets | None:
        """Return the group of each row of `table`, a surface's `at`, or None if all share it."""
        return None

    def wrap_points(self, array: Array) -> object:
        """Wrap `array`, which has y's shape, like y."""
        if np.ma.isMaskedArray(self.values):
            return np.ma.MaskedArray(array, np.isnan(np.asarray(array)))
        return array

    def wrap_targets(self, array: Array, at: Any, axis_name: str | None = None) -> object:
        """Wrap `array`, which lacks y's axis if `at` is a scalar. `axis_name` renames that axis."""
        return self.wrap_points(array)

    def wrap_series(self, array: Array) -> object:
        """Wrap `array`, which has y's shape without the smoothed axis."""
        return array[()] if isinstance(array, np.ndarray) else array

    def attach_metadata(self, result: Any, result_kind: ResultKind) -> object:
        """Return the wrapped `result` with the unit and attributes that apply to `result_kind`."""
        return result

    def format_title(self, batch_index: tuple[int, ...]) -> str:
        """Return the plot title of the series at `batch_index`."""
        return f"series {', '.join(map(str, batch_index))}" if batch_index else ""
