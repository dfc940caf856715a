"""PyTorch and JAX: which engine runs, the libraries' transforms, and the GPU."""

import io
import logging
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import cases

import gpusmooth
from gpusmooth._engines.cuda import device as cuda_device
from gpusmooth._execution.frameworks.operation import Operation
from gpusmooth._lib.arrays import get_namespace, to_host


@pytest.fixture
def y(rng):
    y = np.sin(np.arange(16) / 3) + 0.2 * rng.standard_normal((4, 16))
    y[1, ::5], y[2], y[3, 7] = np.nan, np.nan, 9.0
    return y


@pytest.fixture
def large_y(rng):
    """A batch with enough points for the compiled engine."""
    y = np.sin(np.arange(300) / 30) + 0.2 * rng.standard_normal((6, 300))
    y[1, ::5], y[2], y[3, 7] = np.nan, np.nan, 9.0
    return y


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture(params=["cpu", "cuda"])
def make_tensor(request, torch):
    """A function that creates PyTorch tensors on the CPU or the GPU."""
    if request.param == "cuda" and (
        not torch.cuda.is_available() or cuda_device.get_cuda_unavailable_reason()
    ):
        pytest.skip("no GPU")
    return partial(torch.tensor, device=request.param)


@pytest.fixture(params=["cpu", "cuda"])
def make_jax_array(request, jax):
    """A function that creates JAX arrays on the CPU or the GPU, in 64-bit mode."""
    if request.param == "cuda" and (
        jax.default_backend() != "gpu" or cuda_device.get_cuda_unavailable_reason()
    ):
        pytest.skip("no GPU")
    jax.config.update("jax_enable_x64", True)  # the context manager does not reach all threads
    with jax.default_device(device := jax.devices(request.param)[0]):
        yield partial(jax.device_put, device=device)
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def require_compiled_engine(caplog):
    """Fail the test unless a compiled engine ran every job."""
    pytest.importorskip("numba")
    caplog.set_level(logging.DEBUG, "gpusmooth")
    yield
    messages = [r.getMessage() for r in caplog.get_records("call") if r.name == "gpusmooth"]
    assert messages and all("CpuEngine" in m or "CudaEngine" in m for m in messages), messages


def assert_close(actual, expected, tolerance=1e-9):
    assert_allclose(to_host(actual), to_host(expected), tolerance, tolerance)


def compute_loss(y, **options):
    curve = gpusmooth.lowess(y, **options)
    xp = get_namespace(curve)
    return xp.sum(xp.where(xp.isnan(curve), 0.0, curve) ** 2)


def compute_torch_gradient(y, **options):
    y = y.detach().requires_grad_()
    compute_loss(y, **options).backward()
    return y.grad


def call_every_function(y):
    fit, poly = gpusmooth.fit(y), gpusmooth.polyfit(y, degree=2)
    x = np.column_stack([np.arange(16), np.arange(16) % 3])
    effect = gpusmooth.event_effect(y, during=np.arange(16) == 3)
    return [
        *fit.interval(),
        fit.df,
        fit.residuals,
        fit.predict([2.5], 1),
        poly.fitted,
        poly.rank,
        gpusmooth.lowess_nd(y, x=x),
        gpusmooth.select_frac(y),
        *effect,
    ]


# PyTorch


def test_torch_random_jobs_match_reference(make_tensor, engine, seed):
    y, options = cases.draw_case(3000 + seed, sizes=(2, 20, 130))
    if seed >= 6 and make_tensor(0).is_cuda:
        pytest.skip("each kernel and degree has to be compiled")
    tensors = {k: make_tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    actual = gpusmooth.lowess(make_tensor(y), engine=engine, **tensors)
    assert cases.compute_max_error(to_host(actual), y, **options) < 1e-9


def test_torch_input_gives_torch_results(torch, make_tensor, y):
    inputs = make_tensor(y, dtype=torch.float32)
    for results in (
        call_every_function(inputs),
        [r[0] for r in torch.vmap(call_every_function)(inputs[None])],
    ):
        for actual, expected in zip(results, call_every_function(y), strict=True):
            assert isinstance(actual, torch.Tensor) and actual.device == inputs.device
            assert_close(actual, expected, 1e-4)
    assert_close(gpusmooth.smoother_matrix(make_tensor(y[0])), gpusmooth.smoother_matrix(y[0]))
    assert_close(
        gpusmooth.lowess(make_tensor([[1, 5, 2, 7, 3]])), gpusmooth.lowess([[1, 5, 2, 7, 3]])
    )


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
def test_torch_narrow_floats_are_rounded_once(torch, make_tensor, large_y, name):
    y = make_tensor(large_y).to(dtype := getattr(torch, name))
    curve, cotangents = gpusmooth.lowess(y.requires_grad_()), torch.ones_like(y)
    float64_curve = gpusmooth.lowess(y.double())
    assert curve.dtype == dtype
    tolerance = max(torch.finfo(dtype).eps, 1e-4 * y.is_cuda)
    assert_close(curve, float64_curve, tolerance)
    assert_close(
        *(torch.autograd.grad(c, y, cotangents.to(c))[0] for c in (curve, float64_curve)), tolerance
    )


def test_torch_tensors_are_not_copied(
    torch, make_tensor, large_y, monkeypatch, require_compiled_engine
):
    addresses, compute = [], Operation.run_on_views

    def record_addresses(operation, views, out):
        addresses.extend(
            a.ctypes.data if hasattr(a, "ctypes") else a.data.ptr for a in (*views, *out)
        )
        return compute(operation, views, out)

    monkeypatch.setattr(Operation, "run_on_views", record_addresses)
    y, x = make_tensor(large_y.T.copy(), requires_grad=True), make_tensor(np.arange(300.0))
    curve = gpusmooth.lowess(y, x=x, axis=0)
    assert addresses == [y.data_ptr(), x.data_ptr(), curve.data_ptr()]
    assert_close(curve.T, gpusmooth.lowess(large_y))


def test_torch_result_is_bit_identical_to_numpy(torch, large_y):
    assert_array_equal(gpusmooth.lowess(torch.tensor(large_y)), gpusmooth.lowess(large_y))


def test_torch_vjp_gradients_are_finite_and_zero_at_missing_values(
    torch, make_tensor, large_y, require_compiled_engine
):
    y = make_tensor(large_y, requires_grad=True)
    fit = gpusmooth.fit(y, frac=gpusmooth.select_frac(y))
    effect = gpusmooth.event_effect(y, during=make_tensor(np.arange(300) % 9 == 0))
    results = [gpusmooth.lowess(y), fit.residuals, fit.robust_weights, fit.predict([3.0], 1)]
    sum(result.nansum() for result in (*results, *effect)).backward()
    assert y.grad.isfinite().all() and not y.grad[y.isnan()].any()


def test_torch_gradient_is_independent_of_the_axis(make_tensor, large_y):
    expected = compute_torch_gradient(make_tensor(large_y).cpu(), engine="matrix")
    cube = make_tensor(large_y).reshape(2, 3, 300).permute(0, 2, 1)
    assert_close(compute_torch_gradient(cube, axis=1).permute(0, 2, 1).reshape(6, 300), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"it": 0},
        {},
        {"degree": 2, "frac": 0.9},
        {"at": [2.5, 40.0], "bandwidth": 5},
        {"weights": np.arange(16) % 4},
    ],
)
def test_torch_gradients_pass_gradcheck(torch, make_tensor, y, options):
    missing_mask = make_tensor(np.isnan(y))
    values = make_tensor(np.nan_to_num(y), requires_grad=True)

    def smooth(values):
        return gpusmooth.lowess(values.masked_fill(missing_mask, np.nan), **options).nan_to_num()

    assert torch.autograd.gradcheck(
        smooth, values, fast_mode=True, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(smooth, values, fast_mode=True)
    raw = make_tensor(np.r_[y, np.ones((1, 16))], requires_grad=True)
    gpusmooth.lowess(raw, **options).nansum().backward()
    assert raw.grad.isfinite().all() and not raw.grad[raw.isnan()].any()


def test_torch_gradients_of_every_argument_pass_gradcheck(torch, make_tensor, y, rng):
    def smooth(y, x, weights, at, bandwidth):
        return gpusmooth.lowess(y, x=x, weights=weights, at=at, bandwidth=bandwidth, it=1)

    inputs = (y[0], rng.random(16), 1 + rng.random(16), np.array([0.3, 0.6]), np.array(0.45))
    leaves = [make_tensor(array, requires_grad=True) for array in inputs]
    assert torch.autograd.gradcheck(smooth, leaves, fast_mode=True)


def test_torch_gradients_of_every_function_pass_gradcheck(torch, make_tensor, y):
    def compute_float_results(y):
        return tuple(r.nan_to_num() for r in call_every_function(y) if r.ndim > 1)

    assert torch.autograd.gradcheck(
        compute_float_results, make_tensor(y[::3], requires_grad=True), fast_mode=True
    )


def test_torch_second_derivatives_agree_in_every_mode(torch, make_tensor, y):
    func, row = torch.func, make_tensor(y[0])
    expected = torch.autograd.functional.hessian(partial(compute_loss, it=1, engine="matrix"), row)
    for outer in (func.jacfwd, func.jacrev):
        for inner in (func.jacfwd, func.jacrev):
            assert_close(outer(inner(partial(compute_loss, it=1)))(row), expected)


def test_torch_forward_derivative_of_interval_raises(torch, y):
    row = torch.tensor(y[0])
    with pytest.raises(NotImplementedError, match="predict and stderr"):
        torch.func.jvp(lambda y: gpusmooth.fit(y).interval()[0], (row,), (row,))


def test_torch_vmap_matches_batched_calls(torch, make_tensor, large_y, rng):
    y, x, fracs = make_tensor(large_y), rng.random(300), make_tensor([0.2, 0.5])
    smooth = partial(gpusmooth.lowess, x=x)
    assert_close(torch.vmap(smooth, 1, 1)(y.T).T, smooth(large_y))
    assert_close(
        torch.vmap(torch.vmap(smooth))(y.reshape(2, 3, 300)).reshape(6, 300), smooth(large_y)
    )
    assert_close(torch.vmap(lambda f: smooth(y, frac=f))(fracs)[1], smooth(large_y, frac=0.5))
    expected = compute_torch_gradient(y, x=x)
    assert_close(torch.vmap(torch.func.grad(partial(compute_loss, x=x)))(y), expected)
    assert_close(
        torch.func.grad(lambda y: torch.vmap(partial(compute_loss, x=x))(y).sum())(y), expected
    )
    assert_close(torch.func.jacrev(partial(smooth, it=0))(y[0]), gpusmooth.smoother_matrix(x))
    with pytest.raises(ValueError, match="frac"):
        torch.vmap(lambda f: smooth(y, frac=f))(fracs - 1)


def test_torch_vmap_of_weight_gradient_matches_a_loop(torch, make_tensor, y):
    def compute_weight_gradient(row):
        return torch.func.grad(lambda w: compute_loss(row, weights=w, it=1))(torch.ones_like(row))

    rows = make_tensor(y)
    assert_close(
        torch.vmap(compute_weight_gradient)(rows),
        torch.stack([compute_weight_gradient(row) for row in rows]),
    )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_matches_eager_mode(
    torch, make_tensor, large_y, backend, require_compiled_engine
):
    x = np.arange(300.0) ** 1.5

    def objective(y):
        return gpusmooth.lowess(y, x=x[: y.shape[1]], frac=0.3)

    torch.compiler.reset()
    compiled = torch.compile(objective, fullgraph=True, backend=backend)
    for part in (large_y, large_y[:5, :250]):  # the second time, the sizes are symbols
        y = make_tensor(part, requires_grad=True)
        actual, expected = compiled(y), objective(y)
        assert_close(actual, expected)
        assert_close(
            *(torch.autograd.grad(c, y, torch.ones_like(c))[0] for c in (actual, expected))
        )


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_torch_compile_breaks_the_graph_for_dates_and_fits(torch, make_tensor, large_y):
    days = np.datetime64("2024-01-01") + np.arange(300)

    def sum_two_fits(y):
        curve = gpusmooth.lowess(y, x=days, bandwidth=days[20] - days[0])
        return curve + gpusmooth.fit(y).predict(derivative=1)

    assert_close(
        torch.compile(sum_two_fits, backend="eager")(make_tensor(large_y)), sum_two_fits(large_y)
    )


def test_torch_exported_program_round_trips(torch, large_y):
    class Smoother(torch.nn.Module):
        def forward(self, y):
            return gpusmooth.lowess(y, frac=0.2)

    y, saved = torch.tensor(large_y), io.BytesIO()
    torch.export.save(torch.export.export(Smoother(), (torch.zeros_like(y),)), saved)
    assert_close(torch.export.load(saved).module()(y), Smoother()(y))


def test_torch_gradient_ignores_later_changes_to_numpy_arguments(torch, large_y):
    y, x = torch.tensor(large_y, requires_grad=True), np.arange(300.0)
    objective = compute_loss(y, x=x)
    x **= 2
    assert_close(torch.autograd.grad(objective, y)[0], compute_torch_gradient(y))
    objective = compute_loss(modified_y := y * 1)
    modified_y += 1
    with pytest.raises(RuntimeError, match="inplace"):
        objective.backward()


def test_torch_invalid_arguments_raise(torch, make_tensor, large_y):
    with pytest.raises(ValueError, match="weights has negative"):
        gpusmooth.lowess(make_tensor(large_y), weights=make_tensor(-np.ones(300)))
    with pytest.raises(ValueError, match="Move y to the GPU"):
        gpusmooth.lowess(torch.tensor(large_y), device="cuda")


def test_torch_loads_neither_its_compiler_nor_cupy(torch):
    code = """
import sys, torch, gpusmooth
gpusmooth.lowess(torch.randn(3, 9, requires_grad=True), device="auto").sum().backward()
assert not {"torch._dynamo", "cupy", "jax"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("make_tensor", ["cuda"], indirect=True)
def test_torch_uses_the_current_cuda_stream(torch, make_tensor, large_y):
    source, expected = make_tensor(large_y), compute_torch_gradient(torch.tensor(large_y))
    compute_torch_gradient(source)  # compile now, or the sleep below would end first
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        y = torch.zeros_like(source)
        torch.cuda._sleep(10**8)
        assert_close(compute_torch_gradient(y.copy_(source)), expected)


@pytest.mark.parametrize("make_tensor", ["cuda"], indirect=True)
def test_torch_on_cuda_without_cupy_matches_the_cpu(torch, make_tensor, large_y, monkeypatch):
    monkeypatch.setattr(
        "gpusmooth._execution.frameworks.torch.get_tensor_view_error", lambda: "no CuPy"
    )
    assert_close(
        compute_torch_gradient(make_tensor(large_y)), compute_torch_gradient(torch.tensor(large_y))
    )
    assert_close(
        gpusmooth.fit(make_tensor(large_y)).interval()[0],
        gpusmooth.fit(large_y).interval()[0],
        1e-7,
    )
    with pytest.raises(ValueError, match="CuPy installed"):
        gpusmooth.lowess(make_tensor(large_y), engine="compiled")


@pytest.mark.parametrize("make_tensor", ["cuda"], indirect=True)
@pytest.mark.parametrize("shape", [(3000, 500), (1, 300_000)])
def test_large_cuda_gradients_match_the_cpu(torch, make_tensor, rng, shape):
    y = np.where(rng.random(shape) < 0.1, np.nan, rng.standard_normal(shape))
    assert_close(
        compute_torch_gradient(make_tensor(y), it=2),
        compute_torch_gradient(torch.tensor(y), it=2),
        1e-8,
    )


# JAX


def test_jax_input_gives_jax_results(jax, make_jax_array, y):
    inputs = make_jax_array(y)
    for results in (call_every_function(inputs), jax.jit(call_every_function)(inputs)):
        for actual, expected in zip(results, call_every_function(y), strict=True):
            assert isinstance(actual, jax.Array) and actual.device == inputs.device
            assert_close(actual, expected, 1e-7)


def test_jax_float32_is_accurate_with_epoch_x(jax, y):
    x = 1.7e9 + np.arange(16) / 10
    for engine, it in [("auto", None), ("matrix", 3)]:
        smooth = partial(gpusmooth.lowess, x=x, it=it, engine=engine)
        for actual in (smooth(jax.numpy.asarray(y)), jax.jit(smooth)(y)):
            assert isinstance(actual, jax.Array) and actual.dtype == np.float32
            assert (
                cases.compute_max_error(np.asarray(actual), y.astype(np.float32), x=x, it=3) < 1e-4
            )


def test_jax_gradients_under_jit_pass_check_grads(jax, make_jax_array, y):
    from jax.test_util import check_grads

    jnp = jax.numpy

    @jax.jit
    def objective(values, x):
        return compute_loss(jnp.where(np.isnan(y), np.nan, values), x=x, it=2)

    values, x = make_jax_array(np.nan_to_num(y)), make_jax_array(np.arange(16.0))
    assert_allclose(objective(values, x), np.nansum(gpusmooth.lowess(y, it=2) ** 2))
    assert_allclose(jax.jit(lambda x: objective(values, x))(x), objective(values, x))
    assert_close(jax.grad(objective.__wrapped__)(values, x), jax.grad(objective)(values, x))
    check_grads(lambda values: objective(values, x), (values,), 1, ["rev"], eps=1e-6)


def test_jax_transforms_use_the_compiled_engine(
    jax, make_jax_array, large_y, rng, require_compiled_engine
):
    y = make_jax_array(np.stack([large_y, large_y[::-1]]))
    direction = rng.standard_normal(y.shape)
    expected, step = jax.grad(compute_loss)(y), 1e-7 * direction
    change = compute_loss(np.asarray(y) + step) - compute_loss(np.asarray(y) - step)
    assert_allclose(np.sum(np.asarray(expected) * direction), change / 2e-7, 1e-5)
    assert not np.asarray(expected)[np.isnan(y)].any()
    for gradient in (
        jax.jit(jax.grad(compute_loss)),
        jax.grad(jax.jit(compute_loss)),
        jax.vmap(jax.grad(compute_loss)),
        jax.jit(jax.vmap(jax.grad(compute_loss), 1, 1)),
        jax.grad(lambda y: jax.vmap(compute_loss)(y).sum()),
        jax.jit(jax.grad(jax.checkpoint(compute_loss))),
        jax.grad(lambda y: jax.lax.map(compute_loss, y).sum()),
    ):
        assert_close(gradient(y), expected)
    curves = jax.jit(jax.vmap(lambda frac: gpusmooth.lowess(y, frac=frac)))(
        make_jax_array(np.r_[0.2, 0.5])
    )
    assert_close(curves[1, 0], gpusmooth.lowess(large_y, frac=0.5))


def test_jax_forward_second_and_x_derivatives_are_correct(jax, make_jax_array, y):
    from jax.test_util import check_grads

    row, x = make_jax_array(y[0, :8]), make_jax_array(np.arange(8.0) ** 1.3)
    objective = partial(compute_loss, it=1, frac=0.9)
    check_grads(jax.jit(lambda x: objective(row, x=x, weights=x + 1)), (x,), 1, ["rev"], eps=1e-6)
    assert_close(jax.jit(jax.jacfwd(objective))(row), jax.grad(objective)(row))
    hessian, step = jax.jit(jax.hessian(objective))(row), 1e-6 * x
    change = jax.grad(objective)(row + step) - jax.grad(objective)(row - step)
    assert_close(hessian @ x, change / 2e-6, 1e-5)


def test_jax_results_and_gradients_keep_bfloat16(jax, make_jax_array, large_y):
    y = make_jax_array(large_y).astype(jax.numpy.bfloat16)
    assert jax.jit(gpusmooth.lowess)(y).dtype == jax.grad(compute_loss)(y).dtype == y.dtype


def test_jax_invalid_arguments_raise(jax, make_jax_array, large_y):
    smooth = lambda y, weights: gpusmooth.lowess(y, weights=weights)  # noqa: E731
    for function, kind in [(smooth, ValueError), (jax.jit(smooth), jax.errors.JaxRuntimeError)]:
        with pytest.raises(kind, match="weights has negative"):
            function(make_jax_array(large_y), make_jax_array(-np.ones(300))).block_until_ready()


@pytest.mark.parametrize("make_jax_array", ["cuda"], indirect=True)
def test_jax_on_cuda_without_cupy_gives_the_same_results(jax, make_jax_array, y, monkeypatch):
    expected = jax.grad(partial(compute_loss, it=1))(make_jax_array(y))
    monkeypatch.setattr(
        "gpusmooth._execution.frameworks.jax.get_tensor_view_error", lambda: "no CuPy"
    )
    assert_close(gpusmooth.lowess(make_jax_array(y), it=0), gpusmooth.lowess(y, it=0))
    assert_close(jax.jit(jax.grad(partial(compute_loss, it=1)))(make_jax_array(y)), expected)


def test_jax_sharded_input_matches_a_single_device(jax):
    code = """
import jax, numpy as np, gpusmooth
jax.config.update("jax_platforms", "cpu"), jax.config.update("jax_num_cpu_devices", 2)
y = np.random.default_rng(0).normal(size=(4, 30)).astype(np.float32)
mesh, rows = jax.sharding.Mesh(jax.devices(), ["rows"]), jax.P("rows")
shards, smooth = jax.device_put(y, jax.NamedSharding(mesh, rows)), lambda y: gpusmooth.lowess(y)
by_shard = jax.jit(jax.shard_map(smooth, mesh=mesh, in_specs=rows, out_specs=rows))
for actual in (smooth(shards), jax.jit(smooth)(shards), by_shard(shards)):
    assert np.allclose(actual, smooth(y), atol=1e-6)
assert smooth(jax.device_put(y, jax.devices()[1])).device == jax.devices()[1]
"""
    subprocess.run([sys.executable, "-c", code], check=True)
