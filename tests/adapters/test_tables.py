"""Columns and wide tables of Polars and Arrow, and tables that are rejected."""

import datetime
import decimal

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpusmooth

nw, pl, pa = (pytest.importorskip(name) for name in ("narwhals", "polars", "pyarrow"))
DAYS = np.cumsum(np.arange(30) % 3 + 1)
DATES = np.datetime64("2024-03-01") + DAYS


@pytest.fixture
def y(rng):
    y = rng.integers(0, 100, (30, 3)).astype(float)
    y[::7, 1] = np.nan
    return y


@pytest.fixture(params=["polars", "pyarrow"])
def table(request, y):
    table = pl.DataFrame(y, ["a", "b", "c"], nan_to_null=True).fill_nan(None)
    table = table.cast({"b": pl.Int16, "c": pl.Float32}).insert_column(1, pl.Series("day", DATES))
    return table if request.param == "polars" else table.to_arrow()


def get_numeric_columns(table):
    return nw.from_native(table).select("a", "b", "c").to_numpy()


def drop_dates(table):
    return nw.from_native(table).drop("day").to_native()


def test_each_column_is_a_series_by_default(table, y):
    actual = gpusmooth.lowess(drop_dates(table))
    assert type(actual) is type(table) and nw.from_native(actual)["b"].null_count() == 5
    assert nw.from_native(actual).schema.dtypes() == [nw.Float64, nw.Float64, nw.Float32]
    assert_allclose(get_numeric_columns(actual), gpusmooth.lowess(y, axis=0), 1e-6)
    along_columns = gpusmooth.lowess(drop_dates(table), axis=1, degree=0, frac=1)
    assert_allclose(get_numeric_columns(along_columns), gpusmooth.lowess(y, degree=0, frac=1))
    with pytest.raises(TypeError, match="^y's column 'day' holds times. Pass x='day'"):
        gpusmooth.lowess(table)


def test_x_column_is_included_in_the_result(table, y):
    spans = gpusmooth.select_frac(table, x="day")
    frac = gpusmooth.select_frac(y, x=DAYS, axis=0)
    assert_allclose(get_numeric_columns(spans), [frac])
    reversed_spans = nw.from_native(spans).select("c", "b", "a").to_native()
    actual = nw.from_native(gpusmooth.lowess(table, x="day", frac=reversed_spans, at="day"))
    assert actual.columns == ["a", "day", "b", "c"] and actual["day"].to_list() == DATES.tolist()
    assert_allclose(
        get_numeric_columns(actual), gpusmooth.lowess(y, x=DAYS, frac=frac, at=DAYS, axis=0), 1e-6
    )
    at_targets = nw.from_native(gpusmooth.lowess(table, x="day", at=["2024-03-11"]))
    assert at_targets["day"].to_list() == [datetime.date(2024, 3, 11)]
    assert_allclose(
        get_numeric_columns(at_targets), gpusmooth.lowess(y, x=DAYS, at=[10], axis=0), 1e-6
    )


def test_fit_lowess_nd_and_polyfit_accept_columns_and_tables(table, y):
    actual = gpusmooth.lowess(table["b"], x=table["day"], weights=table["a"])
    assert type(actual) is type(table["b"])
    assert_allclose(actual.to_numpy(), gpusmooth.lowess(y[:, 1], x=DAYS, weights=y[:, 0]))
    assert gpusmooth.fit(table["b"]).sigma == gpusmooth.fit(y[:, 1]).sigma
    wide = drop_dates(table)
    actual = gpusmooth.lowess_nd(table["a"], x=wide, at=wide)
    assert_allclose(actual.to_numpy(), gpusmooth.lowess_nd(y[:, 0], x=y, at=y))
    poly = gpusmooth.polyfit(table, x="day", degree=2)
    assert get_numeric_columns(poly.coefficients).shape == (3, 3)
    assert get_numeric_columns(poly.rank).tolist() == [[3] * 3]


def test_time_zones_and_nullable_dtypes_match_numpy_input(y):
    zoned = pl.Series(DATES.astype("M8[ms]")).dt.replace_time_zone("Asia/Tokyo")
    expected = gpusmooth.lowess(y[:, 0], x=DAYS, at=[10])
    for x in (zoned, zoned.to_arrow(), zoned.dt.to_string("%Y-%m-%dT%H:%M%:z")):
        assert_allclose(gpusmooth.lowess(y[:, 0], x=x, at=["2024-03-11"]), expected)
    assert_allclose(
        gpusmooth.lowess(y[:, 0], x=zoned, at=zoned.to_arrow()[5]),
        gpusmooth.lowess(y[:, 0], x=DAYS)[5],
    )
    large_integers = pl.Series([None, *(2**62 + DAYS[1:]).tolist()])
    assert_allclose(
        gpusmooth.lowess(y[:, 0], x=large_integers)[1:], gpusmooth.lowess(y[1:, 0], x=DAYS[1:])
    )
    for items in ([True, None, False, True], [decimal.Decimal("1.5"), None, 2, 1], [None] * 4):
        expected = gpusmooth.lowess(np.array(items, float), frac=1)
        assert_allclose(
            gpusmooth.lowess(pl.Series(items, strict=False), frac=1).to_numpy(), expected
        )


def test_a_column_without_an_index_is_matched_by_position(y):
    pd = pytest.importorskip("pandas")
    series = pd.Series(y[:, 0], np.arange(30)[::-1])
    actual = gpusmooth.lowess(series, x=pl.Series(DAYS), weights=pa.array(y[:, 2]))
    assert_allclose(actual, gpusmooth.lowess(y[:, 0], x=DAYS, weights=y[:, 2]))


def test_narwhals_wrapper_with_an_index_raises(y):
    wrapped = nw.from_native(pytest.importorskip("pandas").DataFrame(y, DAYS, ["a", "b", "c"]))
    with pytest.raises(TypeError, match="^y wraps .*to_native"):
        gpusmooth.lowess(wrapped)


def test_lazy_tables_raise(y):
    dask_dataframe, pd = pytest.importorskip("dask.dataframe"), pytest.importorskip("pandas")
    lazy = dask_dataframe.from_pandas(pd.DataFrame(y, columns=["a", "b", "c"]), 2)
    for table in (lazy, lazy["a"], pl.DataFrame(y).lazy()):
        with pytest.raises(TypeError, match=r"^y is .*compute\(\)"):
            gpusmooth.lowess(table)
    with pytest.raises(TypeError, match="^table is .* lazy"):
        gpusmooth.grouped(lazy, "a", by="b")
