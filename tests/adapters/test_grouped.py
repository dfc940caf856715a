"""Long tables with named columns, compared with one ungrouped call for each group."""

import datetime
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference

import gpusmooth

nw, pd = pytest.importorskip("narwhals"), pytest.importorskip("pandas")
SIZES = {"m": 30, "z": 1, "a": 55, None: 2, "k": 12}
START = np.datetime64("2024-01-01", "us")


@pytest.fixture
def rows(rng):
    """The table as a pandas DataFrame, from which the expected values are computed."""
    row_count = sum(SIZES.values())
    t = rng.permutation(300)[:row_count]
    table = pd.DataFrame(
        {
            "store": np.repeat(list(SIZES), list(SIZES.values())),
            "aisle": rng.integers(7, 9, row_count),
            "t": t,
            "day": START + t.astype("m8[D]"),
            "sales": np.sin(t / 40) + 0.2 * rng.standard_normal(row_count),
            "w": rng.random(row_count),
            "promo": rng.random(row_count) < 0.15,
        }
    )
    table.loc[[3, 40, 41], "sales"] = np.nan
    return table.sample(frac=1, random_state=0)


@pytest.fixture(params=["pandas", "nullable", "polars", "pyarrow", "narwhals"])
def convert(request):
    def convert(table):
        if request.param in ("pandas", "nullable"):
            return table if request.param == "pandas" else table.convert_dtypes()
        arrow = pytest.importorskip("pyarrow").Table.from_pandas(table, preserve_index=False)
        if request.param == "polars":
            return pytest.importorskip("polars").from_arrow(arrow)
        return arrow if request.param == "pyarrow" else nw.from_native(arrow)

    return convert


def to_numpy(column):
    return np.array(
        [np.nan if pd.isna(value) else value for value in nw.from_native(column, series_only=True)]
    )


def to_pandas(table):
    return nw.from_native(table).to_pandas()


def compute_per_group(rows, function, by="store"):
    expected = pd.Series(np.nan, rows.index)
    for _, group in rows.groupby(by):
        expected[group.index] = function(
            {name: column.to_numpy() for name, column in group.items()}
        )
    return expected.to_numpy()


@pytest.mark.parametrize("by", ["store", "aisle", ["store", "aisle"], ["promo", "aisle"]])
def test_result_column_has_the_table_type_and_row_order(rows, convert, by):
    table = convert(rows)
    actual = gpusmooth.lowess(gpusmooth.grouped(table, "sales", by=by), x="day", weights="w", it=2)
    expected = compute_per_group(
        rows,
        lambda group: reference.smooth(group["sales"], x=group["t"], weights=group["w"], it=2),
        by,
    )
    assert type(actual) is type(table["sales"])
    assert_allclose(to_numpy(actual), expected, 0, 1e-9)
    assert nw.from_native(actual, series_only=True).null_count() == np.isnan(expected).sum()
    assert not isinstance(actual, pd.Series) or actual.index.equals(rows.index)


def test_without_x_the_rows_of_a_group_are_evenly_spaced(rows, convert):
    rows = rows.drop(columns="day")
    actual = gpusmooth.lowess(gpusmooth.grouped(convert(rows), "sales", by="store"), it=0)
    expected = compute_per_group(rows, lambda group: reference.smooth(group["sales"], it=0))
    assert_allclose(to_numpy(actual), expected, 0, 1e-9)


def test_named_index_is_the_default_x(rows):
    expected = to_numpy(gpusmooth.lowess(gpusmooth.grouped(rows, "sales", by="store"), x="day"))
    for index in ("day", ["store", "t"]):
        sales = gpusmooth.grouped(rows.set_index(index, drop=False), "sales", by="store")
        assert_allclose(gpusmooth.lowess(sales), expected, 0, 1e-10)
    sales = gpusmooth.grouped(rows.set_index("day"), "sales", by="store")
    assert_allclose(gpusmooth.lowess(sales, x="day"), expected)


def test_every_function_matches_per_group_calls(rows, convert):
    sales = gpusmooth.grouped(convert(rows), "sales", by="store")
    calls = [
        lambda y, select: gpusmooth.fit(y, x=select("day"), weights=select("w")).residuals,
        lambda y, select: gpusmooth.fit(y, x=select("day")).interval()[1],
        lambda y, select: gpusmooth.fit(y, x=select("day")).predict(select("day"), derivative=1),
        lambda y, select: gpusmooth.lowess(y, x=select("day"), bandwidth="50D", at=select("day")),
        lambda y, select: gpusmooth.event_effect(y, x=select("day"), during=select("promo")).total,
        lambda y, select: gpusmooth.polyfit(y, x=select("t"), degree=2).predict(select("t")),
        lambda y, select: gpusmooth.event_effect(y, x=select("day"), during=select("promo")).ratio,
    ]
    for call in calls:
        expected = compute_per_group(rows, lambda group, call=call: call(group["sales"], group.get))
        assert_allclose(to_numpy(call(sales, str)), expected, 1e-8, 1e-9)

    def smooth_surface(group):
        x = np.column_stack([group["t"], group["w"]])
        return gpusmooth.lowess_nd(group["sales"], x=x, at=x)

    for at in (["t", "w"], convert(rows)):
        actual = gpusmooth.lowess_nd(sales, x=["t", "w"], at=at)
        assert_allclose(to_numpy(actual), compute_per_group(rows, smooth_surface), 0, 1e-8)
    at_targets = to_pandas(gpusmooth.lowess_nd(sales, x=["t", "w"], at=[[5, 0.5], [9, 0.1]]))
    assert list(at_targets) == ["store", "point", "sales"] and len(at_targets) == 8
    terms = to_pandas(gpusmooth.polyfit(sales, x="t").coefficients)
    assert list(terms) == ["store", "term", "sales"]


def test_matrices_are_returned_in_a_dict_by_group_key(rows, convert):
    days = gpusmooth.grouped(convert(rows), "day", by="store")
    actual = gpusmooth.smoother_matrix(days, weights="w", frac=0.5)
    at_targets = gpusmooth.kernel_matrix(days, at=["2024-03-01"], bandwidth="90D")
    assert list(actual) == ["a", "k", "m", "z"]
    for key, group in rows.groupby("store"):
        t, w = group["t"].to_numpy(), group["w"].to_numpy()
        assert_allclose(actual[key], gpusmooth.smoother_matrix(t, weights=w, frac=0.5), 0, 1e-10)
        assert_allclose(
            at_targets[key], gpusmooth.kernel_matrix(t, at=[60], bandwidth=90), 0, 1e-10
        )


@pytest.mark.parametrize("by", [["store"], ["aisle", "store"]])
def test_per_group_result_table_is_accepted_as_frac(rows, convert, by):
    sales = gpusmooth.grouped(convert(rows), "sales", by=by)
    spans = gpusmooth.select_frac(sales, x="t")
    assert type(spans) is type(convert(rows)) and list(to_pandas(spans)) == [*by, "sales"]

    def smooth_with_selected_frac(group):
        return gpusmooth.lowess(
            group["sales"], x=group["t"], frac=gpusmooth.select_frac(group["sales"], x=group["t"])
        )

    indexed_spans = to_pandas(spans).set_index(by)["sales"][::-1]
    for frac in (
        spans,
        convert(indexed_spans.reset_index()),
        indexed_spans,
        indexed_spans.to_dict(),
    ):
        actual = gpusmooth.lowess(sales, x="t", frac=frac)
        assert_allclose(
            to_numpy(actual), compute_per_group(rows, smooth_with_selected_frac, by), 0, 1e-9
        )
    with pytest.raises(ValueError, match="^frac misses"):
        gpusmooth.lowess(sales, frac=indexed_spans[1:])


def test_shared_targets_give_a_long_table(rows, convert):
    rows["day"] = rows["day"].dt.tz_localize("Asia/Tokyo")
    sales = gpusmooth.grouped(convert(rows), "sales", by="store")
    actual = to_pandas(gpusmooth.lowess(sales, x="day", at=["2024-02-01", "2024-03-01"]))
    assert list(actual) == ["store", "day", "sales"]
    assert actual["day"][1] == pd.Timestamp("2024-03-01", tz="Asia/Tokyo")
    at_scalar = to_pandas(gpusmooth.lowess(sales, x="day", at="2024-03-01"))
    at_scalar = at_scalar.set_index("store")["sales"]
    for key, group in rows.groupby("store"):
        expected = gpusmooth.lowess(group["sales"].to_numpy(), x=group["t"].to_numpy(), at=[31, 60])
        assert_allclose(actual["sales"][actual["store"] == key].astype(float), expected, 0, 1e-9)
        assert_allclose(at_scalar[key], expected[1], 0, 1e-9)


def test_a_table_of_new_rows_gives_each_group_its_targets(rows, convert):
    new_rows = pd.DataFrame(
        {"t": [5, 7, 9, 11, 13], "store": ["k", "new", "a", None, "k"]}, [4, 3, 2, 1, 0]
    )
    fit = gpusmooth.fit(gpusmooth.grouped(convert(rows), "sales", by="store"), x="t")
    actual = pickle.loads(pickle.dumps(fit)).predict(convert(new_rows))
    groups = {
        key: gpusmooth.fit(group["sales"], x=group["t"]) for key, group in rows.groupby("store")
    }
    expected = np.full(5, np.nan)
    expected[::2] = groups["k"].predict(5), groups["a"].predict(9), groups["k"].predict(13)
    assert_allclose(to_numpy(actual), expected, 0, 1e-9)
    assert not isinstance(actual, pd.Series) or actual.index.equals(new_rows.index)


@pytest.mark.parametrize(
    "convert_keys",
    [
        lambda keys: keys.astype("category"),
        lambda keys: keys.map({"a": 2**62, "k": -(2**62), "m": 0, "z": 1}).astype("Int64"),
        lambda keys: keys.map({"a": 127, "k": -128, "m": 0, "z": 1}).astype("Int8"),
        lambda keys: keys.map({"a": 0.5, "k": -1.0, "m": 0.0, "z": 1e9}),
        lambda keys: keys.map({key: datetime.date(2024, 1, 1 + i) for i, key in enumerate("akmz")}),
        lambda keys: pd.to_datetime(keys.map({"a": 1, "k": 2, "m": 3, "z": 4}), unit="s", utc=True),
    ],
)
def test_keys_of_any_dtype_define_the_same_groups(rows, convert, convert_keys):
    expected = gpusmooth.lowess(rows.groupby("store")["sales"], x=rows["t"])
    table = convert(rows.assign(store=convert_keys(rows["store"])))
    sales = gpusmooth.grouped(table, "sales", by="store")
    assert_allclose(to_numpy(gpusmooth.lowess(sales, x="t")), expected, 0, 1e-10)
    gpusmooth.lowess(sales, x="t", frac=gpusmooth.select_frac(sales, x="t"))


def test_unequal_group_sizes_and_empty_tables_are_supported(rng, convert):
    key = rng.permutation(np.r_[np.zeros(900, int), np.arange(900) // 6 + 1])
    rows = pd.DataFrame({"store": key, "t": rng.random(1800), "sales": rng.integers(0, 99, 1800)})
    sales = gpusmooth.grouped(convert(rows), "sales", by="store")
    expected = compute_per_group(
        rows, lambda group: gpusmooth.lowess(group["sales"], x=group["t"], it=0)
    )
    assert_allclose(to_numpy(gpusmooth.lowess(sales, x="t", it=0, at="t")), expected, 0, 1e-8)
    empty = gpusmooth.grouped(convert(rows[:0]), "sales", by="store")
    assert len(gpusmooth.lowess(empty, x="t")) == len(gpusmooth.select_frac(empty)) == 0


def test_groups_with_shared_x_match_a_batch(rng, convert):
    y, x = rng.standard_normal((5, 20)), np.sort(rng.random(20))
    rows = pd.DataFrame({"id": np.tile(range(5), 20), "x": x.repeat(5), "y": y.T.ravel()})
    rows["w"] = rng.random(100)
    expected = gpusmooth.lowess(y, x=x, weights=rows["w"].to_numpy().reshape(20, 5).T).T.ravel()
    for order in (np.arange(100), rng.permutation(100)):
        panel = gpusmooth.grouped(convert(rows.iloc[order]), "y", by="id")
        for at in (None, "x"):
            actual = gpusmooth.lowess(panel, x="x", weights="w", at=at)
            assert_allclose(to_numpy(actual), expected[order], 0, 1e-10)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("column", lambda table: gpusmooth.grouped(table, "sale", by="store")),
        ("by", lambda table: gpusmooth.grouped(table, "sales", by=["store", "shop"])),
        ("by", lambda table: gpusmooth.grouped(table, "sales", by=[])),
        ("by", lambda table: gpusmooth.grouped(table, "sales", by=table["store"])),
        ("table", lambda table: gpusmooth.grouped(table["sales"], "sales", by="store")),
        ("table", lambda table: gpusmooth.grouped({"sales": [1]}, "sales", by="store")),
        ("y", lambda table: gpusmooth.lowess(gpusmooth.grouped(table, "store", by="aisle"))),
        ("y", lambda table: gpusmooth.lowess(gpusmooth.grouped(table, "day", by="aisle"))),
    ],
)
def test_invalid_table_error_names_the_argument(rows, convert, name, call):
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b.*\. [A-Z]"):
        call(convert(rows))


@pytest.mark.parametrize(
    "arguments",
    [{"x": "date"}, {"x": "store"}, {"weights": "day"}, {"at": "date"}, {"frac": [1]}, {"axis": 1}],
)
def test_invalid_argument_error_names_the_argument(rows, convert, arguments):
    with pytest.raises((TypeError, ValueError), match=rf"^{next(iter(arguments))}\b.*\. [A-Z]"):
        sales = gpusmooth.grouped(convert(rows), "sales", by="aisle")
        gpusmooth.lowess(sales, **{"x": "t"} | arguments)


def test_polars_input_needs_no_pandas_and_numpy_input_needs_no_narwhals():
    pytest.importorskip("polars")
    code = """
import sys, gpusmooth
gpusmooth.lowess([1, 2, 3])
assert not {"narwhals", "pandas", "sklearn"} & set(sys.modules)
sys.modules["pandas"] = sys.modules["pyarrow"] = None
import polars as pl
days = ["2024-01-01", "2024-01-02", "2024-01-04"]
table = pl.DataFrame({"k": ["a"] * 3, "day": days, "y": [1, 2, 4]})
actual = gpusmooth.lowess(gpusmooth.grouped(table, "y", by="k"), x="day", frac=1, at=["2024-01-03"])
assert abs(actual["y"][0] - 3) < 1e-9
"""
    subprocess.run([sys.executable, "-c", code], check=True)
