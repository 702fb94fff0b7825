"""Training and scoring one candidate, and counting the work that it took."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from torchsysid.data.gaps import with_slow_outputs_bridged
from torchsysid.data.record import IOData
from torchsysid.dynamics.growth import linear_model
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.rehearsal import rehearse
from torchsysid.dynamics.scenarios import rms
from torchsysid.dynamics.statespace import StateSpace
from torchsysid.errors import SysIdError
from torchsysid.selection.families import ONE_STEP_EPOCHS, kernel_model, network
from torchsysid.selection.holdout import Holdout
from torchsysid.selection.recipe import Pins, Recipe
from torchsysid.training.descent import redundancy

HOPELESS = 1.6  # times the leader's error on a fold, at which the other folds are not tried
CHARGE = 0.03  # it breaks ties: twice the parameters must gain at least 1%
OVERDRIVE = 1.3  # a polynomial must survive the training inputs, amplified by this


@dataclass(eq=False)
class Candidate:
    """A recipe's models, one for each fold, and their score.

    Attributes:
        models: Empty if they could not be fitted, diverged or were hopeless.
        rmse: The held-out error of each output, in standard deviations.
        by_fold: Its mean on each fold.
        redundancy: How many neighbouring samples repeat each error; 1 for white noise.
        rank: What candidates are ordered by: the log error plus a charge for each parameter.
        errors: The held-out errors themselves.
        work: An estimate of the seconds that it took on one core, which needs no clock.
    """

    recipe: Recipe
    work: float
    models: list[Any] = field(default_factory=list)
    rmse: np.ndarray = field(default_factory=lambda: np.array([math.inf]))
    by_fold: Sequence[float] = ()
    redundancy: float = 1.0
    rank: float = math.inf
    converged: bool = False
    errors: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @property
    def luck(self) -> float:
        """Roughly how much of the rank is chance, given how few independent errors it rests on."""
        return math.sqrt(self.redundancy / max(self.errors.size, 1))


class Job(NamedTuple):
    """Train for some epochs what `start` makes for each fold; by default a new model."""

    recipe: Recipe
    epochs: int
    start: Callable[[int, list[IOData]], DynamicModel] | None = None


def parameter_count(model: DynamicModel) -> int:
    """The number of trained values."""
    return sum(parameter.numel() for parameter in model.parameters())


def epoch_work(model: DynamicModel, samples: int) -> float:
    """The nominal seconds of one free-run epoch."""
    size, live = parameter_count(model), model.wiring().live
    recursion = len(model.flat().bias) * (live + 6) * size * 2e-10
    return 3e-3 + size**3 * 3e-11 + samples * (4e-7 + recursion + model.n_y * size**2 * 2.5e-11)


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
    unfinished: int = 0

    def run(self) -> Candidate:
        """Do the job."""
        try:
            with torch.no_grad(), np.errstate(all="ignore"):
                return self._candidate()
        except (SysIdError, np.linalg.LinAlgError, torch.linalg.LinAlgError):
            return Candidate(self.job.recipe, self.work + 0.02)

    def _candidate(self) -> Candidate:
        recipe, folds = self.job.recipe, self.holdout.folds
        data = [fold.train if self.whole else fold.excerpt for fold in folds]
        models: dict[int, DynamicModel] = {}
        fits, errors = np.zeros(len(folds)), {}
        for i in np.roll(range(len(folds)), -self.first).tolist():
            if self.job.start:
                models[i], self.work = self.job.start(i, data[i]), self.work + 0.015
            else:
                models[i] = self._fresh(data[i], next(iter(models.values()), None))
            fits[i] = self._train(data[i], models[i], self.job.epochs)
            errors[i] = self.holdout.errors(models[i], folds[i])
            judged = self.leader and len(models) == 1 < len(folds) and recipe.family != "linear"
            if judged and rms(errors[i]).mean() > HOPELESS * self.leader.by_fold[i]:  # type: ignore[union-attr]
                return Candidate(recipe, self.work)

        # A fold that is stuck in a poor valley may start again from a sibling, but only if that
        # one does better even on data it has not seen. Fitted noise cannot pass on that way.
        unseen = np.array([rms(errors[i]).mean() for i in range(len(folds))])
        overall = np.maximum(fits, unseen)
        for i in np.flatnonzero(0.7 * fits > overall.min()).tolist() if len(folds) > 1 else ():
            models[i] = copy.deepcopy(models[int(overall.argmin())])
            self._train(data[i], models[i], self.job.epochs)
            errors[i] = self.holdout.errors(models[i], folds[i])
        if recipe.family == "polynomial":
            _overdrive(models[0], data[0])
        return self._scored(*([part[i] for i in range(len(folds))] for part in (models, errors)))

    def _train(self, records: list[IOData], model: DynamicModel, epochs: int) -> float:
        """Train on the free-run error, and return it. A time series has no useful free run."""
        if not model.n_u:
            return 0.0
        done: list[bool] = []

        def after_epoch() -> bool:
            done.append(self.stop())
            return done[-1]

        objective = rehearse(model, records, epochs, self.job.recipe.prior, after_epoch)
        self.work += (len(done) + 2) * epoch_work(model, len(objective))
        self.work += (2e-3 + 1.5e-4 * len(done)) * len(objective.pieces)
        self.unfinished += len(done) >= epochs
        return objective.rmse()

    def _fresh(self, records: list[IOData], sibling: Any) -> DynamicModel:
        recipe = self.job.recipe
        if recipe.hidden:
            if sibling:  # a linear model forgets its start once it has converged
                return copy.deepcopy(sibling)
            self.work += 0.05
            blank = StateSpace(recipe.order, 0, delay=recipe.delays, integrator=recipe.integrator)
            blank.bind(self.holdout.records)
            return linear_model(blank, records, partial(self._train, records))
        lags = self.pins.lags_of(recipe, records[0].input_names)
        records = [with_slow_outputs_bridged(record) for record in records]  # for the start only
        if recipe.family in ("linear", "rbfn"):
            model = network(recipe, lags, records, self.stop)
            cost = ONE_STEP_EPOCHS * epoch_work(model, min(sum(map(len, records)), 4000))
            self.work += 0.01 + cost * (recipe.size > 0)
            return model
        model = kernel_model(recipe, lags, records, sibling)
        terms = len(model.flat().groups) + 1
        self.work += 0.03 + (not sibling) * (0.02 * terms**1.5 + 0.3 * (recipe.family == "iv4"))
        return model

    def _scored(self, models: list[Any], errors: list[Any]) -> Candidate:
        pooled, recipe = np.concatenate(errors), self.job.recipe
        rmse = rms(pooled)
        if np.isnan(pooled).all() or not rmse.max() < 100:
            return Candidate(recipe, self.work)
        repeats = redundancy(torch.from_numpy(pooled / (rmse + 1e-12)))
        size = parameter_count(models[0])
        charge = CHARGE * (size * repeats / pooled.size + math.log(size) / 2)
        # Errors below the floor are round-off, and should not outweigh simplicity.
        rank = math.log(rmse.mean() + 1e-5) + charge
        by_fold = [float(rms(part).mean()) for part in errors]
        return Candidate(
            recipe, self.work, models, rmse, by_fold, repeats, rank, not self.unfinished, pooled
        )


def _overdrive(model: DynamicModel, records: list[IOData]) -> None:
    """Raise an error if the model overflows on somewhat larger inputs."""
    level, n = model.mean[model.n_y :], model.warmup
    for piece in records if model.n_u else ():
        if len(piece) > n and not piece.y[:n].isnan().any():
            model.simulate(level + OVERDRIVE * (piece.u - level), piece.y[:n])
