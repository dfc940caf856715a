"""Statistic declarations, and the state that exported programs store."""

import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusmooth
from gpusmooth._execution.frameworks import state
from gpusmooth._execution.frameworks.operation import Operation
from gpusmooth._execution.schedule import run_statistic
from gpusmooth._inputs.batch import Batch, BatchArrays
from gpusmooth._stats.inference.iid import compute_residuals
from gpusmooth._stats.spec import PER_POINT, declare_statistic

Y = np.random.default_rng(0).poisson(5, (2, 48)).astype(float)
DAYS = np.datetime64("2020-01-01") + np.arange(48)
DURING = np.isin(np.arange(48), [20, 21])
CALLS = {
    "dates": lambda y: gpusmooth.lowess(y, x=DAYS, bandwidth="9D", max_gap="5D"),
    "masked": lambda y: gpusmooth.lowess(y, weights=np.ma.masked_array(np.ones(48), DURING)),
    "interval": lambda y: gpusmooth.fit(y).interval(simultaneous=True)[0],
    "poisson": lambda y: gpusmooth.fit(y, family="poisson").interval()[0],
    "surface": lambda y: gpusmooth.lowess_nd(y, x=Y.T),
    "stl": lambda y: gpusmooth.stl(y, period=(4, 6), seasonal="periodic").trend,
    "event": lambda y: gpusmooth.event_effect(y, during=DURING, season=4).total,
    "polyfit": lambda y: gpusmooth.polyfit(y, degree=2).singular_values,
    "select_frac": lambda y: gpusmooth.select_frac(y),
}


def test_unknown_or_missing_input_raises():
    batch = Batch(BatchArrays(Y))
    assert_array_equal(run_statistic(batch, compute_residuals, fitted=Y), np.zeros_like(Y))
    with pytest.raises(TypeError, match=r"missing \['fitted'\]"):
        run_statistic(batch, compute_residuals)
    with pytest.raises(TypeError, match=r"unknown names \['curve'\]"):
        run_statistic(batch, compute_residuals, fitted=Y, curve=Y)
    with pytest.raises(TypeError, match=r"unknown names \['during'\]"):
        run_statistic(batch.replace_arrays(inputs={"during": Y}), compute_residuals, fitted=Y)


def test_inconsistent_declaration_raises():
    with pytest.raises(TypeError, match="offset"):
        declare_statistic("undeclared_keyword", PER_POINT)(lambda chunk, offset: offset)
    with pytest.raises(ValueError, match="already declared"):
        declare_statistic("residuals", PER_POINT)(lambda chunk: chunk.y.values)


def test_spec_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(compute_residuals)) is compute_residuals


@pytest.mark.parametrize("name", CALLS)
def test_state_round_trips_without_private_names(name, monkeypatch):
    torch = pytest.importorskip("torch")
    compute, texts = Operation.run_on_views, []

    def compute_decoded(operation, views, out):
        text, widths = state.encode_operation(operation)
        decoded = state.decode_operation(text, widths)
        assert state.encode_operation(decoded) == (text, widths)
        texts.append(text)
        return compute(decoded, views, out)

    def compute_result_and_gradient():
        y = torch.tensor(Y, requires_grad=name in ("dates", "interval"))
        result = CALLS[name](y)
        return [result.detach(), *(torch.autograd.grad(result.sum(), y) if y.requires_grad else ())]

    expected = compute_result_and_gradient()
    monkeypatch.setattr(Operation, "run_on_views", compute_decoded)
    assert_array_equal(compute_result_and_gradient(), expected)
    assert {json.loads(text)["format"] for text in texts} == {2}
    assert not any("gpusmooth" in text or '"_' in text for text in texts)


def test_newer_state_format_raises():
    with pytest.raises(ValueError, match="format 3"):
        state.decode_operation('{"format":3}', [1])
