"""The numerical requirements that a statistic declares to its engine."""

from .._lib.arrays import any_true
from .._lib.typing import Array


class Requirements:
    """The synchronous policy, for any engine that computes in its widest dtype.

    A GPU uses `cuda.retry.RetryPolicy` instead, which recomputes the rows concerned.
    """

    def needs_slow_path(self, row_mask: Array) -> bool:
        """Return whether to run a rare step that changes only the rows in `row_mask`, (B, 1)."""
        return any_true(row_mask)

    def require_resolution(self, difference: Array, scale: Array) -> None:
        """Declare that `difference`, (B, any), matters even if it is small relative to `scale`."""

    def require_range(self, magnitudes: Array) -> None:
        """Declare that `magnitudes`, (B, any), are summed and multiplied, whatever their size."""

    def needs_reorthogonalization(self, mask: Array) -> bool:
        """Return whether to refit the ill-conditioned windows in `mask`, (B, M), in this pass."""
        return any_true(mask)
