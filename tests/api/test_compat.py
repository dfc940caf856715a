import inspect
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpusmooth.compat import lowess

statsmodels_lowess = pytest.importorskip("statsmodels.nonparametric.smoothers_lowess").lowess


def test_statsmodels_test_suite_passes_except_for_the_step(tmp_path):
    code = """
import pytest, gpusmooth.compat, statsmodels.nonparametric.smoothers_lowess as module
module.lowess = gpusmooth.compat.lowess
pytest.main(["--pyargs", "statsmodels.nonparametric.tests.test_lowess", "-q", "-rfE", "--tb=no",
             "-p", "no:cacheprovider", "-k", "not test_import"])
"""
    output = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    failed = [
        line.split("::")[-1].split()[0]
        for line in output.splitlines()
        if line.startswith(("FAILED", "ERROR"))
    ]
    assert failed == ["test_returns_inputs"], output  # it expects a step to come back unsmoothed
    assert " passed" in output


def test_signature_matches_statsmodels():
    def list_parameters(function):
        return [
            (parameter.name, parameter.default, parameter.kind)
            for parameter in inspect.signature(function).parameters.values()
        ]

    assert list_parameters(lowess) == list_parameters(statsmodels_lowess)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_sorted": False, "frac": 0.3, "it": 1},
        {"delta": 0.01},
        {"delta": 0.13, "return_sorted": False},
        {"delta": 5.0},
        {"xvals": np.array([0.7, np.nan, 0.1, 1.2])},
    ],
)
@pytest.mark.parametrize("point_count", [90, 3000])
def test_results_match_statsmodels(rng, options, point_count):
    x = rng.random(point_count).round(3)
    y = np.sin(5 * x) + 0.2 * rng.standard_normal(point_count)
    y[3], x[8] = np.nan, np.inf
    assert_allclose(
        lowess(y, x, **options), statsmodels_lowess(y, x, **options), 0, 1e-8, strict=True
    )


@pytest.mark.parametrize(
    "options",
    [
        {"exog": np.ones((3, 1))},
        {"endog": np.ones((3, 1))},
        {"exog": [1, 2]},
        {"xvals": [[1.0]]},
        {"missing": "skip"},
        {"missing": "raise", "endog": [1, np.nan, 3]},
        {"xvals": [1.0], "delta": 1},
        {"frac": 1.5},
    ],
)
def test_errors_match_statsmodels(options):
    arguments = {"endog": [1, 2, 4], "exog": [1, 2, 3]} | options
    with pytest.raises(ValueError) as expected:
        statsmodels_lowess(**arguments)
    with pytest.raises(ValueError) as actual:
        lowess(**arguments)
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize("options", [{}, {"delta": 0.1}, {"xvals": [0.5]}])
def test_masked_values_are_missing(rng, options):
    x, y, missing_mask = rng.random(60), rng.standard_normal(60), np.arange(60) % 7 == 0
    expected = statsmodels_lowess(y[~missing_mask], x[~missing_mask], **options)
    masked_y = np.ma.array(y + 99 * missing_mask, mask=missing_mask)
    assert_allclose(lowess(masked_y, x, **options), expected, 0, 1e-8)
    assert_allclose(lowess(y, np.ma.array(x, mask=missing_mask), **options), expected, 0, 1e-8)
