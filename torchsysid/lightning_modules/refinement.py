"""Free-run training by Levenberg-Marquardt under a Trainer of your own."""

import copy
import os
from typing import Any

import torch
from torch import Tensor

from torchsysid.data.pieces import cut
from torchsysid.data.record import IOData
from torchsysid.errors import SettingError
from torchsysid.estimation.criterion import FreeRunCriterion
from torchsysid.estimation.disturbances import refit_predictor
from torchsysid.estimation.prediction_error import criterion_for
from torchsysid.estimation.refining import Refining, assessed
from torchsysid.lightning_modules.recordings import RecordingsTraining
from torchsysid.models.base import DynamicModel
from torchsysid.models.hidden import HiddenStateModel
from torchsysid.models.refine import labelled, refining_of
from torchsysid.support import ranks
from torchsysid.support.checks import require_count, require_positive
from torchsysid.support.module import Snapshot, in_precision_of
from torchsysid.training.arla import Planned
from torchsysid.training.board import Channels
from torchsysid.training.descent import Descent
from torchsysid.training.loss import Annealing
from torchsysid.training.objective import Plan

# A checkpoint's keys for the model that training began with, and for each rank's initial states.
START, STATES = "start_state_dict", "initial_states"


class Refinement(RecordingsTraining):
    """Trains any model on the free-run error of `Recordings`, in place.

    A fitted model ends as `tsi.refine` would return it, and a new `StateSpace` as after its `fit`.
    Any other new model is fitted first. The Trainer's `max_epochs` can only end the run sooner.
    If a `ModelCheckpoint` monitors a score, the best checkpoint counts as the result. Under DDP,
    the ranks share the recordings out.

    Args:
        model: What is trained.
        epochs: As in `refine`, like `prior`. A new `StateSpace` has its own.
        noise: As in `refine`.
    """

    net: DynamicModel
    model_name = "net"

    def __init__(
        self,
        model: DynamicModel,
        epochs: int | None = None,
        prior: float | None = None,
        noise: int | None = None,
    ) -> None:
        if not isinstance(model, DynamicModel):
            raise SettingError(f"Refinement takes a dynamic model, got {type(model).__name__}.")
        require_count("epochs", epochs)
        require_positive("prior", prior, or_zero=True)
        super().__init__(model, "lm")
        self.hparams.clear()  # the optimiser is no argument of this class
        self.epochs, self.prior, self.noise = epochs, prior, noise
        self._refining: Refining
        self._plan: Plan
        self._resumed_states: list[Tensor] = []

    @property
    def model(self) -> DynamicModel:
        """What is trained."""
        return self.net

    @staticmethod
    def start_in(checkpoint: str | os.PathLike[str]) -> dict[str, Tensor] | None:
        """The `state_dict` that a checkpoint's training began with; `None` if it is not a
        `Refinement`'s. To resume the training of a fitted model, load this into it first."""
        return torch.load(checkpoint, "cpu", weights_only=True).get(START)

    def setup(self, stage: str) -> None:
        data, model = self._recordings(stage), self.net
        self._before_setup = Snapshot(model)
        with self.together():
            self._refining = self._training_of(copy.deepcopy(model), self._share(data.records))
            model.double().eval().load_state_dict(self._refining.copy_of_start().state_dict())
            self._plan = self._refining.plan(model)
            data.work = [Planned(self._plan)]
            if data.held:  # every rank scores all of it
                held = [record.to(model.mean.device) for record in model.match(data.held)]
                with ranks.alone():
                    data.watched = [criterion_for(model, cut(held, model.lead_in))]
        self._records = self._refining.screened.clean
        self.descent = Descent(Annealing(power=2))
        self.channels = Channels(model.output_names, model.error_scaling())
        self._limit_epochs(self._plan.epochs)

    def _share(self, records: list[IOData]) -> list[IOData]:
        size, device = self.trainer.world_size, self.trainer.strategy.root_device
        if len(records) < size:
            raise SettingError(
                f"A free run cannot be shared out, so {size} ranks need {size} recordings; there "
                f"are {len(records)}. Use fewer devices, or pass slices of the data."
            )
        return [record.to(device) for record in records[self.global_rank :: size]]

    def _training_of(self, model: Any, records: list[IOData]) -> Refining:
        if not model.fitted and isinstance(model, HiddenStateModel):
            return model.first_training(records, self.noise or 0)
        if not model.fitted:
            model.fit(records)
        return refining_of(
            model.to(records[0].y.device), records, self.epochs, self.prior, noise=self.noise
        )

    def _criterion(self) -> FreeRunCriterion:
        criterion = self._plan.objective(self.descent.stage)
        assert isinstance(criterion, FreeRunCriterion)
        return criterion

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.fitting:
            checkpoint[START] = dict(self._refining.start.state_dict())
            with self.together():
                checkpoint[STATES] = ranks.each(torch.from_numpy(self._criterion().states))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self.fitting:
            self._require_same_data(checkpoint)
            if len(checkpoint.get(STATES, ())) != self.trainer.world_size:
                raise SettingError("Resume from a Refinement's checkpoint, on as many ranks.")
            self._resumed_states = checkpoint[STATES]

    def on_train_start(self) -> None:
        super().on_train_start()
        self._restore_states(self._resumed_states)
        self._resumed_states = []

    def _restore_states(self, of_each_rank: list[Tensor]) -> None:
        if of_each_rank:
            with self.together():
                self._criterion().states = of_each_rank[self.global_rank].numpy(force=True)

    def on_fit_end(self) -> None:
        best = self._best_checkpoint()
        if best is not None:
            self.load_state_dict(best["state_dict"])
            self._restore_states(best[STATES])
        with self.together():
            trained = assessed(self._plan, self.beta.tolist(), self.current_epoch)
            result = labelled(self._refining, self._refining.better_of(trained))
        if result is not self.net:
            in_precision_of(result, self.net).load_state_dict(result.state_dict())
        self._finish_checkpoints()

    def conclude(self, model: DynamicModel, beta: Tensor) -> None:
        if self._criterion().keep_stable:
            model.enforce_stability()
        model.trained_on(self._records, beta=beta.tolist())
        refit_predictor(model, self._records)
