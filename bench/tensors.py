"""Time PyTorch and JAX relative to the same call on NumPy, and on CuPy if a GPU is available."""

import sys
from functools import partial

import jax
import numpy as np
import torch
from support.cases import make_batch

import gpusmooth
from gpusmooth._engines.cuda.device import get_cuda_device, get_cuda_unavailable_reason

from .measure import (
    check_agreement,
    describe_machine,
    format_layout,
    format_ms,
    format_table,
    measure_relative_time,
    measure_seconds,
)

jax.config.update("jax_enable_x64", True)

COLUMNS = ["PyTorch", "with backward", "JAX under `jit`", "with `grad`"]
# Series count, point count, layout and options.
CASES = [
    (1500, 400, 0.1, {}),
    (1500, 400, 0.1, {"frac": 0.1}),
    (1500, 400, 0.1, {"frac": 0.3, "degree": 2}),
    (1500, 400, 0.1, {"frac": 0.3, "it": 0}),
    (1500, 400, 0.1, {"frac": 0.03, "kernel": "gaussian"}),
    (1500, 400, "per-series", {"frac": 0.3}),
    (1500, 400, "shared", {"frac": 0.3}),
    (1, 1_000_000, 0.1, {}),
]
GPU_CASES = [*CASES[:3], (10_000, 1000, 0.1, {"frac": 0.3}), CASES[-1]]


def make_row(series_count, point_count, layout, options, device):
    y, x = make_batch(series_count, point_count, layout)
    smooth = partial(gpusmooth.lowess, **options)
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    baseline_arrays = [y, x]
    if device == "cuda":
        import cupy

        baseline_arrays = [cupy.asarray(array) for array in baseline_arrays]
    y_tensor, x_tensor = (torch.tensor(array, device=device) for array in (y, x))
    leaf, cotangents = y_tensor.clone().requires_grad_(), torch.ones_like(y_tensor)
    jax_arrays = jax.device_put((y, x), jax.devices(device)[0])
    jax_smooth = jax.jit(lambda y, x: smooth(y, x=x))
    jax_value_and_grad = jax.jit(jax.value_and_grad(lambda y, x: jax.numpy.nansum(smooth(y, x=x))))

    def compute_torch_gradient():
        return torch.autograd.grad(smooth(leaf, x=x_tensor), leaf, cotangents)[0]

    def run_baseline():
        return smooth(baseline_arrays[0], x=baseline_arrays[1]), synchronize()

    calls = [
        lambda: (smooth(y_tensor, x=x_tensor), synchronize()),
        lambda: (compute_torch_gradient(), synchronize()),
        lambda: jax.block_until_ready(jax_smooth(*jax_arrays)),
        lambda: jax.block_until_ready(jax_value_and_grad(*jax_arrays)),
    ]
    check_agreement(
        "PyTorch", smooth(y_tensor, x=x_tensor).cpu().numpy(), np.asarray(jax_smooth(*jax_arrays))
    )
    check_agreement(
        "PyTorch's gradient",
        compute_torch_gradient().cpu().numpy(),
        np.asarray(jax_value_and_grad(*jax_arrays)[1]),
    )
    option_text = ", ".join(f"`{name}={value!r}`" for name, value in options.items())
    case = [
        f"{series_count:,} × {point_count:,}, {format_layout(layout)}",
        option_text or "the defaults",
    ]
    return [
        *case,
        format_ms(measure_seconds(run_baseline, 0.3)),
        *(measure_relative_time(call, run_baseline) for call in calls),
    ]


def generate_tables():
    header = ["batch", "options"]
    if torch.cuda.is_available() and not get_cuda_unavailable_reason():
        rows = (make_row(*case, "cuda") for case in GPU_CASES)
        text = format_table([*header, "CuPy, ms", *COLUMNS], rows)
        yield "tensors-gpu", f"{text}\n\nOn an {get_cuda_device().name}."
    else:
        print("Skipping the GPU table: PyTorch or CuPy cannot use a GPU.", file=sys.stderr)
    text = format_table(
        [*header, "NumPy, ms", *COLUMNS], (make_row(*case, "cpu") for case in CASES)
    )
    versions = f"PyTorch {torch.__version__} and JAX {jax.__version__}."
    yield "tensors", f"{text}\n\n{describe_machine()} {versions}"
