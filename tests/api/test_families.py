"""Poisson and binomial fits, against reference local scoring, GLMs and simulations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from support import reference

import gpusmooth

FAMILIES = ["poisson", "binomial"]
LINKS = {"poisson": (np.log, np.exp), "binomial": (special.logit, special.expit)}


def draw_sample(rng, family, shape=(2, 60), level=0.0):
    """Return y, its weights, x and the true mean."""
    x, weights = np.sort(rng.uniform(0, 6, shape[1])), rng.integers(5, 20, shape).astype(float)
    true_mean = LINKS[family][1](level + np.sin(x))
    if family == "poisson":
        return rng.poisson(weights * true_mean).astype(float), weights, x, true_mean
    return rng.binomial(weights.astype(int), true_mean) / weights, weights, x, true_mean


def fit_reference_scoring(family, y, weights, x, at=None, **options):
    """Local scoring of one series to convergence, then shrinkage, with the reference smoother."""
    (link, inverse_link), observed_mask = LINKS[family], np.isfinite(y)
    at = np.where(observed_mask, x, np.nan) if at is None else at
    y, weights, x = y[observed_mask], weights[observed_mask], x[observed_mask]
    rates = y / weights if family == "poisson" else y
    k = options.get("neighbors") or int(options.get("frac", 0) * len(x))
    window_weights = [
        weights
        @ reference.compute_kernel_weights(
            d, options.get("bandwidth") or np.sort(d)[k - 1], options.get("kernel", "tricube"), True
        )
        for d in abs(x - x[:, None])
    ]

    def compute_variance(mean):
        return mean if family == "poisson" else mean * (1 - mean)

    pseudo_count = 0.25 / np.array(window_weights, float)
    y = rates + pseudo_count
    if family == "binomial":
        y /= 1 + 2 * pseudo_count
    eta = np.full(len(y), link(np.average(y, weights=weights)))
    for _ in range(12):
        mean = inverse_link(eta)
        variance = compute_variance(mean)
        working = {"y": eta + (y - mean) / variance, "weights": weights * variance}
        eta = reference.smooth(x=x, it=0, **working, **options)
    eta = reference.smooth(x=x, it=0, at=at, **working, **options)

    options |= {"x": x, "weights": weights, "it": 0, "at": at}
    mean = reference.smooth(rates, **options | {"degree": 0})
    if options.get("degree") == 0:
        return mean
    smoother = gpusmooth.lowess(np.eye(len(x)), engine="matrix", **options)
    precision = compute_variance(mean) / (1 / weights @ smoother**2)
    linear_weight, link_weight = (1 / (1 + (c * precision) ** -2) for c in (0.4, 0.08))
    base = link(mean + linear_weight * (rates @ smoother - mean))
    return inverse_link(base + link_weight * (eta - base))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_backend_solves_the_scoring_equations(backend, rng, family):
    y, weights, x, _ = draw_sample(rng, family, (2, 40))
    y[1, [0, 7, 8]], order = np.nan, rng.permutation(40)
    y, weights, x, at = y[:, order], weights[:, order], x[order], np.array([7.0, -1, 2.5])
    options = {"x": x, "weights": weights, "frac": 0.5, "family": family}
    curve, fit = backend.lowess(y, **options), backend.fit(y, **options)
    assert_allclose(curve[1], fit_reference_scoring(family, y[1], weights[1], x, frac=0.5), 1e-4)
    # Only at[2] is within the range of x.
    expected = fit_reference_scoring(family, y[1], weights[1], x, at[2:], frac=0.5)
    assert_allclose(fit.predict(at)[1, 2:], expected, 1e-4)
    assert_allclose(fit.predict(at), gpusmooth.lowess(y, at=at, **options), 1e-7)
    assert_allclose(fit.fitted, curve, 1e-9)
    assert_allclose(backend.lowess(y, at=at, **options), fit.predict(at), 1e-9)


@pytest.mark.parametrize("family", FAMILIES)
def test_diagnostics_match_on_every_backend(backend, rng, family):
    y, weights, x, _ = draw_sample(rng, family, (3, 40))
    y[0, 3], y[1], y[2, 9], weights[0, 20] = -9999, 0, 1 if family == "binomial" else 900, 0
    options = {"x": x, "weights": weights, "frac": 0.5, "family": family, "it": 2}
    fit, expected_fit = backend.fit(y, **options), gpusmooth.fit(y, **options)
    for name in ("residuals", "robust_weights", "leverage", "df", "sigma", "iterations"):
        assert_allclose(getattr(fit, name), getattr(expected_fit, name), 1e-6, 1e-9, err_msg=name)
    for band in ({}, {"kind": "prediction"}, {"derivative": 1, "simultaneous": True}):
        assert_allclose(fit.interval(x, **band), expected_fit.interval(x, **band), 1e-6, 1e-9)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [
        {"neighbors": 25, "degree": 0},
        {"bandwidth": 2.0, "degree": 2, "kernel": "biweight"},
        {"bandwidth": 0.7, "kernel": "gaussian"},
    ],
    ids=str,
)
def test_spans_degrees_and_kernels_match_reference_scoring(rng, family, options):
    (y,), (weights,), x, _ = draw_sample(rng, family, (1, 40))
    actual = gpusmooth.lowess(y, x=x, weights=weights, family=family, **options)
    assert_allclose(actual, fit_reference_scoring(family, y, weights, x, **options), 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_one_wide_window_matches_a_glm(rng, family):
    sm = pytest.importorskip("statsmodels.api")
    (y,), (weights,), x, _ = draw_sample(rng, family, (1, 300))
    terms, at = np.vander(x, 2, True), np.array([-1.0, 0.5, 3, 6])
    if family == "poisson":
        glm = sm.GLM(y / weights, terms, sm.families.Poisson(), var_weights=weights).fit()
    else:
        glm = sm.GLM(y, terms, sm.families.Binomial(), var_weights=weights).fit()
    expected = glm.get_prediction(np.vander(at, 2, True))
    fit = gpusmooth.fit(y, x=x, weights=weights, bandwidth=1e5, family=family, noise="independent")
    assert_allclose(fit.predict(at), expected.predicted_mean, 1e-3)
    assert_allclose(fit.stderr(at), expected.se_mean, 1e-3)
    assert_allclose(np.transpose(fit.interval(at)), expected.conf_int(), 1e-3)
    assert_allclose([fit.df, fit.sigma**2], [2, glm.pearson_chi2 / 298], 1e-2)

    def compute_slope(beta):
        eta, inverse_link = beta[0] + beta[1] * at, LINKS[family][1]
        return beta[1] * (inverse_link(eta + 1e-4) - inverse_link(eta - 1e-4)) / 2e-4

    jacobian = np.array(
        [compute_slope(glm.params + d) - compute_slope(glm.params - d) for d in 1e-4 * np.eye(2)]
    )
    variance = np.sum(jacobian * (glm.cov_params() @ jacobian), axis=0) / 2e-4**2
    assert_allclose(fit.predict(at, 1), compute_slope(glm.params), 2e-3)
    assert_allclose(fit.stderr(at, 1), variance**0.5, 2e-3)


def test_fit_is_close_to_local_likelihood(rng):
    sm = pytest.importorskip("statsmodels.api")
    x = np.linspace(0, 6, 400)
    y = rng.poisson(3 * np.exp(np.sin(x)))
    fit = gpusmooth.fit(y, x=x, bandwidth=0.8, family="poisson")
    for i in range(0, 400, 57):
        kernel = reference.compute_kernel_weights(abs(x - x[i]), 0.8, "tricube", True) + 1e-12
        glm = sm.GLM(y, np.vander(x - x[i], 2, True), sm.families.Poisson(), var_weights=kernel)
        assert abs(fit.fitted[i] - np.exp(glm.fit().params[0])) < 0.25 * fit.stderr()[i]


@pytest.mark.parametrize("family", FAMILIES)
def test_quadratic_link_and_its_derivatives_are_reproduced(family):
    def compute_mean(x):
        return LINKS[family][1](3 * x - 0.5 * x * x - 3)

    x, at, h = np.linspace(0, 6, 80), np.array([-0.5, 1, 4.2]), 1e-4
    y = compute_mean(x) * (1e12 if family == "poisson" else 1)
    fit = gpusmooth.fit(y, x=x, weights=np.full(80, 1e12), degree=2, family=family)
    assert_allclose(fit.predict(at), compute_mean(at), 1e-7)
    assert_allclose(
        fit.predict(at, 1), (compute_mean(at + h) - compute_mean(at - h)) / (2 * h), 1e-6
    )
    second_difference = compute_mean(at + h) - 2 * compute_mean(at) + compute_mean(at - h)
    assert_allclose(fit.predict(at, 2), second_difference / h**2, 1e-5)
    assert_allclose(fit.residuals, 0, atol=1e-8)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_constant_runs_give_finite_bounds_in_range(rng, family, dtype):
    i, max_value = np.arange(200), np.inf if family == "poisson" else 1
    y = np.array([0 * i, 0 * i + 1, i > 100, i == 199, (i < 50) & (rng.random(200) < 0.5)], dtype)
    fit, at = gpusmooth.fit(y, frac=0.25, family=family), [-1e9, -50, 0, 120.5, 260, 1e9]
    assert fit.fitted[0].max() < 0.02 and abs(fit.fitted[1] - 1).max() < 0.02
    assert fit.fitted[2, :60].max() < 0.02 and fit.fitted[4, 100:].max() < 0.02
    for band in ({}, {"simultaneous": True}, {"kind": "prediction"}):
        lower, upper = fit.interval(at, **band)
        assert lower.dtype == dtype and np.isfinite(upper).all()
        assert np.all((lower >= 0) & (lower <= upper) & (upper <= max_value))
    lower, upper = fit.interval()
    assert np.all((lower < fit.fitted) & (fit.fitted < upper))
    assert upper[0].min() > 3 / 50  # the rule of three: the upper bound for a window without events


@pytest.mark.parametrize(("neighbors", "degree"), [(5, 1), (7, 2), (40, 2)])
def test_huge_counts_do_not_make_the_curve_overshoot(rng, neighbors, degree):
    y, x = rng.poisson(2 + 1e6 * (rng.random((20, 300)) < 0.01)), rng.random((20, 300))
    curve = gpusmooth.lowess(y, x=x, neighbors=neighbors, degree=degree, family="poisson")
    assert np.all(curve.max(axis=1) < 2 * y.max(axis=1))


@pytest.mark.parametrize(
    ("family", "level", "noise", "violation"),
    [
        ("poisson", 0.1, "auto", None),
        ("poisson", 0.1, "independent", None),
        ("poisson", 20, "auto", None),
        ("poisson", 5, "auto", "overdispersed"),
        ("poisson", 5, "auto", "correlated"),
        ("binomial", 0.1, "auto", None),
        ("binomial", 0.5, "auto", "correlated"),
    ],
)
def test_bands_have_nominal_coverage(rng, family, level, noise, violation):
    link, inverse_link = LINKS[family]
    true_mean = inverse_link(link(level) + np.linspace(-0.5, 0.5, 300))
    scores = rng.normal(size=(300, 300))
    if violation == "correlated":
        for i in range(1, 300):
            scores[:, i] = 0.6 * scores[:, i - 1] + 0.8 * scores[:, i]
    mean = (
        true_mean * rng.gamma(2, 0.5, scores.shape) if violation == "overdispersed" else true_mean
    )
    if family == "binomial":
        y = special.ndtr(scores) < mean
    elif violation == "correlated":
        y = stats.poisson.ppf(special.ndtr(scores), mean)
    else:
        y = rng.poisson(mean, scores.shape)
    fit = gpusmooth.fit(y, frac=0.3, family=family, noise=noise)
    for derivative, expected, max_coverage in [
        (0, true_mean, 0.98),
        (1, np.gradient(true_mean), 1),
    ]:
        lower, upper = fit.interval(derivative=derivative)
        assert 0.91 < np.mean((lower <= expected) & (expected <= upper)) < max_coverage
    lower, upper = fit.interval(kind="prediction")
    assert np.mean((lower <= y) & (y <= upper)) > 0.95  # integer bounds overshoot `level`


def test_prediction_bands_have_the_quantiles_of_a_new_point():
    rates = np.array([0.01, 0.1, 0.5, 2, 5, 30, 1000])
    options = {"weights": np.full(50, 1e6), "noise": "independent"}
    fit = gpusmooth.fit(np.outer(rates, options["weights"]), family="poisson", **options)
    assert_allclose(fit.interval(25, kind="prediction"), stats.poisson(rates).interval(0.95), 0, 1)
    probabilities = np.array([0.01, 0.1, 0.9, 0.99])
    fit = gpusmooth.fit(np.outer(probabilities, np.ones(50)), family="binomial", **options)
    assert_array_equal(
        fit.interval(25, kind="prediction"), stats.bernoulli(probabilities).interval(0.95)
    )


def test_exposures_scale_the_rate_and_trials_pool_outcomes(rng):
    y, weights, x, _ = draw_sample(rng, "poisson")
    rate = gpusmooth.lowess(y, x=x, weights=weights, family="poisson")
    for factor in (1e-9, 1e12):
        scaled = gpusmooth.lowess(y, x=x, weights=factor * weights, family="poisson")
        assert_allclose(scaled * factor, rate, 1e-9)
    outcomes, options = rng.random((60, 4)) < 0.3, {"bandwidth": 2, "family": "binomial"}
    unpooled = gpusmooth.lowess(outcomes.ravel(), x=np.repeat(x, 4), at=x, **options)
    pooled = gpusmooth.lowess(outcomes.mean(axis=1), x=x, weights=np.full(60, 4), **options)
    assert_allclose(unpooled, pooled, 1e-9)
    assert_allclose(
        gpusmooth.lowess(~outcomes.ravel(), x=np.repeat(x, 4), at=x, **options), 1 - unpooled
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_pseudo_counts_do_not_bias_tiny_values(family):
    assert_allclose(gpusmooth.lowess(np.full(200, 1e-6), family=family), 1e-6, 0.01)


@pytest.mark.parametrize("family", FAMILIES)
def test_out_of_range_values_are_missing_and_do_not_affect_other_rows(rng, engine, family):
    y, weights, x, _ = draw_sample(rng, family, (3, 60))
    options = {"x": x, "family": family, "engine": engine, "at": x}
    y_with_nan, fill_values = y.copy(), [-1, -9999, 255 if family == "binomial" else 1e20]
    y_with_nan[0, 5:8], y[0, 5:8], y[1] = np.nan, fill_values, -9999
    actual = gpusmooth.lowess(y, weights=weights, **options)
    for row in (0, 2):
        assert_allclose(
            actual[row], gpusmooth.lowess(y_with_nan[row], weights=weights[row], **options), 1e-9
        )
    assert np.isnan(actual[1]).all()


def test_a_proportion_above_one_is_one_missing_value(rng):
    y, options = rng.binomial(200, 0.05, 60) / 200, {"family": "binomial", "frac": 0.4}
    trials, mask = np.full(60, 200), np.arange(60) == 20
    expected = gpusmooth.fit(np.where(mask, np.nan, y), weights=trials, **options)
    for invalid in (1.07, 50, 150):
        actual = gpusmooth.fit(np.where(mask, invalid, y), weights=trials, **options)
        assert_array_equal(actual.fitted, expected.fitted)
        assert_array_equal(actual.interval([20.0]), expected.interval([20.0]))
    with pytest.raises(TypeError, match="successes / trials"):
        gpusmooth.lowess(np.array([0, 1, 0, 0]), weights=trials[:4], family="binomial")


def test_robust_iterations_reject_only_gross_counts(rng):
    y = rng.poisson([[0.1], [3], [500]], (3, 300)).astype(float)
    clean = gpusmooth.lowess(y, frac=0.3, family="poisson")
    assert_allclose(gpusmooth.lowess(y, frac=0.3, family="poisson", it=3), clean, 0.01)
    y[:, 150], y[:, 299] = 9999, 1e15
    fit, default_fit = (gpusmooth.fit(y, frac=0.3, family="poisson", it=it) for it in (3, None))
    assert np.all(abs(fit.fitted - clean) < fit.stderr())
    assert fit.robust_weights[:, [150, 299]].max() < 1e-6
    assert_array_equal([fit.iterations, default_fit.iterations], [[3] * 3, [0] * 3])
    assert_array_equal(default_fit.robust_weights, 1)


def test_unsupported_options_raise():
    fit = gpusmooth.fit([1, 0, 2, 4, 3, 5, 9, 7], degree=2, family="poisson")
    for options, message in [
        ({"derivative": 2}, "derivative=2"),
        ({"kind": "prediction", "simultaneous": True}, "simultaneous"),
        ({"kind": "prediction", "level": 95}, "level"),
        ({"kind": "both"}, "kind"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.interval(**options)
    with pytest.raises(ValueError, match="it=2.*side='left'"):
        gpusmooth.lowess([1, 2, 3], family="poisson", it=2, side="left", neighbors=3)


def test_non_integer_poisson_y_is_divided_by_exposure(backend):
    counts = np.array([[5.0], [2.5], [0.125]]) * np.ones(80)
    actual = backend.lowess(counts, weights=np.full(80, 24.0), family="poisson")
    assert_allclose(actual, counts / 24, 0.01)


@pytest.mark.parametrize("side", ["both", "left"])
@pytest.mark.parametrize("degree", [0, 1, 2])
@pytest.mark.parametrize(("rate", "neighbors"), [(0.02, 25), (0.1, 7), (0.3, 25)])
def test_low_rates_and_extreme_probabilities_are_unbiased(rng, rate, neighbors, degree, side):
    options = {"neighbors": neighbors, "degree": degree, "side": side, "engine": "matrix"}
    counts = rng.poisson(rate, (int(80 / rate), 40))
    actual = gpusmooth.lowess(counts, family="poisson", **options)
    assert_allclose(actual.mean(), counts.mean(), 0.05)
    actual = gpusmooth.lowess(counts == 0, family="binomial", **options)
    assert_allclose(1 - actual.mean(), np.mean(counts > 0), 0.05)


@pytest.mark.parametrize("side", ["both", "left"])
@pytest.mark.parametrize("degree", [1, 2])
def test_a_constant_rate_stays_bounded_in_gaps_and_past_the_data(rng, degree, side):
    x = np.r_[0:60, 140:200]
    options = {"x": x, "neighbors": 25, "degree": degree, "side": side, "engine": "matrix"}
    for rate in (0.3, 30):
        y, at = rng.poisson(rate, (300, 120)), [70, 100, 130, 210, 260, 1e4]
        actual = gpusmooth.lowess(y, at=at, family="poisson", **options) / rate
        assert actual.max() < 10
        assert_allclose(actual.mean(axis=0), 1, atol=0.15)


@pytest.mark.parametrize("side", ["both", "left"])
def test_significant_exponential_trend_is_extrapolated(backend, rng, side):
    x, at = np.r_[0.0:30, 70:100], np.array([50.0, 110, 150])
    y = 1.0 * rng.poisson(2000 * np.exp(x / 25), (2, 60))
    actual = backend.lowess(y, x=x, at=at, neighbors=20, side=side, family="poisson")
    assert_allclose(actual / (2000 * np.exp(at / 25)), 1, atol=0.1)


def test_final_spike_is_not_extrapolated_as_a_trend(rng):
    y = rng.poisson(np.r_[np.full(99, 0.3), 1000], (20, 100))
    assert gpusmooth.lowess(y, at=[105, 150, 1000], frac=0.3, family="poisson").max() < 1e4
