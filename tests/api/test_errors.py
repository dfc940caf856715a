"""An invalid argument raises an error that names it, prints its value and gives the remedy."""

import numpy as np
import pytest

import gpusmooth

Y = np.ones((3, 10))
DATES = np.arange(10).astype("M8[D]")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("y", {"y": 3.0}),
        ("y", {"y": Y * 1j}),
        ("y", {"y": ["a", "b"]}),
        ("y", {"y": ["1", None]}),
        ("y", {"y": DATES}),
        ("y", {"y": [[1, 2], [3]]}),
        ("x", {"x": np.arange(9)}),
        ("x", {"x": np.ones((2, 10))}),
        ("x", {"x": np.ones((2, 3, 10))}),
        ("x", {"x": list("abcdefghij")}),
        ("x", {"x": 1.0}),
        ("frac and bandwidth", {"frac": 0.5, "bandwidth": 1}),
        ("frac", {"frac": 0}),
        ("frac", {"frac": -1}),
        ("frac", {"frac": np.nan}),
        ("frac", {"frac": "0.3"}),
        ("frac", {"frac": [0.5, 0.5]}),
        ("neighbors", {"neighbors": 2.5}),
        ("neighbors", {"neighbors": 0}),
        ("bandwidth", {"bandwidth": -1}),
        ("bandwidth", {"bandwidth": np.inf}),
        ("bandwidth", {"bandwidth": np.timedelta64(3, "D")}),
        ("bandwidth", {"bandwidth": 3, "x": DATES}),
        ("bandwidth", {"bandwidth": np.timedelta64(1, "M"), "x": DATES}),
        ("bandwidth", {"bandwidth": "30", "x": DATES}),
        ("bandwidth", {"bandwidth": "soon", "x": DATES}),
        ("at", {"at": "2600-01-01", "x": DATES.astype("M8[ns]")}),
        ("x", {"at": DATES.astype("M8[ns]"), "x": DATES - np.timedelta64(200_000, "D")}),
        ("weights", {"weights": -Y}),
        ("weights", {"weights": Y * np.inf}),
        ("weights", {"weights": np.ones(3)}),
        ("at", {"at": np.ones((2, 4))}),
        ("at", {"at": DATES}),
        ("at", {"at": [1.0], "x": DATES}),
        ("at", {"at": ["soon"], "x": DATES}),
        ("it", {"it": -1}),
        ("it", {"it": 1.5}),
        ("degree", {"degree": 3}),
        ("kernel", {"kernel": "box"}),
        ("axis", {"axis": 2}),
        ("axis", {"axis": "time"}),
        ("device", {"device": "tpu"}),
        ("engine", {"engine": "fast"}),
        ("workers", {"workers": 0}),
        ("extrapolate", {"extrapolate": "no"}),
    ],
)
def test_lowess_errors_name_the_argument(name, arguments):
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b.*\. [A-Z]"):
        gpusmooth.lowess(**{"y": Y} | arguments)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("Only y", lambda: gpusmooth.lowess(Y, np.arange(10))),
        ("derivative", lambda: gpusmooth.fit(Y).predict(derivative=2)),
        ("unit", lambda: gpusmooth.fit(Y, x=DATES).predict(derivative=1, unit=3)),
        ("level", lambda: gpusmooth.fit(Y).interval(level=95)),
        ("kind", lambda: gpusmooth.fit(Y).interval(kind="wide")),
        ("x", lambda: gpusmooth.kernel_matrix(np.ones((5, 1)))),
        ("weights", lambda: gpusmooth.lowess(Y, weights="w")),
        ("criterion", lambda: gpusmooth.select_frac(Y, criterion="bic")),
        ("candidates", lambda: gpusmooth.select_frac(Y, candidates=[0.5, -2])),
        ("degree", lambda: gpusmooth.polyfit(Y, degree=1000)),
        ("during", lambda: gpusmooth.event_effect(Y, during=np.arange(10))),
        ("x", lambda: gpusmooth.lowess_nd(Y, x=np.ones((2, 10)))),
        ("x", lambda: gpusmooth.lowess_nd(Y, x=np.ones((10, 9)), degree=2)),
        ("at", lambda: gpusmooth.lowess_nd(Y, x=np.ones((10, 2)), at=np.ones((4, 3)))),
    ],
)
def test_other_functions_errors_name_the_argument(name, call):
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b.*\. [A-Z]"):
        call()


def test_oversized_matrix_raises_memory_error():
    with pytest.raises(MemoryError, match="^x and at .* call lowess"):
        gpusmooth.kernel_matrix(np.arange(10**6))


def test_series_above_length_limit_raises():
    with pytest.raises(ValueError, match="^y has .* Smooth"):
        gpusmooth.lowess(np.broadcast_to(0.0, 2**31))


def test_arrays_on_different_devices_raise():
    xp = pytest.importorskip("array_api_strict")
    other_device_array = xp.ones(10, device=xp.Device("device1"))
    for y, x in [(other_device_array, xp.ones(10)), (np.ones(10), other_device_array)]:
        with pytest.raises(ValueError, match="^x is .* Move x to y's device"):
            gpusmooth.lowess(y, x=x)
    with pytest.raises(ValueError, match="^engine='compiled' .* Leave"):
        gpusmooth.lowess(other_device_array, engine="compiled")
    with pytest.raises(ValueError, match="^device='cuda' .* Move y"):
        gpusmooth.lowess(other_device_array, device="cuda")


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ({"frac": np.inf}, "greater than 0.$"),
        ({"neighbors": 0}, "at least 1.$"),
        ({"y": ["a", "b"]}, "must hold real numbers. Convert"),
        ({"x": list("abcdefghij")}, "real numbers, dates or durations"),
        ({"during": np.arange(10)}, "must hold booleans"),
    ],
)
def test_remedy_matches_the_argument(arguments, remedy):
    function = gpusmooth.event_effect if "during" in arguments else gpusmooth.lowess
    with pytest.raises((TypeError, ValueError), match=remedy):
        function(**{"y": Y} | arguments)


@pytest.mark.parametrize(
    ("call", "allowed", "rejected"),
    [
        (
            lambda length: gpusmooth.lowess(np.broadcast_to(0.0, (0, length)), at=[]),
            [2**30],
            [2**30 + 1],
        ),
        (lambda value: gpusmooth.polyfit(Y[:0], degree=value), [0, 200], [-1, 201]),
        (lambda value: gpusmooth.fit(Y).interval(level=value), [0.001, 0.999], [0, 1]),
        (lambda value: gpusmooth.fit(Y, degree=2).predict(derivative=value), [0, 2], [-1, 3]),
        (
            lambda value: gpusmooth.select_frac(Y, candidates=value),
            [[1e-9, 1, 3]],
            [[0], [np.inf], [], [[1]]],
        ),
        (lambda value: gpusmooth.lowess_nd(Y[:0], x=np.ones((10, value))), [1, 35], [0, 36]),
        (lambda value: gpusmooth.lowess_nd(Y, x=np.ones(value)), [10], [(), (10, 1, 1)]),
        (lambda value: gpusmooth.kernel_matrix(value), [[1]], [1]),
    ],
)
def test_documented_limits_are_exact(call, allowed, rejected):
    for value in allowed:
        call(value)
    for value in rejected:
        with pytest.raises(ValueError, match=r"\. [A-Z]"):
            call(value)


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (gpusmooth.lowess, {"y": 3.25}, "3.25"),
        (gpusmooth.lowess, {"frac": -0.25}, "-0.25"),
        (gpusmooth.lowess, {"frac": [0.5, -0.75, 1]}, "-0.75"),
        (gpusmooth.lowess, {"frac": 0.25, "neighbors": 7}, "0.25 and 7"),
        (gpusmooth.lowess, {"neighbors": 2.5}, "2.5"),
        (gpusmooth.lowess, {"bandwidth": -17}, "-17"),
        (gpusmooth.lowess, {"bandwidth": "17D"}, "'17D'"),
        (gpusmooth.lowess, {"bandwidth": 17, "x": DATES}, "17"),
        (gpusmooth.lowess, {"period": -17}, "-17"),
        (gpusmooth.lowess, {"period": 17, "side": "left", "neighbors": 3}, "17"),
        (gpusmooth.lowess, {"max_gap": -17}, "-17"),
        (gpusmooth.lowess, {"weights": -17 * Y}, "-17"),
        (gpusmooth.lowess, {"it": -17}, "-17"),
        (gpusmooth.lowess, {"degree": 17}, "17"),
        (gpusmooth.lowess, {"quantile": 17}, "17"),
        (gpusmooth.lowess, {"axis": 17}, "17"),
        (gpusmooth.lowess, {"workers": -17}, "-17"),
        (gpusmooth.lowess, {"at": "2600-01-01", "x": DATES.astype("M8[ns]")}, "2600-01-01"),
        (gpusmooth.lowess_nd, {"x": np.ones((10, 2)), "at": np.ones((4, 17))}, "17"),
        (gpusmooth.select_frac, {"candidates": [0.5, -17]}, "-17"),
        (gpusmooth.polyfit, {"degree": 217}, "217"),
        (gpusmooth.stl, {"period": -17}, "-17"),
        (gpusmooth.stl, {"period": 2, "seasonal": 18}, "18"),
        (gpusmooth.stl, {"period": 2, "seasonal": (17, 19)}, "(17, 19)"),
        (gpusmooth.stl, {"period": 2, "trend_jump": -17}, "-17"),
    ],
)
def test_range_errors_print_the_value(function, arguments, expected):
    with pytest.raises((TypeError, ValueError)) as error:
        function(**{"y": Y} | arguments)
    assert expected in str(error.value)


@pytest.mark.parametrize("name", ["frac", "weights"])
def test_range_errors_print_the_value_of_a_non_numpy_array(name):
    xp = pytest.importorskip("array_api_strict")
    with pytest.raises(ValueError, match=f"^{name} .*-17"):
        gpusmooth.lowess(xp.ones((10, 10)), **{name: xp.full(10, -17.0)})
