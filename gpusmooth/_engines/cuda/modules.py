"""The sets of kernels that are compiled together, and their compile-time constants.

Each module has a fixed cost to compile, so kernels that a call is likely to need share a module.
"""

from types import ModuleType
from typing import NamedTuple

from ..formulas.local_fit import PassSpec
from ..kernels.records import compute_record_layout
from .kernels.intrinsics import WARP_SIZE

LONG_ROW_GROUP_SIZE = 512  # threads per row, if the rows are few and long

# The limits of the error bound in float32, which keep errors within 1e-4.
_FLOAT32_ERROR_LIMITS = {
    "MAX_FIT_ERROR_GAIN": 1.5e3,
    "MAX_INVERSE_ERROR_GAIN": 3e5,
    "MAX_VARIANCE_ERROR_GAIN": 1e5,
}
_SELECTION_KERNELS = "select_ranks_kernel", "summarize_rows_kernel", "compute_residual_scale_kernel"
_MULTIBLOCK_KERNELS = "bracket_ranks_kernel", "filter_by_bracket_kernel", "select_filtered_kernel"


class ModuleSpec(NamedTuple):
    """The kernels of one CUDA module. `group_size` threads cooperate on each row or segment."""

    kernel_names: tuple[str, ...]
    value_dtype: str = "float64"
    group_size: int = WARP_SIZE
    pass_spec: PassSpec = PassSpec()
    source_modules: tuple[ModuleType, ...] = ()  # in addition to `transpile.SOURCE_MODULES`
    extra_constants: tuple[tuple[str, float], ...] = ()  # which replace the defaults below
    max_registers: int = 0  # per thread, or 0 for the default of `compiler_options`
    unrolls_loops: bool = True  # false for a large kernel, which would compile far slower
    index_tables: tuple[tuple[str, tuple[int, ...]], ...] = ()  # constant arrays, by global name

    @property
    def constants(self) -> dict[str, float]:
        use_float32 = self.value_dtype == "float32"
        return {
            **self.pass_spec.constants,
            **compute_record_layout(self.pass_spec),
            **(_FLOAT32_ERROR_LIMITS if use_float32 else {}),
            "USE_FLOAT32": use_float32,
            "USE_MOMENT_TREE": "build_tree_level_kernel" in self.kernel_names,
            "LANES": self.group_size,
            **dict(self.extra_constants),
        }

    @property
    def compiler_options(self) -> tuple[str, ...]:
        """The register limit: 128 keeps 512 threads resident, but larger sums would spill."""
        if self.max_registers:
            return (f"-maxrregcount={self.max_registers}",)
        if self.pass_spec.is_variance or "adjoint_pass_kernel" in self.kernel_names:
            return ()
        uses_tree = "build_tree_level_kernel" in self.kernel_names
        is_large = self.pass_spec.degree == 2 or (uses_tree and self.pass_spec.kernel == "biweight")
        return (f"-maxrregcount={168 if is_large else 128}",)


def make_row_module(dtype: str) -> ModuleSpec:
    """Return the module of the row operations with one warp per row, and of the window search."""
    counting_names = "inspect_array_kernel", "count_true_kernel", "any_per_row_kernel"
    compaction_names = "compact_rows_kernel", "expand_rows_kernel", "permute_rows_kernel"
    search_names = ("find_windows_kernel", "split_float_float_kernel") if dtype == "float64" else ()
    return ModuleSpec(
        (*counting_names, *compaction_names, *_SELECTION_KERNELS, *search_names), dtype
    )


def make_long_row_module(dtype: str) -> ModuleSpec:
    """Return the module of the order statistics that use a thread block in place of a warp."""
    return ModuleSpec((*_SELECTION_KERNELS, *_MULTIBLOCK_KERNELS), dtype, LONG_ROW_GROUP_SIZE)


def make_pass_module(dtype: str, pass_spec: PassSpec, is_tiled: bool, use_tree: bool) -> ModuleSpec:
    """Return the module of a pass. It ignores `is_causal`, which only the window search needs."""
    tree_names = ("build_tree_level_kernel",) if use_tree else ()
    names = ("tiled_pass_kernel", *tree_names) if is_tiled else ("direct_pass_kernel",)
    return ModuleSpec(names, dtype, 1, pass_spec._replace(is_causal=False))


CAUSAL_SEARCH_MODULE = ModuleSpec(("find_windows_kernel",), pass_spec=PassSpec(is_causal=True))
BRACKETS_MODULE = ModuleSpec(("find_brackets_kernel",))
JACOBI_MODULE = ModuleSpec(("diagonalize_kernel",))
FLOAT64_ROW_MODULE = make_row_module("float64")
