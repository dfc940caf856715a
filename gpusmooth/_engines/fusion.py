"""Row functions: array code that a GPU runs as one kernel."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from .base import Engine

P = ParamSpec("P")
R = TypeVar("R")


def fuse_rows(
    function: Callable[Concatenate[Engine, P], R],
) -> Callable[Concatenate[Engine, P], R]:
    """Make a GPU run `function` as one kernel. Every other engine calls it unchanged.

    The function must be pure. It takes the engine, and returns arrays or tuples of them.
    Its arguments are 2-D arrays with B rows or one, floats, and tuples of these. Any other
    argument, including an int, must be hashable, and each of its values compiles another kernel.

    It may use operators, `@fused` formulas, other row functions, and the functions of `engine.xp`
    and `engine.rows` that `cuda.tracing` defines. It cannot read the shape or a value of an array,
    slice one, or use `engine.requirements`.

    >>> import numpy as np
    >>> from gpusmooth._engines.fusion import fuse_rows
    >>> from gpusmooth._engines.matrix.engine import MatrixEngine
    >>> @fuse_rows
    ... def normalize_rows(engine, values):
    ...     return values / engine.xp.sum(values, axis=1, keepdims=True)
    >>> normalize_rows(MatrixEngine.from_namespace(np, "cpu"), np.array([[1.0, 3.0]]))
    array([[0.25, 0.75]])
    """

    @functools.wraps(function)
    def dispatch(engine: Engine, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return engine.call_row_function(function, args, kwargs)

    return dispatch
