"""One result of every kind and container. It uses only the API of 0.2.0, which runs it too."""

import datetime
import functools
import importlib

import numpy as np

import gpusmooth

rng = np.random.default_rng(0)
POINT_COUNT = 36
X = np.arange(float(POINT_COUNT))
Y = np.sin(X / 6) + 2 + rng.normal(0, 0.2, (2, POINT_COUNT))
Y[0, 20] += 3
COUNTS, EXPOSURES = rng.poisson(20, Y.shape), rng.integers(1, 4, POINT_COUNT) + 0.0
PROPORTIONS, PREDICTORS = rng.binomial(10, 0.4, Y.shape) / 10, rng.random((POINT_COUNT, 2))
DURING, SHUFFLED_ROWS = np.isin(X, [10, 11]), rng.permutation(Y.size)
DATES = np.datetime64("2024-01-01", "s") + np.arange(POINT_COUNT) * np.timedelta64(1, "D")
TARGETS, DATE_TARGETS, POINT_TARGETS = [3.5, 17.0], ["2024-01-05", "2024-01-20"], PREDICTORS[:2]
LONG_TABLE = {
    name: column.ravel()[SHUFFLED_ROWS]
    for name, column in {
        "key": np.repeat([7, 3], POINT_COUNT),
        "date": np.tile(DATES, 2).astype("M8[us]"),
        "y": Y,
        "u": np.tile(PREDICTORS[:, 0], 2),
        "v": np.tile(PREDICTORS[:, 1], 2),
    }.items()
}
WIDE_TABLE = {"a": Y[0], "date": DATES.astype("M8[us]"), "b": Y[1]}


def make_numpy_cases(np):
    gappy_x, masked = np.delete(np.arange(POINT_COUNT + 1), 5), np.ma.masked_array(Y, Y > 4)
    options = {"noise": "independent", "frac": 0.5}
    dates = {"x": DATES, "bandwidth": "9D", "period": "36D", "max_gap": "5D", "it": 2}
    return {
        "default": (gpusmooth.fit(Y), TARGETS),
        "plain": (gpusmooth.fit(Y.T.astype("f4"), axis=0, it=0, degree=2, **options), TARGETS),
        "robust": (gpusmooth.fit(Y, x=X, weights=EXPOSURES, it=2, **options), TARGETS),
        "masked": (gpusmooth.fit(masked, **options), TARGETS),
        "dates": (gpusmooth.fit(Y, noise="independent", **dates), DATE_TARGETS),
        "durations": (gpusmooth.fit(Y, x=DATES - DATES[0], **options), ["3D"]),
        "left": (gpusmooth.fit(Y, side="left", neighbors=12, it=0, noise="independent"), TARGETS),
        "poisson": (gpusmooth.fit(COUNTS, family="poisson", weights=EXPOSURES), TARGETS),
        "binomial": (gpusmooth.fit(PROPORTIONS, family="binomial", weights=X * 0 + 10), TARGETS),
        "quantile": (gpusmooth.fit(Y, quantile=0.7), TARGETS),
        "surface": (gpusmooth.fit_nd(Y, x=PREDICTORS, it=1, **options), POINT_TARGETS),
        "polyfit": (gpusmooth.polyfit(Y, x=DATES, degree=3), DATE_TARGETS),
        "stl": (gpusmooth.stl(Y, period=(6, 4), x=gappy_x), None),
        "event": (gpusmooth.event_effect(Y, during=DURING, it=2), None),
        "season": (gpusmooth.event_effect(Y, during=DURING, it=2, season=4, x=gappy_x), None),
    }


def make_pandas_cases(pd):
    index = pd.DatetimeIndex(DATES, name="date").tz_localize("Europe/Paris")
    frame, table = pd.DataFrame(Y.T, index, ["a", "b"]), pd.DataFrame(LONG_TABLE)
    groups, grouped = table.groupby("key")["y"], gpusmooth.grouped(table, "y", by="key")
    return {
        "time_zone": (gpusmooth.fit(frame["a"]), DATE_TARGETS),
        "x_column": (gpusmooth.fit(pd.DataFrame(WIDE_TABLE), x="date"), "date"),
        "polyfit": (gpusmooth.polyfit(frame.T, axis=1, degree=2), DATE_TARGETS),
        "groupby": (gpusmooth.fit(groups, x=table["date"]), DATE_TARGETS),
        "grouped": (gpusmooth.fit(grouped, x="date"), table.head(5)),
        "surface": (gpusmooth.fit_nd(grouped, x=["u", "v"]), table[["v", "key", "u"]].head(5)),
        "stl": (gpusmooth.stl(groups, x=table["date"], period=4), None),
        "event": (gpusmooth.event_effect(frame, during=DURING, it=2), None),
    }


def make_table_cases(make_table):
    wide, grouped = make_table(WIDE_TABLE), gpusmooth.grouped(make_table(LONG_TABLE), "y", by="key")
    return {
        "column": (gpusmooth.fit(wide["a"], x=wide["date"]), DATE_TARGETS),
        "x_column": (gpusmooth.fit(wide, x="date"), DATE_TARGETS),
        "grouped": (gpusmooth.fit(grouped, x="date"), DATE_TARGETS),
    }


def make_xarray_cases(xr):
    coords = {"site": ["a", "b"], "time": DATES}
    array = xr.DataArray(Y, coords, name="y", attrs={"units": "K"})
    dataset = xr.Dataset({"y": array, "z": 2 * array[0].drop_vars("site"), "id": ("site", [1, 2])})
    return {
        "array": (gpusmooth.fit(array), DATE_TARGETS),
        "dataset": (gpusmooth.fit(dataset), DATE_TARGETS),
        "stl": (gpusmooth.stl(dataset, period=4), None),
    }


def make_quantity_cases(units):
    y, x, counts, exposures = Y * units.K, X * units.km, COUNTS * units.g, EXPOSURES * units.s
    return {
        "quantity": (gpusmooth.fit(y, x=x), [3500.0] * units.m),
        "rate": (gpusmooth.fit(counts, weights=exposures, family="poisson"), TARGETS),
        "surface": (gpusmooth.fit_nd(y, x=PREDICTORS * units.km), 1000 * POINT_TARGETS * units.m),
    }


def make_astropy_cases(units):
    from astropy.time import Time
    from astropy.utils.masked import Masked

    times = Time(DATES, scale="tai")
    return {
        **make_quantity_cases(units),
        "masked": (gpusmooth.fit(Masked(Y, Y > 4), x=times), times[:2].tt),
        "masked_quantity": (gpusmooth.fit(Masked(Y * units.K, Y > 4)), TARGETS),
    }


def make_cftime_cases(cftime):
    dates = [cftime.Datetime360Day(2024, 2, 1) + datetime.timedelta(day) for day in X]
    return {"calendar": (gpusmooth.fit(Y, x=dates), ["2024-02-30"])}


def make_tensor_cases(y):
    return {
        "fit": (gpusmooth.fit(y), TARGETS),
        "polyfit": (gpusmooth.polyfit(y), TARGETS),
        "stl": (gpusmooth.stl(y, period=4), None),
        "season": (gpusmooth.event_effect(y, during=DURING, it=2, season=4), None),
    }


CASE_FACTORIES = {
    "numpy": make_numpy_cases,
    "pandas": make_pandas_cases,
    "polars": lambda polars: make_table_cases(polars.DataFrame),
    "pyarrow": lambda pyarrow: make_table_cases(pyarrow.table),
    "xarray": make_xarray_cases,
    "astropy.units": make_astropy_cases,
    "pint": lambda pint: make_quantity_cases(pint.get_application_registry()),
    "cftime": make_cftime_cases,
    "torch": lambda torch: make_tensor_cases(torch.tensor(Y)),
}


@functools.cache
def make_cases(library):
    """Return a dict from the name of each case of `library` to its result and its targets."""
    return CASE_FACTORIES[library](importlib.import_module(library))


def compute_outputs(result, at):
    """Return the outputs of `result` by name. Those in `STORED_OUTPUTS` need no computation."""
    if isinstance(result, gpusmooth.Decomposition):
        seasons = result.seasonal if isinstance(result.seasonal, tuple) else [result.seasonal]
        return {**result._asdict(), "seasonal": seasons[-1], "period": result.period}
    if isinstance(result, gpusmooth.EventEffect):
        return {**result._asdict(), "total": result.total, "upper": result.interval()[1]}
    names = ["mape", "coefficients", "rank"]
    outputs = {"fitted": result.fitted, "predict": result.predict(at)}
    if isinstance(result, gpusmooth.Fit):
        names = ["residuals", "robust_weights", "iterations", "df"]
        outputs |= {"stderr": result.stderr(at), "upper": result.interval(at)[1]}
    return outputs | {name: getattr(result, name) for name in names}


STORED_OUTPUTS = {
    *("fitted", "iterations", "mape", "coefficients"),
    *("trend", "seasonal", "resid", "weights", "period", "baseline", "ratio", "difference"),
}


def to_floats(value):
    """Return the numbers in a labeled `value` as a flat NumPy array."""
    if hasattr(value, "data_vars"):
        return np.concatenate([to_floats(variable) for variable in value.data_vars.values()])
    if hasattr(value, "columns"):
        labels = getattr(value, "column_names", value.columns)
        return np.concatenate([to_floats(value[label]) for label in labels if label != "date"])
    value = value.get() if type(value).__module__ == "cupy" else value
    value = value.magnitude if type(value).__module__.startswith("pint") else value
    return np.asarray(getattr(value, "unmasked", value), float).ravel()


def describe_labels(value):
    """Return the type of `value` and its labels, unit and dtype, as text."""
    names = "shape dtype index columns column_names schema coords name attrs unit units mask"
    if hasattr(value, "column_names"):  # Arrow's `columns` holds the values
        names = names.replace("columns ", "")
    labels = [getattr(value, name, None) for name in names.split()]
    if "date" in getattr(value, "column_names", getattr(value, "columns", ())):
        labels.append(np.asarray(value["date"]))
    return [type(value).__name__, *(str(label) for label in labels if not callable(label))]


def make_estimators():
    """Return fitted scikit-learn estimators by name, each with the X to apply it to."""
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer, StandardScaler

    from gpusmooth.sklearn import LowessRegressor, LowessSmoother

    x = X[:, None]
    return {
        "curve": (make_pipeline(StandardScaler(), LowessRegressor(frac=0.4)).fit(x, Y.T), x + 0.5),
        "surface": (LowessRegressor(it=1).fit(PREDICTORS, Y[0]), POINT_TARGETS),
        "smoother": (LowessSmoother(frac=0.3, it=1).fit(Y), Y),
        "function": (FunctionTransformer(gpusmooth.lowess, kw_args={"it": 1}).fit(Y), Y),
    }


def apply_estimator(estimator, X):
    return estimator.predict(X) if hasattr(estimator, "predict") else estimator.transform(X)
