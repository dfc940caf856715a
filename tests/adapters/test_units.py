"""Units, masks and times of astropy and Pint."""

import datetime

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpusmooth

u = pytest.importorskip("astropy.units")
Masked = pytest.importorskip("astropy.utils.masked").Masked
tables, times = pytest.importorskip("astropy.table"), pytest.importorskip("astropy.time")
DAYS = np.cumsum(np.arange(40) % 3 + 1.0)
DATES = np.datetime64("2024-01-01") + DAYS.astype("m8[D]")
MISSING_MASK = np.arange(40) % 6 == 2


@pytest.fixture
def y(rng):
    return np.sin(DAYS / 9) + 0.1 * rng.standard_normal(40)


@pytest.fixture(params=["astropy", "pint"])
def quantity(request):
    return u.Quantity if request.param == "astropy" else pytest.importorskip("pint").Quantity


def get_magnitude(quantity, unit):
    converted = quantity.to(unit)
    return converted.value if isinstance(converted, u.Quantity) else converted.magnitude


@pytest.mark.parametrize(
    "make_masked",
    [
        Masked,
        lambda values, mask: Masked(values * u.Jy, mask),
        lambda values, mask: tables.MaskedColumn(values, mask=mask),
        lambda values, mask: tables.MaskedColumn(values, mask=mask, unit="Jy"),
    ],
)
def test_masked_values_are_missing(y, make_masked):
    expected = gpusmooth.lowess(np.where(MISSING_MASK, np.nan, y), x=DAYS, it=0)
    masked_y = make_masked(np.where(MISSING_MASK, -9999, y), MISSING_MASK)
    actual = gpusmooth.lowess(masked_y, x=DAYS, it=0)
    assert (actual.mask == MISSING_MASK).all()
    assert getattr(actual, "unit", None) == getattr(masked_y, "unit", None)
    assert_allclose(np.asarray(actual), expected)
    assert_allclose(np.asarray(gpusmooth.lowess([masked_y, masked_y], x=DAYS, it=0))[1], expected)
    assert_allclose(gpusmooth.lowess(y, x=make_masked(DAYS, MISSING_MASK), it=0), expected)
    assert_allclose(
        gpusmooth.lowess(y, x=DAYS, weights=make_masked(np.ones(40), MISSING_MASK), it=0), expected
    )
    assert_allclose(gpusmooth.compat.lowess(masked_y, DAYS, it=0, return_sorted=False), expected)


def test_bandwidth_and_targets_are_converted(y, quantity):
    expected = gpusmooth.lowess(y, x=DAYS, bandwidth=10, at=[2, 30])
    hours, days = quantity(np.array([48, 720]), "h"), quantity(DAYS, "day")
    for x in (days, list(days), DAYS.astype("m8[D]")):
        for at in (hours, list(hours), np.array([2, 30], "m8[D]")):
            for bandwidth in (quantity(240, "h"), datetime.timedelta(10)):
                assert_allclose(gpusmooth.lowess(y, x=x, bandwidth=bandwidth, at=at), expected)
    assert_allclose(gpusmooth.lowess(y, x=days, bandwidth=10, at=[2, 30]), expected)
    assert_allclose(gpusmooth.lowess(y, x=days, bandwidth=10, at=hours[1]), expected[1])
    assert_allclose(
        gpusmooth.compat.lowess(y, days, xvals=hours), gpusmooth.lowess(y, x=DAYS, at=[2, 30], it=3)
    )
    assert_allclose(
        gpusmooth.kernel_matrix(days, at=hours), gpusmooth.kernel_matrix(DAYS, at=[2, 30])
    )
    assert_allclose(
        gpusmooth.lowess(y, frac=quantity(50, "percent")), gpusmooth.lowess(y, frac=0.5)
    )
    predictors = np.column_stack([DAYS, DAYS % 7])
    actual = gpusmooth.lowess_nd(
        y, x=quantity(predictors, "km"), at=quantity(predictors[:2] * 1000, "m")
    )
    assert_allclose(actual, gpusmooth.lowess_nd(y, x=predictors)[:2])


@pytest.mark.parametrize("name", ["bandwidth", "at"])
def test_incompatible_units_raise(y, quantity, name):
    for x, unit in [(quantity(DAYS, "day"), "m"), (DAYS, "m"), (DAYS, "h"), (DATES, "m")]:
        with pytest.raises(TypeError, match=rf"^{name}\b.*\. Pass"):
            gpusmooth.lowess(y, x=x, **{name: quantity(5, unit)})


def test_each_result_has_the_correct_unit(y, quantity):
    fit = gpusmooth.fit(quantity(y, "km"), x=quantity(DAYS, "day"), degree=2)
    expected = gpusmooth.fit(y, x=DAYS, degree=2)
    assert_allclose(get_magnitude(fit.fitted, "m"), expected.fitted * 1000)
    assert_allclose(get_magnitude(fit.sigma, "km"), expected.sigma)
    assert_allclose(
        get_magnitude(fit.predict(derivative=2), "km / day**2"), expected.predict(derivative=2)
    )
    assert type(fit.leverage) is np.ndarray
    fit_on_dates = gpusmooth.fit(quantity(y, "km"), x=DATES, degree=2)
    for unit in ("D", "h", "7D"):
        slope = fit_on_dates.predict(derivative=1, unit=unit)
        assert_allclose(get_magnitude(slope, "km / day"), expected.predict(derivative=1))


def test_differences_of_magnitudes_and_temperatures_have_difference_units(y):
    assert gpusmooth.fit(y * u.ABmag).fitted.unit == u.ABmag
    assert gpusmooth.fit(y * u.ABmag).residuals.unit == u.mag
    quantity = pytest.importorskip("pint").Quantity
    assert_allclose(
        get_magnitude(gpusmooth.fit(quantity(y, "degC")).sigma, "K"), gpusmooth.fit(y).sigma
    )
    actual = gpusmooth.lowess(y, x=quantity(DAYS, "K"), bandwidth=quantity(9, "degC"))
    assert_allclose(actual, gpusmooth.lowess(y, x=DAYS, bandwidth=9))


def test_quantities_inside_a_data_array_keep_their_units(y, quantity):
    xr = pytest.importorskip("xarray")
    data_array = xr.DataArray(quantity(y, "km"), {"t": ("time", quantity(DAYS, "day"))}, "time")
    actual = gpusmooth.lowess(data_array, x="t", bandwidth=quantity(240, "h"))
    assert_allclose(get_magnitude(actual.data, "km"), gpusmooth.lowess(y, x=DAYS, bandwidth=10))


def test_astropy_times_are_converted_between_scales(y):
    x = times.Time(60310 + DAYS, format="mjd", scale="tai")
    expected = gpusmooth.lowess(y, x=DAYS, bandwidth=10, at=[4])
    tt_times = times.Time([60314], format="mjd", scale="tai").tt
    for at in (tt_times, list(tt_times), ["2024-01-05"]):
        for bandwidth in (240 * u.h, times.TimeDelta(10, format="jd")):
            assert_allclose(gpusmooth.lowess(y, x=x, bandwidth=bandwidth, at=at), expected, 1e-9)
    pd = pytest.importorskip("pandas")
    zoned = pd.DatetimeIndex(DATES, tz="UTC").tz_convert("Asia/Tokyo")
    assert_allclose(
        gpusmooth.lowess(y, x=zoned, bandwidth="10D", at=times.Time(["2024-01-05"])), expected
    )
    x[MISSING_MASK] = np.ma.masked
    assert (np.isnan(gpusmooth.lowess(y, x=x)) == MISSING_MASK).all()
    with pytest.raises(ValueError, match="^x has times .* Pass x.mjd"):
        gpusmooth.lowess(y, x=times.Time(DAYS - 100_000, format="mjd", scale="tai"))


def test_astropy_table_as_y_raises(y):
    with pytest.raises(TypeError, match=r"^y is astropy's Table.* to_pandas\(\)"):
        gpusmooth.lowess(tables.Table({"flux": y}))
