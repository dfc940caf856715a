"""Selection of a span for each series. docs/choosing.md has the criteria."""

from collections.abc import Sequence
from math import inf
from typing import Literal, NamedTuple

from ..._engines.base import Engine
from ..._engines.formulas.local_fit import PassSpec
from ..._engines.fusion import fuse_rows
from ..._inputs.chunk import Chunk
from ..._lib.typing import Array
from ..formulas import clip_below
from ..inference.formulas import (
    compute_absorbed_fraction,
    compute_ar1_inflation,
    compute_max_rho,
    debias_rho,
    shrink_rho,
)
from ..inference.kernel_constants import EquivalentKernelConstants, compute_kernel_constants
from ..prepare.series import PreparedSeries, exclude_points, exclude_rare_points, replace_model
from ..robust.gross_errors import (
    find_outliers,
    find_repeated_fill_values,
    make_pilot_series,
    winsorize_series,
)
from ..spec import OutputSpec, declare_statistic
from .periodogram import PeriodicComponent
from .trials import (
    MIN_RESIDUAL_DF_FRACTION,
    TrialRunner,
    TrialSpan,
    TrialStatistics,
    make_row_vector,
)

Criterion = Literal["aicc", "gcv", "loocv"]

DEFAULT_CANDIDATES = (0.02, 0.035, 0.05, 0.08, 0.12, 0.2, 0.3, 0.45, 2 / 3, 1.0)
MIN_NEIGHBORS = 8  # of the narrower candidates that a long series also tries
MIN_DF_PER_CYCLE = 3.5  # of a fit that keeps about 85% of a sinusoid's amplitude
MIN_CYCLE_VARIANCE = 0.15  # of a cycle that a fit must keep, over its residuals' mean square
# In the likelihood that finds ρ: the cost of a degree of freedom, and the weight of ρ's term.
# Calibrated on simulations, which `python -m bench defaults` repeats.
DF_PENALTY, AR1_LIKELIHOOD_WEIGHT = 3.5, 0.9


class NoiseInputs(NamedTuple):
    """What the correction of `noise="auto"` reads besides the trials. Each array is (B, 1)."""

    kernel: EquivalentKernelConstants
    unique_x_count: Array
    period_count: Array | float  # the number of the model's periods that x spans, or 1
    dispersion: Array  # from `estimate_variance_dispersion`
    dispersion_exponent: float
    periodic_component: PeriodicComponent | None  # None if the model has a period


def make_default_candidates(point_count: int) -> list[float]:
    """Return ascending spans, down to about MIN_NEIGHBORS of `point_count` points."""
    fracs = list(DEFAULT_CANDIDATES)
    while (next_frac := float(f"{0.6 * fracs[0]:.2g}")) * point_count >= MIN_NEIGHBORS:
        fracs.insert(0, next_frac)
    return fracs


def _floor_mean_square(engine: Engine, mse: Array) -> Array:
    """Return `mse`, floored at rounding error so that the widest exact span wins."""
    return clip_below(mse, engine.residual_rtol**2)


def _estimate_extra_error(
    engine: Engine, trial: TrialStatistics, is_allowed: Array, n: Array, noise: NoiseInputs
) -> Array:
    """Return what `noise="auto"` adds to the mean square of each span, for `n` points.

    Correlation in the residuals may be the noise's, or a signal that the span has missed. So ρ
    comes from the span whose residuals, taken as AR(1), have the best penalized likelihood.
    """
    assert trial.lag1_correlation is not None and trial.lag2_correlation is not None
    xp, kernel, x_count = engine.xp, noise.kernel, noise.unique_x_count
    mse, residual_df = _floor_mean_square(engine, trial.mse), n - trial.df - 2.0
    positive_rho = clip_below(trial.lag1_correlation, 0.0)
    scores = xp.log(mse) + AR1_LIKELIHOOD_WEIGHT * xp.log(1.0 - positive_rho * positive_rho)
    scores = scores + DF_PENALTY * (trial.df + 1.0) / residual_df
    is_usable = is_allowed & (residual_df > MIN_RESIDUAL_DF_FRACTION * n)
    best_index = xp.argmin(xp.where(is_usable, scores, inf), axis=1, keepdims=True)

    columns = mse, trial.df, trial.lag1_correlation, trial.lag2_correlation
    mse, df, lag1, lag2 = (engine.rows.gather(column, best_index) for column in columns)
    frequency_per_df = noise.period_count * kernel.frequencies[0] / (kernel.peak * x_count)
    absorption, frequency = kernel.absorption_ratio * df / x_count, frequency_per_df * df
    rho = debias_rho(lag1, x_count, absorption, frequency, 0.0)
    rho = xp.minimum(rho, compute_max_rho(lag1, lag2, x_count, absorption))
    rho = shrink_rho(clip_below(rho, 0.0), 0.5 * x_count)
    variance = mse / (1.0 - compute_absorbed_fraction(rho, absorption, frequency))
    ar1_inflation = compute_ar1_inflation(rho, frequency_per_df * trial.df, 0.5)
    # Unequal variance makes the criteria noisier, so their minimum is often far too narrow.
    dispersion = noise.dispersion**noise.dispersion_exponent
    excess_inflation = xp.where(rho > 0.0, ar1_inflation - 1.0, 0.0) + dispersion - 1.0
    return 2.0 * variance * excess_inflation * trial.df / n


@fuse_rows
def _compute_scores(
    engine: Engine,
    criterion: Criterion,
    trial: TrialStatistics,
    is_allowed: Array,
    point_count: Array,
    noise: NoiseInputs | None,
) -> Array:
    """Return the criterion of each span, or inf unless `is_allowed`, or if it interpolates."""
    xp, n, df = engine.xp, engine.xp.astype(point_count, engine.value_dtype), trial.df
    max_df = n * (1.0 - MIN_RESIDUAL_DF_FRACTION)

    def compute_criterion(mse: Array) -> Array:
        if criterion == "aicc":
            scores = xp.log(mse) + 2.0 * (df + 1.0) / (n - df - 2.0)
            has_residual_df = df + 2.0 < max_df
        elif criterion == "gcv":
            scores, has_residual_df = mse / (1.0 - df / n) ** 2, df < max_df
        else:
            scores, has_residual_df = mse, mse < inf
        return xp.where(has_residual_df & is_allowed, scores, inf)

    mse = _floor_mean_square(engine, trial.mse if trial.loo_mse is None else trial.loo_mse)
    if noise is None:
        return compute_criterion(mse)
    scores = compute_criterion(mse + _estimate_extra_error(engine, trial, is_allowed, n, noise))
    if noise.periodic_component is None:
        return scores
    # A season has as high a correlation as AR(1) noise, but the correction must not erase it.
    cycle_count, cycle_variance = noise.periodic_component
    is_cycle_strong = cycle_variance > MIN_CYCLE_VARIANCE * _floor_mean_square(engine, trial.mse)
    is_cycle_removed = is_cycle_strong & (df < MIN_DF_PER_CYCLE * cycle_count)
    iid_best_index = xp.argmin(compute_criterion(mse), axis=1, keepdims=True)
    is_wider = engine.rows.get_column_indices(scores) < iid_best_index
    return xp.where(is_cycle_removed & is_wider, inf, scores)


class SpanEvaluator:
    """Scores a chunk's series at K spans. Trials and scores are (B, K).

    `is_reused` says that `winsorize_y` and a second round of trials will follow.
    """

    def __init__(
        self, series: PreparedSeries, criterion: Criterion, is_reused: bool = False
    ) -> None:
        self.series, self.criterion = series, criterion
        self._runner = TrialRunner(series, criterion == "loocv", is_reused)
        # Long tails also raise the dispersion, until y is winsorized.
        self._dispersion_exponent = 0.5

    @property
    def periodic_component(self) -> PeriodicComponent:
        return self._runner.get_periodic_component()

    def run_trials(self, spans: Sequence[TrialSpan]) -> TrialStatistics:
        return self._runner.run_trials(spans)

    def score_spans(self, trial: TrialStatistics, is_allowed: Array, pass_spec: PassSpec) -> Array:
        """Return the criterion under the model's `noise`. The columns go from wide to narrow."""
        series, lags, noise = self.series, self._runner.lags, None
        if lags is not None:
            noise = NoiseInputs(
                compute_kernel_constants(pass_spec),
                lags.unique_x_count,
                lags.cycle_count,
                self._runner.estimate_variance_dispersion(),
                self._dispersion_exponent,
                self.periodic_component if series.period is None else None,
            )
        engine, point_count = series.engine, series.point_count
        return _compute_scores(engine, self.criterion, trial, is_allowed, point_count, noise)

    def winsorize_y(self, frac: Array) -> None:
        """Score later trials on y as clipped about the robust fit at each series' `frac`."""
        self._runner.y = winsorize_series(replace_model(self.series, self.series.model, frac))
        self._dispersion_exponent = 1.0


@fuse_rows
def _find_allowed_spans(engine: Engine, fracs: Array, point_count: Array, min_frac: float) -> Array:
    """Return the mask of the `fracs` that reach `min_frac` or hold MIN_NEIGHBORS points."""
    neighbor_counts = fracs * engine.xp.astype(point_count, engine.coord_dtype)
    return (neighbor_counts >= MIN_NEIGHBORS) | (fracs >= min_frac)


@fuse_rows
def _select_min_score(engine: Engine, fracs: Array, scores: Array) -> Array:
    return engine.rows.gather(fracs, engine.xp.argmin(scores, axis=1, keepdims=True))


@declare_statistic(
    "select_frac",
    OutputSpec(1, "float", lambda arguments: (arguments["candidates"] or [1.0])[-1]),
    parameters={"candidates": list, "criterion": str},
    is_stepwise=True,
)
def select_best_frac(
    chunk: Chunk, criterion: Criterion, candidates: list[float] | None = None
) -> Array:
    """Return the best of the ascending `candidates`, (B, 1). A tie goes to the widest."""
    engine, model, series = chunk.engine, chunk.model, PreparedSeries(chunk)
    descending_fracs = (candidates or make_default_candidates(chunk.raw_arrays.y.shape[1]))[::-1]
    fracs = make_row_vector(engine, descending_fracs)
    # The defaults depend on the longest series, which must have no effect on the others.
    min_frac = 0.0 if candidates else DEFAULT_CANDIDATES[0]
    is_allowed = _find_allowed_spans(engine, fracs, series.point_count, min_frac)
    if model.has_adaptive_iterations:
        series = exclude_rare_points(series, find_repeated_fill_values(series))
    if model.it > 0:
        pilot_frac = candidates[0] if candidates else 0.0
        series = exclude_points(series, find_outliers(make_pilot_series(series, pilot_frac)))
    # The span is for a robust fit, which long tails affect less than the non-robust trials.
    needs_winsorizing = model.has_adaptive_iterations and model.noise == "auto"
    evaluator = SpanEvaluator(series, criterion, is_reused=needs_winsorizing)

    def select_min_score_frac() -> Array:
        trial = evaluator.run_trials([(frac, None) for frac in descending_fracs])
        scores = evaluator.score_spans(trial, is_allowed, model.pass_spec)
        return _select_min_score(engine, fracs, scores)

    if needs_winsorizing:
        evaluator.winsorize_y(select_min_score_frac())
    return select_min_score_frac()
