"""Tests of `bind`, `@fused` and the ordering of kernel arguments."""

from math import inf
from types import ModuleType

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpusmooth._engines.formulas import robust
from gpusmooth._engines.signature import KernelParameter, make_argument_orderer
from gpusmooth._engines.specialize import bind

SOURCE = """
FACTOR = 2

def get_offset():
    return 1

def transform(x):
    return FACTOR * x + get_offset()
"""


def make_module(name, source):
    module = ModuleType(name)
    exec(source, vars(module))
    return module


def test_bind_replaces_constant_in_copy_only():
    module = make_module("first", SOURCE)
    assert bind([module], {"FACTOR": 3})["transform"](10) == 31
    assert module.transform(10) == 21


@pytest.mark.parametrize(
    ("name", "source"), [("FACTOR", "FACTOR = 5"), ("get_offset", "def get_offset(): return 5")]
)
def test_bind_raises_on_duplicate_name(name, source):
    modules = [make_module("first", SOURCE), make_module("second", source)]
    with pytest.raises(ValueError, match=f"{name} differs in first and second"):
        bind(modules, {})


def test_bind_raises_on_unknown_name():
    with pytest.raises(ValueError, match="FACTER"):
        bind([make_module("first", SOURCE)], {"FACTER": 3})


def test_override_module_replaces_function_in_callers():
    override = make_module("override", "def get_offset(): return 5")
    namespace = bind([make_module("first", SOURCE)], {}, override_modules=[override])
    assert namespace["transform"](10) == 25


def test_bind_copies_imported_formulas():
    module = make_module("first", f"from {robust.__name__} import compute_bisquare")
    assert bind([module], {"BISQUARE_CUTOFF": 2.0})["compute_bisquare"](1.0, 1.0, 1.0) == 9 / 16


@pytest.mark.parametrize("layout", ["numpy", "one_by_one", "array_api_strict"])
def test_fused_formula_gives_identical_values_for_each_array_type(layout):
    residual, scale = np.array([[0, 1.5, 3, inf, 1.5]]), np.array([[0.5, 0.5, 0.5, 0.5, 0]])
    if layout == "one_by_one":
        pairs = zip(np.hsplit(residual, 5), np.hsplit(scale, 5), strict=True)
        results = [robust.compute_next_weight(*pair, 2.0, 7.0) for pair in pairs]
        assert {result.shape for result in results} == {(1, 1)}
        actual = np.hstack(results)
    else:
        xp = pytest.importorskip(layout)
        prior, weight = xp.asarray([[2.0]]), xp.asarray([[7.0]])
        actual = robust.compute_next_weight(xp.asarray(residual), xp.asarray(scale), prior, weight)
        assert type(actual) is type(prior)
    assert_array_equal(np.from_dlpack(actual), [[2, 9 / 8, 0, 0, 7]])


def test_order_arguments_follows_parameters_and_raises_on_other_names():
    parameters = [KernelParameter(name, "int64", "scalar") for name in ("start", "stop")]
    order_arguments = make_argument_orderer(parameters)
    assert order_arguments({"stop": 2, "start": 1}) == (1, 2)
    with pytest.raises(TypeError, match=r"\['stop'\] are missing"):
        order_arguments({"start": 1})
    for arguments in ({"start": 1, "end": 2}, {"start": 1, "stop": 2, "end": 3}):
        with pytest.raises(TypeError, match=r"\['end'\] are unknown"):
            order_arguments(arguments)
