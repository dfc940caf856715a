import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpusmooth

pd = pytest.importorskip("pandas")
DAYS = np.cumsum(np.arange(40) % 3 + 1)
DATES = pd.Timestamp("2024-02-20") + pd.to_timedelta(DAYS, "D")


@pytest.fixture
def frame(rng):
    frame = pd.DataFrame(rng.standard_normal((40, 3)), DATES.rename("day"), ["a", "b", "c"])
    frame.iloc[::6, 1] = np.nan
    return frame


def smooth_unlabeled(frame, **options):
    return gpusmooth.lowess(frame.to_numpy(), x=DAYS, axis=0, **options)


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(DAYS),
        pd.Index(DAYS, dtype="Float64"),
        DATES,
        DATES.tz_localize("UTC").tz_convert("America/New_York"),
        DATES.to_period("D"),
        pd.Index(DATES.date),
        pd.to_timedelta(DAYS, "s"),
    ],
)
def test_index_is_x_and_labels_are_preserved(frame, index):
    expected = pd.DataFrame(smooth_unlabeled(frame), index, frame.columns)
    frame.index = index
    pd.testing.assert_frame_equal(gpusmooth.lowess(frame), expected)
    pd.testing.assert_frame_equal(gpusmooth.lowess(frame.T, axis="columns"), expected.T)
    pd.testing.assert_series_equal(gpusmooth.lowess(frame["b"]), expected["b"])
    pd.testing.assert_frame_equal(gpusmooth.lowess(frame, at=index[1:3]), expected[1:3])


def test_nullable_and_arrow_dtypes_are_preserved(frame):
    pytest.importorskip("pyarrow")
    frame = (frame * 100).round()
    frame["d"] = frame["b"]
    typed = frame.astype({"a": "float32", "b": "Int64", "c": "Float32", "d": "int64[pyarrow]"})
    typed.index = typed.index.astype("timestamp[ns][pyarrow]")
    actual = gpusmooth.lowess(typed)
    assert list(map(str, actual.dtypes)) == ["float32", "Float64", "Float32", "double[pyarrow]"]
    assert actual.isna().to_numpy().tolist() == frame.isna().to_numpy().tolist()
    assert_allclose(actual.to_numpy(float, na_value=np.nan), smooth_unlabeled(frame), 1e-6)
    for column in "bd":
        pd.testing.assert_series_equal(gpusmooth.lowess(typed[column]), actual[column])


def test_durations_and_targets_may_be_strings(frame):
    frame = frame.tz_localize("Asia/Tokyo")
    actual = gpusmooth.lowess(frame, bandwidth="30D", at=["2024-03-01", "2024-03-02"])
    assert_allclose(actual, smooth_unlabeled(frame, bandwidth=30, at=[10, 11]))
    assert actual.index[0] == pd.Timestamp("2024-03-01", tz="Asia/Tokyo")
    assert actual.index.name == "day"
    at_scalar = gpusmooth.lowess(frame, bandwidth=pd.Timedelta(days=30), at=actual.index[0])
    pd.testing.assert_series_equal(at_scalar, actual.iloc[0], check_names=False)


def test_labeled_arguments_are_aligned_or_raise(frame, rng):
    x, weights = pd.Series(rng.random(40), frame.index), frame.fillna(1).abs()
    frac = pd.Series([0.3, 0.6, 0.9], frame.columns)
    expected = gpusmooth.lowess(
        frame.to_numpy(), x=x.to_numpy(), weights=weights.to_numpy(), frac=frac.to_numpy(), axis=0
    )
    assert_allclose(
        gpusmooth.lowess(frame, x=x[::-1], weights=weights.iloc[::-1, ::-1], frac=frac[::-1]),
        expected,
    )
    for name, value in [
        ("x", x.reset_index(drop=True)),
        ("weights", weights[["a", "b"]]),
        ("frac", frac[:2]),
    ]:
        with pytest.raises(ValueError, match=f"^{name}'s labels"):
            gpusmooth.lowess(frame, **{name: value})


def test_error_names_the_string_column_or_index(frame):
    with pytest.raises(TypeError, match="column 'city'"):
        gpusmooth.lowess(frame.assign(city="Oslo"))
    with pytest.raises(TypeError, match="y's index .* pass x"):
        gpusmooth.lowess(frame.T)


def test_every_function_returns_labels(frame):
    fit, poly = gpusmooth.fit(frame), gpusmooth.polyfit(frame, degree=2)
    effect = gpusmooth.event_effect(frame, during=frame["a"] > 1)
    surface = gpusmooth.lowess_nd(frame, x=frame[["a", "c"]][::-1])
    for result in (fit.residuals, fit.leverage, *fit.interval(), poly.fitted, *effect, surface):
        assert result.index.equals(frame.index) and result.columns.equals(frame.columns)
    for result in (fit.df, fit.sigma, poly.rank, poly.mape, gpusmooth.select_frac(frame)):
        assert result.index.equals(frame.columns)
    assert_allclose(surface["a"], frame["a"])
    at_targets = gpusmooth.lowess_nd(frame, x=frame[["a", "c"]], at=frame[["c", "a"]][1:4])
    pd.testing.assert_frame_equal(at_targets, surface[1:4], check_freq=False)
    assert poly.singular_values.shape == (3, 3) and poly.coefficients.index.name == "term"
    assert gpusmooth.smoother_matrix(frame["a"]).columns.equals(frame.index)


@pytest.fixture
def long_table(rng):
    shops = np.repeat(["m", "z", "a", None, "k"], [30, 1, 55, 2, 12])
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, 100), "D")
    table = pd.DataFrame(
        {"shop": shops, "day": days, "y": rng.standard_normal(100), "w": rng.random(100)}
    )
    return table.sample(frac=1, random_state=0)


@pytest.mark.parametrize("key", ["default", "unsorted", "categorical"])
def test_ragged_groups_match_per_group_calls(long_table, key):
    if key == "categorical":
        long_table["shop"] = pd.Categorical(long_table["shop"], ["unused", "z", "m", "k", "a"])
    grouped = long_table.groupby("shop", sort=key != "unsorted", observed=False)["y"]
    frac = gpusmooth.select_frac(grouped, x=long_table["day"])
    actual = gpusmooth.lowess(
        grouped, x=long_table["day"][::-1], weights=long_table["w"], frac=frac[::-1]
    )
    assert actual.index.equals(long_table.index) and actual.name == "y"
    assert actual[long_table["shop"].isna()].isna().all()
    at_targets = gpusmooth.fit(grouped, x=long_table["day"]).predict(["2024-03-01", "2024-04-01"])
    for shop, rows in long_table.groupby("shop", observed=True):
        assert frac[shop] == gpusmooth.select_frac(rows["y"], x=rows["day"])
        expected = gpusmooth.lowess(rows["y"], x=rows["day"], weights=rows["w"], frac=frac[shop])
        assert_allclose(actual[rows.index], expected, 0, 1e-10)
        expected = gpusmooth.lowess(rows["y"], x=rows["day"], at=at_targets.index)
        assert_allclose(at_targets[shop], expected, 0, 1e-10)


def test_one_long_group_does_not_pad_the_other_groups(rng):
    table = pd.DataFrame(
        {"g": np.r_[np.zeros(20_000), np.arange(20_000) // 4 + 1], "y": rng.random(40_000)}
    )

    def smooth_groups():
        return gpusmooth.lowess(table.groupby("g")["y"], neighbors=4, it=0)

    smooth_groups()
    tracemalloc.start()
    actual, peak = smooth_groups(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**8  # a single padded batch would take 800 MB
    assert_allclose(actual[-4:], gpusmooth.lowess(table["y"][-4:], neighbors=4, it=0))
    assert gpusmooth.lowess(table[:0].groupby("g")["y"]).empty


def test_naive_dates_use_the_time_zone_of_x(frame):
    xr = pytest.importorskip("xarray")
    zoned, day = frame.tz_localize("Asia/Tokyo")["a"], pd.Timestamp("2024-03-01")
    expected = smooth_unlabeled(frame, at=[10])[0, 0]
    data_array = xr.DataArray(zoned.to_numpy(), {"day": zoned.index}, "day")
    for actual in (
        gpusmooth.lowess(zoned.to_frame(), at=pd.DataFrame({"a": [day]})),
        gpusmooth.lowess(zoned.to_numpy(), x=zoned.index, at=day),
        gpusmooth.lowess(data_array, at=["2024-03-01"]),
        gpusmooth.lowess(data_array, x=data_array["day"], at=[day]).sel(day="2024-03-01"),
        gpusmooth.lowess(frame["a"].to_period("D"), at=[pd.Period(day, "D")]),
    ):
        assert_allclose(np.ravel(actual), expected)


def test_fit_ignores_later_table_changes_and_can_be_pickled(frame, long_table):
    frame = frame.astype("Float64")
    fit, expected = gpusmooth.fit(frame), gpusmooth.lowess(frame)
    del frame["a"]
    pd.testing.assert_frame_equal(fit.fitted, expected)
    groups = gpusmooth.fit(long_table.groupby("shop")["y"], x=long_table["day"])
    assert type(groups) is gpusmooth.Fit and repr(groups) == "<Fit of 4 series of 55 points>"
    pd.testing.assert_series_equal(pickle.loads(pickle.dumps(groups)).sigma, groups.sigma)


def test_labels_align_matrices_and_predictors(frame):
    x, weights = frame["a"], frame["c"].abs()
    expected = gpusmooth.smoother_matrix(x.to_numpy(), weights=weights.to_numpy())
    assert_allclose(gpusmooth.smoother_matrix(x, weights=weights[::-1]), expected)
    predictors = frame[["a", "c"]]
    expected = gpusmooth.lowess_nd(weights, x=predictors)
    assert_allclose(
        gpusmooth.lowess_nd(weights, x=predictors.set_axis(["p", "p"], axis=1)), expected
    )
    numbered = predictors.set_axis([1, 0], axis=1)
    assert_allclose(gpusmooth.lowess_nd(weights, x=numbered, at=numbered[[0, 1]]), expected)


def test_as_index_and_grouper_options_match_simple_keys(long_table):
    expected = gpusmooth.lowess(long_table.groupby("shop")["y"], x=long_table["w"])
    assert_allclose(
        gpusmooth.lowess(long_table.groupby("shop", as_index=False)["y"], x=long_table["w"]),
        expected,
    )
    monthly = long_table.groupby(pd.Grouper(key="day", freq="MS"))["y"]
    expected = gpusmooth.lowess(
        long_table.groupby(long_table["day"].dt.month)["y"], x=long_table["w"]
    )
    assert_allclose(gpusmooth.lowess(monthly, x=long_table["w"])[long_table.index], expected)
    assert_allclose(gpusmooth.lowess(monthly, x=long_table["w"].to_numpy()), expected)
    by_shop = long_table.dropna().groupby(pd.Grouper(key="shop", sort=True))["y"]
    with pytest.raises(ValueError, match="^x cannot be matched"):
        gpusmooth.lowess(by_shop, x=long_table.dropna()["w"].to_numpy())


def test_result_at_x_has_the_index_of_the_table(long_table):
    long_table["y"] = long_table["y"].mask(long_table["w"] < 0.2)
    y, days = long_table["y"].to_numpy(), long_table["day"].to_numpy()
    expected = pd.Series(gpusmooth.lowess(y, x=days, at=days), long_table.index, name="y")
    assert_series_equal = pd.testing.assert_series_equal
    assert_series_equal(
        gpusmooth.lowess(long_table["y"], x=long_table["day"], at=long_table["day"]), expected
    )
    assert_series_equal(gpusmooth.lowess(long_table["y"], x=days, at=days), expected)
    assert_series_equal(
        gpusmooth.fit(long_table["y"], x=long_table["day"]).predict(long_table["day"][::-3]),
        expected[::-3],
    )
    actual = gpusmooth.lowess(long_table[["day", "y"]], x="day", at="day")
    pd.testing.assert_frame_equal(actual, long_table[["day"]].assign(y=expected))
    for at in (days[:3], pd.Series(days[:3])):
        assert gpusmooth.lowess(long_table["y"], x=long_table["day"], at=at).index.name == "day"
    observed, x = long_table.dropna(subset="y"), long_table["day"]
    assert_series_equal(gpusmooth.lowess(observed["y"], x=x, at=x), expected)
    assert_series_equal(gpusmooth.lowess(observed.set_index("day")["y"], at=x), expected)

    groups = long_table.groupby("shop")["y"]
    expected = pd.concat(
        gpusmooth.lowess(group["y"], x=group["day"], at=group["day"])
        for _, group in long_table.groupby("shop")
    )
    for at in (long_table["day"], long_table["day"].sort_values(), days):
        assert_series_equal(
            gpusmooth.lowess(groups, x=long_table["day"], at=at), expected.reindex(long_table.index)
        )


def test_an_explicit_last_axis_is_the_columns(frame):
    transposed = pd.DataFrame(frame.to_numpy().T, columns=DAYS)
    assert_allclose(gpusmooth.lowess(transposed, axis=-1).T, smooth_unlabeled(frame))
    assert_allclose(gpusmooth.lowess(frame, axis=-2), smooth_unlabeled(frame))


@pytest.mark.parametrize("names", [["shop", "day"], ["day", "shop"], [None, None]])
def test_the_level_that_is_not_grouped_is_x(long_table, names):
    long_table = long_table.dropna()
    expected = gpusmooth.lowess(long_table.groupby("shop")["y"], x=long_table["day"]).to_numpy()
    y = long_table.set_index(names if names[0] else ["shop", "day"])["y"].rename_axis(names)
    groups = y.groupby("shop") if names[0] else y.groupby(level=0)
    actual = gpusmooth.lowess(groups)
    assert actual.index.equals(y.index)
    assert_allclose(actual, expected)
    assert gpusmooth.lowess(groups, at=["2024-05-01"]).shape == (1, 4)
    with pytest.raises(TypeError, match="^y's index has the levels"):
        gpusmooth.lowess(y)
    with pytest.raises(ValueError, match="^y's index has several levels"):
        gpusmooth.lowess(y.groupby(np.arange(len(y)) % 2))


@pytest.mark.parametrize("has_repeated_index", [False, True])
@pytest.mark.parametrize("options", [{}, {"sort": False}, {"dropna": False}, {"as_index": False}])
@pytest.mark.parametrize(
    "make_keys",
    [
        lambda: pd.Grouper(key="day", freq="MS"),
        lambda: [pd.Grouper(key="day", freq="MS")],
        lambda: ["shop", pd.Grouper(key="day", freq="MS")],
        lambda: [pd.Grouper(key="day", freq="MS"), "kind"],
        lambda: pd.Grouper(key="shop"),
        lambda: ["kind", "shop"],
        lambda: "kind",
    ],
)
def test_group_results_align_with_their_rows(long_table, make_keys, options, has_repeated_index):
    long_table = long_table[long_table["day"].dt.month != 4].copy()  # an empty bin
    long_table["kind"] = pd.Categorical(
        long_table["shop"].str.upper(), ["none", "Z", "M", "K", "A"]
    )
    long_table["month"] = long_table["day"].dt.to_period("M")
    long_table.index = long_table.index // (1 + has_repeated_index)
    groups = long_table.groupby(make_keys(), observed=False, **options)["y"]
    names = [getattr(key, "key", key).replace("day", "month") for key in np.ravel(make_keys())]
    has_keys = long_table[names].notna().all(axis=1).to_numpy()
    labels = long_table[names].astype(str).sum(axis=1).to_numpy()
    y, x = long_table["y"].to_numpy(), long_table["w"].to_numpy()
    frac = gpusmooth.select_frac(groups, x=long_table["w"], candidates=[0.4, 1], it=0)
    actual = gpusmooth.lowess(groups, x=long_table["w"], frac=frac)
    assert actual.index.equals(long_table.index)
    for label in set(labels[has_keys]):
        rows = labels == label
        expected_frac = gpusmooth.select_frac(y[rows], x=x[rows], candidates=[0.4, 1], it=0)
        assert_allclose(
            actual[rows], gpusmooth.lowess(y[rows], x=x[rows], frac=expected_frac), 0, 1e-9
        )
        if "month" not in names:
            key = long_table[names][rows].iloc[0]
            assert frac[tuple(key) if len(key) > 1 else key.iloc[0]] == expected_frac


def test_only_applicable_attributes_are_preserved(frame):
    frame.attrs = {"units": "K", "valid_range": [200, 330], "source": "buoy"}
    fit = gpusmooth.fit(frame)
    assert fit.residuals.attrs == {"units": "K", "source": "buoy"}
    assert fit.leverage.attrs == {"source": "buoy"} and len(frame.attrs) == 3
