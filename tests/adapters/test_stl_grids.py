"""`stl` on dates and in containers."""

import datetime

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpusmooth

pd = pytest.importorskip("pandas")


def make_dated_series(rng, frequency, length=120, **options):
    index = pd.date_range("2021-01-31", periods=length, freq=frequency, **options)
    return pd.Series(rng.standard_normal(length), index, name="sales")


@pytest.mark.parametrize("frequency", ["h", "D", "B", "W", "MS", "ME", "QS", "QE"])
def test_default_period_matches_statsmodels(rng, frequency):
    y = make_dated_series(rng, frequency)
    actual, expected = gpusmooth.stl(y), pytest.importorskip("statsmodels.tsa.seasonal").STL(y)
    assert actual.period == expected.period and actual.trend.index.equals(y.index)
    assert_allclose(actual.seasonal, expected.fit().seasonal, 0, 1e-10)


@pytest.mark.parametrize(
    ("frequency", "zone", "period", "step_count"),
    [
        ("D", None, "7D", 7),
        ("D", "Europe/Oslo", datetime.timedelta(weeks=1), 7),
        ("D", None, pd.offsets.Week(2), 14),
        ("12h", "UTC", np.timedelta64(3, "D"), 6),
        ("15min", "Europe/Oslo", "2h", 8),
        ("28D", None, pd.Timedelta(days=364), 13),
        ("ME", None, "1Y", 12),
        ("MS", "Asia/Tokyo", pd.DateOffset(months=6), 6),
        ("BME", None, "12 months", 12),
        ("QS", None, np.timedelta64(1, "Y"), 4),
        ("YS", None, pd.offsets.YearEnd(11), 11),
        ("2D", None, 5, 5),
    ],
)
def test_duration_period_with_missing_and_shuffled_rows_matches_an_array(
    rng, frequency, zone, period, step_count
):
    y = make_dated_series(rng, frequency, tz=zone)
    rows = rng.permutation(np.delete(np.arange(120), [3, 40, 41, 42, 77]))
    actual = gpusmooth.stl(y.iloc[rows], period=period)
    expected = gpusmooth.stl(np.where(np.isin(np.arange(120), rows), y, np.nan), period=step_count)
    assert actual.period == step_count
    assert_allclose(actual, np.array(expected)[:, rows], 0, 1e-12)


def test_weekdays_are_steps_unless_the_period_counts_weekends(rng):
    y = make_dated_series(rng, "B")
    assert_allclose(gpusmooth.stl(y, period=5), gpusmooth.stl(y.to_numpy(), period=5))
    for week in (7, "7D"):
        filled = gpusmooth.stl(y.asfreq("D"), period=7).trend
        assert_allclose(gpusmooth.stl(y, period=week).trend, filled[y.index])


def test_decimal_years_may_contain_nan(rng):
    y, x = rng.standard_normal(60), np.round(1990 + np.arange(60) / 12, 5)
    x[7] = np.nan
    actual, expected = gpusmooth.stl(y, x=x, period=12), gpusmooth.stl(y + 0 * x, period=12)
    assert_allclose(actual.trend, expected.trend + 0 * x)


def test_uneven_dates_raise_unless_x_is_false(rng):
    years = [pd.date_range(f"{year}-01-01", periods=23, freq="16D") for year in (2001, 2002, 2003)]
    composites = pd.Series(rng.random(69), years[0].append(years[1:]))
    hours = make_dated_series(rng, "h")
    with_off_grid_time = pd.concat(
        [hours, pd.Series(1.0, [hours.index[5] + pd.Timedelta("30min")])]
    )
    with_distant_time = pd.concat([hours, pd.Series(1.0, [pd.Timestamp(0)])])
    for y, value in ((with_off_grid_time, "2021-01-31T05:30"), (with_distant_time, "1970-01-01")):
        with pytest.raises(ValueError, match=f"x is not evenly spaced.* {value} "):
            gpusmooth.stl(y, period=23)
    actual = gpusmooth.stl(composites, period=23, x=False)
    assert_allclose(actual, gpusmooth.stl(composites.to_numpy(), period=23))


@pytest.mark.parametrize(
    ("frequency", "period"), [("D", "1Y"), ("D", "36h"), ("MS", "365D"), ("D", "1D"), ("YS", None)]
)
def test_period_without_a_valid_step_count_raises(rng, frequency, period):
    with pytest.raises(ValueError, match=r"^period.*Pass"):
        gpusmooth.stl(make_dated_series(rng, frequency), period=period)


@pytest.mark.parametrize("library", ["groupby", "pandas", "polars", "pyarrow"])
@pytest.mark.parametrize("options", [{}, {"seasonal": "periodic", "trend_jump": 3}])
def test_groups_of_any_length_match_per_group_calls(rng, library, options):
    pytest.importorskip("narwhals")
    stores = {
        length: make_dated_series(rng, "D", length + 4).iloc[length % 5 :][:length]
        for length in (1, 5, 20, 51, 90)
    }
    stores[51] = stores[51].drop(stores[51].index[[7, 8]])
    table = pd.concat(stores, names=["store", "day"]).reset_index().sample(frac=1, random_state=0)
    if library == "groupby":
        y, x = table.groupby("store")["sales"], table["day"]
    else:
        module = pytest.importorskip(library)
        convert = {"pandas": "DataFrame", "polars": "from_pandas", "pyarrow": "table"}[library]
        y, x = gpusmooth.grouped(getattr(module, convert)(table), "sales", by="store"), "day"
    actual = gpusmooth.stl(y, x=x, period="7D", **options)
    expected = {
        length: pd.DataFrame(gpusmooth.stl(series, period=7, **options)).T
        for length, series in stores.items()
    }
    rows = pd.MultiIndex.from_frame(table[["store", "day"]])
    assert_allclose(
        np.array([np.asarray(component) for component in actual]).T,
        pd.concat(expected).loc[rows],
        0,
        1e-10,
    )


def test_groups_without_x_end_at_their_last_row(rng):
    y, keys = pd.Series(rng.standard_normal(70)), np.repeat([0, 1], [30, 40])
    actual = gpusmooth.stl(y.groupby(keys), x=False, period=4, robust=True, outer_iter=2)
    expected = gpusmooth.stl(y[:30], period=4, robust=True, outer_iter=2)
    assert_allclose(np.array(actual)[:, :30], expected, 0, 1e-10)


def test_per_series_dates_match_separate_calls(backend, rng):
    y, x = rng.standard_normal((2, 24)), np.array([np.arange(24), np.r_[50:60, 63:77]])
    actual = backend.stl(y, x=np.datetime64("2020-01") + x, period="4M", inner_iter=1)
    for row in range(2):
        assert_allclose(
            actual.trend[row], gpusmooth.stl(y[row], x=x[row], period=4, inner_iter=1).trend
        )


@pytest.mark.parametrize(
    ("calendar", "frequency", "period", "step_count"),
    [("standard", "MS", None, 12), ("noleap", "MS", "1Y", 12), ("360_day", "D", "30D", 30)],
)
def test_dataset_with_cftime_calendar_matches_an_array(
    rng, calendar, frequency, period, step_count
):
    xr, _ = pytest.importorskip("xarray"), pytest.importorskip("cftime")
    time = xr.date_range("2000-01-01", periods=70, freq=frequency, calendar=calendar)
    attrs = {"units": "K", "standard_name": "air_temperature"}
    data_array = xr.DataArray(rng.random((70, 3)), {"time": time}, ("time", "site"), attrs=attrs)
    actual = gpusmooth.stl(xr.Dataset({"a": data_array, "b": 2 * data_array}), period=period)
    assert_allclose(
        actual.seasonal["b"].T, 2 * gpusmooth.stl(data_array.values.T, period=step_count).seasonal
    )
    expected_attrs = [attrs, {"units": "K"}, {"units": "K"}, {}]
    assert [component["a"].attrs for component in actual] == expected_attrs


def test_period_and_components_have_units(rng):
    units = pytest.importorskip("astropy.units")
    y, x = rng.random(40), np.arange(40) * 6.0
    actual = gpusmooth.stl(y * units.m, x=x * units.h, period=1 * units.day)
    assert actual.period == 4 and actual.seasonal.unit == units.m
    assert type(actual.weights) is np.ndarray


def test_plot_has_a_row_for_each_component(rng):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    table = pd.DataFrame({name: make_dated_series(rng, "h") for name in "ab"}).iloc[::-1]
    decomposition = gpusmooth.stl(table, period=("1D", "6h"))
    observed_axes, daily_axes, _, _ = decomposition.plot(1).axes
    assert observed_axes.get_title() == "b" and daily_axes.get_ylabel() == "season of 24"
    assert_allclose(observed_axes.lines[0].get_ydata(), table["b"][::-1])
    assert_allclose(daily_axes.lines[0].get_ydata(), decomposition.seasonal[0]["b"][::-1])
    pyplot.close("all")
