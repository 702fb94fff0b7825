"""A TensorBoard log that a training run can do without."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger


class OptionalLogger(TensorBoardLogger):
    """If a write fails, it warns with the log's path and writes no more; training goes on."""

    failed = False

    def _attempt(self, write: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.failed:
            return None
        try:
            return write(*args, **kwargs)
        except Exception as error:  # TensorBoard's file layer has error classes of its own
            if not self.failed:
                message = f"Training goes on without the TensorBoard log in {self.log_dir}: {error}"
                warnings.warn(message, stacklevel=1)
            self.failed = True
            return None

    @property
    def experiment(self) -> Any:
        """The `SummaryWriter`, with every call made through `_attempt`."""
        return _Writer(self._call_writer)

    def _call_writer(self, method: str, *args: Any, **kwargs: Any) -> Any:
        logger: Any = super()  # its `experiment` opens the file on first use, which may fail too
        return self._attempt(lambda: getattr(logger.experiment, method)(*args, **kwargs))

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        self._attempt(super().log_hyperparams, *args, **kwargs)

    def save(self) -> None:
        self._attempt(super().save)


class _Writer:
    """Turns `writer.method(...)` into `call("method", ...)`."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)
