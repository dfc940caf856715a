"""`it=None`: the adaptive robustness rules for each kind of series."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import reference

import gpusmooth

EVENTS = {
    "outcomes": lambda rng, shape: rng.random(shape) < 0.2,
    "rare outcomes": lambda rng, shape: rng.random(shape) < 0.02,
    "frequent outcomes": lambda rng, shape: rng.random(shape) < 0.96,
    "percentages": lambda rng, shape: 100 * (rng.random(shape) < 0.3),
    "sparse sales": lambda rng, shape: rng.poisson(0.3, shape),
    "small counts": lambda rng, shape: rng.negative_binomial(2, 0.35, shape),
    "dry climate": lambda rng, shape: (rng.random(shape) > 0.75) * rng.gamma(0.6, 7, shape),
    "wet climate": lambda rng, shape: (rng.random(shape) > 0.2) * rng.gamma(0.6, 7, shape),
}


def make_mixed_series(rng, n):
    """Return one series of each kind that has a separate rule."""
    wave = np.sin(np.linspace(0, 5, n)) + 0.2 * rng.standard_normal((3, n))
    wave[1, [0, n // 3]], wave[2, n // 2 :] = -32768, wave[2, n // 2]
    counts = rng.poisson(0.4, (2, n)).astype(float)
    counts[1, n // 4] = -9999
    rounded, constant = np.round(rng.normal(20, 0.4, n)), np.where(np.arange(n) == 0, -9999, 5.0)
    onset = np.where(np.arange(n) > n / 8, rng.normal(50, 4, n), 0)
    return np.vstack([wave, counts, rounded, constant, onset, np.full(n, np.nan)])


@pytest.mark.parametrize("kind", EVENTS)
@pytest.mark.parametrize(("n", "frac"), [(150, 2 / 3), (700, 0.08)])
def test_counts_and_events_keep_their_mean(rng, kind, n, frac):
    y = EVENTS[kind](rng, (60, n))
    fit = gpusmooth.fit(y, frac=frac)
    assert_allclose(fit.fitted.mean(), y.mean(), 0.02)
    assert np.mean(fit.iterations == 0) > 0.95


@pytest.mark.parametrize("kind", ["outcomes", "sparse sales", "small counts", "dry climate"])
@pytest.mark.parametrize("fill", [-9999, 32767])
def test_a_fill_value_among_events_is_still_rejected(rng, kind, fill):
    y, is_fill = 1.0 * EVENTS[kind](rng, (40, 300)), rng.random((40, 300)) < 0.015
    expected = gpusmooth.lowess(y, frac=0.2, it=0, weights=1.0 * ~is_fill)
    actual = gpusmooth.lowess(np.where(is_fill, fill, y), frac=0.2)
    assert np.quantile(abs(actual - expected).max(axis=1), 0.9) < 0.2 * y.std()


@pytest.mark.parametrize(("level", "step"), [(20, 1), (0, 1), (0.2, 1), (293.15, 0.1), (-4e6, 500)])
@pytest.mark.parametrize("sigma", [0.25, 0.4, 0.6])
def test_quantized_readings_have_the_non_robust_sigma(rng, level, step, sigma):
    y = level + step * np.round(rng.normal(0, sigma, (20, 800)))
    expected = gpusmooth.fit(y, frac=0.2, it=0).sigma
    assert_allclose(gpusmooth.fit(y, frac=0.2).sigma, expected, 1e-9)
    y[:, 100] = level + 300 * step
    fit = gpusmooth.fit(y, frac=0.2)
    assert not fit.robust_weights[:, 100].any()
    assert_allclose(fit.sigma.mean(), expected.mean(), 0.1)


@pytest.mark.parametrize("onset", [0.08, 0.3, 0.48, 0.85])
@pytest.mark.parametrize(("level", "sigma"), [(100, 4), (8, 3)])
@pytest.mark.parametrize("frac", [0.1, 2 / 3])
def test_points_after_leading_zeros_are_not_rejected(rng, onset, level, sigma, frac):
    is_after_onset = np.arange(300) >= onset * 300
    fit = gpusmooth.fit(np.where(is_after_onset, rng.normal(level, sigma, (20, 300)), 0), frac=frac)
    assert np.mean(fit.robust_weights[:, is_after_onset] < 0.1) < 0.02


def test_other_readings_of_a_stuck_sensor_are_not_rejected(rng):
    y = rng.normal(20, 1, (20, 500))
    y[:, 100:335], y[:, 400] = 20.3, 60
    has_weight = gpusmooth.fit(y, frac=0.04).robust_weights > 0
    assert has_weight[:, :100].mean() > 0.98 and not has_weight[:, 400].any()
    assert (gpusmooth.fit(y, frac=0.04, it=3).robust_weights[:, :100] > 0).mean() < 0.9


def test_dropouts_to_zero_are_outliers(rng):
    y = np.where(rng.random((20, 300)) < 0.1, 0, rng.normal(20, 1, (20, 300)))
    assert abs(gpusmooth.lowess(y, frac=0.3) - 20).mean() < 0.3


@pytest.mark.parametrize("n", [100, 300, 500])
def test_fill_values_corrupt_almost_no_series(rng, n):
    true_values = np.sin(np.linspace(0, 6, n))
    y = np.where(rng.random((2000, n)) < 0.015, -32768, true_values + rng.normal(0, 0.3, (2000, n)))
    fit = gpusmooth.fit(y, frac=0.1)
    assert np.sum(abs(fit.fitted - true_values).max(axis=1) > 3) <= 2
    assert fit.iterations.min() == 3 and fit.iterations.max() > 4


@pytest.mark.parametrize("level", [5, 0, 1, 1e6])
@pytest.mark.parametrize(("n", "frac"), [(12, 2 / 3), (80, 0.1), (80, 0.25)])
def test_constant_is_reproduced_despite_one_fill_value(engine, level, n, frac):
    y = np.where(np.eye(n), -9999, level)
    assert_allclose(gpusmooth.lowess(y, frac=frac, engine=engine), level, 0, 1e-6)


@pytest.mark.parametrize("df", [2, 3, 100])
def test_continuous_noise_gets_three_iterations(backend, rng, df):
    x = rng.random(200)
    y = np.sin(6 * x) + 0.3 * rng.standard_t(df, (6, 200))
    fit = backend.fit(y, x=x, frac=0.2)
    assert_array_equal(fit.iterations, 3)
    assert_allclose(fit.fitted, [reference.smooth(row, x, 0.2, it=3) for row in y], 0, 1e-9)


def test_an_integer_it_is_the_iteration_count(backend, rng):
    y = 1.0 * rng.poisson(2, (2, 90))
    for it in (0, 1, 5):
        fit = backend.fit(y, it=it)
        assert_array_equal(fit.iterations, it)
        assert_allclose(fit.fitted[0], reference.smooth(y[0], it=it), 0, 1e-9)


@pytest.mark.parametrize("n", [90, 160])
def test_series_are_independent_on_every_backend(backend, rng, n):
    y, at = make_mixed_series(rng, n), np.linspace(0, n - 1, 17)
    single_fits = [gpusmooth.fit(row, neighbors=8) for row in y]
    fit = backend.fit(y, neighbors=8)
    assert_array_equal(fit.iterations, [single_fit.iterations for single_fit in single_fits])
    assert fit.iterations.max() > 3 and fit.iterations[0] == 3 and fit.iterations[3] == 0
    assert_allclose(fit.fitted, [single_fit.fitted for single_fit in single_fits], 0, 1e-7)
    expected = [single_fit.predict(at) for single_fit in single_fits]
    assert_allclose(backend.lowess(y, neighbors=8, at=at), expected, 0, 1e-7)


def test_result_is_invariant_to_row_order_padding_and_unit(rng):
    y, x = make_mixed_series(rng, 200), np.arange(200) // 2
    expected, order = gpusmooth.fit(y, x=x, frac=0.2), rng.permutation(230)
    padded = np.pad(1e-3 * y, [(0, 0), (0, 30)], constant_values=np.nan)
    actual = gpusmooth.fit(padded[:, order], x=np.r_[x, :30][order], frac=0.2)
    assert_array_equal(actual.iterations, expected.iterations)
    assert_allclose(1e3 * actual.fitted[:, np.argsort(order)][:, :200], expected.fitted, 0, 0.03)


def test_surfaces_of_outcomes_keep_their_mean(matrix_backend, rng):
    x, y = rng.random((150, 2)), 1.0 * (rng.random((3, 150)) < 0.15)
    actual, non_robust = matrix_backend.lowess_nd(y, x=x), gpusmooth.lowess_nd(y, x=x, it=0)
    assert non_robust.min() < 0 == actual.min()
    clipped = np.maximum(non_robust, 0)
    factor = non_robust.sum(axis=1, keepdims=True) / clipped.sum(axis=1, keepdims=True)
    assert_allclose(actual, factor * clipped, 0, 1e-9)


@pytest.mark.parametrize("shift", [50, 1e4])
def test_a_level_shift_gets_no_extra_iterations(rng, shift):
    y = rng.standard_normal((30, 300)) + shift * (np.arange(300) > rng.uniform(60, 240, (30, 1)))
    assert_array_equal(gpusmooth.fit(y, frac=0.1).iterations, 3)


def test_default_rejects_spikes_that_three_iterations_do_not(rng):
    y = rng.standard_normal((1000, 300))
    y += (rng.random(y.shape) < 0.02) * rng.uniform(-1e5, 1e5, y.shape)
    is_corrupted_at_it_3, is_corrupted = (
        abs(gpusmooth.lowess(y, frac=0.1, it=it)).max(axis=1) > 50 for it in (3, None)
    )
    assert is_corrupted.sum() <= 2 and is_corrupted_at_it_3.sum() > 10


@pytest.mark.parametrize(
    "y",
    [[0, 1, 2, 3, 50, 5, 6, 7, 8, 9], [0, 0, 1, 4, 9, 16, 900, 36, 49, 64, 81, 100], [1] * 9 + [7]],
)
def test_a_short_series_with_zeros_is_not_treated_as_events(y):
    assert_allclose(gpusmooth.lowess(y, frac=1), gpusmooth.lowess(y, frac=1, it=3), 0, 1e-9)


def test_integer_temperatures_near_zero_are_not_treated_as_counts(rng):
    y = np.round(rng.normal(2, 5, (20, 300)))
    y[:, 100] = 45
    assert_allclose(gpusmooth.lowess(y), gpusmooth.lowess(y, it=3), 0, 1e-9)


POSITIVE_VALUES = {
    "log-normal": lambda rng, shape: rng.lognormal(4, 1, shape),
    "gamma": lambda rng, shape: rng.gamma(0.7, 9, shape),
    "counts": lambda rng, shape: 1.0 * rng.geometric(0.1, shape),
}


def compute_max_log_step(y):
    """Return the largest change of the mean curve along axis 0 that `it=0` does not share."""
    curve_steps, non_robust_steps = (
        np.diff(np.log(gpusmooth.lowess(y, it=it).mean(axis=(1, 2)))) for it in (None, 0)
    )
    return np.minimum(abs(curve_steps), abs(curve_steps - non_robust_steps)).max()


@pytest.mark.parametrize("kind", POSITIVE_VALUES)
@pytest.mark.parametrize("n", [70, 200])
@pytest.mark.parametrize("tied_value", ["zero", "median"])
def test_one_more_tie_changes_the_curve_by_under_6_percent(rng, kind, n, tied_value):
    y = POSITIVE_VALUES[kind](rng, (1600 // n, n))
    value = 0.0 if tied_value == "zero" else np.quantile(y, 0.5, method="lower")
    is_tied = rng.permutation(n) < np.arange(n - 2)[:, None, None]
    assert compute_max_log_step(np.where(is_tied, value, y)) < 0.06


@pytest.mark.parametrize("options", [{}, {"side": "left", "neighbors": 40}], ids=str)
@pytest.mark.parametrize("unit", [19.99, 0.001])
def test_default_curve_is_equivariant_to_the_unit(rng, options, unit):
    y = 1.0 * np.vstack([draw(rng, (4, 200)) for draw in (EVENTS | POSITIVE_VALUES).values()])
    y[::4, 90] = -9999
    expected = gpusmooth.lowess(y, **options)
    assert_allclose(gpusmooth.lowess(unit * y, **options) / unit, expected, 1e-9, 1e-9)


@pytest.mark.parametrize("kind", ["sparse sales", "small counts", "dry climate", "wet climate"])
def test_negated_events_give_the_negated_curve(rng, kind):
    y = 1.0 * EVENTS[kind](rng, (20, 300))
    assert_allclose(gpusmooth.lowess(-y), -gpusmooth.lowess(y), 0, 1e-9)


def test_stderr_of_counts_scales_with_their_unit(rng):
    y = rng.poisson(0.05, 300)
    expected = gpusmooth.fit(y, frac=0.1).stderr()
    assert_allclose(gpusmooth.fit(19.99 * y, frac=0.1).stderr(), 19.99 * expected, 1e-6)


@pytest.mark.parametrize("options", [{"degree": 2}, {"side": "left"}], ids=str)
def test_curve_of_events_stays_within_their_bounds(backend, rng, options):
    y = 1.0 * (rng.random((4, 120)) < [[0.04], [0.96], [0.1], [0.04]])
    y[2] *= rng.gamma(0.6, 7, 120)
    y[3, 70], y[0, 30:33] = -9999, np.nan
    options, at = options | {"neighbors": 30}, np.arange(0.5, 140, 3)
    fit, expected = backend.fit(y, **options), gpusmooth.fit(y, **options)
    assert np.nanmin(gpusmooth.lowess(y[:3], it=0, **options)) < 0
    assert_allclose(fit.fitted, expected.fitted, 0, 1e-9)
    assert_allclose(backend.lowess(y, at=at, **options), expected.predict(at), 0, 1e-9)
    for curve in (fit.fitted, fit.predict(at)):
        assert np.nanmin(curve) == 0 and np.nanmax(curve[[0, 1, 3]]) == 1


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize(("side", "rtol"), [("both", 0.01), ("left", 0.03)])
def test_bounds_keep_the_mean_of_rare_counts(rng, degree, side, rtol):
    y = rng.poisson(0.02, (300, 500))
    curve = gpusmooth.lowess(y, neighbors=40, degree=degree, side=side)
    assert curve.min() == 0
    assert_allclose(curve.mean(), y.mean(), rtol)


def test_dropouts_from_quantized_readings_are_outliers(rng):
    y, is_dropout = np.round(rng.normal(20, 0.7, (20, 300))), rng.random((20, 300)) < 0.06
    fit = gpusmooth.fit(np.where(is_dropout, 0, y), frac=0.3)
    assert_allclose(fit.robust_weights, ~is_dropout, 0, 1e-12)


def test_few_rows_with_ties_do_not_depend_on_their_batch(engine, rng):
    y = np.round(rng.normal(20, 8, (30, 100)), 1)
    y[3, :4] = np.median(y[3]).round(1)  # too few ties to change the curve
    assert_array_equal(gpusmooth.lowess(y, engine=engine), gpusmooth.lowess(y, it=3, engine=engine))
    y[7] = np.where(np.arange(100) < 12, 0, rng.normal(100, 4, 100))
    assert_allclose(gpusmooth.lowess(y, engine=engine)[7], gpusmooth.lowess(y[7]), 1e-9)
