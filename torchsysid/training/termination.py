"""The exit status of a run that was told to terminate."""

import signal

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

TERMINATED = 128 + signal.SIGTERM  # what a shell reports of a process that this signal ended


class Termination(Callback):
    """Lightning catches SIGTERM and exits with status 0, which a scheduler takes for success."""

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if isinstance(exception, SIGTERMException):
            exception.code = TERMINATED

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.received_sigterm:  # after the last epoch, where Lightning no longer looks
            raise SIGTERMException
