"""The CPU's compiled engine for surfaces, which visits only the points near each target."""

from math import inf
from typing import NamedTuple

import numpy as np

from ..._lib.arrays import invert_permutation, take_rows
from ..._lib.typing import Array
from ..array_factory import ArrayFactory
from ..base import Engine, ReferenceScales, Windows, get_array_formulas
from ..formulas.local_fit import PassSpec
from ..kernels.intrinsics import LANES
from ..matrix.engine import MatrixEngine
from ..row_ops import RowOps
from ..surface import PointCloud, make_monomial_table
from .compile import KernelKey
from .kdtree import BoxTree, compute_spatial_order
from .kernels.surface import SurfaceArrays
from .launcher import CpuLauncher, freeze_record


class SurfaceEngine(MatrixEngine):
    """Its row operations use NumPy, because their cost is negligible beside a surface's pass."""

    def __init__(self, thread_count: int = 1) -> None:
        self.launcher = CpuLauncher(thread_count)
        super().__init__(RowOps(ArrayFactory(np, "cpu"), self.launcher.cancellation))

    def find_surface_windows(self, cloud: PointCloud, pass_spec: PassSpec) -> Windows:
        return TreeWindows(self, self.launcher, cloud, pass_spec)


class OrderedPoints(NamedTuple):
    """Points or targets in the order in which the kernels visit them."""

    order: Array  # (rows, N), with the observed points first
    coordinates: np.ndarray  # (rows, d, N)
    point_counts: Array  # (rows, 1)


def _order_points(
    engine: Engine, columns: list[Array], is_normalized: bool, observed_mask: Array | None = None
) -> OrderedPoints:
    """Sort the points whose coordinates are `columns` spatially, with the missing ones last."""
    order = compute_spatial_order(columns, is_normalized, engine.cancellation)
    counts = engine.arrays.scalar(order.shape[1])
    if observed_mask is not None and not engine.xp.all(observed_mask):
        partition = np.argsort(~take_rows(np, observed_mask, order), axis=1, kind="stable")
        order, counts = take_rows(np, order, partition), engine.rows.count_true(observed_mask)
    ordered_columns = (np.asarray(take_rows(np, column, order)) for column in columns)
    return OrderedPoints(order, np.stack(np.broadcast_arrays(*ordered_columns), axis=1), counts)


class TreeWindows(Windows):
    """Windows whose memory is proportional to the points and targets, regardless of the span."""

    def __init__(
        self, engine: Engine, launcher: CpuLauncher, cloud: PointCloud, pass_spec: PassSpec
    ) -> None:
        self.engine, self.launcher, self.pass_spec = engine, launcher, pass_spec
        points = targets = _order_points(engine, cloud.x, cloud.is_normalized, cloud.observed_mask)
        if cloud.targets:
            targets = _order_points(engine, cloud.targets, cloud.is_normalized)
        self.point_order = points.order
        self.inverse_target_order = invert_permutation(engine.xp, targets.order)
        tree, span = BoxTree.from_points(points.coordinates, points.point_counts), cloud.span
        self.predictor_count, self.node_count = len(cloud.x), tree.boxes.shape[2]
        xp = engine.xp
        scales = xp.concat(xp.broadcast_arrays(*cloud.predictor_scales), axis=1)
        # A series' extent is the largest scaled range of its predictors.
        extents = np.max(tree.predictor_ranges / scales, axis=1, keepdims=True)
        self.extents = np.where((extents > 0.0) & (extents < inf), extents, 1.0)
        x, boxes, target_x = (
            array.reshape(len(array), -1) for array in (tree.x, tree.boxes, targets.coordinates)
        )
        arrays = SurfaceArrays(
            x, points.point_counts, boxes, tree.first_leaf, scales, target_x, targets.point_counts
        )
        self.arrays = freeze_record(arrays)
        shape = max(map(len, (x, target_x, scales, span.values))), targets.order.shape[1]
        self.radii, self.uniform_mask = xp.zeros(shape), xp.zeros(shape, dtype=bool)
        if span.is_fixed:
            self.radii += span.values
            return
        nearest_distances = np.zeros(shape)
        self._launch_kernel(
            "find_radii_kernel",
            PassSpec(),
            neighbor_counts=span.values,
            candidates=self._allocate_scratch(self.point_order.shape[1]),
            nearest_distances=nearest_distances,
            radii=self.radii,
        )
        self.radii *= cloud.radius_factor
        formulas = get_array_formulas(xp, pass_spec)
        self.uniform_mask = formulas.is_uniform_window(nearest_distances, self.radii)

    def _allocate_scratch(self, length: int) -> Array:
        """Return a row for each thread, padded by one vector store and against false sharing."""
        return self.engine.xp.empty((self.launcher.thread_count, length + 3 * LANES))

    def _launch_kernel(self, kernel_name: str, pass_spec: PassSpec, **arguments: object) -> None:
        self.launcher.launch(
            KernelKey(kernel_name, pass_spec, predictor_count=self.predictor_count),
            self.launcher.thread_count,
            thread_count=self.launcher.thread_count,
            surface=self.arrays,
            cancel_flag=self.launcher.cancellation.flag,
            node_queues=self._allocate_scratch(self.node_count),
            **arguments,
        )

    def _run_pass(self, w: Array, y: Array, pass_spec: PassSpec) -> tuple[Array, Array]:
        """Return the (B, M) values and influences in spatial order, and 0 at missing points."""
        shape = max(len(self.radii), len(w), len(y)), self.radii.shape[1]
        values, influences = self.engine.xp.zeros(shape), self.engine.xp.zeros(shape)
        self._launch_kernel(
            "surface_pass_kernel",
            pass_spec,
            radii=self.radii,
            uniform_mask=self.uniform_mask,
            extents=self.extents,
            w=take_rows(np, w, self.point_order),
            y=take_rows(np, y, self.point_order),
            term_count=make_monomial_table(self.predictor_count, pass_spec.degree).term_count,
            influences=influences,
            values=values,
        )
        return values, influences

    def _to_input_order(self, array: Array) -> Array:
        return take_rows(np, array, self.inverse_target_order)

    def smooth(
        self,
        w: Array,
        y: Array,
        scales: ReferenceScales,
        derivative: int = 0,
        needs_influence: bool = False,
    ) -> tuple[Array, Array]:
        assert not derivative
        values, influences = self._run_pass(w, y, self.pass_spec)
        influences = self._to_input_order(influences) if needs_influence else influences[:0]
        return self._to_input_order(values), influences

    def compute_variance(self, w: Array, variances: Array, derivative: int = 0) -> Array:
        assert not derivative
        fit_variances, _ = self._run_pass(w, variances, self.pass_spec._replace(is_variance=True))
        return self._to_input_order(fit_variances)
