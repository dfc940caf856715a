"""Seeded random test cases that cover every option, and their comparison with the reference."""

import numpy as np

from support import reference

KERNELS = ["tricube", "epanechnikov", "biweight", "gaussian"]


def draw_two_clusters(rng, point_count):
    return rng.random(point_count) + 1e6 * (rng.random(point_count) < 0.5)


X_KINDS = {
    "grid": lambda rng, point_count: np.arange(point_count, dtype=float),
    "uniform": lambda rng, point_count: rng.random(point_count),
    "clustered": lambda rng, point_count: (
        rng.integers(0, 5, point_count) + 1e-3 * rng.standard_normal(point_count)
    ),
    "far clusters": draw_two_clusters,
    "log-normal": lambda rng, point_count: rng.lognormal(0, 2.5, point_count),
    "cauchy": lambda rng, point_count: rng.standard_cauchy(point_count),
    "tied": lambda rng, point_count: 1.0 * rng.integers(0, max(2, point_count // 8), point_count),
    "heavily tied": lambda rng, point_count: rng.integers(0, 3, point_count).astype(float),
    "epoch": lambda rng, point_count: 1.7e9 + np.cumsum(rng.exponential(0.1, point_count)),
}


def draw_noisy_sine(rng, x):
    """Return a noisy sine of the ranks of `x`, which has shape (..., N)."""
    ranks = np.argsort(np.argsort(x, axis=-1), axis=-1) / max(x.shape[-1], 1)
    return np.sin(6 * ranks) + 0.3 * rng.standard_normal(x.shape)


def make_batch(series_count, point_count, layout="shared"):
    """Return (y, x) for noisy sine waves with 2% outliers. y has shape (series, points).

    `layout` is "shared" or "per-series" for x, or the fraction of missing values with shared x.
    """
    rng = np.random.default_rng(0)
    x = np.linspace(0, 1, point_count)
    if layout == "per-series":
        x = np.sort(rng.random((series_count, point_count)), axis=1)
    y = np.sin(6 * x + rng.uniform(0, 6, (series_count, 1)))
    y += 0.3 * rng.standard_normal(y.shape) + 5 * (rng.random(y.shape) < 0.02)
    if not isinstance(layout, str):
        y[rng.random(y.shape) < layout] = np.nan
    return y, x


def draw_case(seed, sizes=(1, 2, 3, 7, 20, 45, 130, 260)):
    """Return (y, options) for `lowess`. y has shape (3, N), with N drawn from `sizes`."""
    rng = np.random.default_rng(seed)

    def draw_bool(probability):
        return rng.random() < probability

    point_count, draw_x = int(rng.choice(sizes)), X_KINDS[rng.choice(list(X_KINDS))]
    has_per_series_x = draw_bool(0.5)
    x = draw_x(rng, point_count)
    if has_per_series_x:
        x = np.stack([x, draw_x(rng, point_count), draw_x(rng, point_count)])
    y = draw_noisy_sine(rng, np.broadcast_to(x, (3, point_count)))
    if draw_bool(0.3):
        y[:, rng.integers(point_count)] = rng.choice([50, -9999, 1e12])
    y *= 10.0 ** rng.choice([0, 0, -150, -8, 9, 138])
    x = x * 2.0 ** rng.choice([0, 0, -498, -30, 40, 460])
    options = {"it": int(rng.choice([0, 1, 3])), "degree": int(rng.integers(3))}
    options["kernel"] = str(rng.choice(KERNELS, p=[0.55, 0.15, 0.15, 0.15]))
    span_shape = 3 if draw_bool(0.3) else None
    if draw_bool(0.6):
        options["frac"] = rng.uniform(0.1, 1, span_shape)
    elif draw_bool(0.5):
        options["neighbors"] = rng.integers(1, point_count + 3, span_shape)
    else:
        options["bandwidth"] = (np.ptp(x) or 1.0) * rng.uniform(0.02, 0.7, span_shape)
    if draw_bool(0.3):
        options["weights"] = rng.lognormal(0, 1, y.shape if draw_bool(0.5) else point_count)
        options["weights"][..., rng.random(point_count) < 0.15] = rng.choice([0, np.nan])
    if draw_bool(0.35):
        target_count = int(rng.choice([1, 5, 40]))
        target_shape = (3, target_count) if draw_bool(0.5) else target_count
        at = x.min() + np.ptp(x) * rng.uniform(-0.1, 1.1, target_shape)
        at[..., 0] = rng.choice([np.nan, x.flat[0], at.flat[0]])
        options["at"] = at
    if draw_bool(0.4):
        y[rng.random(y.shape) < rng.choice([0.05, 0.6])] = rng.choice([np.nan, np.inf])
    if draw_bool(0.15):
        x[rng.random(x.shape) < 0.1] = np.nan
    return y, options | {"x": x}


def draw_window_case(seed):
    """Return a random case that also uses `period`, `side`, `max_gap` or a `frac` above 1."""
    (y, options), rng = draw_case(seed), np.random.default_rng([seed, 1])
    x = options["x"][np.isfinite(options["x"])]
    extent, kind = (np.ptp(x) if x.size else 0.0) or 1.0, rng.integers(3)
    if kind == 0:
        # Use a power of two, and round x and `at` to multiples of `step`, so `% period` is exact.
        options["period"] = 2.0 ** np.round(np.log2(extent * rng.uniform(0.2, 1.5)))
        for name in {"x", "at"} & set(options):
            step = options["period"] * 2.0**-45
            options[name] = np.round(options[name] / step) * step
    elif kind == 1:
        options |= {"side": "left", "it": 0}
        if "frac" in options:
            options["neighbors"] = np.ceil(options.pop("frac") * y.shape[-1]).astype(int)[()]
    if "frac" in options and (kind == 2 or rng.random() < 0.2):
        options["frac"] = options["frac"] * rng.choice([2, 3, 50])
    if rng.random() < 0.5:
        options["max_gap"] = extent * rng.uniform(0, 0.3) ** 2
    return y, options


def select_series_options(options, row_index):
    """Return the `options` that apply to series `row_index` of a 2-D batch."""
    per_series_ndim = dict.fromkeys(("frac", "neighbors", "bandwidth"), 1)
    return {
        name: value[row_index] if np.ndim(value) == per_series_ndim.get(name, 2) else value
        for name, value in options.items()
    }


def compute_max_error(actual, y, **options):
    """Return the maximum error of `actual`, relative to the scale of y plus |expected|.

    `y` has shape (B, N). Assert that `actual` is NaN exactly where the reference is.
    """
    max_error = 0.0
    for row_index, row in enumerate(y):
        details, row_options = {}, select_series_options(options, row_index)
        expected = reference.smooth(row, details=details, **row_options)
        if details["margin"] < 1.01:  # at the rank threshold, rounding decides the degree
            continue
        actual_row, finite_mask = actual[row_index], ~np.isnan(expected)
        assert np.array_equal(np.isnan(actual_row), ~finite_mask), (row_index, actual_row, expected)
        scale = reference.compute_y_scale(row) + abs(expected[finite_mask]) + np.finfo(float).tiny
        errors = abs(actual_row - expected)[finite_mask] / scale
        max_error = max(max_error, np.max(errors, initial=0))
    return max_error
