"""Shared fixtures. The `backend` fixture runs a test on each available backend and engine."""

import importlib.util
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import gpusmooth
from gpusmooth._engines.cuda.device import get_cuda_unavailable_reason
from gpusmooth._lib.arrays import to_host

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # test processes share one GPU

REQUIRED_PACKAGES = {
    "numpy-matrix": "numpy",
    "numpy-compiled": "numba",
    "strict-matrix": "array_api_strict",
    "cupy-matrix": "cupy",
    "cupy-compiled": "cupy",
    "cuda-auto": "cupy",  # NumPy data, streamed through the GPU
}
FUNCTIONS_WITH_ENGINE = [
    "lowess",
    "fit",
    "select_frac",
    "event_effect",
    "stl",
    "lowess_nd",
    "fit_nd",
]


class Backend:
    """Calls gpusmooth's functions on one array library and engine, with NumPy input and output."""

    def __init__(self, name):
        self.library, self.engine = name.split("-")

    def from_numpy(self, value):
        """Convert a NumPy argument to this backend's library. Other values pass through."""
        if isinstance(value, np.number):
            return value.item()
        if type(value) is not np.ndarray or value.dtype.kind in "mM":
            return value
        if self.library == "strict":
            import array_api_strict as xp

            return xp.asarray(value, device=xp.Device("device1"), copy=True)
        if self.library == "cupy":
            import cupy

            return cupy.asarray(value)
        read_only = value.view()
        read_only.flags.writeable = False
        return read_only

    def to_numpy(self, value):
        """Convert a result to NumPy, asserting that it has this backend's array type and device.

        Tuples are converted item by item. Functions and result objects are wrapped, so that their
        results are converted on access.
        """
        if hasattr(value, "_call"):  # the result of `event_effect` or `stl`
            return ResultProxy(self, value)
        if isinstance(value, tuple):
            parts = map(self.to_numpy, value)
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
        if hasattr(value, "predict"):
            return ResultProxy(self, value)
        if callable(value):
            return lambda *args, **kwargs: self.to_numpy(
                value(
                    *map(self.from_numpy, args),
                    **{key: self.from_numpy(argument) for key, argument in kwargs.items()},
                )
            )
        prototype = self.from_numpy(np.zeros(1))
        assert isinstance(value, type(prototype) | np.generic) and value.device == prototype.device
        return to_host(value) if isinstance(value, type(prototype)) else value

    def __getattr__(self, name):
        function = self.to_numpy(getattr(gpusmooth, name))
        backend_options = {"engine": self.engine} if name in FUNCTIONS_WITH_ENGINE else {}
        backend_options |= {"device": "cuda"} if self.library == "cuda" else {}
        return lambda *args, **kwargs: function(*args, **kwargs, **backend_options)


class ResultProxy:
    """Wraps a result object, and converts its attributes and method results to NumPy."""

    def __init__(self, backend, result):
        self.backend, self.result = backend, result

    def __iter__(self):
        return map(self.backend.to_numpy, self.result)

    def __getattr__(self, name):
        return self.backend.to_numpy(getattr(self.result, name))


def require_backend(name):
    """Return the backend named "library-engine", or skip the test if it is unavailable."""
    if importlib.util.find_spec(REQUIRED_PACKAGES[name]) is None:
        pytest.skip(f"{REQUIRED_PACKAGES[name]} is not installed")
    if REQUIRED_PACKAGES[name] == "cupy" and get_cuda_unavailable_reason():
        pytest.skip("no GPU")
    return Backend(name)


@pytest.fixture(params=REQUIRED_PACKAGES)
def backend(request):
    return require_backend(request.param)


@pytest.fixture(params=[name for name in REQUIRED_PACKAGES if not name.endswith("compiled")])
def matrix_backend(request):
    return require_backend(request.param)


@pytest.fixture(params=[name for name in REQUIRED_PACKAGES if name != "cupy-matrix"])
def large_job_backend(request):
    """Return each backend but CuPy's matrix engine, which is too slow to emulate on large jobs."""
    return require_backend(request.param)


@pytest.fixture(params=["matrix", "compiled"])
def engine(request):
    return require_backend(f"numpy-{request.param}").engine


@pytest.fixture
def cupy():
    """Return the `cupy` module, or skip the test if there is no real or emulated GPU."""
    require_backend("cupy-compiled")
    return sys.modules["cupy"]


@pytest.fixture
def install_device():
    """Yield `emulated_cuda.install`, and restore the emulated device after the test."""
    emulator = sys.modules.get("emulated_cuda") or pytest.skip("needs -p emulated_cuda")
    original_device = emulator.install()
    yield emulator.install
    emulator.install(original_device)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def r_values():
    """Return the input data and R's results by column name, from support/data/make_r_values.R."""
    path = Path(__file__).parent / "support/data/r_values.csv"
    table = np.genfromtxt(path, delimiter=",", names=True)
    return {name: table[name].copy() for name in table.dtype.names}


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=40, help="random cases in each property test")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))
