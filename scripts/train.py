"""Train the model that a config names, under Lightning's command line.

python scripts/train.py --config configs/rbfn_paper.yaml
python scripts/train.py --config configs/silverbox.yaml --data.path SNLS80mV.csv
python scripts/train.py --config configs/statespace.yaml --data.path plant.csv
"""

import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins.environments import LightningEnvironment

import torchsysid as tsi
from torchsysid import RBFN, Lags
from torchsysid.data import plants
from torchsysid.errors import DataError, DivergenceError, SettingError
from torchsysid.models.base import DynamicModel
from torchsysid.support.threads import workers
from torchsysid.training.logger import OptionalLogger

Rows = tuple[int, int | None]


class Model(LightningModule):
    """Either `kind`, or a NARX model of `lags` around an `rbfn`.

    Args:
        kind: Any model, as its `class_path` and `init_args`.
        lags: The regressors.
        rbfn: The network, and how it is trained.
    """

    def __init__(
        self, kind: DynamicModel | None = None, lags: Lags | None = None, rbfn: RBFN | None = None
    ) -> None:
        super().__init__()
        if (kind is None) == (lags is None) or (kind is not None and rbfn is not None):
            raise SettingError("Give either --model.kind, or --model.lags with --model.rbfn.")
        self.model = tsi.NARX(RBFN() if rbfn is None else rbfn, lags) if kind is None else kind


class Data(tsi.Recordings):
    """Ranges of rows from one record. Each is `[start, stop]`, from 0 and without `stop`.

    Args:
        path: A file that `torchsysid.read` opens.
        example: Use the RBFN paper's plant instead of a file.
        inputs: The input columns.
        outputs: The output columns.
        time: The time column, or false to leave the stamps unchecked.
        dt: The sample time.
        reading: Further arguments of `torchsysid.read`.
        train: The rows to train on; by default all.
        validation: The rows to score after every epoch.
        tests: The rows to score at the end, by name.
        window: The measured outputs that start each scored free run.
    """

    def __init__(
        self,
        path: str | None = None,
        example: bool = False,
        inputs: list[int | str] | None = None,
        outputs: list[int | str] | None = None,
        time: bool | int | str | None = None,
        dt: float | None = None,
        reading: dict[str, Any] | None = None,
        train: Rows = (0, None),
        validation: Rows | None = None,
        tests: dict[str, Rows] | None = None,
        window: int = 0,
    ) -> None:
        if example == (path is not None):
            raise SettingError("Give either --data.path FILE or --data.example true.")
        data = (
            plants.coupled()
            if example
            else tsi.read(path, inputs, outputs, time, dt, **reading or {})
        )

        def part(start: int, stop: int | None) -> tsi.IOData:
            if not 0 <= start < (len(data) if stop is None else stop) <= len(data):
                raise DataError(
                    f"Rows [{start}, {stop}] do not lie in the {len(data)} of the data."
                )
            return data[start:stop]

        super().__init__(part(*train), validation and part(*validation))
        scored = [("train", train), ("validation", validation), *(tests or {}).items()]
        self.scored = [(name, part(*rows)) for name, rows in scored if rows]
        self.window = window


class Checkpoint(ModelCheckpoint):
    """Checkpoints; with a `monitor`, the model ends as the best one."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Lightning forgets the best score so far unless the folder stays the same.
        if self.monitor and Path(state["best_model_path"]).is_file():
            self.dirpath = state["dirpath"]
        super().load_state_dict(state)


class Command(LightningCLI):
    def add_arguments_to_parser(self, parser: Any) -> None:
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint to resume from.")
        parser.add_argument(
            "--refine", type=bool, default=False, help="Train on the free-run error afterwards."
        )
        parser.add_argument(
            "--noise", type=int, default=0, help="The order of a disturbance model to train with."
        )
        parser.add_lightning_class_args(Checkpoint, "checkpoint")
        parser.set_defaults({"checkpoint.save_on_train_epoch_end": True})

    def instantiate_trainer(self, **flags: Any) -> Trainer:
        trainer = super().instantiate_trainer(**flags)
        saver = next(c for c in trainer.checkpoint_callbacks if isinstance(c, Checkpoint))
        saver.filename = saver.filename or ("best" if saver.monitor else "latest")
        if saver.monitor:  # then it skips the epochs that are no better, which resuming needs
            latest = Checkpoint(saver.dirpath, "latest", save_on_train_epoch_end=True)
            trainer.callbacks.append(latest)
        if trainer.loggers and self.config.trainer.logger in (None, True):
            trainer.logger = OptionalLogger(trainer.default_root_dir)
        return trainer


@torch.no_grad()
def print_scores(model: DynamicModel, name: str, data: tsi.IOData, window: int) -> None:
    """The RMSE of each output, over the longest stretch without a missing input."""
    data = data[max(data.stretches(), key=lambda span: span.stop - span.start, default=slice(0))]
    start = max(window, model.warmup)
    for kind, first, run in (
        ("one-step", model.warmup, lambda: model.predict(data)),
        ("free-run", start, lambda: model.simulate(data, data.y[:start])),
    ):
        try:
            errors = zip(model.output_names, tsi.rmse(data.y[first:], run()), strict=True)
            text = "  ".join(f"{output} {error:.4g}" for output, error in errors)
        except (DataError, DivergenceError) as error:
            text = str(error)
        print(f"{name:<12} {kind} RMSE  {text}")


def train(model: DynamicModel, data: Data, trainer: Trainer, config: Any) -> None:
    """Run the model's own fit and any refinement, or what a checkpoint leaves of them."""
    checkpoint, refine = config.ckpt_path, config.refine or config.noise
    refinement = partial(tsi.Refinement, model, noise=config.noise)
    start = tsi.Refinement.start_in(checkpoint) if checkpoint else None

    def run(module: LightningModule, trainer: Trainer, checkpoint: str | None) -> None:
        trainer.fit(module, data, ckpt_path=checkpoint, weights_only=True)

    if not isinstance(model, tsi.NARX):  # its own fit is on the free-run error
        run(refinement(), trainer, checkpoint)
    elif start is not None:
        model.load_state_dict(start)
        alone = isinstance(model.regressor, RBFN)
        if trainer.is_global_zero or not alone:
            run(refinement(), second_trainer(trainer) if alone else trainer, checkpoint)
    elif isinstance(model.regressor, RBFN):
        run(tsi.Regression(model), trainer, checkpoint)
        if refine and trainer.is_global_zero:
            tsi.save(model, folder_of(trainer) / "model.pt")
            run(refinement(), second_trainer(trainer), None)
    elif checkpoint:
        raise SettingError(f"{checkpoint} is not a checkpoint of this model's training.")
    elif refine:
        run(refinement(), trainer, None)
    else:  # a kernel model is solved for, and has no epochs
        model.fit(data.records, device=trainer.strategy.root_device).cpu()


def folder_of(trainer: Trainer) -> Path:
    """`trainer.log_dir`, which only all ranks together may ask for."""
    return Path(getattr(trainer.logger, "log_dir", None) or trainer.default_root_dir)


def second_trainer(first: Trainer) -> Trainer:
    """For the refinement after a regression. It runs on one device, and writes to `refine/`."""
    folder, device = folder_of(first), first.strategy.root_device
    return Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        max_epochs=-1,
        logger=bool(first.loggers) and OptionalLogger(folder, "", "refine"),
        callbacks=[Checkpoint(folder / "refine", "latest", save_on_train_epoch_end=True)],
        plugins=[LightningEnvironment()],
        log_every_n_steps=1,
        enable_model_summary=False,
        enable_progress_bar=first.progress_bar_callback is not None,
    )


def main() -> None:
    if sys.argv[1:2] == ["fit"]:  # LightningCLI's usual subcommand; there is no other here
        del sys.argv[1]
    warnings.filterwarnings("ignore", "Total length of `list`|.*LeafSpec|Found .* in eval mode")
    defaults = {
        "accelerator": "cpu",
        "max_epochs": -1,
        "default_root_dir": "runs",
        "log_every_n_steps": 1,
        "enable_model_summary": False,
    }
    cli = Command(Model, Data, run=False, seed_everything_default=False, trainer_defaults=defaults)
    trainer, model, data = cli.trainer, cli.model.model, cli.datamodule
    if cli.config.ckpt_path and not Path(cli.config.ckpt_path).is_file():
        raise SettingError(f"There is no checkpoint at {cli.config.ckpt_path}.")
    with workers():
        train(model, data, trainer, cli.config)
    if not trainer.is_global_zero:
        return
    folder = folder_of(trainer)
    folder.mkdir(parents=True, exist_ok=True)
    tsi.save(model, folder / "model.pt")
    for name, record in data.scored:
        print_scores(model, name, record, data.window)
    print(f"Saved {folder / 'model.pt'}")


if __name__ == "__main__":
    try:
        main()
    except tsi.SysIdError as error:
        sys.exit(f"error: {error}")
