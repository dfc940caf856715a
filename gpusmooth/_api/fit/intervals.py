"""The argument checks of a `Fit`'s bands, and their bias correction under `noise="auto"`."""

from typing import get_args

from ..._inputs.options import check_choice, check_flag
from ..._lib.typing import Array
from ..._stats.inference.intervals import widen_to_curve
from ..call import LabeledBatch
from .gaussian import BatchFit, IntervalKind, IntervalOptions, check_level


def compute_interval(
    batch_fit: BatchFit,
    targets: LabeledBatch,
    level: float,
    kind: IntervalKind,
    derivative: int = 0,
    unit: object = "D",
    simultaneous: bool = False,
) -> tuple[Array, Array]:
    """Return the lower and upper bounds at the targets of `targets`.

    Under `noise="auto"` they are those of the reference fit, widened to contain the fit's curve.
    """
    check_level(level)
    check_choice("kind", kind, get_args(IntervalKind))
    check_flag("simultaneous", simultaneous)
    if kind == "prediction" and (derivative or simultaneous):
        argument = f"derivative={derivative}" if derivative else "simultaneous=True"
        raise ValueError(
            f"kind='prediction' is for one new point, so it cannot be combined with {argument}. "
            "Omit one of the two."
        )
    options = IntervalOptions(level, kind, derivative, unit, simultaneous)
    if targets.batch.model.noise != "auto":
        return batch_fit.compute_bounds(targets, options)
    needs_narrow_span = derivative or simultaneous
    reference_fit = batch_fit.narrow_reference_fit if needs_narrow_span else batch_fit.reference_fit
    lower, upper = reference_fit.compute_bounds(reference_fit.with_targets_of(targets), options)
    curve = batch_fit.compute_curve(targets, derivative, unit)
    return widen_to_curve(lower, upper, curve, batch_fit.reference_spans.has_residuals)
