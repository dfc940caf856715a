"""The extension points: types, and what a new statistic, weighting or adapter needs."""

import logging
import subprocess
import sys
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference

import gpusmooth
from gpusmooth._api.call import ParsedCall
from gpusmooth._engines.formulas.local_fit import KERNEL_EXPONENTS, PassSpec
from gpusmooth._execution.schedule import run_statistic
from gpusmooth._inputs.options import ExecutionOptions, Kernel, ModelOptions
from gpusmooth._stats.prepare.series import PreparedSeries
from gpusmooth._stats.robust.bisquare import WeightState
from gpusmooth._stats.robust.iteration import RobustIteration, make_smoother
from gpusmooth._stats.spec import PER_POINT, declare_statistic

PACKAGE = Path(gpusmooth.__file__).parent


def test_every_kernel_has_a_type():
    assert get_args(Kernel) == tuple(KERNEL_EXPONENTS)


def test_mypy_rejects_invalid_options(tmp_path):
    pytest.importorskip("mypy")
    calls = ['kernel="tricube"', 'kernel="box"', 'device="tpu"', 'engine="fast"', "degre=2"]
    lines = ["import gpusmooth", *(f"gpusmooth.lowess([1, 2], {call})" for call in calls)]
    (script := tmp_path / "user.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", script]
    stdout = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True).stdout
    rejected_lines = [int(line.split(":")[1]) for line in stdout.splitlines() if ": error:" in line]
    assert rejected_lines == [3, 4, 5, 6], stdout


def run_custom_statistic(function, y, engine, it=0):
    (part,) = ParsedCall.from_arguments(
        y, -1, ModelOptions(it=it), ExecutionOptions(engine=engine), None, None, 0.3
    ).parts
    return run_statistic(part.batch, declare_statistic(function.__qualname__, PER_POINT)(function))


def test_one_job_fits_with_several_windows_and_degrees(rng, engine):
    def compute_difference(chunk):
        series = PreparedSeries(chunk)
        narrow, wide = (
            make_smoother(
                series, series.get_windows(False, frac, pass_spec=PassSpec(degree=degree))
            )
            for frac, degree in [(0.1, 0), (0.9, 2)]
        )
        return series.finalize_output(
            narrow(series.prior_weights, None) - wide(series.prior_weights, None)
        )

    y = rng.standard_normal((2, 150))
    narrow, wide = (reference.smooth(y[1], frac=f, degree=d, it=0) for f, d in [(0.1, 0), (0.9, 2)])
    assert_allclose(run_custom_statistic(compute_difference, y, engine)[1], narrow - wide, 0, 1e-10)


def test_robust_iteration_accepts_a_custom_weighting(rng, engine):
    class LowerEnvelope:
        def update_weights(self, data, fit, state):
            return WeightState(np.where(data.y < fit, 1.0, 0.1) * data.prior_weights, None)

    y = rng.standard_normal(150)
    actual = run_custom_statistic(
        lambda chunk: RobustIteration(PreparedSeries(chunk), LowerEnvelope()).compute_result(),
        y,
        engine,
        it=1,
    )
    weights = np.where(y < reference.smooth(y, frac=0.3, it=0), 1, 0.1)
    assert_allclose(actual, reference.smooth(y, frac=0.3, it=0, weights=weights), 0, 1e-10)


def test_new_adapter_needs_one_module_and_one_registry_entry(tmp_path):
    (tmp_path / "tagged.py").write_text("class Tagged(list): pass")
    (tmp_path / "tagged_adapter.py").write_text(
        """
import tagged
from gpusmooth._adapters.base import Adapter
class TaggedAdapter(Adapter):
    def wrap_points(self, array):
        return tagged.Tagged(array)
def get_adapter_class(value):
    return TaggedAdapter
"""
    )
    code = """
import gpusmooth, tagged
from gpusmooth._adapters.registry import ADAPTER_MODULES
ADAPTER_MODULES["tagged"] = "tagged_adapter"
assert type(gpusmooth.fit(tagged.Tagged([1, 2, 4])).residuals) is tagged.Tagged
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("shape", "options", "logged"),
    [
        ((2, 50), {}, "MatrixEngine (the job is too small"),
        ((1, 101), {}, "CpuEngine"),
        ((5, 205), {"engine": "matrix"}, "MatrixEngine (it was requested"),
    ],
)
def test_selected_engine_is_logged(caplog, shape, options, logged):
    pytest.importorskip("numba")
    with caplog.at_level(logging.DEBUG, "gpusmooth"):
        gpusmooth.lowess(np.ones(shape), **options)
    assert logged in caplog.text
