"""`period`, `side`, `max_gap`, and a `frac` above 1."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from support import cases

import gpusmooth


def test_random_window_options_match_the_reference(backend, seed):
    y, options = cases.draw_window_case(seed)
    assert cases.compute_max_error(backend.lowess(y, axis=-1, **options), y, **options) < 1e-9
    # A batch of copies of one series shares its windows.
    series_options = cases.select_series_options(options, 2)
    batch = backend.lowess(np.tile(y[2], (27, 1)), axis=-1, **series_options)
    assert cases.compute_max_error(batch[-1:], y[2:], **series_options) < 1e-9


@pytest.mark.parametrize("kind", ["grid", "tied", "log-normal"])
@pytest.mark.parametrize(
    "options",
    [{"side": "left", "it": 0, "neighbors": 300}, {"period": 32.0, "it": 1, "frac": 0.5}],
    ids=str,
)
def test_wide_windows_match_the_reference(backend, rng, kind, options):
    x = cases.X_KINDS[kind](rng, 600)
    y, options = cases.draw_noisy_sine(rng, x[None]), options | {"x": x}
    assert cases.compute_max_error(backend.lowess(y, **options), y, **options) < 1e-9


@pytest.mark.parametrize(
    "span", [{"neighbors": 40}, {"bandwidth": 30}, {"neighbors": 250}], ids=str
)
def test_periodic_fit_matches_fit_of_three_tiled_copies(backend, rng, span):
    x, y = rng.uniform(0, 365, 200), rng.normal(size=(2, 200))
    y[0, rng.random(200) < 0.2] = np.nan
    at, copies = np.linspace(0, 365, 31), np.concatenate([x - 365, x, x + 365])
    expected = backend.lowess(np.tile(y, 3), x=copies, it=0, at=at, **span)
    years = 365 * rng.integers(-3, 4, 200)
    actual = backend.lowess(y, x=x + years, it=0, at=at + 730, period=365, **span)
    assert_allclose(actual, expected, atol=1e-10)
    assert_allclose(actual[:, 0], actual[:, -1], atol=1e-10)


def test_wide_causal_gaussian_window_matches_the_reference(backend, rng):
    x = rng.random(300)
    y = cases.draw_noisy_sine(rng, x[None])
    options = {"x": x, "bandwidth": 0.1, "kernel": "gaussian", "side": "left", "it": 0}
    assert cases.compute_max_error(backend.lowess(y, **options), y, **options) < 1e-9


def test_a_period_supports_per_series_x_and_shared_missing_weights(backend, rng):
    (x, y), weights = np.sort(rng.random((2, 3, 40))), np.where(np.arange(40) % 9, 1.0, np.nan)
    options = {"x": x, "weights": weights, "period": 1.0, "frac": 0.4, "it": 1}
    assert cases.compute_max_error(backend.lowess(y, **options), y, **options) < 1e-9


def test_a_periodic_fit_is_shift_equivariant(backend, rng):
    y = rng.standard_t(3, (2, 120))
    shifted = backend.fit(np.roll(y, 50, axis=1), frac=0.2, period=120, noise="independent")
    fit = backend.fit(y, frac=0.2, period=120, noise="independent")
    for get_result in (lambda f: f.fitted, lambda f: f.stderr(), lambda f: f.predict(derivative=1)):
        assert_allclose(get_result(shifted), np.roll(get_result(fit), 50, axis=1), atol=1e-9)


def test_period_and_max_gap_accept_durations(rng):
    days = np.flatnonzero(rng.random(1500) < 0.1)
    dates, targets = (
        pd.Timestamp("2020-01-01") + pd.to_timedelta(d, "D") for d in (days, range(400))
    )
    y = rng.normal(size=days.size)
    for name, text, number in [("period", "365.25D", 365.25), ("max_gap", "2W", 14)]:
        actual = gpusmooth.lowess(pd.Series(y, dates), frac=0.2, at=targets, **{name: text})
        expected = gpusmooth.lowess(y, x=days, frac=0.2, at=np.arange(400), **{name: number})
        assert_allclose(actual, expected, atol=1e-9)
        table = pd.DataFrame({"key": days % 2, "date": dates, "y": y})
        grouped = gpusmooth.lowess(table.groupby("key")["y"], x=table.date, **{name: text})
        odd = days % 2 == 1
        assert_allclose(grouped[odd], gpusmooth.lowess(y[odd], x=days[odd], **{name: number}))


def test_causal_fit_equals_the_last_fit_of_each_prefix(backend, rng):
    x, y = np.sort(rng.random(50)), rng.normal(size=50)
    actual = backend.lowess(y, x=x, neighbors=12, it=0, side="left")
    expected = [gpusmooth.lowess(y[:n], x=x[:n], neighbors=12, it=0)[-1] for n in range(1, 51)]
    assert_allclose(actual, expected, atol=1e-10)


SERIES_KINDS = {
    "outliers": lambda rng, n: rng.standard_t(2, n),
    "counts": lambda rng, n: rng.poisson(0.4, n).astype(float),
    "rain": lambda rng, n: rng.lognormal(0, 1, n) * (rng.random(n) < 0.2),
    "gaps": lambda rng, n: np.where(rng.random(n) < 0.3, np.nan, rng.standard_t(2, n)),
}


@pytest.mark.parametrize("it", [None, 2])
@pytest.mark.parametrize("layout", ["grid", "ties", "zero weights"])
def test_later_data_changes_no_earlier_value(backend, rng, layout, it):
    n, prefix_length = 200, 123
    y = np.stack([draw(rng, n) for draw in SERIES_KINDS.values()])
    x = np.arange(n) // (3 if layout == "ties" else 1)
    weights = 1.0 * (rng.random(n) > 0.2 * (layout == "zero weights"))
    options = {"side": "left", "it": it, **({"bandwidth": 9} if it else {"neighbors": 30})}
    expected = backend.lowess(
        y[:, :prefix_length], x=x[:prefix_length], weights=weights[:prefix_length], **options
    )
    y[:, prefix_length:] = 1e9 * rng.normal(size=(len(y), n - prefix_length))
    order = rng.permutation(n)
    actual = backend.lowess(y[:, order], x=x[order], weights=weights[order], **options)
    assert_allclose(actual[:, np.argsort(order)][:, :prefix_length], expected, atol=1e-9)


@pytest.mark.parametrize("neighbors", [15, 60])
@pytest.mark.parametrize("spike", [30, -9999])
def test_causal_fit_rejects_a_spike_without_delay(backend, rng, spike, neighbors):
    line, indices = np.arange(300) / 50, [20, 100, 101, 299]
    y = line + rng.normal(0, 0.2, (5, 300))
    y[:, indices] = spike
    assert abs(backend.lowess(y, neighbors=neighbors, side="left") - line)[:, 10:].max() < 1


def test_causal_fit_tracks_a_level_shift(backend, rng):
    level = 20.0 * (np.arange(300) >= 150)
    actual = backend.lowess(level + rng.normal(0, 0.2, (5, 300)), neighbors=30, side="left")
    assert abs(actual - level)[:, 185:].max() < 1


@pytest.mark.parametrize("kind", ["counts", "rain"])
def test_causal_fit_preserves_the_mean_of_events(rng, kind):
    y = SERIES_KINDS[kind](rng, (200, 500))
    assert_allclose(gpusmooth.lowess(y, neighbors=60, side="left").mean(), y.mean(), rtol=0.03)


def test_causal_fit_reproduces_noiseless_series_despite_fill_values(backend):
    clean = np.stack([np.full(100, 7.0), np.arange(100.0), np.zeros(100)])
    y = clean.copy()
    y[:, [50, 85]] = -9999
    assert_allclose(backend.lowess(y, neighbors=20, side="left"), clean, atol=1e-8)


@pytest.mark.parametrize(
    ("degree", "expected"),
    [
        (1, [0.33853050760572, -0.03269974151625, -0.57397786439421]),
        (2, [0.32218856721260, 0.07992966785545, -0.96695288298942]),
    ],
)
def test_frac_above_one_matches_r_loess(backend, degree, expected):
    i, at = np.arange(1, 13), np.array([1.0, 20, 45])
    actual = backend.lowess(np.sin(i), x=i**1.5, frac=2.5, degree=degree, it=0, at=at)
    assert_allclose(actual, expected, atol=1e-11)


def test_max_gap_masks_distant_targets(backend):
    x, at = np.array([0.0, 1, 2, 5, 6, 16, 17]), np.array([-3.5, -3, 3, 6, 6.5, 15, 16, 20, 20.5])
    options = {"x": x, "at": at, "max_gap": 3}
    assert_array_equal(np.isnan(backend.lowess(x, **options)), [1, 0, 0, 0, 1, 1, 0, 0, 1])
    causal = backend.lowess(x, side="left", neighbors=4, **options)
    assert_array_equal(np.isnan(causal), [1, 1, 0, 0, 0, 1, 0, 0, 1])
    assert_array_equal(
        np.isnan(backend.lowess(x, period=19, **options)), [1, 0, 0, 0, 1, 1, 0, 0, 0]
    )
    fit = backend.fit(np.sin(x), x=x, max_gap=3, frac=1, it=0)
    for values in (fit.predict(at, 1), fit.stderr(at), *fit.interval(at, kind="prediction")):
        assert_array_equal(np.isnan(values), [1, 0, 0, 0, 1, 1, 0, 0, 1])


def test_points_of_weight_zero_do_not_shorten_a_gap(backend):
    weights = np.array([1.0, 1, 0, 1, 0, 0, 0, 1, 1])
    actual = backend.lowess(np.arange(9.0), weights=weights, frac=1, max_gap=2)
    assert_allclose(actual, [0, 1, 2, 3, np.nan, np.nan, np.nan, 7, 8], atol=1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {"period": 0.7},
        {"period": 0.7, "frac": 1.5},
        {"side": "left", "neighbors": 26},
        {"max_gap": 0.05},
        {"frac": 3},
    ],
    ids=str,
)
def test_matrices_reproduce_lowess(matrix_backend, rng, options):
    (x, y), at = rng.random((2, 2, 40)), np.linspace(-0.1, 1.1, 25)
    x[0, 5] = np.nan
    rows = matrix_backend.smoother_matrix(x, at=at, **options)
    expected = gpusmooth.lowess(y, x=x, at=at, it=0, **options)
    assert_allclose(np.einsum("bmn,bn->bm", rows, y), expected, atol=1e-9)
    is_valid = ~np.isnan(expected)
    assert_array_equal(
        matrix_backend.kernel_matrix(x, at=at, **options)[is_valid] > 0, rows[is_valid] != 0
    )


@pytest.mark.parametrize("options", [{"period": 300}, {"side": "left"}], ids=str)
def test_select_frac_decreases_with_curvature(backend, rng, options):
    waves = np.sin(2 * np.pi * np.arange(300) / 300 * np.array([[0], [6]]))
    frac = backend.select_frac(waves + rng.normal(0, 0.3, (2, 300)), **options)
    assert frac[0] >= 0.3 and frac[1] <= 0.12


@pytest.mark.parametrize(
    "options",
    [{"period": 400}, {"side": "left", "frac": None, "neighbors": 80}, {"frac": 4}],
    ids=str,
)
@pytest.mark.parametrize("noise", ["auto", "independent"])
def test_bands_have_nominal_coverage(rng, options, noise):
    y = rng.normal(size=(600, 400))
    lower, upper = gpusmooth.fit(y, noise=noise, **{"frac": 0.2} | options).interval()
    assert 0.93 < np.mean((lower < 0) & (upper > 0)) < 0.97


def test_a_causal_simultaneous_band_has_nominal_coverage(rng):
    fit = gpusmooth.fit(rng.normal(size=(800, 300)), neighbors=50, side="left")
    lower, upper = fit.interval(simultaneous=True)
    assert 0.93 < np.mean(np.all((lower < 0) & (upper > 0), axis=1)) < 0.99


def test_period_and_max_gap_convert_or_reject_units():
    units = pytest.importorskip("astropy.units")
    x, y = np.arange(48.0), np.sin(np.arange(48.0))
    actual = gpusmooth.lowess(y, x=x * units.hour, period=1 * units.day)
    assert_allclose(actual, gpusmooth.lowess(y, x=x, period=24))
    with pytest.raises(TypeError, match="max_gap is in m"):
        gpusmooth.lowess(y, x=x * units.hour, max_gap=1 * units.m)


@pytest.mark.parametrize("period", [50, 50.25])
def test_bands_account_for_correlation_within_each_cycle(rng, period):
    y = lfilter([1], [1, -0.6], rng.normal(size=(200, 1000)))
    fit = gpusmooth.fit(y, bandwidth=8, period=period)
    lower, upper = fit.interval()
    assert 0.93 < np.mean((lower < 0) & (upper > 0)) < 0.97
    assert_allclose(fit.autocorrelation.mean(), 0.6, atol=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"period": 0}, "period is out of range"),
        ({"period": [3, 4]}, "period has shape"),
        ({"period": "7D"}, "period is a duration"),
        ({"period": 7, "x": np.arange(9).astype("M8[D]")}, "period must be a duration"),
        ({"period": 7, "side": "left", "neighbors": 4}, "Leave one of the two out"),
        ({"side": "left"}, "requires neighbors or bandwidth. The default span"),
        ({"side": "left", "frac": 0.2}, "requires neighbors or bandwidth. frac=0.2"),
        ({"max_gap": np.nan}, "max_gap is out of range"),
        ({"side": "right"}, "side='right' is not known"),
    ],
)
def test_invalid_window_arguments_raise(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gpusmooth.lowess(np.arange(9.0), **options)


def draw_causal_case(seed):
    """Return y with a series of each kind, x, weights, the other options and a prefix length."""
    rng, n = np.random.default_rng([seed, 2]), 150
    y = np.stack([draw(rng, n) for draw in SERIES_KINDS.values()] + [rng.normal(20, 1, n)])
    y = np.vstack([y, rng.random(n) < 0.9])
    y[rng.random(y.shape) < 0.01] = -9999
    y[:, rng.integers(10, size=rng.integers(3))] = -9999
    x = np.cumsum(rng.choice([[1, 1], [0, 1], [0.3, 4]][rng.integers(3)], n)) * 1.0
    weights = rng.choice([[1, 1, 1], [0, 1, 3]][rng.integers(2)], n) * 1.0
    prefix_length = np.searchsorted(x, x[rng.choice([1, 4, 7, 8, 12, 33, 70])], "right")
    future_value = rng.choice([9.97e36, 1e308, -1e308, -9999, 0, np.nan])
    is_replaced = rng.random((len(y), n - prefix_length)) < rng.choice([0.1, 0.9])
    y[:, prefix_length:][is_replaced] = future_value
    span = [{"neighbors": int(rng.choice([6, 30, 130]))}, {"bandwidth": rng.choice([7.5, 90])}]
    options = {"side": "left", "it": [None, None, 0, 2][rng.integers(4)], **span[rng.integers(2)]}
    return y, x, weights, options | {"degree": int(rng.integers(3))}, prefix_length


def test_appending_data_changes_no_past_result(engine, seed):
    y, x, weights, options, length = draw_causal_case(seed)
    actual, expected = (
        gpusmooth.fit(y[:, :end], x=x[:end], weights=weights[:end], engine=engine, **options)
        for end in (None, length)
    )
    for name in ("fitted", "residuals", "robust_weights"):
        assert_allclose(getattr(actual, name)[:, :length], getattr(expected, name), 1e-6, 1e-6)
    at = np.linspace(x[0], x[length - 1], 9)
    assert_allclose(actual.predict(at), expected.predict(at), 1e-6, 1e-6)


@pytest.mark.parametrize("span", [{"neighbors": 40}, {"bandwidth": 40}], ids=str)
def test_early_fill_values_affect_fewer_than_8_fits(backend, rng, span):
    indices = [[0, 0], [1, 1], [3, 3], [7, 7], [8, 8], [0, 1], [2, 5], [6, 7], [4, 9]]
    y = rng.normal(20, 0.5, (len(indices), 100))
    np.put_along_axis(y, np.array(indices), -9999, axis=1)
    assert abs(backend.lowess(y, side="left", **span) - 20)[:, 7:].max() < 5


@pytest.mark.parametrize("name", ["fit", "kernel_matrix", "smoother_matrix"])
def test_side_left_requires_an_absolute_span(name):
    with pytest.raises(ValueError, match="requires neighbors or bandwidth"):
        getattr(gpusmooth, name)(np.arange(9.0), side="left", frac=0.5)
