"""Training on whole recordings, as a model's own `fit` does, under a Trainer of your own."""

from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from torchsysid.data.record import Records, as_records
from torchsysid.errors import DataError, SettingError
from torchsysid.lightning_modules.base import ModelTraining
from torchsysid.support.module import Snapshot
from torchsysid.training.runner import Batches


class Recordings(lightning.LightningDataModule):
    """Whole recordings, for `Regression` and `Refinement`. Every rank is given all of them.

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


class RecordingsTraining(ModelTraining):
    """What `Regression` and `Refinement` share. Their `setup` lays out the whole run anew."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._before_setup: Snapshot | None = None

    def _recordings(self, stage: str) -> Recordings:
        data = getattr(self.trainer, "datamodule", None)
        if stage != "fit" or not isinstance(data, Recordings):
            name = type(self).__name__
            raise SettingError(f"{name} needs trainer.fit(module, Recordings(data)).")
        self._require_device()
        return data

    def _limit_epochs(self, epochs: int) -> None:
        limit = self.trainer.max_epochs
        self.trainer.fit_loop.max_epochs = int(
            epochs if limit in (None, -1) else min(epochs, limit)
        )

    def on_fit_start(self) -> None:
        # Only now, after `setup`, does Lightning show whether a checkpoint is being resumed.
        before, self._before_setup = self._before_setup, None
        if before is not None and self.trainer.current_epoch and self.trainer.ckpt_path is None:
            before.restore()
            raise SettingError(
                f"This Trainer has already run {self.trainer.current_epoch} epochs, and "
                f"{type(self).__name__} starts afresh. Make a new Trainer for each fit."
            )
        super().on_fit_start()

    def _require_same_data(self, checkpoint: dict[str, Any]) -> None:
        for name in ("mean", "std", "features", "shifts"):
            now = getattr(self._model, name).cpu()
            saved = checkpoint["state_dict"].get(f"{self.model_name}.{name}", now[:0]).cpu()
            if now.shape != saved.shape or not torch.allclose(now, saved, atol=0):
                raise DataError(
                    "The checkpoint was trained on other data or lags. Resume with the same ones."
                )

    def _best_checkpoint(self) -> dict[str, Any] | None:
        """That of the first `ModelCheckpoint` which monitors a score."""
        for saver in self.trainer.checkpoint_callbacks:
            if isinstance(saver, ModelCheckpoint) and saver.monitor and saver.best_model_path:
                return self.trainer.strategy.load_checkpoint(saver.best_model_path)
        return None
