"""Worker threads, which end with the call or stay in a pool, and their cancellation."""

import contextlib
import functools
import math
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Protocol, TypeVar

import numpy as np

T = TypeVar("T")

JOIN_TIMEOUT_SECONDS = 0.3  # how long Ctrl-C waits for the worker threads
# Windows cannot interrupt a wait on a lock. It handles Ctrl-C only after the wait has timed out.
POLL_INTERVAL_SECONDS = 0.1


class Cancelled(Exception):
    """Ends a worker's chunk after another worker has failed or the user has pressed Ctrl-C."""


class CancellationToken:
    def __init__(self) -> None:
        self.flag = np.zeros((1, 1), np.int64)  # an array, so that compiled kernels can read it

    def cancel(self) -> None:
        self.flag[0, 0] = 1

    def raise_if_cancelled(self) -> None:
        if self.flag[0, 0]:
            raise Cancelled


class _Lock(Protocol):
    def acquire(self, *, timeout: float) -> bool: ...
    def release(self) -> None: ...


@contextlib.contextmanager
def hold_lock(lock: _Lock) -> Iterator[None]:
    """Hold `lock` like `with lock`, but stay interruptible by Ctrl-C on every platform."""
    while not lock.acquire(timeout=POLL_INTERVAL_SECONDS):
        pass
    try:
        yield
    finally:
        lock.release()


def _get_next_item(items: queue.SimpleQueue[T]) -> T:
    """Wait for the next of `items`, and stay interruptible by Ctrl-C on every platform."""
    while True:
        with contextlib.suppress(queue.Empty):
            return items.get(timeout=POLL_INTERVAL_SECONDS)


class _Worker(Protocol):
    def start(self) -> None: ...
    def is_alive(self) -> bool: ...
    def join(self, timeout: float) -> None: ...


def _map_in_workers(
    make_worker: Callable[[Callable[[], None]], _Worker],
    function: Callable[[T], object],
    items: Sequence[T],
    thread_count: int,
    cancel: Callable[[], object],
) -> Generator[T]:
    pending_items = deque(items)
    outcomes: queue.SimpleQueue[T | BaseException] = queue.SimpleQueue()

    def run_worker() -> None:
        while True:
            try:
                item = pending_items.popleft()
            except IndexError:
                return None
            try:
                function(item)
            except BaseException as error:
                return outcomes.put(error)
            outcomes.put(item)

    workers = [make_worker(run_worker) for _ in items[:thread_count]]
    deadline = math.inf
    try:
        for worker in workers:
            worker.start()
        for _ in items:
            if isinstance(outcome := _get_next_item(outcomes), BaseException):
                raise outcome
            yield outcome
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt):
            deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
        pending_items.clear()
        cancel()
        raise
    finally:
        for worker in workers:
            while worker.is_alive() and time.monotonic() < deadline:
                worker.join(POLL_INTERVAL_SECONDS)


def map_in_threads(
    function: Callable[[T], object],
    items: Sequence[T],
    thread_count: int,
    cancel: Callable[[], object] = lambda: None,
) -> Generator[T]:
    """Yield each of `items` once `function` has run on it. On an error or Ctrl-C, call `cancel`.

    The calling thread only waits, so Ctrl-C reaches it at once. A worker in a long step, such as a
    sort, exits after that step. `concurrent.futures` rejects work once the main thread has ended.
    """

    def make_thread(target: Callable[[], None]) -> _Worker:
        return threading.Thread(target=target, name="gpusmooth", daemon=True)

    return _map_in_workers(make_thread, function, items, thread_count, cancel)


class _PoolTask:
    """A worker that runs on a pool's thread. It is not alive while it waits in the queue."""

    def __init__(self, tasks: "queue.SimpleQueue[_PoolTask]", target: Callable[[], None]) -> None:
        self._tasks, self._target, self._running_lock = tasks, target, threading.Lock()

    def start(self) -> None:
        self._tasks.put(self)

    def run(self) -> None:
        with self._running_lock:
            self._target()

    def is_alive(self) -> bool:
        return self._running_lock.locked()

    def join(self, timeout: float) -> None:
        if self._running_lock.acquire(timeout=timeout):
            self._running_lock.release()


class ThreadPool:
    """Daemon threads that live until the process exits, and that concurrent callers share.

    They keep their thread-local state, such as a cuBLAS handle, between calls. A function that runs
    on a pool must not wait for the same pool.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._reset_state()
        if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
            os.register_at_fork(after_in_child=self._reset_state)

    def _reset_state(self) -> None:
        self._tasks: queue.SimpleQueue[_PoolTask] = queue.SimpleQueue()
        self._size, self._size_lock = 0, threading.Lock()

    def _run_tasks(self) -> None:
        while True:
            self._tasks.get().run()  # an idle thread holds no reference to its last task

    def grow_to(self, thread_count: int) -> None:
        """Start threads until the pool has at least `thread_count`."""
        with self._size_lock:
            while self._size < thread_count:
                threading.Thread(target=self._run_tasks, name=self._name, daemon=True).start()
                self._size += 1

    def map(
        self,
        function: Callable[[T], object],
        items: Sequence[T],
        thread_count: int,
        cancel: Callable[[], object] = lambda: None,
    ) -> Generator[T]:
        """Run `map_in_threads` on at most `thread_count` of the threads that `grow_to` started."""
        make_task = functools.partial(_PoolTask, self._tasks)
        return _map_in_workers(make_task, function, items, thread_count, cancel)
