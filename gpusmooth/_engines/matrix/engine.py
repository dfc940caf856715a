"""The matrix engine: the kernel weight matrix in row blocks, and batched closed-form solves."""

from ..._lib.threads import CancellationToken
from ..._lib.typing import Namespace
from ..array_factory import ArrayFactory
from ..base import Windows
from ..formulas.local_fit import PassSpec
from ..geometry import Points, Span
from ..row_ops import RowOps
from ..surface import PointCloud
from .blocks import MatrixEngineBase
from .surface import SurfaceMatrix
from .windows import KernelMatrix


class MatrixEngine(MatrixEngineBase):
    @classmethod
    def from_namespace(cls, xp: Namespace, device: object) -> "MatrixEngine":
        return cls(RowOps(ArrayFactory(xp, device), CancellationToken()))

    def find_windows(
        self, points: Points, targets: Points, span: Span, pass_spec: PassSpec
    ) -> Windows:
        return KernelMatrix(self, points, targets, span, pass_spec)

    def find_surface_windows(self, cloud: PointCloud, pass_spec: PassSpec) -> Windows:
        return SurfaceMatrix(self, cloud, pass_spec)
