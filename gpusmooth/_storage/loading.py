"""The `load` function, which reads pickle and joblib files of any gpusmooth version."""

import importlib
import inspect
import io
import os
import pickle
from pathlib import Path
from typing import Any

from .._adapters.grouped_column import GroupedColumn
from .._execution.frameworks.state import State
from .results import restore_object

# Maps the first bytes of a file to the module that decompresses it. No pickle starts with them.
_COMPRESSION_MODULES = {
    b"\x78": "zlib",
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ": "lzma",
    b"\x5d\x00\x00": "lzma",
    b"\x04\x22\x4d\x18": "lz4.frame",
}


def _make_migrating_class(result_class: type) -> type:
    """Return a subclass whose instances become a `result_class` when given a format 1 state.

    The conversion is in place, because the unpickler has already stored references to them.
    """
    from .format1 import migrate_result

    def set_state(result: object, attributes: State) -> None:
        restored_result = restore_object(migrate_result(result_class.__name__, result, attributes))
        result.__class__, result.__dict__ = type(restored_result), vars(restored_result)

    def reduce_fields(result: tuple[object, ...]) -> object:
        """Pickle a named tuple from `_replace`, which has no state and so keeps this subclass."""
        return result_class, tuple(result)

    methods = {"__setstate__": set_state, "__reduce__": reduce_fields}
    return type(result_class.__name__, (result_class,), methods)


def _find_format1_global(module: str, name: str) -> object:
    """Return the replacement of the private global `module.name` of gpusmooth 0.2.0."""
    from .format1 import make_stub_class

    package, public_name = importlib.import_module("gpusmooth"), name.removeprefix("Surface")
    if module.startswith("gpusmooth._api.") and public_name in package.__all__:
        value = getattr(package, public_name)
        return _make_migrating_class(value) if isinstance(value, type) else value
    return GroupedColumn if name == "GroupedColumn" else make_stub_class(module, name)


def _unpickle(file: io.BytesIO) -> Any:
    """Unpickle `file` with joblib's unpickler, which also reads plain pickles."""
    from joblib.numpy_pickle import NumpyArrayWrapper, NumpyUnpickler

    class ArrayReader(NumpyArrayWrapper):
        def read_array(self, *arguments: object) -> Any:
            """Read an array of objects, which is a nested pickle, with the same migration."""
            return _unpickle(file) if self.dtype.hasobject else super().read_array(*arguments)

    class Unpickler(NumpyUnpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module.startswith("gpusmooth._"):
                return _find_format1_global(module, name)
            value = super().find_class(module, name)
            return ArrayReader if value is NumpyArrayWrapper else value

    if "ensure_native_byte_order" in inspect.signature(NumpyUnpickler).parameters:  # joblib 1.5
        return Unpickler("", file, ensure_native_byte_order=True).load()
    return Unpickler("", file).load()


def load(path: str | os.PathLike[str]) -> Any:
    """Load a pickle or joblib file that holds results or estimators of any gpusmooth version.

    Only files from gpusmooth 0.2.0 need it. Unpickling can run code, so load only trusted files.

    Parameters
    ----------
    path : str or path-like
        A file written by `pickle.dump` or `joblib.dump`, which may be compressed.

    Returns
    -------
    object
        The saved object, such as a `Fit`, or a dict or a scikit-learn pipeline that holds one.

    Examples
    --------
    >>> import pathlib, pickle, tempfile, gpusmooth
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "fit.pickle")
    ...     size = path.write_bytes(pickle.dumps(gpusmooth.fit([1, 3, 5, 7, 9, 11])))
    ...     gpusmooth.load(path).predict([2.5]).round(6)
    array([6.])
    """
    data = Path(path).read_bytes()
    for prefix, module in _COMPRESSION_MODULES.items():
        if data.startswith(prefix):
            data = importlib.import_module(module).decompress(data)
            break
    try:
        return _unpickle(io.BytesIO(data))
    except (EOFError, KeyError) as error:  # the unpickler raises KeyError for an unknown opcode
        raise pickle.UnpicklingError(
            f"path={str(path)!r} cannot be unpickled ({error!r}). Pass a complete pickle or joblib "
            "file, or use torch.export.load for an exported program."
        ) from error
