"""Ending a command in good order on SIGTERM, and keeping signals from splitting a save."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# A shell reports a process that a signal has ended as 128 plus the signal's number.
INTERRUPTED = 128 + signal.SIGINT
TERMINATED = 128 + signal.SIGTERM


class Terminated(SystemExit):
    """The process received SIGTERM."""


@contextmanager
def ending_on_sigterm() -> Iterator[None]:
    """Raise `Terminated` on SIGTERM, so that locks and unfinished files are removed."""
    received = threading.Event()

    def terminate(*_: object) -> None:
        received.set()
        raise Terminated(TERMINATED)

    try:
        with _handling(signal.SIGTERM, terminate):
            yield
    finally:
        if received.is_set():  # a library may have dropped the exception, or raised its own
            raise Terminated(TERMINATED)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ignore Ctrl-C, and put SIGTERM off until the end."""
    received = threading.Event()
    try:
        with (
            _handling(signal.SIGINT, lambda *_: None),
            _handling(signal.SIGTERM, lambda *_: received.set()),
        ):
            yield
    finally:
        if received.is_set():
            signal.raise_signal(signal.SIGTERM)


@contextmanager
def _handling(number: signal.Signals, handler: Callable[..., None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # only the main thread gets signals, or may set their handlers
        return
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)
