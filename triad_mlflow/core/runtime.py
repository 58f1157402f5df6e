"""Execution support: Numba compilation, thread pools and garbage collection."""

import gc
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

# `contract` allows fused multiply-adds. The other fast-math flags assume that there is no NaN.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
_thread_state = threading.local()


def kernel(function: Function) -> Function:
    """Decorate a function so that Numba compiles it on first use and caches it on disk."""
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # Neither the package directory nor the user's cache is writable.
        return cast(Function, numba.njit(**_OPTIONS)(function))


def inline_kernel(function: Function) -> Function:
    """Decorate a helper so that Numba inlines it into the kernels that call it."""
    return cast(Function, numba.njit(inline="always", **_OPTIONS)(function))


def get_thread_count() -> int:
    """Return `NUMBA_NUM_THREADS`, which defaults to the cores that this process may use."""
    return int(vars(numba.config)["NUMBA_NUM_THREADS"])


def map_blocks(
    function: Callable[[int, int], Result], item_count: int, block_size: int
) -> list[Result]:
    """Call `function(start, stop)` on each block in parallel, and return the results in order.

    The thread pool lasts for one call: Numba's pools are not all safe in a threaded server, and a
    persistent pool would not survive a fork. A nested call runs serially.
    """
    if 0 < item_count <= block_size:
        return [function(0, item_count)]
    starts = range(0, item_count, block_size)
    worker_count = min(get_thread_count(), len(starts))
    if worker_count < 2 or getattr(_thread_state, "is_worker", False):
        return [function(start, min(start + block_size, item_count)) for start in starts]

    pending_starts = iter(starts)
    results = {}

    def run_worker() -> None:
        _thread_state.is_worker = True
        try:
            for start in pending_starts:
                results[start] = function(start, min(start + block_size, item_count))
        finally:
            _thread_state.is_worker = False

    with ThreadPoolExecutor(worker_count - 1) as pool:
        futures = [pool.submit(run_worker) for _ in range(worker_count - 1)]
        run_worker()
    for future in futures:
        future.result()
    return [results[start] for start in starts]


def run_in_pairs(jobs: Iterable[Callable[[], Result]]) -> Iterator[Result]:
    """Yield the jobs' results in order, running two at a time to overlap their serial parts."""
    futures: deque[Future[Result]] = deque()
    worker_count = min(get_thread_count(), 2)
    with ThreadPoolExecutor(worker_count) as pool:
        for job in jobs:
            futures.append(pool.submit(job))
            if len(futures) > worker_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


@contextmanager
def disable_gc() -> Iterator[None]:
    """Pause the cycle collector, which triples the time to create many long-lived objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
