"""Smooth a synthetic batch on the fastest device, and print the run time and the error."""

import time

import numpy as np

from . import lowess
from ._engines.cuda import device
from ._execution import process
from ._execution.numba_support import get_numba_unavailable_reason

SERIES_COUNT, POINT_COUNT, NOISE_STD = 10_000, 1_000, 0.3


def main() -> None:
    rng = np.random.default_rng(0)
    x = np.linspace(0, 2 * np.pi, POINT_COUNT)
    signal = np.sin(x + rng.uniform(0, 2 * np.pi, (SERIES_COUNT, 1)))
    noise = NOISE_STD * rng.standard_normal(signal.shape)
    y = signal + noise + 5 * (rng.random(signal.shape) < 0.02)
    if device.get_cuda_unavailable_reason():
        numba_status = "without Numba" if get_numba_unavailable_reason() else "with Numba"
        print(f"Device: CPU, {process.get_default_workers()} cores, {numba_status}")
    else:
        print(f"Device: {device.get_cuda_device().name}, from and to host memory")
    size_text = f"{SERIES_COUNT:,} series of {POINT_COUNT:,} points"
    print(f"Smoothing {size_text}, 2% of them outliers (frac=0.1)")
    for label in ("First call, which may compile", "Second call"):
        start_time = time.perf_counter()
        fitted = lowess(y, x=x, frac=0.1, device="auto")
        print(f"{label}: {time.perf_counter() - start_time:.3f} s", flush=True)
    raw_rms, fit_rms = (np.sqrt(np.mean((values - signal) ** 2)) for values in (y, fitted))
    print(f"RMS error against the known signal: {fit_rms:.3f} (the raw data's is {raw_rms:.3f})")


if __name__ == "__main__":
    main()
