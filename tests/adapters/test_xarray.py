import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpusmooth

xr = pytest.importorskip("xarray")
DAYS = np.cumsum(np.arange(40) % 3 + 1)


@pytest.fixture
def data_array(rng):
    coords = {"lat": [10, 20], "time": np.datetime64("2024-01-01", "ns") + DAYS.astype("m8[D]")}
    coords |= {"step": ("time", np.arange(40) ** 2), "height": 2.0}
    data_array = xr.DataArray(
        rng.standard_normal((2, 40, 3)), coords, ["lat", "time", "lon"], "ndvi"
    )
    data_array[0, ::5] = np.nan
    data_array["lat"].attrs["units"] = "degrees_north"
    return data_array.assign_attrs(units="1")


def smooth_unlabeled(data_array, **options):
    return gpusmooth.lowess(data_array.values, axis=1, **{"x": DAYS} | options)


def test_coordinates_and_attributes_are_preserved(data_array):
    data_array.encoding["dtype"] = "int16"
    actual = gpusmooth.lowess(data_array, axis="time", bandwidth="20D")
    xr.testing.assert_identical(actual, data_array.copy(data=actual.data))
    assert_allclose(actual, smooth_unlabeled(data_array, bandwidth=20))
    assert not actual.encoding and data_array.encoding
    assert_allclose(
        gpusmooth.lowess(data_array, axis="time", x="step"),
        smooth_unlabeled(data_array, x=np.arange(40) ** 2),
    )


def test_targets_replace_the_time_coordinate(data_array):
    expected = gpusmooth.lowess(data_array, axis="time").drop_vars("step")[:, 1:3]
    for at in (data_array["time"].values[1:3], data_array["time"].drop_vars("step")[1:3]):
        actual = gpusmooth.lowess(data_array, axis="time", at=at)
        xr.testing.assert_identical(actual, expected.copy(data=actual.data))
        assert_allclose(actual, expected)
    per_series_targets = xr.DataArray(
        data_array["time"].values[[[1, 2], [2, 1]]], dims=["when", "lat"]
    )
    actual = gpusmooth.lowess(data_array, axis="time", at=per_series_targets)
    assert actual.dims == ("lat", "when", "lon")
    assert_allclose(actual[1], expected[1, ::-1])
    assert gpusmooth.lowess(data_array, axis="time", at="2024-01-20").dims == ("lat", "lon")


@pytest.mark.parametrize("calendar", ["noleap", "360_day"])
def test_cftime_coordinate_matches_day_numbers(data_array, calendar):
    pytest.importorskip("cftime")
    days = xr.date_range("2000-02-01", periods=90, calendar=calendar, use_cftime=True)
    data_array["time"] = days[DAYS]
    actual = gpusmooth.lowess(data_array, axis="time", bandwidth="20D", at=days[25:35])
    assert_allclose(actual, smooth_unlabeled(data_array, bandwidth=20, at=np.arange(25, 35)))
    assert actual.indexes["time"].equals(days[25:35])
    assert_allclose(
        gpusmooth.kernel_matrix(data_array["time"]), gpusmooth.kernel_matrix(DAYS), 0, 1e-12
    )


def test_arguments_are_aligned_by_name_or_raise(data_array):
    weights = abs(data_array.fillna(1)).isel(lon=0)
    frac = gpusmooth.select_frac(data_array, axis="time")
    assert frac.dims == ("lat", "lon") and frac["lat"].attrs
    actual = gpusmooth.lowess(data_array, axis="time", weights=weights.T[::-1, ::-1], frac=frac.T)
    assert_allclose(
        actual, smooth_unlabeled(data_array, weights=weights.values[:, :, None], frac=frac.values)
    )
    with pytest.raises(ValueError, match="^weights's labels"):
        gpusmooth.lowess(data_array, axis="time", weights=weights[:, 1:])
    with pytest.raises(ValueError, match="^weights has the dimensions"):
        gpusmooth.lowess(data_array, axis="time", weights=weights.rename(time="t"))
    with pytest.raises(ValueError, match="^axis='year'"):
        gpusmooth.lowess(data_array, axis="year")


def test_dataset_smooths_only_numeric_variables_along_the_axis(data_array):
    rain = data_array[1, :, 0].drop_vars("lat")
    dataset = xr.Dataset({"ndvi": data_array, "rain": rain, "area": ("lon", [1, 2, 3])})
    dataset = dataset.assign(note=("time", ["ok"] * 40)).assign_attrs(title="cube")
    frac = gpusmooth.select_frac(dataset, axis="time")
    actual = gpusmooth.lowess(dataset, axis="time", frac=frac)
    xr.testing.assert_identical(
        actual.drop_vars(["ndvi", "rain"]), dataset.drop_vars(["ndvi", "rain"])
    )
    assert_allclose(actual["ndvi"], smooth_unlabeled(data_array, frac=frac["ndvi"].values))
    assert type(gpusmooth.fit(dataset, axis="time")) is gpusmooth.Fit
    assert set(gpusmooth.polyfit(dataset, axis="time").rank) == {"ndvi", "rain", "area"}
    lower, _ = gpusmooth.fit(dataset, axis="time").interval(data_array["time"].values[:3])
    expected = gpusmooth.fit(dataset["rain"]).interval()[0][:3]
    assert_allclose(lower["rain"], expected)
    effect = gpusmooth.event_effect(dataset, axis="time", during=data_array["step"] == 4)
    assert effect.ratio["rain"].count() == 1


def test_lowess_nd_polyfit_and_kernel_matrix_label_their_dimensions(data_array, rng):
    x = xr.DataArray(rng.random((2, 40)), {"time": data_array["time"]}, ["predictor", "time"])
    actual = gpusmooth.lowess_nd(data_array, x=x, axis="time")
    assert_allclose(actual, gpusmooth.lowess_nd(data_array.values, x=x.values.T, axis=1))
    assert gpusmooth.lowess_nd(data_array, x=x, axis="time", at=np.ones((5, 2))).sizes["point"] == 5
    poly = gpusmooth.polyfit(data_array, axis="time", degree=3)
    assert poly.singular_values.dims == ("lat", "term", "lon") and (poly.rank == 4).all()
    assert gpusmooth.kernel_matrix(data_array["time"]).dims == ("target", "time")


def test_default_axis_is_the_time_dimension(data_array):
    expected = smooth_unlabeled(data_array)
    numbered = data_array.assign_coords(time=DAYS)
    with_axis_attribute = numbered.rename(time="s").assign_coords(s=("s", DAYS, {"axis": "T"}))
    for y in (
        data_array,
        data_array.rename(time="when"),
        numbered,
        numbered.rename(time="year"),
        with_axis_attribute,
    ):
        assert_allclose(gpusmooth.lowess(y), expected)
        assert_allclose(gpusmooth.lowess(y.to_dataset())["ndvi"], expected)
    assert_allclose(gpusmooth.lowess(data_array.variable), smooth_unlabeled(data_array, x=None))
    depths = numbered.rename(time="depth")
    assert_allclose(gpusmooth.lowess(depths, x="depth"), expected)
    assert_allclose(
        gpusmooth.lowess(depths.rename(lon="step_index")), gpusmooth.lowess(data_array.values)
    )
    assert_allclose(gpusmooth.lowess(data_array, axis=-1), gpusmooth.lowess(data_array.values))
    with pytest.raises(ValueError, match="^axis is needed.*'time', 'lon'"):
        gpusmooth.lowess(data_array.assign_coords(lon=np.arange(3).astype("m8[h]")))
    with pytest.raises(ValueError, match="^y has shape .* axis"):
        gpusmooth.lowess(depths[..., :1])


@pytest.mark.parametrize(
    ("dtype", "attrs", "fill_value"),
    [
        ("i2", {"_FillValue": -9999}, -9999),
        ("f4", {"missing_value": np.float64(1e20)}, 1e20),
        ("f8", {"_FillValue": np.nan, "missing_value": [-1, -999]}, -999),
        ("i2", {"_FillValue": np.int16(-32768), "scale_factor": 0.5, "add_offset": 3.0}, -32768),
    ],
)
def test_declared_fill_values_are_missing(data_array, dtype, attrs, fill_value):
    clean = (abs(data_array) * 100).round()
    raw = clean.fillna(fill_value).astype(dtype).assign_attrs(attrs)
    expected = smooth_unlabeled(clean * attrs.get("scale_factor", 1) + attrs.get("add_offset", 0))
    for y in (raw, raw.chunk(lat=1)):
        actual = gpusmooth.lowess(y)
        assert not set(attrs) & set(actual.attrs) and bool(actual.chunks) == bool(y.chunks)
        assert_allclose(actual, expected, 1e-5)
    assert (
        gpusmooth.lowess(data_array.fillna(0), weights=raw).isnull() == data_array.isnull()
    ).all()


def test_bounds_and_flags_are_unchanged(data_array):
    bounds = (("time", "side"), np.column_stack([DAYS**2, DAYS**2 + 1]))
    flags = ("time", DAYS % 4, {"flag_values": [0, 1, 2, 3]})
    dataset = xr.Dataset(
        {"ndvi": data_array, "time_bnds": bounds, "edges": bounds, "quality": flags}
    )
    dataset["time"].attrs["bounds"] = "edges"
    xr.testing.assert_identical(
        gpusmooth.lowess(dataset).drop_vars("ndvi"), dataset.drop_vars("ndvi")
    )
    assert list(gpusmooth.fit(dataset).sigma) == ["ndvi"]


def test_only_applicable_attributes_are_preserved(data_array):
    grid_mapping, unit, name = {"grid_mapping": "crs"}, {"units": "K"}, {"standard_name": "heat"}
    data_array.attrs = (
        grid_mapping | unit | name | {"valid_range": [-1, 1], "actual_range": [-3, 3]}
    )
    fit, effect = gpusmooth.fit(data_array), gpusmooth.event_effect(data_array, during=DAYS == 6)
    for result in (fit.fitted, fit.predict("2024-02-01"), *fit.interval(), effect.baseline):
        assert result.attrs == grid_mapping | unit | name
    for result in (fit.residuals, fit.stderr(), fit.sigma, effect.difference):
        assert result.attrs == grid_mapping | unit
    for result in (fit.predict(derivative=1), fit.leverage, fit.robust_weights, effect.ratio):
        assert result.attrs == grid_mapping
    assert len(data_array.attrs) == 5


def test_string_targets_use_the_cftime_calendar_of_x(data_array):
    pytest.importorskip("cftime")
    days = xr.date_range("0850-02-01", periods=90, calendar="360_day", use_cftime=True)
    data_array["time"] = days[DAYS]
    actual = gpusmooth.lowess(data_array, at=["0850-02-30", "0850-03-01T12", "0850-04"])
    assert_allclose(actual, smooth_unlabeled(data_array, at=[29, 30.5, 60]))
    assert actual.indexes["time"][0] == days[29]
    series = data_array[0, :, 0].to_series()
    for y, x in [(series, None), (series.to_numpy(), list(series.index))]:
        assert_allclose(gpusmooth.lowess(y, x=x, at="0850-02-30"), actual[0, 0, 0])
    with pytest.raises(ValueError, match="^at holds '0850-01-31'.* '360_day'"):
        gpusmooth.lowess(data_array, at=["0850-01-31"])
    with pytest.raises(TypeError, match="^at has cftime dates in the 'noleap'"):
        gpusmooth.lowess(data_array, at=xr.date_range("0850-02-01", periods=2, calendar="noleap"))


def test_targets_in_other_units_raise(data_array):
    data_array["step"].attrs["units"] = "m"
    with pytest.raises(ValueError, match="^at has units='km'"):
        gpusmooth.lowess(
            data_array, x="step", at=xr.DataArray([1], dims="to", attrs={"units": "km"})
        )
