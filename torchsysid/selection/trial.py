"""Training and scoring one candidate, and counting the work that it took."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from torchsysid.data.record import IOData
from torchsysid.errors import SysIdError
from torchsysid.estimation.brief import train_briefly
from torchsysid.estimation.disturbances import is_unstable, train_with_disturbances
from torchsysid.metrics import rms
from torchsysid.models.base import DynamicModel
from torchsysid.selection import tuning
from torchsysid.selection.candidate import Candidate, Job
from torchsysid.selection.holdout import Holdout
from torchsysid.selection.pins import Pins
from torchsysid.selection.recipe import Setup
from torchsysid.selection.work import epoch_work
from torchsysid.training.descent import redundancy


@dataclass
class _Fit:
    """One fold's model, its error on its training data, and its errors on the held-out blocks."""

    model: DynamicModel
    training_error: float
    errors: np.ndarray

    @property
    def held_out_error(self) -> float:
        return float(rms(self.errors, empty=0).mean())


@dataclass
class Trial:
    """The work on one job: for each fold, a model is trained without its blocks and scored.

    Attributes:
        stop: Says when to cut training short.
        leader: The best candidate so far.
        first: The fold to try first.
        whole: Whether to train on all of each fold's training data, or on its excerpt.
    """

    job: Job
    holdout: Holdout
    pins: Pins
    stop: Callable[[], bool]
    leader: Candidate | None = None
    first: int = 0
    whole: bool = False
    work: float = 0.0
    converged: bool = True

    def run(self) -> Candidate:
        """Do the job."""
        try:
            with torch.no_grad(), np.errstate(all="ignore"):
                return self._candidate()
        except SysIdError, np.linalg.LinAlgError, torch.linalg.LinAlgError:
            return Candidate(self.job.recipe, self.work + tuning.FAILURE_WORK)

    def _candidate(self) -> Candidate:
        first, count = self.first, len(self.holdout.folds)
        fits = {first: self._fit(first, self._start(first, None))}
        if count > 1 and self._hopeless(fits[first]):
            return Candidate(self.job.recipe, self.work)
        for fold in [*range(first + 1, count), *range(first)]:
            fits[fold] = self._fit(fold, self._start(fold, fits[first].model))
        in_order = self._with_stuck_folds_restarted([fits[fold] for fold in range(count)])
        if self.job.recipe.unstable and not all(
            is_unstable(fit.model, self.holdout.records) for fit in in_order
        ):
            return Candidate(self.job.recipe, self.work)
        if not self.job.recipe.bounded:
            _overdrive(in_order[0].model, self._data(0))
        return self._scored(in_order)

    def _data(self, fold: int) -> list[IOData]:
        if self.whole:
            return self.holdout.folds[fold].train
        return self.holdout.data(fold, self.job.recipe)

    def _start(self, fold: int, sibling: DynamicModel | None) -> DynamicModel:
        recipe, records = self.job.recipe, self._data(fold)
        if self.job.start is not None:
            model, work = self.job.start(fold, records), tuning.COPY_WORK
        else:
            assert recipe.family.start is not None
            lags, train = (
                self.pins.lags_of(recipe, records[0].input_names),
                partial(self._train, records),
            )
            setup = Setup(recipe, records, self.holdout.records, lags, sibling, train, self.stop)
            model, work = recipe.family.start(setup)
        self.work += work
        train_with_disturbances(model, recipe.noise)
        for easier in self.job.approach(records):
            self._train(easier, model, tuning.STAGE_EPOCHS)
        return model

    def _fit(self, fold: int, model: DynamicModel) -> _Fit:
        records = self._data(fold)
        cost = len(self.holdout.folds) * epoch_work(model, sum(map(len, records)))
        affordable = max(self.job.allowance / cost, tuning.FEWEST_EPOCHS)
        training_error = self._train(records, model, int(min(self.job.epochs, affordable)))
        return _Fit(model, training_error, self.holdout.errors(model, self.holdout.folds[fold]))

    def _train(self, records: list[IOData], model: DynamicModel, epochs: int) -> float:
        """Train on the free-run error, and return it. A time series has no useful free run."""
        if not model.n_u:
            return 0.0
        done = 0

        def after_epoch() -> bool:
            nonlocal done
            done += 1
            return self.stop()

        criterion = train_briefly(model, records, epochs, self.job.recipe.prior, after_epoch)
        self.work += (done + tuning.SETUP_EPOCHS) * epoch_work(model, len(criterion))
        self.work += (tuning.PIECE_WORK + tuning.PIECE_EPOCH_WORK * done) * len(criterion.pieces)
        self.converged &= done < epochs
        return criterion.rmse()

    def _hopeless(self, first: _Fit) -> bool:
        if self.leader is None or self.job.recipe.family.linear:  # others start from linear ones
            return False
        return first.held_out_error > tuning.HOPELESS * self.leader.by_fold[self.first]

    def _with_stuck_folds_restarted(self, fits: list[_Fit]) -> list[_Fit]:
        """A fold in a poor local minimum starts again from the best of its siblings.

        That one must do better even on data that it has not seen, so no fitted noise passes on.
        """
        errors = np.array([np.maximum(fit.training_error, fit.held_out_error) for fit in fits])
        best = fits[int(errors.argmin())]
        return [
            self._fit(fold, copy.deepcopy(best.model))
            if tuning.STUCK * fit.training_error > errors.min()
            else fit
            for fold, fit in enumerate(fits)
        ]

    def _scored(self, fits: list[_Fit]) -> Candidate:
        errors = np.concatenate([fit.errors for fit in fits])
        rmse, size = rms(errors, empty=0), fits[0].model.n_parameters
        if np.isnan(errors).all() or not rmse.max() < tuning.LOST:
            return Candidate(self.job.recipe, self.work)
        repeats = redundancy(torch.from_numpy(errors / (rmse + 1e-12)))
        charge = tuning.CHARGE * (size * repeats / errors.size + math.log(size) / 2)
        weight = tuning.WHITENED_WEIGHT if self.job.recipe.noise else 1
        recipe = self.job.recipe
        if recipe.or_less:
            recipe = replace(recipe, order=fits[0].model.wiring().live, or_less=False)
        return Candidate(
            recipe,
            self.work,
            models=[fit.model for fit in fits],
            rmse=rmse,
            by_fold=[fit.held_out_error for fit in fits],
            redundancy=repeats,
            score=weight * math.log(rmse.mean() + tuning.ROUND_OFF) + charge,
            converged=self.converged,
            errors=errors,
        )


def _overdrive(model: DynamicModel, records: list[IOData]) -> None:
    """Raise an error if the model overflows on somewhat larger inputs."""
    level, n = model.mean[model.n_y :], model.warmup
    for piece in records if model.n_u else ():
        if len(piece) > n and not piece.y[:n].isnan().any():
            model.simulate(level + tuning.OVERDRIVE * (piece.u - level), piece.y[:n])
