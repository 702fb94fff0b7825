"""First-order training on short free runs (truncated backpropagation), for any regressor."""

from typing import Any

import lightning
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from torchsysid.data.record import IOData, Records, as_records
from torchsysid.data.scaling import Scaling
from torchsysid.data.spikes import despike
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.narx import NARX
from torchsysid.errors import DataError, SettingError
from torchsysid.support.checks import require_count
from torchsysid.training.arla import ARLA, OptimizerChoice
from torchsysid.training.board import Channels


class Windows(lightning.LightningDataModule):
    """Batches `(u, y)` of windows; none spans two recordings or a missing input.

    Spikes in the outputs are served as missing (NaN).

    Args:
        train: One or several recordings.
        validation: Likewise; its windows do not overlap.
        length: Samples in a window, the warm-up included.
        stride: The distance between training windows; by default a quarter of their length.
        batch_size: Windows in a batch.
    """

    def __init__(
        self,
        train: Records,
        validation: Records | None = None,
        length: int = 64,
        stride: int | None = None,
        batch_size: int = 64,
    ) -> None:
        super().__init__()
        for name, count in {"length": length, "stride": stride, "batch_size": batch_size}.items():
            require_count(name, count)
        self.records, self.batch_size = as_records(train), batch_size
        held = as_records([self.records[0], *as_records(validation)])[1:] if validation else []
        self.train = _windows(self.records, length, stride or max(length // 4, 1))
        self.validation = held and _windows(held, length, length)

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self) -> Any:
        return self.validation and DataLoader(self.validation, self.batch_size)


def _windows(records: list[IOData], length: int, stride: int) -> Any:
    parts = [despike(record)[0][span] for record in records for span in record.stretches()]
    windows = [
        (part.u[start : start + length], part.y[start : start + length])
        for part in parts
        for start in range(0, len(part) - length + 1, stride)
    ]
    if not windows:
        raise DataError(f"No stretch of the data holds a window of {length}. Lower length.")
    return windows


class FreeRun(ARLA):
    """Trains a dynamic model on the free-run error of the windows from `Windows`.

    Args:
        net: The model. A `NARX` that is not fitted takes its channels from the data module.
        optimizer: `"adam"`, or a function from parameters to an optimiser.
        lr: The learning rate.
        robust: As in `ARLA`.
        warmup: The samples of each window that set the state; by default the model's `warmup`.
    """

    net: DynamicModel

    def __init__(
        self,
        net: DynamicModel,
        optimizer: OptimizerChoice = "adam",
        lr: float | None = None,
        robust: bool = True,
        warmup: int | None = None,
    ) -> None:
        if optimizer == "lm" or (optimizer == "gd" and lr is None):
            raise SettingError(
                'FreeRun takes "adam", or "gd" with an lr. For "lm", use tsi.refine.'
            )
        super().__init__(net, optimizer, lr, robust)
        self.warmup = warmup

    def setup(self, stage: str) -> None:
        model = self.net
        if isinstance(model, NARX) and not model.facts:
            with self.together():
                rows = model.rows(model.prepare(self.trainer.datamodule.records))  # type: ignore[attr-defined]
                if not getattr(model.regressor, "fitted", True):
                    model.regressor.fit_rows(rows)  # type: ignore[operator]
        units = Scaling(torch.zeros_like(model.std), model.std).pick(slice(model.n_y))
        self.channels = Channels(model.output_names, units)

    def compare(self, batch: Any) -> tuple[Tensor, Tensor]:
        n, scale = self.warmup or self.net.warmup, self.net.std[: self.net.n_y]
        u, y = batch
        usable = ~y[:, :n].isnan().all(1).any(1) if n else slice(None)
        u, y = u[usable], y[usable].to(scale)
        errors = y[:, n:] - self.net.simulate(u, y[:, :n])
        return (y[:, n:] / scale).flatten(0, 1), (errors / scale).flatten(0, 1)

    def on_train_end(self) -> None:
        super().on_train_end()
        with self.together():
            self.net.trained_on(getattr(self.trainer.datamodule, "records", self.net.recordings))  # type: ignore[attr-defined]
