"""The analytic gradients on every engine, compared with autograd and finite differences."""

import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import cases, reference

import gpusmooth
from gpusmooth._api.call import ParsedCall, resolve_span
from gpusmooth._execution.eager import run_eager
from gpusmooth._execution.frameworks.dlpack import open_views
from gpusmooth._execution.statistic import bind_statistic, format_cotangent_name
from gpusmooth._inputs.options import ExecutionOptions, ModelOptions
from gpusmooth._lib.arrays import to_host
from gpusmooth._stats import smoother

torch = pytest.importorskip("torch")
torch_support = pytest.importorskip("gpusmooth._execution.frameworks.torch")


def smooth_densely(y, x, at, neighbors, it, degree, kernel, prior):
    """Smooth one series without missing values by the textbook formulas."""
    y, x, prior = y[prior > 0], x[prior > 0], prior[prior > 0]

    def fit(targets, w):
        offsets = x - targets[:, None]
        u = offsets / offsets.abs().sort().values[:, neighbors - 1 : neighbors]
        if kernel == "gaussian":
            kernel_weights = torch.exp(-u * u / 2)
        else:
            inner_power, outer_power = reference.KERNEL_POWERS[kernel]
            kernel_weights = (1 - u.abs().clamp(max=1) ** inner_power) ** outer_power
        design = u[..., None] ** torch.arange(degree + 1)
        weighted = design.mT * (kernel_weights * w)[:, None, :]
        return torch.linalg.solve(weighted @ design, weighted @ y)[:, 0]

    w = prior
    for _ in range(it):
        magnitude = (y - fit(x, w)).abs()
        w = prior * (1 - (magnitude / (6 * magnitude.quantile(0.5))).clamp(max=1) ** 2) ** 2
    return fit(at, w)


def compute_gradient(function, y, cotangents=None):
    """Return the gradient of the finite results of `function`, weighted by `cotangents`."""
    y = torch.tensor(y, requires_grad=True)
    result = function(y)
    if cotangents is None:
        cotangents = np.random.default_rng(1).normal(size=result.shape)
    cotangents = torch.as_tensor(cotangents, dtype=result.dtype) * result.isfinite()
    return torch.autograd.grad(result, y, cotangents)[0].numpy()


def assert_close(actual, expected, tolerance):
    """Assert that each series' error is at most `tolerance` times its largest entry."""
    magnitude = abs(expected).max(axis=-1, keepdims=True) + 1e-3
    assert np.isfinite(actual).all() and (abs(actual - expected) / magnitude).max() <= tolerance


def make_noisy_sine(rng, shape, missing_fraction=0.1):
    y = np.sin(np.arange(shape[-1]) * 9 / shape[-1]) + 0.2 * rng.standard_normal(shape)
    y += 4 * (rng.random(shape) < 0.03)
    return np.where(rng.random(shape) < missing_fraction, np.nan, y)


@pytest.mark.parametrize(
    "options",
    [
        {"period": 31},
        {"side": "left", "frac": None, "neighbors": 16},
        {"frac": 2.5},
        {"max_gap": 1.5, "at": np.arange(0, 45, 0.7)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_window_options_match_finite_differences(rng, options):
    smooth, y = partial(gpusmooth.lowess, **{"frac": 0.4} | options), make_noisy_sine(rng, (2, 45))
    cotangents, step = rng.normal(size=smooth(y).shape), 1e-7 * rng.normal(size=y.shape)
    expected = np.nansum(cotangents * (smooth(y + step) - smooth(y - step))) / 2
    assert_allclose(np.sum(compute_gradient(smooth, y, cotangents) * step), expected, rtol=1e-5)


@pytest.mark.parametrize("derivative", [None, 0, 1])
def test_interpolated_gaps_match_finite_differences(rng, derivative):
    y, at = make_noisy_sine(rng, (2, 150)), np.arange(-3, 153, 0.7)
    y[0, 30:60] = y[1, 90:97] = np.nan

    def smooth(y):
        if derivative is None:
            return gpusmooth.lowess(y, neighbors=12, at=at)
        return gpusmooth.fit(y, neighbors=12).predict(at, derivative)

    cotangents, step = rng.normal(size=(2, len(at))), 1e-7 * rng.normal(size=y.shape)
    expected = np.nansum(cotangents * (smooth(y + step) - smooth(y - step))) / 2
    assert_allclose(np.sum(compute_gradient(smooth, y, cotangents) * step), expected, rtol=1e-5)


@pytest.mark.parametrize("neighbors", [25, 230])  # direct sums, and running sums
@pytest.mark.parametrize(
    ("kernel", "degree"),
    [("tricube", 0), ("tricube", 1), ("tricube", 2), ("epanechnikov", 1), ("biweight", 2)]
    + [("gaussian", 1)],
)
def test_gradient_matches_the_dense_formula(rng, engine, kernel, degree, neighbors):
    y, x = make_noisy_sine(rng, (2, 500)), rng.random((2, 500))
    prior = rng.lognormal(0, 0.5, 500) * (rng.random(500) > 0.05)
    options = {"x": x, "neighbors": neighbors, "it": 2, "degree": degree, "kernel": kernel}
    for at in (None, rng.uniform(0, 1, 700)):
        cotangents = rng.standard_normal((2, 500 if at is None else 700))
        smooth = partial(gpusmooth.lowess, weights=prior, at=at, engine="compiled", **options)
        actual = compute_gradient(smooth, y, cotangents)
        if engine == "matrix":
            actual = compute_lowess_vjp(y, cotangents, "matrix", weights=prior, at=at, **options)
        for row, is_observed in enumerate(~np.isnan(y)):
            observed_x = torch.tensor(x[row, is_observed])
            weights = torch.tensor(prior[is_observed])
            formula = partial(
                smooth_densely, x=observed_x, at=observed_x if at is None else torch.tensor(at),
                neighbors=neighbors, it=2, degree=degree, kernel=kernel, prior=weights,
            )  # fmt: skip
            row_cotangents = cotangents[row, is_observed] if at is None else cotangents[row]
            expected = compute_gradient(formula, y[row, is_observed], row_cotangents)
            assert_close(actual[row, is_observed], expected, 1e-9)
            assert not actual[row, ~is_observed].any()


def compute_lowess_vjp(
    y, cotangents, engine, x=None, weights=None, at=None, workers=None, **options
):
    """Return the VJP of `lowess` on NumPy's or CuPy's arrays, with a choice of engine."""
    spans = (options.pop(kind, None) for kind in ("frac", "neighbors", "bandwidth"))
    kind, span = resolve_span(*spans)
    model = ModelOptions(kind, **options)
    execution = ExecutionOptions(engine=engine, workers=workers)
    call = ParsedCall.from_arguments(y, -1, model, execution, x, weights, span)
    part = call.parts[0].with_targets(at)
    batch, statistic = bind_statistic(part.batch, smoother.compute_lowess, {})
    output = statistic.outputs[0]._replace(width=y.shape[-1])
    vjp = statistic._replace(outputs=[output], gradient_names=("y",))
    return run_eager(batch.replace_arrays(inputs={format_cotangent_name(0): cotangents}), vjp)[0]


def test_random_job_gradients_match_the_matrix_engine(seed):
    y, options = cases.draw_case(4000 + seed)
    options["axis"] = -1
    expected = compute_gradient(partial(gpusmooth.lowess, engine="matrix", **options), y)
    for engine in ("auto", "compiled"):
        assert_close(
            compute_gradient(partial(gpusmooth.lowess, engine=engine, **options), y), expected, 1e-7
        )


def make_empty_window_series(rng):
    """Return series in which narrow windows lose all their weight, and so keep an earlier fit."""
    y = 0.01 * rng.standard_normal((2, 60))
    y[:, 20:32] = 5 * (-1) ** np.arange(12) * rng.uniform(1, 2, (2, 12))
    return y


def make_mostly_exact_series(rng):
    """Return series whose median residual is almost 0, and which finish at different passes."""
    y = np.zeros((3, 60))
    y[0, 40:], y[1, 50:53] = rng.standard_normal(20), [1, 3, 2]
    return y


AT = np.array([-3.0, 25.5, 26.0, 30.2, 70.0, np.nan])
RESULTS = {
    "lowess": gpusmooth.lowess,
    "at": partial(gpusmooth.lowess, at=AT),
    "inside": partial(gpusmooth.lowess, at=AT, extrapolate=False),
    "fitted": lambda y, **options: gpusmooth.fit(y, **options).fitted,
    "residuals": lambda y, **options: gpusmooth.fit(y, **options).residuals,
    "robust_weights": lambda y, **options: gpusmooth.fit(y, **options).robust_weights,
    "predict": lambda y, **options: gpusmooth.fit(y, **options).predict(AT),
    "slope": lambda y, **options: gpusmooth.fit(y, **options).predict(derivative=1),
    "curvature": lambda y, **options: gpusmooth.fit(y, degree=2, **options).predict(AT[1:], 2),
    "linear slope": lambda y, it, **options: gpusmooth.fit(y, it=0, **options).predict(AT, 1),
    "events": lambda y, **options: torch.stack(
        list(gpusmooth.event_effect(y + 9, during=np.arange(60) % 9 == 4, **options)), -1
    ),
}


@pytest.mark.parametrize("result", RESULTS)
@pytest.mark.parametrize(
    "make_series",
    [lambda rng: make_noisy_sine(rng, (3, 60)), make_empty_window_series, make_mostly_exact_series],
)
def test_each_vjp_matches_the_matrix_engine(rng, make_series, result):
    y, options = make_series(rng), {"neighbors": 9, "it": 3, "weights": 1 + np.arange(60) % 3}
    expected = compute_gradient(partial(RESULTS[result], engine="matrix", **options), y)
    for engine in ("auto", "compiled"):
        assert_close(
            compute_gradient(partial(RESULTS[result], engine=engine, **options), y), expected, 1e-6
        )


def test_empty_window_series_have_empty_windows(rng):
    fit = gpusmooth.fit(make_empty_window_series(rng), neighbors=9, it=3)
    assert not fit.robust_weights[:, 21:31].any()


def assert_central_difference(function, y, rng, tolerance=1e-5, step=1e-7):
    cotangents, direction = rng.standard_normal(function(y).shape), rng.standard_normal(y.shape)
    change = function(y + step * direction) - function(y - step * direction)
    actual = compute_gradient(function, y, cotangents)
    assert np.isfinite(actual).all() and not actual[np.isnan(y)].any()
    expected = np.nansum(cotangents * change, axis=-1) / (2 * step)
    assert_allclose((actual * direction).sum(axis=-1), expected, tolerance, tolerance)


@pytest.mark.parametrize("options", [{}, {"frac": 0.1}, {"it": 8}, {"at": np.arange(0, 200, 0.3)}])
def test_gradient_matches_central_differences(rng, options):
    y = make_noisy_sine(rng, (12, 200))
    y[::2] = np.sin(np.arange(200) / 30) + 0.2 * rng.standard_normal((6, 200))  # no outliers
    assert_central_difference(partial(gpusmooth.lowess, **options), y, rng)


@pytest.mark.parametrize("band", [{"kind": "prediction"}, {"simultaneous": True}])
@pytest.mark.parametrize("options", [{"noise": "independent"}, {}, {"x": np.arange(60) // 3}])
def test_band_gradient_with_missing_values_matches_central_differences(rng, band, options):
    y = make_noisy_sine(rng, (2, 60))
    assert_central_difference(lambda y: gpusmooth.fit(y, **options).interval(**band)[1], y, rng)


def test_event_interval_gradient_matches_central_differences(rng):
    effect = partial(gpusmooth.event_effect, during=np.arange(60) % 9 > 6)
    assert_central_difference(lambda y: effect(y).interval()[0], make_noisy_sine(rng, (2, 60)), rng)


@pytest.mark.parametrize("options", [{}, {"engine": "matrix"}, {"season": 7}], ids=str)
def test_event_gradients_with_selected_span_match_central_differences(rng, options):
    day = np.arange(84)
    y = 9 + np.array([[0], [3]]) * np.sin(day / 7) + 0.2 * rng.standard_normal((2, 84))
    y[:, 5], y[:, 20] = np.nan, 60
    effect = partial(gpusmooth.event_effect, during=abs(day - 55) < 2, **options)
    assert_central_difference(lambda y: effect(y).ratio, y, rng)
    assert_central_difference(lambda y: effect(y).interval()[1], y, rng)


def make_adaptive_series(rng):
    """Return series that cover each branch of the adaptive iteration, `it=None`."""
    y = np.sin(np.arange(200) / 30) + 0.05 * rng.standard_normal((7, 200))
    y[1, 0], y[2, [0, 3]], y[3, -6:] = -9999, (1e9, 1e5), 1e4  # more iterations, and restarts
    y[4] = y[5] = rng.gamma(0.7, 5, 200) * (rng.random(200) < 0.4)  # zero-inflated
    y[6] = np.round(0.7 * y[6] + 0.2 * rng.standard_normal(200)) + 20
    y[5:, 50] = 400  # so that these iterate, with the scale on its floor
    return y


@pytest.mark.parametrize("result", ["lowess", "at", "robust_weights", "slope"])
def test_adaptive_iterations_match_the_matrix_engine(rng, result):
    y, function = make_adaptive_series(rng), partial(RESULTS[result], frac=0.6)
    counts = gpusmooth.fit(y, frac=0.6).iterations
    assert counts[0] == counts[5] == counts[6] == 3 and counts[4] == 0 and min(counts[1:3]) > 3
    actual, expected = (
        compute_gradient(partial(function, engine=e), y) for e in ("compiled", "matrix")
    )
    assert_close(actual[:6], expected[:6], 1e-7)
    # Rounded values are tied, so only the derivative along y itself is unique.
    assert_allclose(actual[6] @ y[6], expected[6] @ y[6], 1e-7, 1e-9)


def test_gradient_at_the_scale_floor_matches_central_differences(rng):
    y, cotangents = make_adaptive_series(rng)[5:], rng.standard_normal((2, 200))
    direction = np.stack([y[0] * rng.standard_normal(200), y[1]])  # ties stay ties
    smooth = partial(gpusmooth.lowess, frac=0.2)
    change = cotangents * (smooth(y + 1e-6 * direction) - smooth(y - 1e-6 * direction)) / 2e-6
    assert_allclose(
        (compute_gradient(smooth, y, cotangents) * direction).sum(axis=1), change.sum(axis=1), 1e-6
    )


def test_slope_over_dates_matches_central_differences(rng):
    days = np.datetime64("2024-01-01") + 2 * rng.permutation(50)
    slope = lambda y: gpusmooth.fit(y, x=days).predict(derivative=1, unit="W")  # noqa: E731
    assert_central_difference(slope, make_noisy_sine(rng, (2, 50)), rng)


@pytest.mark.parametrize(
    ("x", "step"), [("grid", 1e-6), ("log-normal", 1e-6), ("heavily tied", 1e-7)]
)
def test_a_long_series_has_the_same_gradient_in_segments(rng, x, step):
    """A dense matrix would take 13 GB. A larger `step` would change the median residual's index."""
    pytest.importorskip("numba")
    y, x = make_noisy_sine(rng, (1, 40_000)), cases.X_KINDS[x](rng, 40_000)
    options, cotangents = {"x": x, "frac": 0.3, "it": 1}, rng.standard_normal(y.shape)
    one_worker = compute_lowess_vjp(y, cotangents, "compiled", workers=1, **options)
    tracemalloc.start()
    three_workers = compute_lowess_vjp(y, cotangents, "compiled", workers=3, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(three_workers, one_worker, 1e-9)
    assert peak < 500 * y.size
    assert_central_difference(partial(gpusmooth.lowess, **options), y, rng, step=step)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("result", ["lowess", "at", "slope"])
def test_degenerate_series_do_not_affect_other_gradients(rng, result, dtype):
    y, x = make_noisy_sine(rng, (8, 300)).astype(dtype), np.tile(np.arange(300.0), (8, 1))
    y[2], y[3], y[4, 1:], y[5, 40], x[6] = np.nan, 3.0, np.nan, np.finfo(dtype).max / 4, 1.0
    y[7, ::3] = np.inf

    def compute_row_gradients(rows):
        function = partial(RESULTS[result], x=x[rows], engine="compiled")
        return compute_gradient(function, y[rows], 1.0)

    all_rows = compute_row_gradients(slice(None))
    assert np.isfinite(all_rows).all() and not all_rows[~np.isfinite(y)].any()
    assert_close(all_rows[:2], compute_row_gradients(slice(2)), 1e-9)


@pytest.mark.parametrize("n", [12, 250])
@pytest.mark.parametrize("name", ["x", "at", "weights", "bandwidth"])
def test_degenerate_series_do_not_affect_shared_argument_gradients(rng, name, n):
    y = make_noisy_sine(rng, (5, n), missing_fraction=0.2)
    y[2], y[3], y[4, 1:], y[4, 0] = np.nan, 3.0, np.nan, 1.0
    arguments = {"x": rng.random(n), "weights": 1 + rng.random(n)}
    arguments |= {"at": {"at": rng.random(3)}, "bandwidth": {"bandwidth": np.ones(1)}}.get(name, {})

    def sum_curves(value, rows):
        is_tensor = isinstance(value, torch.Tensor)
        series = torch.tensor(y[rows]) if is_tensor else y[rows]
        curves = gpusmooth.lowess(series, **arguments | {name: value})
        return curves.nansum()[None] if is_tensor else np.nansum(curves)[None]

    all_rows, regular_rows = (partial(sum_curves, rows=rows) for rows in (slice(None), slice(2)))
    assert_central_difference(regular_rows, arguments[name], rng, 1e-4, 1e-8)
    assert_close(
        compute_gradient(all_rows, arguments[name]),
        compute_gradient(regular_rows, arguments[name]),
        1e-9,
    )


def test_a_gradient_does_not_depend_on_the_units_of_y(rng):
    y = make_noisy_sine(rng, (2, 600))
    slope = partial(RESULTS["slope"], frac=0.5)
    for unit in (2.0**-800, 2.0**900):
        assert_close(compute_gradient(slope, y * unit), compute_gradient(slope, y), 1e-9)


@pytest.fixture
def enable_cuda(cupy, monkeypatch):
    """Return a function that routes CPU tensors through CuPy views, which the emulator can run."""

    def compute_on_gpu(operation, tensors):
        host_outputs = torch_support._allocate_outputs(operation, tensors[0])
        with cupy.cuda.Stream() as stream:
            inputs = [cupy.asarray(to_host(tensor)) for tensor in tensors]
            outputs = [cupy.asarray(to_host(tensor)) for tensor in host_outputs]
        with open_views(0, stream.ptr) as (view_input, view_output):
            operation.run_on_views([*map(view_input, inputs)], [*map(view_output, outputs)])
            return [torch.from_numpy(output.get()) for output in outputs]

    return partial(monkeypatch.setattr, torch_support, "_compute_outputs", compute_on_gpu)


@pytest.mark.parametrize(
    "options",
    [
        {"frac": 0.7, "it": 1},
        {"frac": 0.05, "it": 1, "at": np.r_[np.arange(0, 300, 2.5), 1e13]},
        {"frac": 0.6, "it": 1, "degree": 2, "x": np.arange(300) // 110},
        {"frac": 0.05, "it": 0, "kernel": "gaussian"},
    ],
)
def test_each_algorithm_on_cuda_matches_the_cpu(enable_cuda, rng, options):
    y, smooth = make_noisy_sine(rng, (2, 300)), partial(gpusmooth.lowess, **options)
    expected = compute_gradient(smooth, y)
    enable_cuda()
    assert_close(compute_gradient(smooth, y), expected, 1e-9)


@pytest.mark.parametrize("result", ["lowess", "residuals", "slope", "linear slope", "events"])
def test_each_vjp_on_cuda_matches_the_cpu(enable_cuda, rng, result):
    y = np.r_[
        make_noisy_sine(rng, (1, 60)),
        make_empty_window_series(rng)[:1],
        make_adaptive_series(rng)[[1, 5], :60],
    ]
    function = partial(RESULTS[result], neighbors=9, it=None)
    expected = compute_gradient(function, y)
    enable_cuda()
    assert_close(compute_gradient(function, y), expected, 1e-7)


@pytest.mark.parametrize(("kernel", "degree"), [("tricube", 1), ("tricube", 2), ("biweight", 0)])
def test_the_cuda_pass_does_not_spill(cupy, install_device, kernel, degree):
    y = cupy.arange(8.0)[None, :]
    compute_lowess_vjp(y, y, "auto", kernel=kernel, degree=degree)
    assert sys.modules["emulated_cuda"].get_resources("adjoint_pass_kernel").spill_store_bytes == 0


@pytest.mark.parametrize("result", ["lowess", "at", "predict"])
def test_gradient_with_blended_weights_and_bounds_matches_central_differences(rng, result):
    y = rng.gamma(0.6, 7, (6, 120)) * (rng.random((6, 120)) < np.array([[0.9], [0.3], [0.05]] * 2))
    y[1, 60] = 25 * np.quantile(y[1][y[1] > 0], 0.9)  # between the full weight and the cutoff
    y[3], y[4] = 3.0 * (rng.random(120) < 0.95), 1.0 * rng.geometric(0.06, 120)
    y[3, [0, 2, 3]], y[5], y[2, 50] = 0, -y[1], -9999
    function = partial(RESULTS[result], frac=0.3, degree=2)
    # Tied values stay tied, and zeros stay 0.
    direction, cotangents = y * np.cos(1e3 * y), rng.normal(size=function(y).shape)
    change = function(y + 1e-7 * direction) - function(y - 1e-7 * direction)
    expected = np.nansum(cotangents * change, axis=1) / 2e-7
    for engine in ("compiled", "matrix"):
        actual = compute_gradient(partial(function, engine=engine), y, cotangents)
        assert_allclose((actual * direction).sum(axis=1), expected, 1e-5, 1e-5)
