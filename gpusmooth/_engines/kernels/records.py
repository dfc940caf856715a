"""Moment records: the power sums of a range of points, stored in memory.

A record has RECORD_STRIDE numbers: the sums of w·tᵐ, those of w·y·tᵐ, and an absolute sum at
ABS_SUM_OFFSET. The stride is odd, so that GPU threads that read adjacent records use different
banks of shared memory. The functions transfer the first `count` sums, from index `offset`.
"""

from ..formulas.local_fit import KERNEL_EXPONENTS, PassSpec
from .intrinsics import Row, reduce_sum, splat
from .power_sums import PowerBlock, PowerSums

# Replaced in each binding by `compute_record_layout`.
W_POWER_COUNT, Y_POWER_COUNT, ABS_SUM_OFFSET, RECORD_STRIDE = 12, 11, 23, 25


def compute_record_layout(pass_spec: PassSpec) -> dict[str, int]:
    """Return the layout constants. The kernel times uᵖ needs powers of t up to its degree + p."""
    inner_exponent, outer_exponent = KERNEL_EXPONENTS[pass_spec.kernel] or (0, 0)
    w_count = inner_exponent * outer_exponent + 2 * pass_spec.degree + 1
    y_count = (
        w_count + inner_exponent * outer_exponent
        if pass_spec.is_variance
        else w_count - pass_spec.degree
    )
    total_count = w_count + y_count
    return {
        "W_POWER_COUNT": w_count,
        "Y_POWER_COUNT": y_count,
        "ABS_SUM_OFFSET": total_count,
        "RECORD_STRIDE": (total_count + 1) | 1,
    }


def read_block(records: Row, offset: int, count: int) -> PowerBlock:
    return PowerBlock(
        splat(records[offset] if count > 0 else 0.0),
        splat(records[offset + 1] if count > 1 else 0.0),
        splat(records[offset + 2] if count > 2 else 0.0),
        splat(records[offset + 3] if count > 3 else 0.0),
    )


def read_power_sums(records: Row, offset: int, count: int) -> PowerSums:
    return PowerSums(
        read_block(records, offset, count),
        read_block(records, offset + 4, count - 4),
        read_block(records, offset + 8, count - 8),
        read_block(records, offset + 12, count - 12),
        read_block(records, offset + 16, count - 16),
        read_block(records, offset + 20, count - 20),
    )


def write_block(records: Row, offset: int, count: int, sums: PowerBlock) -> None:
    """Store the first `count` of `sums`, each summed over the lanes."""
    if count > 0:
        records[offset] = reduce_sum(sums.t0)
    if count > 1:
        records[offset + 1] = reduce_sum(sums.t1)
    if count > 2:
        records[offset + 2] = reduce_sum(sums.t2)
    if count > 3:
        records[offset + 3] = reduce_sum(sums.t3)


def write_power_sums(records: Row, offset: int, count: int, sums: PowerSums) -> None:
    write_block(records, offset, count, sums.from0)
    write_block(records, offset + 4, count - 4, sums.from4)
    write_block(records, offset + 8, count - 8, sums.from8)
    write_block(records, offset + 12, count - 12, sums.from12)
    write_block(records, offset + 16, count - 16, sums.from16)
    write_block(records, offset + 20, count - 20, sums.from20)
