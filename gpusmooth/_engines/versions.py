"""The supported versions of Numba and CuPy. Importing this module imports neither."""

import re
from types import ModuleType

# Equal to the lower bounds of the extras in pyproject.toml, which pip enforces only for an extra.
MIN_VERSIONS = {"numba": (0, 63), "cupy": (14, 2)}


class CompilationError(RuntimeError):
    """Numba failed to compile a kernel, for example because its private API has changed."""


class IncompatibilityReason(str):
    """The reason why an installed library is unusable, which is reported in a warning.

    A plain `str` reason means that the library or the hardware is absent, or is disabled.
    """


def classify_import_error(module_name: str, error: Exception, reason: str) -> str:
    """Return `reason`, as an `IncompatibilityReason` unless `error` says the module is absent."""
    is_absent = isinstance(error, ModuleNotFoundError) and error.name == module_name
    return reason if is_absent else IncompatibilityReason(reason)


def get_version_error(library: ModuleType) -> str | None:
    """Return the reason and the remedy if `library` is older than `MIN_VERSIONS`, else None."""
    major, minor = MIN_VERSIONS[library.__name__]
    if tuple(map(int, re.findall(r"\d+", library.__version__)[:2])) >= (major, minor):
        return None
    return IncompatibilityReason(
        f"{library.__name__} {library.__version__} is not supported. "
        f"Upgrade it to {major}.{minor} or later"
    )


def format_api_error(library: ModuleType, error: Exception) -> str:
    """Return the reason and the remedy for an `error` raised by the private API of `library`."""
    major, minor = MIN_VERSIONS[library.__name__]
    cause = " ".join(str(error).split())[:300]
    return IncompatibilityReason(
        f"{library.__name__} {library.__version__} failed ({type(error).__name__}: {cause}). "
        f"Upgrade gpusmooth, or install {library.__name__} {major}.{minor}"
    )
