import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference
from support.simulations import draw_ar1_noise

import gpusmooth


@pytest.mark.parametrize("event", [[5, 6, 7, 8], [0, 1, 2, 3], [10, 11, 12, 13], [2, 3, 9, 13]])
def test_ratio_equals_the_factor_applied_to_a_line(backend, event):
    line, during = 10 + 2.0 * np.arange(14), np.isin(np.arange(14), event)
    effect = backend.event_effect(np.where(during, 1.5, 1) * line, during=during)
    assert_allclose(effect.baseline, line, 1e-14)
    assert_allclose(effect.ratio, np.where(during, 1.5, np.nan), 1e-14)
    assert_allclose(effect.difference, np.where(during, line / 2, np.nan), 1e-13)


@pytest.mark.parametrize("it", [None, 3])
def test_events_missing_values_and_weights_are_per_series(backend, rng, it):
    x, y, w = rng.random((3, 50)), 5 + rng.random((3, 50)), rng.random(50)
    during = rng.random((3, 50)) < 0.2
    y[1, ::4], during[2] = np.nan, True
    effect = backend.event_effect(y, during=during, x=x, weights=w, frac=0.5, it=it)
    for row in range(3):
        non_event_y = np.where(during[row], np.nan, y[row])
        expected = reference.smooth(non_event_y, x[row], 0.5, it=it or 0, weights=w, at=x[row])
        assert_allclose(effect.baseline[row], expected, 1e-10)
        assert_allclose(effect.ratio[row], np.where(during[row], y[row] / expected, np.nan), 1e-10)


def test_a_zero_baseline_has_no_ratio(backend):
    during = np.arange(14) == 7
    y = np.where(during, 3.0, [np.zeros(14), 0.1 * (np.arange(14) - 7)])
    effect = backend.event_effect(y, during=during)
    assert np.isnan(effect.ratio).all()
    assert_allclose(effect.difference[:, 7], 3)


@pytest.mark.parametrize(("n", "frac"), [(200, 2 / 3), (600, 0.1)])
def test_sparse_counts_without_an_event_have_a_ratio_of_one(rng, n, frac):
    during = np.arange(n) % 50 // 5 == 5
    effect = gpusmooth.event_effect(rng.poisson(0.3, (300, n)), during=during, frac=frac)
    assert 0.9 < np.nanmean(effect.ratio) < 1.2
    assert np.isnan(effect.ratio[:, during]).mean() < 0.02


def test_each_event_has_its_total_in_any_row_order(backend, rng):
    x, y = np.arange(120) // 2, 10 + rng.standard_normal((3, 120))
    events = [(x >= 0) & (x < 3), (x >= 20) & (x < 24), x == 25, x == 59]
    events[1][42], y[1, 44], y[2, events[2]], y[2, 0] = False, np.nan, np.nan, 1e30
    during, order = np.any(events, axis=0), rng.permutation(120)
    effect = backend.event_effect(y[:, order], x=x[order], during=during[order])
    unshuffled, expected = gpusmooth.event_effect(y, x=x, during=during), np.full(y.shape, np.nan)
    for event in events:
        expected[:, event] = np.nansum(unshuffled.difference[:, event], axis=1, keepdims=True)
    expected[2, events[2]] = np.nan
    assert_allclose(effect.total, expected[:, order], 1e-9)
    assert_allclose(
        effect.interval(level=0.9), np.array(unshuffled.interval(level=0.9))[..., order], 1e-6
    )


def test_an_event_without_a_baseline_has_no_total_and_affects_no_other(rng):
    during = np.isin(np.arange(40), [0, 1, 20, 21])
    effect = gpusmooth.event_effect(rng.standard_normal(40), during=during, extrapolate=False)
    assert np.isnan(effect.total[:2]).all()
    assert_allclose(effect.total[20:22], effect.difference[20:22].sum())


@pytest.mark.parametrize("noise", ["white", "serial", "growing", "sparse", "counts"])
@pytest.mark.parametrize(("n", "frac", "days"), [(250, 2 / 3, 5), (500, 0.2, 12)])
def test_event_interval_has_nominal_coverage(rng, noise, n, frac, days):
    starts, shape, day = [n // 5, 3 * n // 4], (500, n), np.arange(n)
    during = np.any([(day >= start) & (day < start + days) for start in starts], axis=0)
    effect_size = 30 if noise == "counts" else 1
    y = {
        "white": lambda: draw_ar1_noise(rng, shape, 0) + effect_size * during,
        "serial": lambda: draw_ar1_noise(rng, shape, 0.6) + effect_size * during,
        "growing": lambda: draw_ar1_noise(rng, shape, 0) * (1 + 9 * day / n) + effect_size * during,
        "sparse": lambda: rng.poisson(0.3 + effect_size * during, shape),
        "counts": lambda: rng.poisson(40 + effect_size * during, shape),
    }[noise]()
    lower, upper = gpusmooth.event_effect(y, during=during, frac=frac).interval()
    true_total = effect_size * days
    assert 0.91 < np.mean(((lower < true_total) & (true_total < upper))[:, starts]) < 0.98


def test_totals_are_unaffected_by_later_writes(rng):
    y, during = rng.standard_normal(30), np.arange(30) == 9
    effect = gpusmooth.event_effect(y, during=during)
    y[:], during[:] = 0, True
    effect.total[:] = 0
    assert_allclose(effect.total, effect.difference)


def test_a_baseline_of_ones_has_a_ratio():
    effect = gpusmooth.event_effect([1, 1, 3, 1], during=[False, False, True, False])
    assert_allclose(effect.ratio[2], 3)


WEEKDAY_FACTORS = np.array([0.8, 0.8, 0.9, 1.0, 1.2, 1.6, 0.7])


def test_baseline_reproduces_a_multiplicative_season_on_a_line(backend):
    day = np.delete(np.arange(70), [3, 50])[::-1]
    expected, during = (100.0 + day) * WEEKDAY_FACTORS[day % 7], (day >= 33) & (day < 36)
    y = np.where(during, [[1.5], [1]], 1) * expected
    effect = backend.event_effect(y, x=day.copy(), during=during, season=7, it=0)
    assert_allclose(effect.baseline, [expected, expected], 1e-10)
    assert_allclose(effect.total[:, during].T, [[expected[during].sum() / 2, 0]] * 3, 0, 1e-8)


@pytest.mark.parametrize("n", [28, 200])
def test_season_removes_the_weekend_effect_from_the_ratio(rng, n):
    day = np.arange(n)
    y = 100 * WEEKDAY_FACTORS[day % 7] + 5 * np.sin(day / 90) + rng.standard_normal((50, n))
    y[:, 12] = 5000
    unadjusted, adjusted = (
        gpusmooth.event_effect(y, during=day == 19, season=s) for s in (None, 7)
    )
    assert unadjusted.ratio[:, 19].min() > 1.4
    assert abs(np.median(adjusted.ratio[:, 19]) - 1) < 0.02


@pytest.mark.parametrize("noise", ["white", "serial", "sparse", "counts"])
@pytest.mark.parametrize(("n", "days"), [(56, 2), (210, 9)])
def test_event_interval_has_nominal_coverage_with_a_season(rng, noise, n, days):
    starts, shape, day = [12, n - 21], (400, n), np.arange(n)
    during = np.any([(day >= start) & (day < start + days) for start in starts], axis=0)
    effect_size, week = 30 if noise == "counts" else 1, WEEKDAY_FACTORS[day % 7]
    y = {
        "white": lambda: draw_ar1_noise(rng, shape, 0) + 10 * week + during,
        "serial": lambda: draw_ar1_noise(rng, shape, 0.6) + 10 * week + during,
        "sparse": lambda: rng.poisson(0.3 * week + during, shape),
        "counts": lambda: rng.poisson(40 * week + effect_size * during, shape),
    }[noise]()
    lower, upper = gpusmooth.event_effect(y, during=during, season=7).interval()
    true_total = effect_size * days
    assert 0.91 < np.mean(((lower < true_total) & (true_total < upper))[:, starts]) < 0.98


def test_a_season_is_fitted_for_each_irregular_group(rng):
    pd = pytest.importorskip("pandas")
    days = pd.date_range("2024-01-01", periods=90)
    rows = {
        "complete": days,
        "closed on Sundays": days[20:][days[20:].day_of_week < 6],
        "new": days[40:42],
    }
    y = pd.concat({k: pd.Series(rng.normal(50, 1, len(v)), v) for k, v in rows.items()})
    during = y.index.get_level_values(1).isin(days[[41, 42]])
    actual = gpusmooth.event_effect(y.groupby(level=0), during=during, season="7D")
    for key, group_days in rows.items():
        expected = gpusmooth.event_effect(y[key], during=group_days.isin(days[[41, 42]]), season=7)
        assert_allclose(actual.baseline[key], expected.baseline, 1e-9)
        assert_allclose(actual.interval()[0][key], expected.interval()[0], 1e-6)
    # The second day of "new" is in the event, and no other day has its weekday.
    assert actual.baseline["new"].isna().tolist() == [False, True]


def test_a_season_needs_a_regular_grid():
    with pytest.raises(ValueError, match="x is not evenly spaced"):
        gpusmooth.event_effect(np.ones(4), x=[0, 1, 2.5, 3.2], during=np.ones(4, bool), season=2)
    with pytest.raises(ValueError, match="season=1 is"):
        gpusmooth.event_effect(np.ones(4), during=np.ones(4, bool), season=1)


def compute_null_coverage(effect, index):
    lower, upper = effect.interval()
    return np.mean((lower[:, index] < 0) & (upper[:, index] > 0))


@pytest.mark.parametrize("season", [None, 7])
@pytest.mark.parametrize("distribution", ["log-normal", "gamma", "negative binomial"])
def test_skewed_sales_without_an_effect_have_a_ratio_of_one(rng, distribution, season):
    day, shape = np.arange(280), (300, 280)
    y = {
        "log-normal": lambda: rng.lognormal(3, 0.6, shape),
        "gamma": lambda: rng.gamma(2.5, 10, shape),
        "negative binomial": lambda: rng.poisson(rng.gamma(3, 15, shape)),
    }[distribution]()
    effect = gpusmooth.event_effect(y, during=(day >= 90) & (day < 125), season=season)
    assert abs(np.nanmean(effect.ratio) - 1) < 0.04
    assert compute_null_coverage(effect, 90) > 0.88


@pytest.mark.parametrize("season", [None, 7])
@pytest.mark.parametrize("length", [1, 21])
def test_peak_and_trough_of_a_cycle_have_a_ratio_of_one(rng, length, season):
    day, starts = np.arange(730), [182 - length // 2, 365 - length // 2]
    y = 50 - 15 * np.cos(2 * np.pi * day / 365) + 2 * rng.standard_normal((60, 730))
    during = np.any([(day >= start) & (day < start + length) for start in starts], axis=0)
    y += 10 * WEEKDAY_FACTORS[day % 7] if season else 0
    effect = gpusmooth.event_effect(y, during=during, season=season)
    assert_allclose(effect.ratio[:, starts].mean(axis=0), 1, 0.02)
    assert compute_null_coverage(effect, starts) > 0.88


def test_each_series_gets_its_own_span_and_degree(backend, rng):
    day, order = np.arange(120), rng.permutation(150)
    expected = 50 + np.array([[0], [10], [0]]) * np.cos(day / 9.55)
    y, during = expected + 0.3 * rng.standard_normal(expected.shape), abs(day - 60) < 3
    y[2] = np.nan
    padded = np.pad(y, [(0, 0), (0, 30)], constant_values=np.nan)[:, order]
    effect = backend.event_effect(1e-5 * padded, x=order, during=abs(order - 60) < 3)
    indices = np.argsort(order)[:120]
    assert_allclose(effect.baseline[:2, indices[during]], 1e-5 * expected[:2, during], 0.01)
    for row in range(3):
        single_effect = gpusmooth.event_effect(y[row], during=during)
        assert_allclose(effect.baseline[row, indices], 1e-5 * single_effect.baseline, 1e-9)
        assert_allclose(
            effect.interval()[1][row, indices], 1e-5 * single_effect.interval()[1], 1e-6
        )


@pytest.mark.parametrize(
    ("options", "expected_options"),
    [({"it": 3}, {"it": 3}), ({"frac": 2 / 3}, {"it": 0}), ({"neighbors": 50, "degree": 0},) * 2],
)
def test_an_explicit_span_or_iteration_count_is_used(rng, options, expected_options):
    day = np.arange(200)
    y, during = np.sin(day / 12) + rng.random(200), abs(day - 95) < 3
    expected = gpusmooth.lowess(y[~during], x=day[~during], at=day, **{"it": 0} | expected_options)
    assert_allclose(gpusmooth.event_effect(y, during=during, **options).baseline, expected, 1e-9)


@pytest.mark.parametrize("options", [{}, {"frac": 0.5}, {"season": 7}], ids=str)
def test_gross_errors_are_excluded_from_the_baseline(backend, rng, options):
    day = np.arange(210)
    clean = np.stack([rng.lognormal(4, 0.4, 210), rng.normal(100, 3, 210), rng.poisson(4, 210)])
    y = clean.copy()
    y[:, [0, 97, 150]], y[:, 112:124] = [4000, 1e30, 2500], -9999
    actual, expected = (
        backend.event_effect(values, during=abs(day - 105) < 4, **options).baseline[:, 105]
        for values in (y, np.where(y == clean, y, np.nan))
    )
    assert_allclose(actual, expected, 0.02)


def test_baseline_reproduces_a_weekday_that_is_always_zero(rng):
    day = np.arange(140)
    y = np.where(day % 7 == 6, 0, rng.normal(100, 5, 140))
    baseline = gpusmooth.event_effect(y, during=day == 70, season=7).baseline
    assert_allclose(baseline, np.where(day % 7 == 6, 0, 100), 0, 8)


def test_one_day_interval_has_nominal_coverage_in_the_noisiest_phase(rng):
    day = np.arange(63)
    y = 100 * WEEKDAY_FACTORS[day % 7] * rng.normal(1, 0.1, (600, 63))
    assert compute_null_coverage(gpusmooth.event_effect(y, during=day == 33, season=7), 33) > 0.91


def test_seasonal_offsets_scale_with_the_curve(backend, rng):
    day = np.arange(280)
    expected = (100 + 30 * np.cos((day - 145) / 40)) * WEEKDAY_FACTORS[day % 7]
    y = expected + rng.standard_normal((2, 280))
    baseline = backend.event_effect(y, during=day == 145, season=7).baseline
    assert_allclose(baseline[:, 145], expected[145], 0.01)


def test_yearly_cycle_of_monthly_values_has_a_ratio_of_one(rng):
    month = np.arange(96)
    y = 100 + 20 * np.cos(np.pi * month / 6) + 2 * rng.standard_normal((100, 96))
    effect = gpusmooth.event_effect(y, during=month == 48)
    assert abs(effect.ratio[:, 48].mean() - 1) < 0.02
    assert compute_null_coverage(effect, 48) > 0.88


def test_the_baseline_of_rare_sales_is_not_negative(backend, rng):
    y = (rng.random((12, 90)) < 0.06) * rng.gamma(2, 10, (12, 90))
    assert backend.event_effect(y, during=np.arange(90) > 80).baseline.min() >= 0
