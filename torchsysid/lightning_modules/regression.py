"""`NARX.fit` with an RBFN under a Trainer of your own, for checkpoints, callbacks and DDP."""

from typing import Any

from torch import Tensor

from torchsysid.data.record import IOData
from torchsysid.data.rows import Rows
from torchsysid.errors import SettingError
from torchsysid.lightning_modules.recordings import RecordingsTraining
from torchsysid.models.narx import NARX
from torchsysid.regressors.rbfn import MAX_ROWS, RBFN, batches
from torchsysid.support.module import Snapshot
from torchsysid.training.arla import Planned
from torchsysid.training.board import Channels
from torchsysid.training.descent import Descent
from torchsysid.training.loss import Annealing


class Regression(RecordingsTraining):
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

    def setup(self, stage: str) -> None:
        data, model, net = self._recordings(stage), self.model, self.net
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
        self._limit_epochs(0 if net.epochs == 0 else epochs)
        self.channels = Channels.of(net, model.n_y).within(
            model.output_names, model.regressor_units()[1]
        )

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
        if self.fitting:
            self._require_same_data(checkpoint)
        else:
            super().on_load_checkpoint(checkpoint)

    def on_fit_end(self) -> None:
        best = self._best_checkpoint()
        if best is not None:
            self.load_state_dict(best["state_dict"])
        super().on_fit_end()

    def conclude(self, model: Any, beta: Tensor) -> None:
        info = {"epochs": self.current_epoch, "beta": beta.tolist()}
        model.regressor.finish(model.rows(self._records), info)
        model.trained_on([record.to("cpu") for record in self._records], **model.regressor.info)
