"""x is read correctly, or rejected with the offending value and a remedy that works."""

import io
import re
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpusmooth

pd = pytest.importorskip("pandas")
pytest.importorskip("narwhals")
DAYS = pd.date_range("2008-01-01", "2016-12-31")
HALF_YEAR, MONTHS = DAYS[:180], DAYS[DAYS.day == 1]
HOURS = pd.date_range("2024-01-01", periods=24 * 21, freq="h")
MONDAY_TO_SATURDAY = HALF_YEAR[HALF_YEAR.day_of_week < 6]
NO_LEAP_DAYS = DAYS[(DAYS.month != 2) | (DAYS.day != 29)]


def format_as_integers(dates, pattern):
    return dates.strftime(pattern).astype(int).to_numpy()


def read_from_csv(dates):
    return pd.read_csv(io.StringIO(pd.DataFrame({"t": dates}).to_csv()))["t"].to_numpy()


def make_table(rng, **x_by_key):
    parts = [
        pd.DataFrame({"key": key, "x": x, "y": rng.random(len(x))}) for key, x in x_by_key.items()
    ]
    return pd.concat(parts, ignore_index=True)


def group_table(table):
    return gpusmooth.grouped(table, "y", by="key")


CALENDARS = {
    "monday to saturday": (MONDAY_TO_SATURDAY, 6, 6),
    "three days a week": (HALF_YEAR[HALF_YEAR.day_of_week.isin([0, 2, 4])], 3, 3),
    "opening hours": (HOURS[(HOURS.hour >= 9) & (HOURS.hour < 17)], 8, 8),
    "day numbers": (np.flatnonzero(np.arange(200) % 7 < 6) + 45_000, 6, 6),
    "summer months": (MONTHS[MONTHS.month.isin([5, 6, 7, 8, 9])], 5, 5),
    "no 29 February": (NO_LEAP_DAYS, 365, 365),
    "no day 366": (DAYS[DAYS.day_of_year < 366], 365, 365),
    "YYYYMM": (format_as_integers(MONTHS, "%Y%m"), 12, 12),
    "YYYYMM01": (format_as_integers(MONTHS, "%Y%m%d"), 12, 12),
    "YYYYDDD": (format_as_integers(DAYS[DAYS.day_of_year % 16 == 1], "%Y%j"), 23, 23),
    "16-day composites": (DAYS[DAYS.day_of_year % 16 == 1], "1Y", 23),
    "8-day composites": (DAYS[DAYS.day_of_year % 8 == 1], "1Y", 46),
    "4-day composites": (DAYS[DAYS.day_of_year % 4 == 1], 92, 92),
    "dekads": (DAYS[DAYS.day.isin([1, 11, 21])], 36, 36),
    "decimal years": (np.round(1958 + (np.arange(100) + 0.5) / 12, 2), 12, 12),
    "days from CSV": (read_from_csv(HALF_YEAR.tz_localize("Europe/Berlin")), "7D", 7),
    "weekdays from CSV": (read_from_csv(pd.bdate_range("2024", "2025", tz="CET")), None, 5),
    "months from CSV": (read_from_csv(MONTHS.tz_localize("Europe/London")), None, 12),
}


@pytest.mark.parametrize("name", CALENDARS)
def test_calendar_with_missing_rows_equals_an_array_with_nan(rng, name):
    x, period, step_count = CALENDARS[name]
    y = rng.random(len(x))
    y[rng.choice(np.arange(1, len(x) - 1), len(x) // 20, replace=False)] = np.nan
    rows = rng.permutation(np.flatnonzero(~np.isnan(y)))
    actual = gpusmooth.stl(y[rows], x=x[rows], period=period, inner_iter=1)
    expected = gpusmooth.stl(y, period=step_count, inner_iter=1)
    assert actual.period == step_count
    assert_allclose(actual.seasonal, expected.seasonal[rows], 0, 1e-10)


def test_cyclic_calendar_matches_an_array_on_every_engine(backend, rng):
    y, x = rng.random((2, 36)), np.delete(np.flatnonzero(np.arange(43) % 7 < 6), 8)
    actual = backend.stl(y, x=np.datetime64("2024-01-01") + x, period=6, inner_iter=1)
    expected = gpusmooth.stl(np.insert(y, 8, np.nan, axis=1), period=6, inner_iter=1)
    assert_allclose(actual.trend, np.delete(expected.trend, 8, axis=1), 0, 1e-9)


@pytest.mark.parametrize(
    ("x", "period", "value"),
    [
        (MONDAY_TO_SATURDAY, 30, "2008-01-07"),
        (MONDAY_TO_SATURDAY.union([pd.Timestamp("2008-03-02")]), 6, "2008-03-02"),
        (NO_LEAP_DAYS, (7, 365), "2008-03-01"),
        (format_as_integers(HALF_YEAR[:50], "%Y%m%d"), 7, "20080201"),
        (format_as_integers(DAYS, "%Y%j"), 365, "2009001"),
    ],
)
def test_ambiguous_period_is_rejected(x, period, value):
    with pytest.raises(ValueError, match=f"^x .*{value}.* either steps .* or only the positions"):
        gpusmooth.stl(np.ones(len(x)), x=x, period=period)


def test_randomly_dropped_rows_are_missing_values(rng):
    y = rng.random((200, 60))
    y[:, 2:-1][rng.random((200, 57)) < 0.3] = np.nan
    key, x = np.nonzero(~np.isnan(y))
    table = pd.DataFrame({"key": key, "x": x, "y": y[key, x]})
    for period in (4, 6, 9):
        actual = gpusmooth.stl(group_table(table), x="x", period=period, inner_iter=1).trend
        assert_allclose(actual, gpusmooth.stl(y, period=period, inner_iter=1).trend[key, x])


@pytest.mark.parametrize(("x", "period"), [(DAYS, 365.25), (DAYS, "1Y"), (MONTHS, "365D")])
def test_recommended_period_is_accepted(x, period):
    with pytest.raises((TypeError, ValueError)) as error:
        gpusmooth.stl(np.ones(len(x)), x=x, period=period)
    recommended = int(re.search(r"such as period=(\d+)\.$", str(error.value))[1])
    assert recommended == (365 if x is DAYS else 12)
    gpusmooth.stl(np.ones(len(x)), x=x, period=recommended, inner_iter=1)


@pytest.mark.parametrize("period", [5, None])
def test_each_group_has_a_separate_grid(rng, period):
    weekdays = pd.bdate_range("2024", periods=60)
    table = make_table(rng, a=weekdays, b=HALF_YEAR, c=MONTHS, empty=DAYS[[0, 0, 9, 400]])
    table.loc[table["key"] == "empty", "y"] = np.nan
    table = pd.concat([table, make_table(rng, short=HOURS[[0, 7, 18]])], ignore_index=True)
    actual = gpusmooth.stl(group_table(table), x="x", period=period, inner_iter=1)
    for key in "abc":
        rows = table[table["key"] == key]
        expected = gpusmooth.stl(rows["y"], x=rows["x"], period=period, inner_iter=1)
        assert_allclose(actual.seasonal[rows.index], expected.seasonal, 0, 1e-10)
        assert period or actual.period.set_index("key")["y"][key] == expected.period
    assert actual.trend[table["key"].isin(["empty", "short"])].isna().all()


def test_event_season_is_converted_for_each_group(rng):
    table = make_table(rng, a=HALF_YEAR[:60], b=pd.date_range("2024", periods=90, freq="12h"))
    table["event"] = table.index % 30 == 20
    options = {"season": "7D", "it": 0}
    actual = gpusmooth.event_effect(group_table(table), x="x", during="event", **options)
    for _, rows in table.groupby("key"):
        expected = gpusmooth.event_effect(rows["y"], x=rows["x"], during=rows["event"], **options)
        assert_allclose(actual.total[rows.index], expected.total, 0, 1e-9)


def test_sparse_dates_are_days_if_the_period_is_a_week(rng):
    x = HALF_YEAR[np.cumsum(rng.integers(2, 6, 30))]
    y = pd.Series(rng.random(30), x)
    assert_allclose(gpusmooth.stl(y, period=7).trend, gpusmooth.stl(y.asfreq("D")).trend[x])


def measure_peak_bytes(function):
    function()
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_peak_memory_scales_with_the_row_count(rng):
    table = make_table(rng, **{f"store{i}": HALF_YEAR for i in range(60)})
    table.loc[0, "x"] = pd.Timestamp(0)
    sales, y = group_table(table), rng.random(100)
    assert measure_peak_bytes(lambda: gpusmooth.stl(sales, x="x", period=7, inner_iter=1)) < 15e6
    options = {"during": np.arange(100) == 50, "season": 10**12, "it": 0}
    assert measure_peak_bytes(lambda: gpusmooth.event_effect(y, **options)) < 5e6


def test_errors_name_the_group_and_the_value(rng):
    table = make_table(rng, a=HOURS[:40], b=HOURS[:40].insert(3, HOURS[2] + pd.Timedelta("20min")))
    sales, weights = group_table(table), np.where(table.index == 50, -2, 1)
    with pytest.raises(ValueError, match="in group 'b'.* 2024-01-01T02:20 "):
        gpusmooth.stl(sales, x="x", period=4)
    with pytest.raises(ValueError, match="^weights .* -2 in group 'b'"):
        gpusmooth.lowess(sales, x="x", weights=weights)
    with pytest.raises(ValueError, match="^frac .* 0.0 in group 'b'"):
        gpusmooth.lowess(sales, x="x", frac={"a": 0.5, "b": 0})
    with pytest.raises(TypeError, match="such as 'n/a'"):
        gpusmooth.lowess(pd.Series(["1.5", "n/a"]))


def test_stale_row_labels_are_rejected_only_if_they_affect_the_result(rng):
    y = pd.Series(rng.random(30))
    with pytest.raises(ValueError, match="^x is ambiguous.* x=False"):
        gpusmooth.lowess(y.sample(frac=1, random_state=0))
    assert_allclose(gpusmooth.lowess(y[::-1]), gpusmooth.lowess(y[::-1], x=False))
    for options in ({"side": "left", "neighbors": 9}, {"at": [3]}):
        with pytest.raises(ValueError, match="from 29 to 28"):
            gpusmooth.lowess(y[::-1], **options)
        for x in (False, y.index[::-1]):
            gpusmooth.lowess(y[::-1], x=x, **options)
    with pytest.raises(ValueError, match="^x is ambiguous"):
        gpusmooth.fit(y[::-1]).predict(derivative=1)
    alternating, irregular = y.groupby(y.index % 2), y.groupby(y.index % 3 == 0)
    assert_allclose(gpusmooth.lowess(alternating), gpusmooth.lowess(alternating, x=False))
    for groups, options in ((alternating, {"bandwidth": 5}), (irregular, {})):
        with pytest.raises(ValueError, match="^x is ambiguous.* in group"):
            gpusmooth.lowess(groups, **options)
    remaining = y.drop([4, 5, 20])  # as from dropna
    for data in (remaining, remaining.groupby(remaining.index // 15)):
        assert_allclose(gpusmooth.lowess(data), gpusmooth.lowess(data, x=remaining.index))
    with pytest.raises(ValueError, match="from 20 to 22"):  # one store of an interleaved table
        gpusmooth.stl(pd.Series(1.0, np.r_[:20, 20:80:2]), period=4)


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("dtype", ["M8[us]", str])
def test_date_column_must_agree_with_the_rows(rng, library, dtype):
    table = make_table(rng, a=MONTHS[:30], b=MONDAY_TO_SATURDAY[:40]).astype({"x": dtype})
    table["opened"] = DAYS[0]
    convert = pytest.importorskip(library).DataFrame
    expected = gpusmooth.lowess(group_table(table), x=False)
    assert_allclose(gpusmooth.lowess(group_table(convert(table))), expected)
    with pytest.raises(ValueError, match="2008-03-01 to 2008-05-01 .* group 'a'. Pass x='x'"):
        gpusmooth.lowess(group_table(convert(table.drop(3))))
    with pytest.raises(ValueError, match="^x is ambiguous"):
        gpusmooth.lowess(group_table(convert(table[::-1])), side="left", neighbors=9)


@pytest.mark.parametrize("x", [np.arange(20.0), DAYS[:20], DAYS[:20].tz_localize("CET")])
def test_unique_values_of_x_are_targets_for_all_groups(rng, x):
    table = make_table(rng, a=x[::2], b=x[1::2])
    targets = table["x"].unique()
    actual = gpusmooth.lowess(table.groupby("key")["y"], x=table["x"], at=targets)
    for key, rows in table.groupby("key"):
        assert_allclose(actual[key], gpusmooth.lowess(rows["y"], x=rows["x"], at=targets))


def test_reordered_x_without_labels_is_not_a_column(rng):
    table = pytest.importorskip("polars").DataFrame(make_table(rng, a=[1, 3, 5], b=[2, 4, 6]))
    with pytest.raises(ValueError, match="^at holds the values of x in another order"):
        gpusmooth.lowess(group_table(table), x="x", at=table["x"].unique().sort())
