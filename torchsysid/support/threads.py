"""Running compiled work on several cores."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import chain, islice
from threading import Lock, local

import numpy as np
import torch

from torchsysid.support.environment import kept_environment

with kept_environment():
    from threadpoolctl import ThreadpoolController

_thread = local()
_limiting = Lock()
# For each open `workers` context, torch's thread count from before the first of them.
_thread_counts: list[int] = []


@cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (so that the controller finds SciPy's BLAS too)

    return ThreadpoolController().select(internal_api="openblas")


def _become_worker() -> None:
    _thread.is_worker = True
    torch.set_num_threads(1)
    np.seterr(all="ignore")  # a trial run that overflows is found by its values, and is no news


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep NumPy's and SciPy's BLAS from starting threads that would spin and hold up torch's."""
    with ExitStack() as stack:
        if _limiting.acquire(blocking=False):  # the limit is process-wide, so it has one owner
            stack.callback(_limiting.release)
            stack.enter_context(_blas().limit(limits=1))
        yield


@contextmanager
def workers() -> Iterator[ThreadPoolExecutor | None]:
    """A pool of one single-threaded worker per torch thread; `None` inside a worker.

    NumPy's BLAS and torch each keep a pool of spinning threads. Both are held to one thread
    for the duration, or they would fight the workers for the cores.
    """
    if getattr(_thread, "is_worker", False):
        yield None
    elif (pool := getattr(_thread, "pool", None)) is not None:
        yield pool
    else:
        count = next(iter(_thread_counts), torch.get_num_threads())
        _thread_counts.append(count)
        _thread.pool = pool = ThreadPoolExecutor(count, initializer=_become_worker)
        _thread.count = count
        try:
            torch.set_num_threads(1)
            with one_blas_thread():
                yield pool
        finally:
            _thread.pool = None
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(count)
            _thread_counts.pop()


def inside_workers() -> bool:
    """Whether this thread is inside `workers`, where every library runs on one thread."""
    return getattr(_thread, "is_worker", False) or getattr(_thread, "pool", None) is not None


def spread[A, B](function: Callable[[A], B], items: Iterable[A], ahead: int = 8) -> Iterator[B]:
    """`map` in order, on this thread's `workers` if any, with `ahead` items in flight for each."""
    pool, remaining = getattr(_thread, "pool", None), iter(items)
    first = list(islice(remaining, ahead * _thread.count if pool else 0))
    if pool is None or len(first) < 2:
        yield from map(function, chain(first, remaining))
        return
    running = deque(pool.submit(function, item) for item in first)
    del first
    try:
        while running:
            result = running.popleft().result()
            running.extend(pool.submit(function, item) for item in islice(remaining, 1))
            yield result
    finally:
        for future in running:
            future.cancel()
