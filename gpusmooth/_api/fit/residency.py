"""The ownership of a `Fit`'s inputs: a copy on the host, or for `device="cuda"` one on the GPU."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from ..._engines.cuda.support import is_out_of_memory
from ..._execution.resident import ResidentBatch
from ..._lib.caching import cached
from ..._lib.typing import Array
from ..call import LabeledBatch
from .gaussian import BatchFit

T = TypeVar("T")

_resident_batches: "weakref.WeakKeyDictionary[BatchFit, ResidentBatch]" = (
    weakref.WeakKeyDictionary()
)


class _InputCopy(NamedTuple):
    part: LabeledBatch
    resident: ResidentBatch | None  # if the arrays of `part` were uploaded from NumPy

    @classmethod
    def from_part(cls, part: LabeledBatch) -> "_InputCopy":
        resident = ResidentBatch.from_host(part.batch)
        return cls(part.with_batch(resident.batch) if resident else part.copy_arrays(), resident)

    def move_to_host(self) -> "_InputCopy":
        if self.resident is None:
            return self
        return _InputCopy(self.part.with_batch(self.resident.download_batch()), None)


def download_results(batch_fit: BatchFit, results: Sequence[Array]) -> Sequence[Array]:
    """Return `results` of `batch_fit` in the array library of the caller's y."""
    resident = _resident_batches.get(batch_fit)
    return resident.download_results(results) if resident else results


def download_state(batch_fit: BatchFit, state: dict[str, Any]) -> dict[str, Any]:
    """Return the stored `state` of `batch_fit`, with arrays in the library of the caller's y."""
    resident = _resident_batches.get(batch_fit)
    if resident is None:
        return state
    with resident.hold_exclusively():
        return resident.download_state(state)


class BatchFitOwner:
    """Fits copies of `parts`. Those on a GPU return to the host if its memory runs out."""

    _input_copies: Sequence[_InputCopy] = ()  # a restored fit has only `_batch_fits`

    def __init__(
        self, parts: Sequence[LabeledBatch], make_batch_fit: Callable[[LabeledBatch], BatchFit]
    ) -> None:
        self._make_batch_fit = make_batch_fit
        self._input_copies = [*map(_InputCopy.from_part, parts)]
        self._call_with_recovery(lambda: self._batch_fits)

    @cached
    def _batch_fits(self) -> list[BatchFit]:
        batch_fits = []
        for part, resident in self._input_copies:
            batch_fits.append(batch_fit := self._make_batch_fit(part))
            if resident:
                _resident_batches[batch_fit] = resident
        return batch_fits

    def _call_with_recovery(self, compute: Callable[[], T]) -> T:
        """Return `compute()`. If resident data exhausts the GPU, refit with streaming and retry."""
        residents = [copy.resident for copy in self._input_copies if copy.resident]
        with contextlib.ExitStack() as stack:
            for resident in residents:
                stack.enter_context(resident.hold_exclusively())
            try:
                return compute()
            except Exception as error:
                if not (residents and is_out_of_memory(error)):
                    raise
            vars(self).pop("_batch_fits", None)  # which frees the cached statistics
            self._input_copies = [copy.move_to_host() for copy in self._input_copies]
        return compute()
