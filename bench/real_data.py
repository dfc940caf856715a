"""Score the defaults on held-out points and blocks of real series, and plot the fits."""

import numpy as np
from sklearn import datasets as sklearn_datasets
from statsmodels import datasets

import gpusmooth
from gpusmooth._stats.span_selection.criteria import make_default_candidates

from .measure import ROOT, format_table

PLOT_PATH = ROOT / "build" / "real_data.png"
SPLIT_COUNT = 40  # random splits of each series, for each kind of hold-out
HELD_OUT_FRACTION, BLOCK_COUNT = 0.1, 2


def load_series():
    """Return {name: (x, y)}, sorted by x and without missing values."""

    def load_table(name):
        return getattr(datasets, name).load_pandas().data

    co2, macro, fertility = map(load_table, ("co2", "macrodata", "fertility"))
    series = {
        "Mauna Loa CO₂": (co2.index.year + co2.index.day_of_year / 365.25, co2.co2),
        "El Niño": (
            1950 + np.arange(732) / 12,
            load_table("elnino").iloc[:, 1:].to_numpy().ravel(),
        ),
    }
    for column in ("realgdp", "realinv", "unemp", "infl", "tbilrate"):
        series[f"US {column}"] = macro.year + macro.quarter / 4, macro[column]
    germany = load_table("interest_inflation")
    series["German inflation"] = germany.year + germany.quarter / 4, germany.Dp
    for country in ("China", "Sweden", "Afghanistan"):
        row = fertility.set_index("Country Name").loc[country, "1960":]
        series[f"fertility, {country}"] = row.index.astype(int), row
    for name, x_column, y_column in [
        ("sunspots", "YEAR", "SUNACTIVITY"),
        ("nile", "year", "volume"),
        ("engel", "income", "foodexp"),
        ("cancer", "population", "cancer"),
        ("ccard", "INCOME", "AVGEXP"),
        ("heart", "age", "survival"),
        ("anes96", "age", "TVnews"),
        ("star98", "LOWINC", "PERHISP"),
        ("fair", "yrs_married", "affairs"),
    ]:
        frame = load_table(name)
        series[f"{name}: {y_column}"] = frame[x_column], frame[y_column]
    for name, x_column, y_column in [
        ("diabetes", "bmi", "target"),
        ("wine", "alcohol", "proline"),
        ("breast_cancer", "mean radius", "area error"),
        ("iris", "sepal length (cm)", "petal length (cm)"),
    ]:
        frame = getattr(sklearn_datasets, f"load_{name}")(as_frame=True).frame
        series[f"{name}: {y_column}"] = frame[x_column], frame[y_column]
    return {name: sort_observed(*pair) for name, pair in series.items()}


def sort_observed(x, y):
    x, y = np.asarray(x, float), np.asarray(y, float)
    order = np.argsort(x, kind="stable")
    order = order[np.isfinite(y[order])]
    return x[order], y[order]


def draw_holdout_mask(rng, point_count, in_blocks):
    """Return (SPLIT_COUNT, point_count) booleans. The first and last point are never held out."""
    index = np.arange(point_count)
    if in_blocks:
        length = round(HELD_OUT_FRACTION * point_count / BLOCK_COUNT)
        starts = rng.integers(1, point_count - length, (SPLIT_COUNT, BLOCK_COUNT, 1))
        return ((index >= starts) & (index < starts + length)).any(axis=1)
    mask = rng.random((SPLIT_COUNT, point_count)) < HELD_OUT_FRACTION
    return mask & (index > 0) & (index < point_count - 1)


def interpolate_linearly(x, y):
    """Return the line through the mean of the observed y at each distinct x."""
    observed = np.isfinite(y)
    unique_x, inverse = np.unique(x[observed], return_inverse=True)
    return np.interp(x, unique_x, np.bincount(inverse, y[observed]) / np.bincount(inverse))


def score_holdout(x, y, mask):
    """Return four RMS errors divided by the standard deviation of `y`, then two coverages."""
    training, expected = np.where(mask, np.nan, y), np.broadcast_to(y, mask.shape)[mask]

    def compute_error(predicted):
        return np.sqrt(np.mean((predicted[mask] - expected) ** 2)) / y.std()

    def compute_coverage(fit):
        lower, upper = fit.interval(x, kind="prediction")
        return np.mean((lower[mask] <= expected) & (expected <= upper[mask]))

    spans = None, gpusmooth.select_frac(training, x=x)
    fits = [gpusmooth.fit(training, x=x, frac=frac) for frac in spans]
    fixed_span_fits = [
        gpusmooth.lowess(training, x=x, frac=frac, at=x) for frac in make_default_candidates(len(x))
    ]
    return [
        *(compute_error(fit.predict(x)) for fit in fits),
        min(map(compute_error, fixed_span_fits)),
        compute_error(np.array([interpolate_linearly(x, row) for row in training])),
        *map(compute_coverage, fits),
    ]


def generate_rows(rng, series, in_blocks):
    def format_scores(scores):
        return [
            *(f"{score:.3f}" for score in scores[:4]),
            *(f"{score:.1%}" for score in scores[4:]),
        ]

    all_scores = []
    for name, (x, y) in series.items():
        all_scores.append(score_holdout(x, y, draw_holdout_mask(rng, len(x), in_blocks)))
        yield [name, f"{len(x):,}", *format_scores(all_scores[-1])]
    yield ["**median**", "", *format_scores(np.median(all_scores, axis=0))]


def plot_fits(rng, series):
    """Save one panel for each series, with two held-out blocks drawn in red."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(20, 16), layout="constrained")
    panels = figure.subplots(-(-len(series) // 4), 4).ravel()
    for panel, (name, (x, y)) in zip(panels, series.items(), strict=False):
        mask = draw_holdout_mask(rng, len(x), in_blocks=True)[0]
        training, at = np.where(mask, np.nan, y), np.linspace(x[0], x[-1], 1000)
        panel.scatter(x, y, 5, np.where(mask, "C3", "0.6"))
        spans = {"default": None, "select_frac": gpusmooth.select_frac(training, x=x)}
        for label, frac in spans.items():
            fit = gpusmooth.fit(training, x=x, frac=frac)
            (line,) = panel.plot(at, fit.predict(at), label=label, linewidth=1)
            panel.fill_between(at, *fit.interval(at), color=line.get_color(), alpha=0.2, lw=0)
        panel.set_title(name)
    panels[0].legend()
    PLOT_PATH.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT_PATH)


def generate_tables():
    rng, series = np.random.default_rng(0), load_series()
    header = ["series", "points", "default", "`select_frac`", "best fixed span", "linear"]
    header += ["coverage, default", "coverage, `select_frac`"]
    yield "held-out points", format_table(header, generate_rows(rng, series, in_blocks=False))
    yield "held-out blocks", format_table(header, generate_rows(rng, series, in_blocks=True))
    plot_fits(rng, series)
    yield None, f"The plots are in {PLOT_PATH}."
