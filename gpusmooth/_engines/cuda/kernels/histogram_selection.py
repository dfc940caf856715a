"""Order statistics of a series in shared memory, by a `ThreadGroup` that refines a histogram."""

from math import inf, nan
from typing import NamedTuple

from ...kernels.intrinsics import Row, maximum
from .intrinsics import int32, jit, value_dtype
from .thread_group import (
    ThreadGroup,
    find_group_maximum,
    get_scratch_length,
    scan_over_group,
    synchronize_group,
)

BINS_PER_THREAD = 4
MAX_ROUND_COUNT = 64  # each narrows the bracket by about the number of bins
# After its scratch memory, `group.reals` has the two selected values. `group.integers` has the
# fields of `BinRange` and the number of collected candidates.
SELECTED_VALUE_COUNT, CANDIDATE_COUNT_INDEX, SELECTION_FIELD_COUNT = 2, 4, 5


class SelectionInput(NamedTuple):
    """The `length` values |y - fit| if `is_residual`, and otherwise y."""

    y: Row
    fit: Row
    is_residual: bool
    length: int


class Binning(NamedTuple):
    """Equal bins from `low` on. The first bin and the last also take all values beyond them."""

    low: float
    scale: float
    last_bin: int


class BinRange(NamedTuple):
    """The bins of the two ranks to select, and the ranks that those bins hold."""

    first_bin: int
    start_rank: int
    last_bin: int
    stop_rank: int


def load_value(values: SelectionInput, i: int) -> float:
    if values.is_residual:
        return abs(values.y[i] - values.fit[i])
    return values.y[i]


def compute_bin(binning: Binning, value: float) -> int:
    return min(max(int32((value - binning.low) * binning.scale + 1.0), 0), binning.last_bin)


def make_binning(group: ThreadGroup, low: float, high: float) -> Binning:
    last_bin = BINS_PER_THREAD * group.size - 1
    return Binning(low, value_dtype(last_bin - 2) / (high - low), last_bin)


def fill_histogram(group: ThreadGroup, values: SelectionInput, binning: Binning) -> None:
    for offset in jit.range(BINS_PER_THREAD, unroll=True):
        group.histogram[group.lane * BINS_PER_THREAD + offset] = 0
    synchronize_group(group)
    for i in range(group.lane, values.length, group.size):
        jit.atomic_add(group.histogram, compute_bin(binning, load_value(values, i)), 1)
    synchronize_group(group)


def find_bin_range(
    group: ThreadGroup, values: SelectionInput, binning: Binning, doubled_rank: int
) -> BinRange:
    fields = group.integers + get_scratch_length(group.size)
    histogram, first_bin = group.histogram, group.lane * BINS_PER_THREAD
    fill_histogram(group, values, binning)
    count, lower_rank, upper_rank = 0, doubled_rank >> 1, (doubled_rank + 1) >> 1
    for offset in jit.range(BINS_PER_THREAD, unroll=True):
        count += histogram[first_bin + offset]
    start_rank, _ = scan_over_group(group, count)
    if start_rank <= upper_rank and lower_rank < start_rank + count:
        for offset in jit.range(BINS_PER_THREAD, unroll=True):
            stop_rank = start_rank + histogram[first_bin + offset]
            if start_rank <= lower_rank and lower_rank < stop_rank:
                fields[0], fields[1] = first_bin + offset, start_rank
                fields[CANDIDATE_COUNT_INDEX] = 0
            if start_rank <= upper_rank and upper_rank < stop_rank:
                fields[2], fields[3] = first_bin + offset, stop_rank
            start_rank = stop_rank
    synchronize_group(group)
    return BinRange(fields[0], fields[1], fields[2], fields[3])


def select_among_candidates(
    group: ThreadGroup, values: SelectionInput, binning: Binning, bins: BinRange, doubled_rank: int
) -> float:
    """Collect the values in `bins` in the scratch memory, and rank each by counting."""
    candidates, capacity = group.reals, get_scratch_length(group.size)
    for i in range(group.lane, values.length, group.size):
        value = load_value(values, i)
        bin_index = compute_bin(binning, value)
        if bins.first_bin <= bin_index and bin_index <= bins.last_bin:
            slot = jit.atomic_add(group.integers, capacity + CANDIDATE_COUNT_INDEX, 1)
            candidates[slot] = value
    synchronize_group(group)
    count = bins.stop_rank - bins.start_rank
    for i in range(group.lane, count, group.size):
        value, rank = candidates[i], bins.start_rank
        for j in range(count):
            rank += int32((candidates[j] < value) | ((candidates[j] == value) & (j < i)))
        if rank == doubled_rank >> 1:
            candidates[capacity] = value
        if rank == (doubled_rank + 1) >> 1:
            candidates[capacity + 1] = value
    synchronize_group(group)
    return 0.5 * candidates[capacity] + 0.5 * candidates[capacity + 1]


def select_by_histogram(
    group: ThreadGroup, values: SelectionInput, doubled_rank: int, low: float, high: float
) -> float:
    """Return the value of rank `doubled_rank` / 2, or NaN if MAX_ROUND_COUNT rounds do not find it.

    It is faster if the result lies between `low` and `high`. No value may be NaN, and only those
    above the result may be infinite.
    """
    for _ in jit.range(MAX_ROUND_COUNT, unroll=False):
        binning = make_binning(group, low, high)
        bins = find_bin_range(group, values, binning, doubled_rank)
        if bins.stop_rank - bins.start_rank <= get_scratch_length(group.size):
            return select_among_candidates(group, values, binning, bins, doubled_rank)
        negated_low, high = -inf, -inf
        for i in range(group.lane, values.length, group.size):
            value = load_value(values, i)
            if compute_bin(binning, value) == bins.first_bin and value < inf:
                high = maximum(value, high)
            if compute_bin(binning, value) == bins.last_bin:
                negated_low = maximum(-value, negated_low)
        low, high = -find_group_maximum(group, negated_low), find_group_maximum(group, high)
        if high <= low:  # the values tie, or the two ranks lie in different bins
            return 0.5 * low + 0.5 * high
    return nan
