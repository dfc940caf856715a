"""The arguments of the adjoint kernel, which the CPU and CUDA engines share."""

from typing import Any

import numpy as np

from .._lib.arrays import ceil_div
from .._lib.typing import Array
from .base import Adjoint, LocalFits
from .kernels.adjoint import TARGET_RANGE_STRIDE


def build_adjoint_arguments(
    adjoint: Adjoint,
    lane_count: int,
    fits: LocalFits,
    cotangents: Array,
    direct_cotangents: Array | None,
    y: Array,
    needs_grad_w: bool,
) -> dict[str, Any]:
    """Return the arguments of `adjoint_pass_kernel` from `x` on, with its outputs allocated."""
    xp, grad_shape = adjoint.engine.xp, (len(cotangents), y.shape[1])
    range_width = ceil_div(grad_shape[1], lane_count) * TARGET_RANGE_STRIDE
    return {
        "x": adjoint.points.values,
        "point_counts": adjoint.points.point_count,
        "y": y,
        "needs_grad_w": needs_grad_w,
        "target_x": adjoint.targets.values,
        "target_counts": adjoint.targets.point_count,
        "radii": adjoint.windows.radius,
        "inverse_radii": adjoint.inverse_radii,
        "coefficients": fits.coefficients,
        "cotangents": cotangents,
        "direct_cotangents": cotangents if direct_cotangents is None else direct_cotangents,
        "has_direct_cotangents": direct_cotangents is not None,
        "target_ranges": xp.empty((grad_shape[0], range_width), dtype=np.int32),
        "grad_y": xp.empty(grad_shape),
        "grad_w": xp.empty(grad_shape),
    }
