"""Rasters and CF data: the default axis, and results that can be saved."""

from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpusmooth

xr = pytest.importorskip("xarray")
TIME_ATTRS = {"units": "days since 2000-01-01", "calendar": "noleap"}


@pytest.fixture
def dataset(rng):
    """Undecoded CF data with bounds, a grid mapping and a flag variable."""
    days = np.arange(12.0)
    attrs = {"grid_mapping": "crs", "ancillary_variables": "quality"}
    variables = {
        "ndvi": (("time", "y", "x"), rng.standard_normal((12, 2, 3)), attrs),
        "quality": ("time", np.zeros(12, "i1"), {"flag_values": [0, 1]}),
        "edges": (("time", "side"), np.column_stack([days, days + 1])),
        "crs": ((), 0, {"grid_mapping_name": "latitude_longitude"}),
    }
    return xr.Dataset(variables, {"time": ("time", days, TIME_ATTRS | {"bounds": "edges"})})


@pytest.mark.parametrize(
    "dims",
    [
        ("band", "y", "x"),
        ("scene", "latitude", "longitude"),
        ("layer", "row", "col"),
        ("member", "south_north", "west_east_stag"),
        ("band", "dim_1", "dim_2"),
        ("depth", "lon"),
        ("y", "x"),
    ],
    ids="-".join,
)
def test_spatial_dimension_is_never_the_default_axis(rng, dims):
    stack = xr.DataArray(rng.standard_normal((5, 4, 3)[: len(dims)]), dims=dims)
    for y in (stack, stack.variable):
        with pytest.raises(ValueError, match=f"^axis is needed.*'{dims[0]}'.*'{dims[-1]}'"):
            gpusmooth.lowess(y)
    assert_allclose(gpusmooth.lowess(stack, axis=dims[0]), gpusmooth.lowess(stack.data, axis=0))


def test_coordinates_identify_a_spatial_dimension(rng):
    stack = xr.DataArray(rng.standard_normal((5, 4, 3)), dims=("a", "b", "c"))
    for coords in (
        {"c": ("c", [1, 2, 3], {"units": "degrees_east"})},
        {"c": ("c", [1, 2, 3], {"standard_name": "projection_x_coordinate"})},
        {"nav_lon": (("b", "c"), np.ones((4, 3)))},
    ):
        with pytest.raises(ValueError, match="^axis is needed"):
            gpusmooth.lowess(stack.assign_coords(coords))


@pytest.mark.parametrize(
    "dims", [("y", "x", "band"), ("sample", "x"), ("lon",), ("trial", "channel", "latency")]
)
def test_other_last_dimension_is_the_default_axis(rng, dims):
    y = xr.DataArray(rng.standard_normal((3, 4, 5)[-len(dims) :]), dims=dims)
    assert_allclose(gpusmooth.lowess(y), gpusmooth.lowess(y.data))


def test_results_keep_the_grid_mapping_in_the_encoding(dataset):
    y = xr.decode_cf(dataset, decode_times=False, decode_coords="all")["ndvi"]
    y.encoding |= {"dtype": "int16", "scale_factor": 0.1}
    fit = gpusmooth.fit(y)
    for result in (fit.fitted, fit.predict([0.5, 1.5]), fit.predict(2), fit.sigma):
        assert result.encoding == {"grid_mapping": "crs"} and "crs" in result.coords


@pytest.mark.parametrize("is_coordinate", [False, True])
def test_concatenated_grid_mapping_is_not_smoothed_or_lost(dataset, is_coordinate):
    dataset["crs"] = dataset["crs"].expand_dims(time=12)
    result = gpusmooth.lowess(dataset.set_coords("crs") if is_coordinate else dataset, at=[0.5])
    assert result["crs"].dims == () and result["crs"].attrs == dataset["crs"].attrs
    assert result["ndvi"].attrs["grid_mapping"] == "crs"


def test_new_targets_keep_time_units_and_drop_references(dataset):
    original = dataset.copy(deep=True)
    for at in ([0.5, 1.5], np.arange(12) + 0.5, dataset["time"][::2]):
        result = gpusmooth.lowess(dataset, at=at)
        assert set(result) == {"ndvi", "crs"}
        assert result["time"].attrs == TIME_ATTRS
        assert result["ndvi"].attrs == {"grid_mapping": "crs"}
        assert gpusmooth.lowess(dataset["ndvi"], at=at)["time"].attrs == TIME_ATTRS
    xr.testing.assert_identical(dataset, original)


def test_targets_equal_to_x_keep_the_bounds(dataset):
    for at in (dataset["time"], dataset["time"].values):
        result = gpusmooth.lowess(dataset, at=at)
        xr.testing.assert_identical(result.drop_vars("ndvi"), dataset.drop_vars("ndvi"))


def test_bounds_follow_x_when_the_dimension_has_no_index(dataset):
    y = dataset.rename_vars(time="day").drop_indexes("day")
    days = y["day"].values
    assert "edges" in gpusmooth.lowess(y, x="day", at=days)
    assert "edges" not in gpusmooth.lowess(y, x="day", at=days + 0.5)
    assert "edges" in gpusmooth.lowess(y, x=2 * days, at=2 * days)


def test_per_band_attributes_are_dropped_with_the_bands(rng):
    shared = {"transform": (1, 0, 0, 0, -1, 0), "keywords": ["a", "b"]}
    per_band = {"long_name": tuple("abcdef"), "wavelength": np.arange(6), "units": ("K",) * 6}
    stack = xr.DataArray(rng.random((6, 2, 3)), {"band": np.arange(6)}, ("band", "y", "x"))
    stack.attrs = shared | per_band
    for at in (None, stack["band"]):
        assert gpusmooth.lowess(stack, axis="band", at=at).attrs.keys() == stack.attrs.keys()
    for at in (2, [1.5], np.arange(6) + 0.5):
        assert gpusmooth.lowess(stack, axis="band", at=at).attrs == shared | {"units": "K"}
    assert gpusmooth.lowess(stack, axis="x", at=[0.5]).attrs.keys() == stack.attrs.keys()


@pytest.mark.parametrize("is_lazy", [False, True])
def test_numeric_object_variables_are_smoothed(rng, is_lazy):
    values = rng.integers(0, 99, 20) / 4
    objects = np.array([None] * 6 + [*map(Decimal, values[6:-1]), -9999], object)
    text = np.array([np.nan] * 6 + ["ok"] * 14, object)
    y = xr.Dataset({"number": ("time", objects, {"_FillValue": -9999}), "text": ("time", text)})
    if is_lazy:
        pytest.importorskip("dask")
        y = y.chunk(time=5)
    result = gpusmooth.lowess(y)
    values[:6] = values[-1] = np.nan
    assert_allclose(result["number"], gpusmooth.lowess(values))
    assert result["text"].identical(y["text"])
    with pytest.raises(TypeError, match="^y's variable 'mixed'"):
        gpusmooth.lowess(y.assign(mixed=("time", np.array(["n/a", 1.5] * 10, object))))


@pytest.mark.parametrize("library", ["numpy", "cupy"])
def test_packed_values_are_decoded_on_their_device(rng, request, library):
    xp = request.getfixturevalue("cupy") if library == "cupy" else np
    unsigned = rng.integers(0, 255, (8, 2)).astype("u1")
    unsigned[3, 1] = 255
    values = np.where(unsigned == 255, np.nan, unsigned)
    for packing, expected in (
        ({}, values),
        ({"scale_factor": np.float32(0.5), "add_offset": np.float32(3)}, values / 2 + 3),
        ({"scales": tuple(range(1, 9)), "add_offset": 1.0}, values * np.c_[1:9] + 1),
    ):
        attrs = {"_FillValue": -1, "_Unsigned": "true"} | packing
        y = xr.DataArray(xp.asarray(unsigned.view("i1")), dims=("band", "x"), attrs=attrs)
        result = gpusmooth.lowess(y, axis="band", it=0, engine="matrix")
        assert isinstance(result.data, xp.ndarray) and not result.attrs
        assert_allclose(result.data.tolist(), gpusmooth.lowess(expected, axis=0, it=0), 1e-4)


@pytest.mark.filterwarnings("error")
def test_stacked_dataset_keeps_its_multiindex(dataset):
    y = dataset.stack(pixel=("y", "x"))
    for at in (None, [0.5, 1.5]):
        assert gpusmooth.lowess(y, at=at).indexes["pixel"].equals(y.indexes["pixel"])
