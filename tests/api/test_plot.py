import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpusmooth

pyplot = pytest.importorskip("matplotlib.pyplot")


@pytest.fixture
def y(rng):
    y = np.sin(np.arange(60) / 9) + 0.1 * rng.standard_normal((20, 60))
    y[:, 30], y[3] = 5, np.nan
    yield y
    pyplot.close("all")


def test_plot_draws_one_panel_per_series(y):
    fit = gpusmooth.fit(y.reshape(4, 5, 60), x=np.arange(60)[::-1], frac=0.3)
    assert len(fit.plot().axes) == 12
    (panel,) = fit.plot(7).axes
    points, outliers, curve = panel.lines
    assert panel.get_title() == "series 1, 2" and len(panel.collections) == 1
    assert_allclose(curve.get_ydata(), fit.fitted[1, 2, ::-1])
    assert 5 in outliers.get_ydata() and 5 not in points.get_ydata()
    with pytest.raises(ValueError, match="^series="):
        fit.plot(20)


def test_plot_draws_dates_and_title_on_passed_axes(y):
    pd = pytest.importorskip("pandas")
    index = pd.date_range("2024-01-01", periods=60, tz="Europe/Oslo")
    figure, ax = pyplot.subplots()
    assert gpusmooth.fit(pd.Series(y[0], index, name="sales")).plot(ax=ax, level=None) is figure
    assert_array_equal(ax.lines[2].get_xdata(), index.tz_localize(None).to_numpy())
    assert ax.get_title() == "sales" and not ax.collections


def test_plot_supports_dask_array_with_cftime_calendar(y):
    xr, _ = pytest.importorskip("xarray"), pytest.importorskip("cftime")
    time = xr.date_range("2000-01-01", periods=60, calendar="noleap", use_cftime=True)
    data_array = xr.DataArray(
        y.T, {"time": time, "depth": np.arange(20) * 10}, ["time", "depth"]
    ).chunk()
    panel = gpusmooth.fit(data_array, axis="time").plot([2]).axes[0]
    assert panel.get_title() == "depth = 20"
    assert panel.lines[2].get_xdata()[-1] == np.datetime64("2000-03-01")
