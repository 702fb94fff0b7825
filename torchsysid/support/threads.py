"""Running compiled work on several cores."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import islice
from threading import local
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

A = TypeVar("A")
B = TypeVar("B")
_thread = local()


@cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (so that the controller finds SciPy's BLAS too)

    return ThreadpoolController().select(internal_api="openblas")


def _become_worker() -> None:
    _thread.is_worker = True
    torch.set_num_threads(1)


@contextmanager
def workers() -> Iterator[ThreadPoolExecutor | None]:
    """Lend one single-threaded worker per torch thread; `None` if the caller is a worker itself.

    NumPy's BLAS and torch each keep a pool of spinning threads. Both are held to one thread
    for the duration, or they would fight the workers for the cores.
    """
    if getattr(_thread, "is_worker", False):
        yield None
    elif (pool := getattr(_thread, "pool", None)) is not None:
        yield pool
    else:
        count = torch.get_num_threads()
        _thread.pool = pool = ThreadPoolExecutor(count, initializer=_become_worker)
        _thread.count = count
        try:
            torch.set_num_threads(1)
            with _blas().limit(limits=1):
                yield pool
        finally:
            _thread.pool = None
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(count)


def spread(function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """`map` in order, on the workers that are on loan, with a bounded number of items in flight."""
    pool = getattr(_thread, "pool", None)
    remaining = iter(items)
    while batch := list(islice(remaining, 8 * _thread.count if pool else 1)):
        yield from pool.map(function, batch) if pool and len(batch) > 1 else map(function, batch)
