"""Results and estimators pickle as a versioned state that names nothing private."""

import copy
import io
import pickle
import pickletools
import re

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import storage_cases as cases
from support.storage_cases import TARGETS, X, Y

import gpusmooth
from gpusmooth._engines.cuda.device import get_cuda_unavailable_reason
from gpusmooth._execution import schedule

PUBLIC_MODULES = {"gpusmooth", "gpusmooth.sklearn"}


class RecordingUnpickler(pickle.Unpickler):
    """Records the globals that a pickle names."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.globals = set()

    def find_class(self, module, name):
        self.globals.add((module, name))
        return super().find_class(module, name)


def assert_names_are_public(value):
    """Check the globals, and the strings too, which may be attributes or nested pickles."""
    data = pickle.dumps(value)
    (unpickler := RecordingUnpickler(data)).load()
    for module, name in unpickler.globals:
        assert not module.startswith("narwhals")
        if module.startswith("gpusmooth"):
            assert module in PUBLIC_MODULES
            assert name in {*gpusmooth.__all__, "LowessRegressor", "LowessSmoother"}
    assert b"gpusmooth._" not in data
    if all(re.match("gpusmooth|numpy|builtins", module) for module, _ in unpickler.globals):
        strings = {text for _, text, _ in pickletools.genops(data) if isinstance(text, str)}
        attributes = strings - {name for _, name in unpickler.globals}
        assert not [text for text in attributes if text.startswith("_")]


def assert_same_outputs(actual_result, expected_result, at):
    assert type(actual_result) is type(expected_result)
    actual, expected = (cases.compute_outputs(r, at) for r in (actual_result, expected_result))
    for name in expected:
        assert cases.describe_labels(actual[name]) == cases.describe_labels(expected[name]), name
        assert_array_equal(cases.to_floats(actual[name]), cases.to_floats(expected[name]), name)


def copy_with_joblib(value):
    joblib.dump(value, file := io.BytesIO())
    return joblib.load(io.BytesIO(file.getvalue()))


def copy_with_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("library", cases.CASE_FACTORIES)
def test_every_result_round_trips_with_public_names(library):
    pytest.importorskip(library)
    for result, at in cases.make_cases(library).values():
        assert_same_outputs(copy_with_pickle(result), result, at)
        assert_names_are_public(result)  # now that its caches are filled


def test_cupy_results_round_trip_with_public_names():
    cupy = pytest.importorskip("cupy")
    if reason := get_cuda_unavailable_reason():
        pytest.skip(reason)
    result = gpusmooth.fit(cupy.asarray(Y), it=1, noise="independent", engine="matrix")
    assert_same_outputs(copy_with_pickle(result), result, TARGETS)
    assert_names_are_public(result)


def test_dask_results_stay_lazy_and_have_public_names():
    da = pytest.importorskip("dask.array")
    y = da.from_array(Y, (1, -1))
    for result, at in cases.make_tensor_cases(y).values():
        assert_names_are_public(result)
        actual, expected = (
            cases.compute_outputs(r, at) for r in (copy_with_pickle(result), result)
        )
        for name in expected.keys() & {"predict", "trend", "total"}:
            assert isinstance(actual[name], da.Array)
            assert_array_equal(actual[name], expected[name])


@pytest.mark.parametrize("method", ["joblib", "cloudpickle", "deepcopy"])
def test_other_serializers_round_trip(method):
    copy_value = {"joblib": copy_with_joblib, "deepcopy": copy.deepcopy}.get(method)
    for name, (result, at) in cases.make_cases("numpy").items():
        if name in ("robust", "surface", "polyfit", "stl", "season"):
            if copy_value is None:
                restored = pickle.loads(pytest.importorskip(method).dumps(result))
            else:
                restored = copy_value(result)
            assert_same_outputs(restored, result, at)


def test_estimators_round_trip_with_public_names():
    pytest.importorskip("sklearn")
    for estimator, rows in cases.make_estimators().values():
        assert_names_are_public(estimator)
        restored = copy_with_joblib(estimator)
        assert vars(restored).keys() == vars(estimator).keys()
        actual, expected = (cases.apply_estimator(e, rows) for e in (restored, estimator))
        assert_array_equal(actual, expected)


def test_loading_runs_no_statistic(monkeypatch):
    data = pickle.dumps([result for result, _ in cases.make_cases("numpy").values()])
    monkeypatch.setattr(schedule, "bind_statistic", None)
    assert_array_equal(pickle.loads(data)[0].fitted.shape, Y.shape)


def test_fit_pickles_one_copy_of_y_and_ignores_later_changes():
    y = np.random.default_rng(0).normal(size=(50, 100))
    data = pickle.dumps(fit := gpusmooth.fit(y, it=0, engine="matrix"))
    assert len(data) < 2.1 * y.nbytes  # y and the curve
    y[...] = 0
    assert pickle.dumps(fit) == data


def test_unit_of_x_ignores_later_changes():
    units = pytest.importorskip("astropy.units")
    fit = gpusmooth.fit(Y, x=(x := X * units.km))
    expected = fit.predict(3 * units.km)
    x <<= units.m
    assert_array_equal(copy_with_pickle(fit).predict(3 * units.km), expected)


def test_column_inserted_after_fitting_is_ignored():
    pl = pytest.importorskip("polars")
    fit = gpusmooth.fit(table := pl.DataFrame({"a": Y[0], "b": Y[1]}))
    table.insert_column(0, pl.Series("text", ["a"] * len(table)))
    assert_same_outputs(copy_with_pickle(fit), fit, TARGETS)


def test_ambiguous_row_labels_still_raise():
    pd = pytest.importorskip("pandas")
    fit = gpusmooth.fit(pd.Series(Y[0]).iloc[::-1])
    with pytest.raises(ValueError, match="index") as expected:
        fit.predict(TARGETS)
    with pytest.raises(ValueError, match=re.escape(str(expected.value))):
        copy_with_pickle(fit).predict(TARGETS)


def test_groups_with_different_periods_round_trip():
    pd = pytest.importorskip("pandas")
    dates = [*pd.date_range("2024", periods=21), *pd.date_range("2024", periods=36, freq="MS")]
    table = pd.DataFrame({"key": [0] * 21 + [1] * 36, "date": dates, "y": Y.ravel()[:57]})
    y, during = gpusmooth.grouped(table, "y", by="key"), np.arange(57) % 30 == 10
    assert_names_are_public(y)
    decomposition = gpusmooth.stl(y, x="date")
    assert_same_outputs(copy_with_pickle(decomposition), decomposition, None)
    table["date"] = [*pd.date_range("2024", periods=21, freq="QS"), *dates[21:]]
    y = gpusmooth.grouped(table, "y", by="key")
    effect = gpusmooth.event_effect(y, x="date", during=during, season="1Y", it=1)
    assert_same_outputs(copy_with_pickle(effect), effect, None)


def test_replaced_named_tuple_round_trips():
    restored = copy_with_pickle(gpusmooth.stl(Y, period=4)._replace(weights=None))
    assert type(restored) is gpusmooth.Decomposition and restored.weights is None


def test_newer_format_raises():
    with pytest.raises(ValueError, match="format 3.*Upgrade gpusmooth"):
        gpusmooth.restore_object({"format": 3})
    estimator = pytest.importorskip("gpusmooth.sklearn").LowessSmoother()
    with pytest.raises(ValueError, match="format 3.*Upgrade gpusmooth"):
        estimator.__setstate__({"format": 3})
