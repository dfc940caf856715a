"""Nulls, strings, time zones and unknown objects either match clean input or raise."""

import datetime
import zoneinfo

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpusmooth

pd = pytest.importorskip("pandas")
HOURS = np.cumsum(np.arange(40) % 3 + 1)
OSLO = zoneinfo.ZoneInfo("Europe/Oslo")
# Daylight saving time starts at hour 25.
UTC = [
    datetime.datetime(2024, 3, 30, tzinfo=datetime.UTC) + datetime.timedelta(hours=int(hour))
    for hour in HOURS
]
LOCAL = [time.astimezone(OSLO) for time in UTC]
TEXT = [time.isoformat() for time in LOCAL]
NAIVE = np.datetime64("2024-03-30T00") + HOURS
NULLS = [None, np.nan, pd.NA, pd.NaT]
CONTAINER_FACTORIES = [
    list,
    lambda items: np.array(items, object),
    lambda items: pd.Series(items, dtype=object),
    lambda items: pd.Series(items, dtype="category"),
]


@pytest.fixture
def y(rng):
    return np.sin(HOURS / 9) + 0.1 * rng.standard_normal(40)


def insert_nulls(items, null):
    return [null if i in (0, 17) else item for i, item in enumerate(items)]


@pytest.mark.parametrize("null", NULLS)
@pytest.mark.parametrize("make_container", CONTAINER_FACTORIES)
def test_nulls_are_missing_values(y, null, make_container):
    expected = gpusmooth.lowess(insert_nulls(y, np.nan), x=HOURS)
    assert_allclose(gpusmooth.lowess(make_container(insert_nulls(y, null)), x=HOURS), expected)
    assert_allclose(
        gpusmooth.lowess(y, x=HOURS, weights=make_container(insert_nulls([1] * 40, null))), expected
    )
    dates = (np.datetime64("2024-01-01") + HOURS).tolist()
    durations = HOURS.astype("m8[h]")
    for x in (dates, LOCAL, TEXT, NAIVE, map(pd.Timestamp, NAIVE), durations, durations.tolist()):
        assert_allclose(gpusmooth.lowess(y, x=make_container(insert_nulls(x, null))), expected)


@pytest.mark.parametrize("null", NULLS)
@pytest.mark.parametrize("make_container", CONTAINER_FACTORIES)
def test_booleans_may_contain_nulls(y, null, make_container):
    flags = (HOURS % 4 == 1).tolist()
    expected = gpusmooth.lowess(insert_nulls(flags, np.nan), it=0)
    assert_allclose(gpusmooth.lowess(make_container(insert_nulls(flags, null)), it=0), expected)
    actual = gpusmooth.event_effect(y, during=make_container(insert_nulls(flags, null)))
    assert_allclose(actual, gpusmooth.event_effect(y, during=insert_nulls(flags, False)))


@pytest.mark.parametrize("make_container", [*CONTAINER_FACTORIES, np.array, pd.Series, pd.Index])
def test_utc_offsets_may_change_with_daylight_saving(y, make_container):
    expected = gpusmooth.lowess(y, x=HOURS, bandwidth=9)
    for times in (TEXT, [datetime.datetime.fromisoformat(text) for text in TEXT]):
        x = make_container(times)
        assert_allclose(gpusmooth.lowess(y, x=x, bandwidth="9h"), expected)
        actual = gpusmooth.lowess(pd.Series(y, LOCAL), bandwidth="9h", at=make_container(times))
        assert_allclose(actual, expected)
        assert_allclose(gpusmooth.lowess(y, x=x, bandwidth="9h", at=TEXT[9:20]), expected[9:20])
        with pytest.raises(ValueError, match="^at has no zone"):
            gpusmooth.lowess(y, x=x, at="2024-03-31T12:00")


@pytest.mark.parametrize(
    "make_container", [*CONTAINER_FACTORIES, tuple, pd.DatetimeIndex, lambda items: [items]]
)
def test_naive_targets_use_the_time_zone_of_x(y, make_container):
    expected = gpusmooth.lowess(y, x=HOURS, at=[11, 34])
    noons = ["2024-03-30T12:00", "2024-03-31T12:00"]
    for at in (noons, np.array(noons, "M8"), pd.Series(noons), pd.to_datetime(noons).tolist()):
        assert_allclose(gpusmooth.lowess([y], x=make_container(LOCAL), at=at)[0], expected)
    assert_allclose(gpusmooth.lowess([y], x=make_container(LOCAL), at=noons[1]), expected[1])


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("at has a time zone, but x has not", {"x": NAIVE, "at": LOCAL}),
        ("at has a time zone, but x has not", {"x": NAIVE, "at": "2024-03-30T12:00Z"}),
        ("at cannot be read in x's zone", {"x": LOCAL, "at": "2024-03-31T02:30"}),
        ("x mixes times with and without a zone", {"x": [*TEXT[1:], "2024-05-01"]}),
        ("x holds '2024-13-01'", {"x": [*TEXT[1:], "2024-13-01"]}),
        ("x holds 5 among its dates", {"x": [*LOCAL[1:], 5]}),
        ("x has dtype", {"x": [str(2000 + hour) for hour in HOURS]}),
        ("bandwidth='2m' is in minutes, not months", {"x": NAIVE, "bandwidth": "2m"}),
        ("bandwidth is a duration", {"bandwidth": "2D"}),
        (
            "bandwidth=<2 \\* MonthEnds> has no fixed",
            {"x": NAIVE, "bandwidth": pd.offsets.MonthEnd(2)},
        ),
        *(
            ("bandwidth must .* months", {"x": NAIVE, "bandwidth": text})
            for text in ("2M", "2MS", "P2M")
        ),
    ],
)
def test_ambiguous_input_raises(y, message, arguments):
    with pytest.raises((TypeError, ValueError), match=rf"^{message}.*\. [A-Z]"):
        gpusmooth.lowess(y, **arguments)


@pytest.mark.parametrize(
    ("bandwidth", "hours"),
    [
        (pd.offsets.Hour(5), 5),
        (pd.offsets.Day(), 24),
        (pd.offsets.Week(), 168),
        (2 * pd.DateOffset(hours=2, minutes=30), 5),
        ("300m", 5),
        (["5h"], 5),
    ],
)
def test_duration_formats_are_equivalent(y, bandwidth, hours):
    actual = gpusmooth.fit([y], x=NAIVE, bandwidth=bandwidth)
    expected = gpusmooth.fit([y], x=HOURS, bandwidth=hours)
    assert_allclose(actual.fitted, expected.fitted)
    assert_allclose(
        actual.predict(derivative=1, unit=pd.offsets.Hour()), expected.predict(derivative=1)
    )


def test_column_vector_requires_axis(y):
    for function in (gpusmooth.lowess, gpusmooth.fit, gpusmooth.polyfit, gpusmooth.select_frac):
        with pytest.raises(ValueError, match=r"^y has shape \(40, 1\).* axis=0"):
            function(y[:, None])
    assert_allclose(gpusmooth.lowess(y[:, None], axis=0)[:, 0], gpusmooth.lowess(y))
    assert_allclose(gpusmooth.lowess(y[:, None], axis=-1)[:, 0], y)
    assert gpusmooth.lowess([[2.0]]) == 2


@pytest.mark.parametrize("attribute", ["mask", "unit", "units", "tz", "index", "columns", "coords"])
def test_unknown_object_with_metadata_raises(y, attribute):
    class UnknownArray:
        def __array__(self, dtype=None, copy=None):
            return y

        def __len__(self):
            return len(y)

    class Subclass(np.ndarray):
        pass

    for value in (UnknownArray(), y.view(Subclass)):
        assert_allclose(gpusmooth.lowess(value), gpusmooth.lowess(y))
        setattr(value, attribute, "something")
        for name in ("y", "x", "weights", "at"):
            with pytest.raises(TypeError, match=rf"^{name} is .* losing its .*\. Convert"):
                gpusmooth.lowess(**{"y": y, name: value})
        with pytest.raises(TypeError, match="^y is a list .* lose its"):
            gpusmooth.lowess([y, value])


def test_mask_from_array_protocol_is_preserved(y):
    class MaskedArrayProvider:
        def __array__(self, dtype=None, copy=None):
            return np.ma.masked_greater(y, 0.9)

    assert_allclose(
        gpusmooth.lowess(MaskedArrayProvider()).filled(np.nan),
        gpusmooth.lowess(np.where(y > 0.9, np.nan, y)),
    )


def test_list_of_series_with_custom_indexes_raises(y):
    assert_allclose(gpusmooth.lowess([pd.Series(y)] * 2)[1], gpusmooth.lowess(y))
    with pytest.raises(TypeError, match="^y is a list .* index"):
        gpusmooth.lowess([pd.Series(y, HOURS)] * 2)
