"""`NARX.fit` with an RBFN under a Trainer of your own, for checkpoints, callbacks and DDP."""

from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor

from torchsysid.data.record import IOData, Records, as_records
from torchsysid.data.rows import Rows
from torchsysid.dynamics.narx import NARX
from torchsysid.errors import DataError, SettingError
from torchsysid.lightning_modules.base import ModelTraining
from torchsysid.regressors.rbfn import MAX_ROWS, RBFN, batches
from torchsysid.support.module import Snapshot
from torchsysid.training.arla import Planned
from torchsysid.training.board import Channels
from torchsysid.training.descent import Descent
from torchsysid.training.loss import Annealing
from torchsysid.training.runner import Batches


class Recordings(lightning.LightningDataModule):
    """Whole recordings, for `Regression`. Under DDP every rank is given all of them.

    Args:
        train: One or several recordings.
        validation: Likewise.
    """

    def __init__(self, train: Records, validation: Records | None = None) -> None:
        super().__init__()
        self.records = as_records(train)
        self.held = as_records(validation) if validation else []
        self.work: list[Any] = []
        self.watched: list[Any] = []

    def train_dataloader(self) -> Batches:
        return Batches(self.work)

    def val_dataloader(self) -> Any:
        return self.watched and Batches(self.watched)


class Regression(ModelTraining):
    """Trains a NARX model on the one-step error of `Recordings`, exactly as its `fit` does.

    The optimiser and the number of epochs are the RBFN's settings; the Trainer's `max_epochs`
    can only end the run sooner. If a `ModelCheckpoint` monitors a score, the model ends as the
    best checkpoint. Under DDP, Levenberg-Marquardt shares the rows out.

    Args:
        model: A `NARX` around an `RBFN`. It starts afresh, unless a checkpoint is resumed.
    """

    net: RBFN
    model: NARX
    model_name = "model"

    def __init__(self, model: NARX) -> None:
        net = getattr(model, "regressor", None)
        if not (isinstance(model, NARX) and isinstance(net, RBFN)):
            raise SettingError("Regression takes a NARX around an RBFN. Call fit on other models.")
        super().__init__(net, net.optimizer, net.lr, net.robust)
        self.hparams.clear()  # they are the model's settings, not arguments of this class
        # The model comes first, so that it can refuse a load or a dtype before its RBFN changes.
        del self.net
        self.model, self.net = model, net
        self._before_setup: Snapshot | None = None

    def setup(self, stage: str) -> None:
        data, model, net = getattr(self.trainer, "datamodule", None), self.model, self.net
        if stage != "fit" or not isinstance(data, Recordings):
            raise SettingError("Regression needs trainer.fit(module, Recordings(data)).")
        self._require_device()
        if not all(parameter.requires_grad for parameter in net.parameters()):
            raise SettingError(
                "Regression starts afresh, which would replace the frozen parameters. Call "
                "requires_grad_() on the model, or train its other parameters with tsi.FreeRun."
            )
        self._before_setup = Snapshot(model)
        self._records = model.prepare(data.records, self.trainer.strategy.root_device)
        self.descent = Descent(Annealing(self.descent.annealing.power, net.robust))
        second_order = not self.automatic_optimization
        with self.together():
            plan = net.plan(rows := self._share(self._records))
            # First-order steps are sequential, so every rank takes the same ones.
            data.work = [Planned(plan)] if second_order else batches(rows, net.seed)
            if data.held:
                held = self._share(data.held)
                data.watched = [net.objective(*held.take(held.positions(MAX_ROWS))[:2])]
        epochs = plan.epochs if second_order else net.epochs or 1000
        epochs, limit = epochs * (net.epochs != 0), self.trainer.max_epochs
        self.trainer.fit_loop.max_epochs = int(
            epochs if limit in (None, -1) else min(epochs, limit)
        )
        self.channels = Channels.of(net, model.n_y).within(model.output_names, model._scalings()[1])

    def on_fit_start(self) -> None:
        # Only now, after `setup`, does Lightning show whether a checkpoint is being resumed.
        before, self._before_setup = self._before_setup, None
        if before is not None and self.trainer.current_epoch and self.trainer.ckpt_path is None:
            before.restore()
            raise SettingError(
                f"This Trainer has already run {self.trainer.current_epoch} epochs, and Regression "
                "starts afresh. Make a new Trainer for each fit."
            )
        super().on_fit_start()

    def _share(self, records: list[IOData]) -> Rows:
        """This rank's part of the rows: one consecutive range of them."""
        rank, size, reach = self.global_rank, self.trainer.world_size, self.model.warmup
        total = len(self.model.rows(records))
        first, stop, parts = total * rank // size, total * (rank + 1) // size, []
        for record in records:
            parts.append(record[max(first, 0) : max(stop, 0) + reach])
            first, stop = (edge - max(len(record) - reach, 0) for edge in (first, stop))
        return self.model.rows(parts)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not self.fitting:
            super().on_load_checkpoint(checkpoint)
            return
        for name in ("mean", "std", "features", "shifts"):
            now, saved = getattr(self.model, name).cpu(), checkpoint["state_dict"][f"model.{name}"]
            if now.shape != saved.shape or not torch.allclose(now, saved.cpu(), atol=0):
                raise DataError(
                    "The checkpoint was trained on other data or lags. Resume with the same ones."
                )

    def on_fit_end(self) -> None:
        for saver in self.trainer.checkpoint_callbacks:
            if isinstance(saver, ModelCheckpoint) and saver.monitor and saver.best_model_path:
                best = self.trainer.strategy.load_checkpoint(saver.best_model_path)
                self.load_state_dict(best["state_dict"])
                break
        super().on_fit_end()

    def conclude(self, model: Any, beta: Tensor) -> None:
        info = {"epochs": self.current_epoch, "beta": beta.tolist()}
        model.regressor.finish(model.rows(self._records), info)
        model.trained_on([record.to("cpu") for record in self._records], **model.regressor.info)
