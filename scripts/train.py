"""Train a NARX model with an RBFN under Lightning's command line.

python scripts/train.py --config configs/rbfn_paper.yaml
python scripts/train.py --config configs/silverbox.yaml --data.path SNLS80mV.csv
"""

import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI

import torchsysid as tsi
from torchsysid import RBFN, Lags
from torchsysid.data import plants
from torchsysid.errors import DataError, DivergenceError, SettingError
from torchsysid.lightning_modules.regression import Recordings, Regression
from torchsysid.support.threads import workers
from torchsysid.training.logger import OptionalLogger

Rows = tuple[int, int | None]


class Model(Regression):
    """A NARX model around an RBFN.

    Args:
        lags: The regressors.
        rbfn: The network, and how it is trained.
    """

    def __init__(self, lags: Lags, rbfn: RBFN) -> None:
        super().__init__(tsi.NARX(rbfn, lags))


class Data(Recordings):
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
def print_scores(model: tsi.NARX, name: str, data: tsi.IOData, window: int) -> None:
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


def main() -> None:
    if sys.argv[1:2] == ["fit"]:  # LightningCLI's usual subcommand; there is no other here
        del sys.argv[1]
    warnings.filterwarnings("ignore", "Total length of `list`|.*LeafSpec")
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
        trainer.fit(cli.model, data, ckpt_path=cli.config.ckpt_path, weights_only=True)
    folder = Path(trainer.log_dir)
    if not trainer.is_global_zero:
        return
    tsi.save(model, folder / "model.pt")
    if cli.config.refine:
        logs = folder / "refine" if trainer.loggers else None
        model = tsi.refine(model, data.records, validation=data.held or None, log_dir=logs)
        tsi.save(model, folder / "model.pt")
    for name, record in data.scored:
        print_scores(model, name, record, data.window)
    print(f"Saved {folder / 'model.pt'}")


if __name__ == "__main__":
    try:
        main()
    except tsi.SysIdError as error:
        sys.exit(f"error: {error}")
