"""The kinds of result, which determine a result's unit and which attributes it inherits from y."""

from collections.abc import Hashable, Mapping
from typing import Literal, NamedTuple

# The attributes of the CF conventions, and their common variants, grouped by what they describe.
_STORAGE_ATTRIBUTES = frozenset(
    {
        *("_FillValue", "missing_value", "nodata", "scale_factor", "add_offset", "_Unsigned"),
        *("valid_range", "valid_min", "valid_max", "actual_range", "unpacked_valid_range"),
        *("STATISTICS_MINIMUM", "STATISTICS_MAXIMUM", "STATISTICS_MEAN", "STATISTICS_STDDEV"),
        *("flag_values", "flag_masks", "flag_meanings"),
    }
)
_QUANTITY_ATTRIBUTES = {"standard_name", "long_name", "cell_methods", "units_metadata", "positive"}
_UNIT_ATTRIBUTES = {"units", "unit"}


class ResultKind(NamedTuple):
    """Use `ABSOLUTE`, `DIFFERENCE` or `DIMENSIONLESS`, and `with_derivative` for a derivative."""

    category: Literal["absolute", "difference", "dimensionless"]
    derivative_order: int = 0
    time_unit: object = None  # the denominator of a derivative's unit, if x holds times

    def with_derivative(self, order: int, time_unit: object) -> "ResultKind":
        """Return the kind of this result's derivative, or of that derivative's standard error."""
        return ResultKind("difference", int(order), time_unit) if order else self

    def filter_attributes(self, attrs: Mapping[Hashable, object]) -> dict[Hashable, object]:
        """Return the `attrs` of y that still apply. No range does, as a fit can overshoot it."""
        excluded_names = _STORAGE_ATTRIBUTES
        if self.category != "absolute":
            excluded_names |= _QUANTITY_ATTRIBUTES
        if self.category == "dimensionless" or self.derivative_order:
            excluded_names |= _UNIT_ATTRIBUTES
        return {name: value for name, value in attrs.items() if name not in excluded_names}


ABSOLUTE = ResultKind("absolute")  # on y's scale: a fitted value or an interval bound
DIFFERENCE = ResultKind("difference")  # in y's unit: a residual, an error, or a sum of them
DIMENSIONLESS = ResultKind("dimensionless")  # a weight, a ratio, a count or a span
