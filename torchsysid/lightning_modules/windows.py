"""First-order training on short free runs (truncated backpropagation), for any regressor."""

from typing import Any

import lightning
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from torchsysid.data.record import IOData, Records, as_records
from torchsysid.data.screening import screen
from torchsysid.errors import DataError, SettingError
from torchsysid.estimation.disturbances import refit_predictor, train_with_disturbances
from torchsysid.lightning_modules.base import ModelTraining
from torchsysid.models.base import DynamicModel
from torchsysid.models.narx import NARX
from torchsysid.regressors.custom import require_shapes
from torchsysid.support.checks import require_count
from torchsysid.training.arla import OptimizerChoice
from torchsysid.training.board import Channels


class Windows(lightning.LightningDataModule):
    """Batches `(u, y)` of windows; none spans two recordings or a missing input.

    Args:
        train: One or several recordings.
        validation: Likewise; its windows do not overlap.
        length: Samples in a window, the warm-up included.
        stride: The distance between training windows; by default a quarter of their length.
        batch_size: Windows in a batch, on each rank.
        seed: For the order of the windows, which otherwise depends on the epoch alone.
        despike: Whether sensor faults in the outputs are served as missing (NaN).
    """

    def __init__(
        self,
        train: Records,
        validation: Records | None = None,
        length: int = 64,
        stride: int | None = None,
        batch_size: int = 64,
        seed: int = 0,
        despike: bool = True,
    ) -> None:
        super().__init__()
        for name, count in {"length": length, "stride": stride, "batch_size": batch_size}.items():
            require_count(name, count)
        require_count("seed", seed, least=0)
        self.length, self.stride = int(length), int(stride or max(length // 4, 1))
        self.batch_size, self.seed = int(batch_size), int(seed)
        own = as_records(train)
        both = as_records([*own, *(as_records(validation) if validation else [])])
        self.records = screen(both[: len(own)], despike).clean
        self.held = screen(both[len(own) :], despike).clean

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.records, self.stride, shuffle=True)

    def val_dataloader(self) -> Any:
        return self.held and self._loader(self.held, self.length, shuffle=False)

    def _loader(self, records: list[IOData], stride: int, shuffle: bool) -> DataLoader[Any]:
        windows: Any = [
            (record.u[start : start + self.length], record.y[start : start + self.length])
            for record in records
            for span in record.stretches()
            for start in range(span.start, span.stop - self.length + 1, stride)
        ]
        if not windows:
            raise DataError(
                f"No stretch of the data holds a window of {self.length}. Lower length."
            )
        ranks = (self.trainer.world_size, self.trainer.global_rank) if self.trainer else (1, 0)
        sampler: Any = DistributedSampler(windows, *ranks, shuffle, self.seed)
        return DataLoader(windows, self.batch_size, sampler=sampler, generator=torch.Generator())


class FreeRun(ModelTraining):
    """Trains a dynamic model on the free-run error of the windows from `Windows`.

    Args:
        net: The model. If it is not fitted, a `NARX` around a ready module takes its channels
            and scaling from the data module, and any other model is fitted to it first.
        optimizer: `"adam"`, or a function from parameters to an optimiser.
        lr: The learning rate.
        robust: As in `ARLA`.
        warmup: The samples of each window that set the state; by default the model's `warmup`.
    """

    net: DynamicModel
    model_name = "net"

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
        require_count("warmup", warmup, least=net.warmup)
        self.warmup = warmup or net.warmup

    def setup(self, stage: str) -> None:
        self._require_device()
        model: Any = self.net
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, Windows):
            if data.length <= self.warmup:
                raise SettingError(f"Windows must be longer than the warm-up of {self.warmup}.")
            if (
                not model.fitted
                and isinstance(model, NARX)
                and getattr(model.regressor, "fitted", True)
            ):
                X, Y, _ = model.rows(model.prepare(data.records)).sample(2)
                require_shapes(model.regressor.to(X.device), X, Y.shape[1])
            elif not model.fitted:
                model.fit(data.records)
            data.records, data.held = (
                model.match(data.records),
                data.held and model.match(data.held),
            )
        self._records = data.records if isinstance(data, Windows) else model.recordings
        model.train()
        units = model.error_scaling()
        self.channels = Channels(model.output_names, units)

    def compare(self, batch: Any) -> tuple[Tensor, Tensor]:
        n, scale = self.warmup, self.net.std[: self.net.n_y]
        u, y = batch
        usable = ~y[:, :n].isnan().all(1).any(1) if n else slice(None)
        u, y = u[usable], y[usable].to(scale)
        errors = y[:, n:] - self.net.simulate(u, y[:, :n])
        return (y[:, n:] / scale).flatten(0, 1), (errors / scale).flatten(0, 1)

    def conclude(self, model: DynamicModel, beta: Tensor) -> None:
        if self._records:
            if model.disturbance.with_plant:  # which it no longer is
                train_with_disturbances(model, 0)
            refit_predictor(model.trained_on(self._records), self._records)
