"""Row operations through compiled kernels on a CUDA device. `RowOps` describes each method."""

import functools
from collections.abc import Callable

import numpy as np

from ..._lib.arrays import ceil_div, row_dot, safe_divide
from ..._lib.caching import cached
from ..._lib.threads import CancellationToken
from ..._lib.typing import Array
from .. import tuning
from ..array_factory import ArrayFactory
from ..fourier import ComplexPair
from ..geometry import Points
from ..row_ops import ArrayFlags, Brackets, Permutation, RowOps, RowSummary
from . import modules
from .device import CudaDevice
from .fourier import compute_dft_in_shared_memory
from .kernels import compaction
from .kernels.intrinsics import WARP_SIZE
from .launcher import CudaLauncher
from .modules import LONG_ROW_GROUP_SIZE
from .sorting import sort_in_shared_memory

THREADS_PER_MULTIPROCESSOR = 1024  # needed for full throughput
FLAG_BUFFER_CAPACITY = 8  # in arrays
PERMUTED_DTYPES = np.dtype(np.float64), np.dtype(np.float32)  # those of `permute_rows_kernel`


class FlagBuffer:
    """The flags of several arrays, which the host reads in one synchronization."""

    def __init__(self, gpu: CudaDevice) -> None:
        self.gpu, self.used_slot_count = gpu, 0
        self.device_flags = gpu.xp.zeros((1, FLAG_BUFFER_CAPACITY), dtype=np.int32)

    @cached
    def host_flags(self) -> list[int]:
        self.used_slot_count = FLAG_BUFFER_CAPACITY  # flags set from now on would not be read
        return self.gpu.download(self.device_flags)[0].tolist()


class CudaArrayFlags(ArrayFlags):
    """Reads the flags that `inspect_array_kernel` wrote to `slot` of `buffer`."""

    def __init__(self, values: Array, finite_mask: Array, buffer: FlagBuffer, slot: int) -> None:
        super().__init__(buffer.gpu.xp, values)
        self.finite_mask, self._buffer, self._slot = finite_mask, buffer, slot

    def _has_flag(self, flag: int) -> bool:
        return bool(self._buffer.host_flags[self._slot] & flag)

    has_nonfinite = cached(lambda self: self._has_flag(compaction.NONFINITE_FLAG))
    is_unsorted = cached(lambda self: self._has_flag(compaction.UNSORTED_FLAG))
    has_zeros = cached(lambda self: self._has_flag(compaction.ZERO_FLAG))
    has_invalid_weights = cached(lambda self: self._has_flag(compaction.INVALID_WEIGHT_FLAG))
    may_have_extreme_values = cached(lambda self: self._has_flag(compaction.EXTREME_VALUE_FLAG))


class CudaRowSummary(RowSummary):
    """A `RowSummary` whose statistics are all computed in one launch, when one is first read."""

    rows: "CudaRowOps"

    def __init__(self, rows: "CudaRowOps", y: Array, widths: Array, point_count: Array) -> None:
        self.rows, self.y, self.widths, self.point_count = rows, y, widths, point_count
        self._outputs: tuple[Array, Array] | None = None

    def _launch_kernel(self, prior: Array, centered: Array) -> tuple[Array, Array]:
        arrays, row_count = self.rows.arrays, len(self.y)
        statistics, max_ranks = arrays.empty(6, row_count), arrays.empty(row_count, 1, np.int64)
        inputs = {"widths": self.widths, "prior": prior}
        outputs = {"statistics": statistics, "max_ranks": max_ranks, "centered": centered}
        self.rows.launch_per_row("summarize_rows_kernel", self.y, **inputs, **outputs)
        self._outputs = statistics, max_ranks
        return self._outputs

    def _get_outputs(self) -> tuple[Array, Array]:
        return self._outputs or self._launch_kernel(self.y, self.rows.arrays.empty(0, 1))

    def _get_statistic(self, index: int) -> Array:
        return self._get_outputs()[0][index, :, None]

    minimum = cached(lambda self: self._get_statistic(0))
    median = cached(lambda self: self._get_statistic(1))
    maximum = cached(lambda self: self._get_statistic(2))
    range = cached(lambda self: self._get_statistic(3))
    y_scale = cached(lambda self: self._get_statistic(4))
    nonzero_y_scale = cached(lambda self: self._get_statistic(5))
    max_rank = cached(lambda self: self._get_outputs()[1])

    def subtract_median(self, prior: Array) -> Array:
        if self._outputs is not None or len(prior) > len(self.y):
            return super().subtract_median(prior)
        centered = self.rows.arrays.empty(*self.y.shape)
        self._launch_kernel(prior, centered)
        return centered


class CudaPermutation(Permutation):
    """A `Permutation` whose inverse is a scatter, which needs no inverse indices."""

    rows: "CudaRowOps"

    def apply_inverse(self, values: Array) -> Array:
        if values.dtype not in PERMUTED_DTYPES:
            return super().apply_inverse(values)
        return self.rows.permute_rows(values, self.indices, is_scatter=True)


class CupyRowOps(RowOps):
    """The portable row operations on a GPU, which need none of this package's kernels."""

    is_async = True

    def __init__(self, arrays: ArrayFactory, token: CancellationToken, launcher: CudaLauncher):
        super().__init__(arrays, token)
        self.launcher, self.gpu = launcher, launcher.gpu


class CudaRowOps(CupyRowOps):
    """The row operations that launch this package's kernels."""

    _flag_buffer: FlagBuffer | None = None

    @property
    def _resident_thread_count(self) -> int:
        return self.gpu.multiprocessor_count * THREADS_PER_MULTIPROCESSOR

    def _plan_segments(self, array: Array, group_size: int = WARP_SIZE) -> tuple[int, int]:
        """Return the segment count per row and the segment length. Few, long rows get several."""
        row_count, width = array.shape
        groups_per_row = max(self._resident_thread_count // (group_size * row_count), 1)
        segment_length = ceil_div(width, groups_per_row * group_size) * group_size
        segment_length = max(segment_length, tuning.MIN_POINTS_FOR_BLOCK_SELECT // 4)
        return ceil_div(width, segment_length), segment_length

    def _launch_per_segment(self, name: str, array: Array, **arguments: object) -> None:
        """Launch the kernel `name` with one warp for each segment of `array`."""
        segment_count, segment_length = self._plan_segments(array)
        module = modules.make_row_module("float32" if array.dtype == np.float32 else "float64")
        thread_count = len(array) * segment_count * WARP_SIZE
        self.launcher.launch(module, name, thread_count, segment_length=segment_length, **arguments)

    def launch_per_row(self, name: str, values: Array, **arguments: object) -> None:
        """Launch the kernel `name` with one thread group for each row of `values`."""
        is_long = values.shape[1] >= tuning.MIN_POINTS_FOR_BLOCK_SELECT
        use_blocks = is_long and len(values) * WARP_SIZE < self._resident_thread_count
        make_module = modules.make_long_row_module if use_blocks else modules.make_row_module
        module = make_module(values.dtype.name)
        thread_count = len(values) * module.group_size
        self.launcher.launch(module, name, thread_count, values=values, **arguments)

    def _needs_multiblock_selection(self, values: Array) -> bool:
        """Return whether the rows are so few and long that one block each underuses the GPU."""
        is_long = values.shape[1] >= tuning.MIN_POINTS_FOR_MULTIBLOCK_SELECT
        return is_long and len(values) * 2 * LONG_ROW_GROUP_SIZE < self._resident_thread_count

    def inspect(self, values: Array) -> ArrayFlags:
        buffer = self._flag_buffer
        if buffer is None or buffer.used_slot_count == FLAG_BUFFER_CAPACITY:
            buffer = self._flag_buffer = FlagBuffer(self.gpu)
        slot, finite_mask = buffer.used_slot_count, self.xp.empty(values.shape, dtype=bool)
        outputs = {"flags": buffer.device_flags, "finite_mask": finite_mask}
        self._launch_per_segment(
            "inspect_array_kernel", values, values=values, slot=slot, **outputs
        )
        buffer.used_slot_count += 1
        return CudaArrayFlags(values, finite_mask, buffer, slot)

    def _count_true_per_segment(self, mask: Array, segment_count: int, length: int) -> Array:
        counts = self.arrays.empty(len(mask), segment_count, np.int64)
        module, thread_count = modules.FLOAT64_ROW_MODULE, len(mask) * segment_count * WARP_SIZE
        arguments = {"segment_length": length, "mask": mask, "counts": counts}
        self.launcher.launch(module, "count_true_kernel", thread_count, **arguments)
        return counts

    def any_per_row(self, mask: Array) -> Array:
        if mask.shape[1] == 1:
            return mask
        out = self.xp.zeros((len(mask), 1), dtype=bool)
        self._launch_per_segment("any_per_row_kernel", mask, mask=mask, out=out)
        return out

    def any_true(self, mask: Array) -> bool:
        if mask.shape[1] == 1:
            return bool(self.gpu.download(mask).any())
        counts = self._count_true_per_segment(mask, *self._plan_segments(mask))
        return bool(self.gpu.download(counts).any())

    def count_true(self, mask: Array) -> Array:
        counts = self._count_true_per_segment(mask, *self._plan_segments(mask))
        return counts if counts.shape[1] == 1 else self.xp.cumsum(counts, axis=1)[:, -1:].copy()

    def _launch_compaction(self, name: str, values: Array, mask: Array, **others: object) -> Array:
        """Return the output of the kernel `name`, which compacts or expands `values` by `mask`."""
        out = self.arrays.empty(max(len(values), len(mask)), mask.shape[1], values.dtype)
        segment_count, segment_length = self._plan_segments(out)
        counts = self.arrays.empty(0, 1, np.int64)
        if segment_count > 1:
            counts = self._count_true_per_segment(mask, segment_count, segment_length)
        arrays = {"values": values, "mask": mask, "counts": counts, "out": out}
        self._launch_per_segment(name, out, **arrays, **others)
        return out

    def compact(self, values: Array, mask: Array, fill: float) -> Array:
        return self.compact_and_count(values, mask, fill)[0]

    def compact_and_count(self, values: Array, mask: Array, fill: float) -> tuple[Array, Array]:
        counts = self.arrays.empty(len(mask), 1, np.int64)
        arguments = {"fill": fill, "kept_counts": counts}
        return self._launch_compaction("compact_rows_kernel", values, mask, **arguments), counts

    def expand(self, values: Array, mask: Array) -> Array:
        return self._launch_compaction("expand_rows_kernel", values, mask)

    def permute_rows(self, values: Array, indices: Array, is_scatter: bool) -> Array:
        """Return the output of `permute_rows_kernel`."""
        out = self.arrays.empty(max(len(values), len(indices)), indices.shape[1], values.dtype)
        arguments = {"values": values, "indices": indices, "is_scatter": is_scatter, "out": out}
        self._launch_per_segment("permute_rows_kernel", out, **arguments)
        return out

    def gather(self, values: Array, indices: Array) -> Array:
        if values.dtype not in PERMUTED_DTYPES or 0 in indices.shape:
            return super().gather(values, indices)
        return self.permute_rows(values, indices, is_scatter=False)

    def make_permutation(self, indices: Array) -> Permutation:
        return CudaPermutation(self, indices)

    def sort(self, values: Array) -> Array:
        sorted_rows = sort_in_shared_memory(self.launcher, values, needs_order=False)
        return super().sort(values) if sorted_rows is None else sorted_rows

    def argsort(self, values: Array) -> Array:
        order = sort_in_shared_memory(self.launcher, values, needs_order=True)
        return super().argsort(values) if order is None else order

    def compute_dft(self, values: Array, frequency_count: int) -> ComplexPair:
        transform = compute_dft_in_shared_memory(self.launcher, values, frequency_count)
        return transform or super().compute_dft(values, frequency_count)

    def find_brackets(self, points: Points, targets: Points) -> Brackets:
        row_count, width = max(len(points.values), len(targets.values)), targets.values.shape[1]
        dtypes = np.int64, np.float64, np.float64
        brackets = Brackets(*(self.arrays.empty(row_count, width, dtype) for dtype in dtypes))
        arrays = {"x": points.values, "point_counts": points.point_count} | brackets._asdict()
        module, name = modules.BRACKETS_MODULE, "find_brackets_kernel"
        self.launcher.launch(module, name, row_count * width, target_x=targets.values, **arrays)
        return brackets

    def select_ranks(self, values: Array, widths: Array, doubled_ranks: Array) -> Array:
        out = self.arrays.empty(len(values), doubled_ranks.shape[1], values.dtype)
        if self._needs_multiblock_selection(values):
            self._select_ranks_multiblock(values, doubled_ranks, out)
        else:
            arrays = {"widths": widths, "doubled_ranks": doubled_ranks, "out": out}
            self.launch_per_row("select_ranks_kernel", values, **arrays)
        return out

    def make_rank_selector(self, values: Array, widths: Array) -> Callable[[Array], Array]:
        return functools.partial(self.select_ranks, values, widths)

    def _select_ranks_multiblock(self, values: Array, doubled_ranks: Array, out: Array) -> None:
        """Select from very long rows into `out`, in the three steps of `kernels.selection`."""
        (row_count, width), module = values.shape, modules.make_long_row_module(values.dtype.name)

        def launch(name: str, group_count: int, **arguments: object) -> None:
            self.launcher.launch(module, name, group_count * LONG_ROW_GROUP_SIZE, **arguments)

        step, rank_count = int(width ** (1 / 3)) | 1, row_count * out.shape[1]
        brackets = self.arrays.empty(row_count, 2 * out.shape[1], values.dtype)
        counts = self.xp.zeros(brackets.shape, dtype=np.int32)
        # A bracket spans at most 8√(width / step) + 8 sample values. The capacity is 50% larger.
        capacity = int(12 * (width * step) ** 0.5) + 12 * step
        candidates = self.arrays.empty(rank_count, capacity, values.dtype)
        segment_count, segment_length = self._plan_segments(values, LONG_ROW_GROUP_SIZE)
        sample_args = {"sample": values[:, ::step], "step": step, "doubled_ranks": doubled_ranks}
        launch("bracket_ranks_kernel", 2 * rank_count, **sample_args, out=brackets)
        arrays = {"values": values, "counts": counts, "candidates": candidates}
        filter_args = {"segment_length": segment_length, "brackets": brackets}
        launch("filter_by_bracket_kernel", row_count * segment_count, **arrays, **filter_args)
        launch("select_filtered_kernel", rank_count, **arrays, doubled_ranks=doubled_ranks, out=out)

    def summarize(self, y: Array, widths: Array, point_count: Array) -> RowSummary:
        summary_type = RowSummary if self._needs_multiblock_selection(y) else CudaRowSummary
        return summary_type(self, y, widths, point_count)

    def compute_residual_scale(
        self,
        residuals: Array,
        summary: RowSummary,
        previous: Array | None,
        max_zero_fraction: float,
    ) -> tuple[Array, bool]:
        if self._needs_multiblock_selection(residuals):
            return super().compute_residual_scale(residuals, summary, previous, max_zero_fraction)
        scales, medians = self.arrays.empty(len(residuals), 1), self.arrays.empty(len(residuals), 1)
        self.launch_per_row(
            "compute_residual_scale_kernel",
            residuals,
            widths=summary.widths,
            y_scales=summary.y_scale,
            residual_rtol=self.residual_rtol,
            max_zero_fraction=max_zero_fraction,
            previous_scales=self.arrays.empty(0, 1) if previous is None else previous,
            scales=scales,
            medians=medians,
        )
        self.requirements.require_resolution(medians, summary.y_scale)
        return scales, True

    def diagonalize(self, terms: Array, y: Array) -> tuple[Array, Array, Array]:
        xp, (row_count, term_count, width) = self.xp, terms.shape
        if row_count == 1:
            return super().diagonalize(terms, y)
        columns = xp.concat([terms, xp.broadcast_to(y, (row_count, width))[:, None, :]], axis=1)
        r = xp.zeros((row_count * term_count, term_count + 1))
        arguments = {"term_count": term_count, "columns": columns.reshape(-1, width), "r": r}
        module, thread_count = modules.JACOBI_MODULE, row_count * WARP_SIZE
        self.launcher.launch(module, "diagonalize_kernel", thread_count, **arguments)
        scaled_vt, projections = r[:, :term_count], r[:, term_count]
        singular_values = xp.sqrt(row_dot(scaled_vt, scaled_vt))
        vt = xp.reshape(safe_divide(scaled_vt, singular_values), (-1, term_count, term_count))
        return singular_values.reshape(-1, term_count), vt, projections.reshape(-1, term_count)
