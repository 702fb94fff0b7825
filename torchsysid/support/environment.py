"""Keeping other libraries' changes out of the caller's process."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def kept_environment() -> Iterator[None]:
    """Undo whatever the block does to `os.environ` and to Python's global generator."""
    before, state = dict(os.environ), random.getstate()
    try:
        yield
    finally:
        random.setstate(state)
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update({k: v for k, v in before.items() if os.environ.get(k) != v})
