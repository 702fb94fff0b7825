"""A Trainer inside a library call, with its side effects contained."""

import logging
import os
import signal
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from torchsysid.data.scaling import Scaling
from torchsysid.support import ranks
from torchsysid.support.devices import require_float64, without_autocast
from torchsysid.support.environment import kept_environment
from torchsysid.support.progress import progress_bar
from torchsysid.support.threads import workers
from torchsysid.training.objective import ModuleObjective, Objective, Plan

with kept_environment():  # importing Lightning sets variables and draws random numbers
    from lightning import Trainer
    from lightning.pytorch.callbacks import LambdaCallback
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.utilities import rank_zero_only

    from torchsysid.training.arla import ARLA, Planned
    from torchsysid.training.board import Channels
    from torchsysid.training.logger import OptionalLogger


def train(
    net: nn.Module,
    work: Plan | Sequence[Any],
    epochs: int,
    *,
    validation: Objective | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    names: Sequence[str] | None = None,
    units: Scaling | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train `net` in place, on a plan or on a list of batches; `settings` go to `ARLA`.

    `names` and `units` label the outputs in the logs and take them to physical units.
    """
    weights, was_training = next(net.parameters()), net.training
    device = weights.device
    require_float64(device, 'Pass device="cpu".')
    module = ARLA(net, **settings).train()
    module.quiet = log_dir is None
    if names is not None and units is not None:
        module.channels = Channels.of(net, len(names)).within(names, units)
    batches = Batches([Planned(work)] if isinstance(work, Plan) else work)
    watched = None if validation is None or log_dir is None else Batches([validation])
    logger: Any = False
    if log_dir is not None and ranks.rank() == 0:
        logger = OptionalLogger(os.fspath(log_dir), "", default_hp_metric=False)
    with _contained(device), progress_bar("Training", epochs) as bar, ExitStack() as stack:
        stack.enter_context(without_autocast(weights))
        if not isinstance(work, Plan):
            stack.enter_context(ranks.alone())  # every rank holds all of the batches
        elif not isinstance(work.objective(0), ModuleObjective):
            stack.enter_context(workers())
        trainer = Trainer(
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" else 1,
            max_epochs=int(epochs),
            logger=logger,
            plugins=[LightningEnvironment()],
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
            inference_mode=False,
        )
        # Assigning the list drops the callbacks that other packages register for every Trainer.
        trainer.callbacks = [LambdaCallback(on_train_epoch_end=lambda *_: bar.update())]  # type: ignore[attr-defined]
        try:
            trainer.fit(module, batches, watched)
        except SystemExit:
            if not trainer.interrupted or trainer.received_sigterm:
                raise
            raise KeyboardInterrupt from None
        finally:
            net.to(device).train(was_training).zero_grad()
    return {"epochs": trainer.current_epoch, "beta": module.beta.tolist()}


class Batches:
    """A loader that, unlike a `DataLoader`, leaves the global generator alone."""

    def __init__(self, batches: Sequence[Any]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


@contextmanager
def _contained(device: torch.device) -> Iterator[None]:
    """Silence Lightning's banners, and undo what it does to the process."""
    with ExitStack() as stack:
        for name in ("lightning.pytorch", "lightning.fabric"):
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="lightning")
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(kept_environment())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        for owner, name in ((torch.backends.cudnn, "benchmark"), (rank_zero_only, "rank")):
            stack.callback(setattr, owner, name, getattr(owner, name))
        handler = signal.getsignal(signal.SIGINT)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGINT) is not handler:
                signal.signal(signal.SIGINT, handler)
