"""Launch of the adjoint pass on a GPU, which always computes in float64."""

from ..._lib.arrays import ceil_div
from ..._lib.caching import cached
from ..._lib.typing import Array
from ..adjoint_arguments import build_adjoint_arguments
from ..base import Adjoint, LocalFits, Windows
from ..geometry import WindowInputs
from ..matrix.engine import MatrixEngine
from .kernels.intrinsics import WARP_SIZE
from .launcher import CudaLauncher
from .modules import ModuleSpec

MAX_RESIDENT_WARPS = 12  # per multiprocessor, limited by the kernel's registers
MIN_SEGMENT_LENGTH = 8 * WARP_SIZE  # each segment recomputes its initial interior sums


class CudaAdjoint(Adjoint):
    def __init__(self, windows: Windows, inputs: WindowInputs, launcher: CudaLauncher) -> None:
        super().__init__(windows, inputs)
        self.inputs, self.launcher = inputs, launcher

    @cached
    def _matrix_adjoint(self) -> Adjoint:
        """The matrix engine's adjoint of the same windows, for the step that has no kernel."""
        engine = MatrixEngine.from_namespace(self.engine.xp, self.engine.arrays.device)
        return engine.find_windows(*self.inputs).make_adjoint(self.inputs)

    def compute_kernel_coefficients(self, w: Array, derivative: int) -> list[Array]:
        return self._matrix_adjoint.compute_kernel_coefficients(w, derivative)

    def sum_over_targets(
        self,
        fits: LocalFits,
        cotangents: Array,
        direct_cotangents: Array | None,
        y: Array,
        needs_grad_w: bool,
    ) -> tuple[Array, Array]:
        row_count, width = len(cotangents), y.shape[1]
        warps_per_row = self.launcher.gpu.multiprocessor_count * MAX_RESIDENT_WARPS // row_count
        segment_length = ceil_div(width, max(warps_per_row, 1) * WARP_SIZE) * WARP_SIZE
        segment_length = max(segment_length, MIN_SEGMENT_LENGTH)
        item_count = row_count * ceil_div(width, segment_length)
        arguments = build_adjoint_arguments(
            self, WARP_SIZE, fits, cotangents, direct_cotangents, y, needs_grad_w
        )
        arguments |= {"item_start": 0, "item_stop": item_count, "segment_length": segment_length}
        module = ModuleSpec(("adjoint_pass_kernel",), pass_spec=self.pass_spec)
        self.launcher.launch(module, "adjoint_pass_kernel", item_count * WARP_SIZE, **arguments)
        return arguments["grad_y"], arguments["grad_w"]
