"""Speculative execution on a GPU: rows that a first attempt cannot compute are flagged."""

from ..._lib.typing import Array
from ..formulas import Lanes, Mask
from ..formulas.robust import FLOAT32_RESOLUTION, flag_below_threshold
from ..requirements import Requirements
from ..row_ops import RowOps
from ..specialize import fused
from .kernels.compaction import MAX_SAFE_MAGNITUDE

MAX_PENDING_MASKS = 8  # the parameter count of `merge_masks`


@fused
def merge_masks(a: Mask, b: Mask, c: Mask, d: Mask, e: Mask, f: Mask, g: Mask, h: Mask) -> Mask:
    return a | b | c | d | e | f | g | h


@fused
def exceeds_float32_range(magnitude: Lanes, max_magnitude: float) -> Mask:
    return (magnitude > max_magnitude) | ((magnitude > 0.0) & (magnitude < 1.0 / max_magnitude))


class RetryPolicy(Requirements):
    """Defers each requirement of one chunk, because reading a value would synchronize the host.

    The first attempt skips all slow paths and sets `retry_mask` for the rows that need one. If
    `is_speculative`, it also flags the rows for which its arithmetic is not accurate. The scheduler
    reads the mask once, and recomputes those rows with `is_first_attempt` false.
    """

    def __init__(
        self, rows: RowOps, row_count: int, is_speculative: bool, is_first_attempt: bool
    ) -> None:
        self.rows, self.is_speculative = rows, is_speculative
        self.is_first_attempt = is_first_attempt
        self.uses_float32 = rows.arrays.value_dtype != rows.arrays.coord_dtype
        # `retry_mask` without `_pending_masks`. If `is_speculative`, kernels may set its entries.
        self.merged_mask = rows.xp.zeros((row_count * is_speculative, 1), dtype=bool)
        self._pending_masks: list[Array] = []

    @property
    def retry_mask(self) -> Array:
        """The flagged rows, (B or 1, 1), or (0, 1) while no row can have been flagged."""
        self._merge_pending_masks()
        return self.merged_mask

    def _merge_pending_masks(self) -> None:
        masks = self._pending_masks
        if masks and len(self.merged_mask):
            masks.append(self.merged_mask)
        if len(masks) > 1:
            self.merged_mask = merge_masks(*(masks * MAX_PENDING_MASKS)[:MAX_PENDING_MASKS])
        elif masks:
            self.merged_mask = masks[0]
        masks.clear()

    def flag_for_retry(self, row_mask: Array) -> None:
        """Flag the rows in `row_mask`, (B or 1, 1), which must not be modified afterward."""
        if len(self._pending_masks) == MAX_PENDING_MASKS - 1:
            self._merge_pending_masks()
        self._pending_masks.append(row_mask)

    def needs_slow_path(self, row_mask: Array) -> bool:
        if not self.is_first_attempt:
            return self.rows.any_true(row_mask)
        self.flag_for_retry(row_mask)
        return False

    def require_resolution(self, difference: Array, scale: Array) -> None:
        if self.uses_float32:
            mask = flag_below_threshold(self.merged_mask, difference, FLOAT32_RESOLUTION, scale)
            self.merged_mask = self.rows.any_per_row(mask)

    def require_range(self, magnitudes: Array) -> None:
        if self.uses_float32:
            mask = exceeds_float32_range(magnitudes, MAX_SAFE_MAGNITUDE)
            self.flag_for_retry(self.rows.any_per_row(mask))

    def needs_reorthogonalization(self, mask: Array) -> bool:
        if not self.is_speculative:
            return super().needs_reorthogonalization(mask)
        self.flag_for_retry(self.rows.any_per_row(mask))
        return False
