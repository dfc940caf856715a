"""The pool of long-lived threads under errors, Ctrl-C, forks and concurrent callers."""

import multiprocessing
import signal
import sys
import threading
import weakref

import pytest

from gpusmooth._lib.threads import ThreadPool

TIMEOUT_SECONDS = 60


@pytest.fixture(scope="module")
def pool():
    pool = ThreadPool("test-pool")
    pool.grow_to(2)
    return pool


def check_pool_works(pool):
    pool.grow_to(2)
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)  # which needs both threads
    assert sorted(pool.map(lambda _: barrier.wait(), range(4), 2)) == [0, 1, 2, 3]


def test_error_cancels_the_other_workers_and_waits_for_them(pool):
    def run_item(index):
        barrier.wait()
        if index == 0:
            raise ValueError(index)
        outcomes.append(cancelled.wait(TIMEOUT_SECONDS))

    barrier, cancelled = threading.Barrier(2, timeout=TIMEOUT_SECONDS), threading.Event()
    outcomes = []
    with pytest.raises(ValueError, match="0"):
        list(pool.map(run_item, range(5), 2, cancelled.set))
    assert outcomes == [True]
    check_pool_works(pool)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs SIGINT")
def test_ctrl_c_returns_while_a_worker_is_busy(pool):
    def interrupt_and_wait(_):
        signal.pthread_kill(caller_id, signal.SIGINT)
        released.wait(TIMEOUT_SECONDS)
        finished.set()

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread handles signals")
    caller_id, released, finished = threading.get_ident(), threading.Event(), threading.Event()
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(pool.map(interrupt_and_wait, [None], 1))
        assert not finished.is_set()
    finally:
        released.set()
        signal.signal(signal.SIGINT, original_handler)
    check_pool_works(pool)


def test_caller_does_not_wait_for_a_thread_that_another_caller_holds(pool):
    def hold_thread(_):
        started.set()
        released.wait(TIMEOUT_SECONDS)

    started, released = threading.Event(), threading.Event()
    other_caller = threading.Thread(target=list, args=[pool.map(hold_thread, [None], 1)])
    other_caller.start()
    started.wait(TIMEOUT_SECONDS)
    assert list(pool.map(abs, range(3), 2)) == [0, 1, 2] and other_caller.is_alive()
    released.set()
    other_caller.join()


def test_idle_threads_hold_no_item(pool):
    item, collected = set(), threading.Event()
    weakref.finalize(item, collected.set)
    list(pool.map(len, [item], 1))
    del item
    assert collected.wait(TIMEOUT_SECONDS)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_starts_its_own_threads(pool):
    context = multiprocessing.get_context("fork")
    child = context.Process(target=check_pool_works, args=[pool], daemon=True)
    child.start()
    child.join(TIMEOUT_SECONDS)
    assert child.exitcode == 0
