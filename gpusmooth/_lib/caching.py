"""Caches for values that are computed once."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class cached(Generic[T]):
    """A lock-free `functools.cached_property`.

    Python 3.11's holds one lock for all instances, which would serialize the worker threads.
    """

    def __init__(self, method: Callable[[Any], T]) -> None:
        self.method, self.__doc__ = method, method.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: Any = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self.name] = self.method(instance)
        return value


class IdentityCache:
    """Caches the latest value for each key, and reuses it while its owner is the same object.

    Weights that all series share are one array in every pass and chunk, so identity recognizes them
    without comparing values.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[object, Any]] = {}

    def get_or_compute(self, owner: object, compute: Callable[[], T], key: Hashable = None) -> T:
        entry = self._entries.get(key)
        if entry is None or entry[0] is not owner:
            entry = self._entries[key] = owner, compute()
        return entry[1]
