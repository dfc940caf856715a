"""Row operations that run as compiled kernels on the CPU."""

from collections.abc import Callable

import numpy as np

from ..._lib.typing import Array
from .. import tuning
from ..array_factory import ArrayFactory
from ..geometry import Points
from ..row_ops import Brackets, RowOps, TernaryFormula
from .compile import KernelKey
from .kernels.rows import COUNTED_FORMULAS, MAPPED_FORMULAS
from .launcher import CpuLauncher


class CpuRowOps(RowOps):
    def __init__(self, launcher: CpuLauncher) -> None:
        super().__init__(ArrayFactory(np, "cpu"), launcher.cancellation)
        self.launcher = launcher

    def _map_rows(self, kernel_name: str, shape: tuple[int, int], **arguments: object) -> Array:
        """Launch a kernel with one work item for each row, and return its output of `shape`."""
        out = self.xp.empty(shape)
        self.launcher.launch(KernelKey(kernel_name), shape[0], out=out, **arguments)
        return out

    def map_formula(self, formula: TernaryFormula, a: Array, b: Array, c: Array) -> Array:
        out = self.xp.empty(np.broadcast(a, b, c).shape)  # type: ignore[arg-type]
        item_count, segment_length = self.launcher.plan_segments(*out.shape)
        key, formula_index = KernelKey("map_formula_kernel"), MAPPED_FORMULAS.index(formula)
        self.launcher.launch(
            key,
            item_count,
            segment_length=segment_length,
            formula_index=formula_index,
            a=a,
            b=b,
            c=c,
            out=out,
        )
        return out

    def count_formula(self, formula: TernaryFormula, a: Array, b: Array, c: Array) -> Array:
        out, formula_index = self.xp.empty((len(a), 1), np.int64), COUNTED_FORMULAS.index(formula)
        key = KernelKey("count_formula_kernel")
        self.launcher.launch(key, len(a), formula_index=formula_index, a=a, b=b, c=c, out=out)
        return out

    def compact(self, values: Array, keep_mask: Array, fill_value: float) -> Array:
        shape = max(len(values), len(keep_mask)), keep_mask.shape[1]
        return self._map_rows(
            "compact_rows_kernel", shape, values=values, keep_mask=keep_mask, fill_value=fill_value
        )

    def expand(self, values: Array, keep_mask: Array) -> Array:
        shape = max(len(values), len(keep_mask)), keep_mask.shape[1]
        return self._map_rows("expand_rows_kernel", shape, values=values, keep_mask=keep_mask)

    def compute_cycle_means(self, values: Array, period: int) -> Array:
        shape = len(values), values.shape[1] - 2 * period
        return self._map_rows("compute_cycle_means_kernel", shape, values=values, period=period)

    def find_brackets(self, points: Points, targets: Points) -> Brackets:
        shape = max(len(points.values), len(targets.values)), targets.values.shape[1]
        preceding_counts = self.xp.empty(shape, np.int64)
        left_distances, right_distances = self.xp.empty((2, *shape))
        self.launcher.launch(
            KernelKey("find_brackets_kernel"),
            shape[0],
            x=points.values,
            point_counts=points.point_count,
            target_x=targets.values,
            preceding_counts=preceding_counts,
            left_distances=left_distances,
            right_distances=right_distances,
        )
        return Brackets(preceding_counts, left_distances, right_distances)

    def make_rank_selector(self, values: Array, widths: Array) -> Callable[[Array], Array]:
        if values.shape[1] <= tuning.MAX_POINTS_FOR_SORT and len(values) > 1:
            return super().make_rank_selector(values, widths)

        def select_ranks(doubled_ranks: Array) -> Array:
            shape = len(values), doubled_ranks.shape[1]
            arguments = {"values": values, "widths": widths, "doubled_ranks": doubled_ranks}
            return self._map_rows("select_ranks_kernel", shape, **arguments)

        return select_ranks
