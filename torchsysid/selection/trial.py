"""Building, training and scoring one candidate, and counting the work that it took."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchsysid.data.record import IOData
from torchsysid.dynamics.growth import linear_model, rehearse
from torchsysid.dynamics.iv4 import IV4LSSVM
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.narx import NARX
from torchsysid.dynamics.stability import stabilize
from torchsysid.dynamics.statespace import StateSpace
from torchsysid.errors import SysIdError
from torchsysid.kernels import Additive, Gaussian, Hammerstein, Linear, Polynomial
from torchsysid.regressors.lssvm import LSSVM
from torchsysid.regressors.rbfn import RBFN
from torchsysid.selection.holdout import Holdout
from torchsysid.selection.recipe import Pins, Recipe
from torchsysid.training.descent import descend, noise_level

FOLD_EPOCHS = 4
GAUSSIAN_RANK = 60
OPTIMISM = {True: 0.2, False: 0.02}  # per parameter and independent sample; by `Holdout.short`
OVERDRIVE = 1.3  # a polynomial must survive the training inputs, amplified by this


@dataclass(eq=False)
class Candidate:
    """A trained model and its score.

    Attributes:
        model: `None` if it could not be fitted or diverged.
        rmse: The held-out error of each output, in standard deviations.
        redundancy: How many neighbouring samples repeat each error; 1 for white noise.
        rank: What candidates are ordered by: the log error plus a charge for each parameter.
        work: An estimate of the seconds that it took on one core, which needs no clock.
    """

    recipe: Recipe
    model: DynamicModel | None = None
    rmse: np.ndarray = field(default_factory=lambda: np.array([math.inf]))
    redundancy: float = 1.0
    rank: float = math.inf
    work: float = 0.0
    converged: bool = False


def parameter_count(model: DynamicModel) -> int:
    """The number of trained values."""
    return sum(parameter.numel() for parameter in model.parameters())


def epoch_work(model: DynamicModel, samples: int) -> float:
    """The nominal seconds of one free-run epoch."""
    size, live = parameter_count(model), model.wiring().live
    recursion = len(model.flat().bias) * (live + 6) * size * 2e-10
    return 2e-3 + size**3 * 3e-11 + samples * (4e-7 + recursion + model.n_y * size**2 * 2.5e-11)


class Trial:
    """The work on one candidate.

    Args:
        recipe: What to make.
        holdout: The data.
        pins: The user's choices.
        stop: Says when to cut training short.
    """

    def __init__(
        self, recipe: Recipe, holdout: Holdout, pins: Pins, stop: Callable[[], bool]
    ) -> None:
        self.recipe, self.holdout, self.pins, self.stop = recipe, holdout, pins, stop
        self.work, self.converged = 0.0, False

    def run(
        self,
        start: Callable[["Trial"], DynamicModel],
        epochs: int,
        records: list[IOData] | None = None,
    ) -> Candidate:
        """Train the model that `start` makes, on the excerpt or on `records`, and score it."""
        try:
            with torch.no_grad(), np.errstate(all="ignore"):
                model = start(self)
                self.train(model, epochs, records)
                return self._scored(model, self.converged)
        except (SysIdError, np.linalg.LinAlgError, torch.linalg.LinAlgError):
            return Candidate(self.recipe, work=self.work + 0.02)

    def train(
        self, model: DynamicModel, epochs: int, records: list[IOData] | None = None, **options: Any
    ) -> float:
        """Train on the free-run error, and return it. A time series has no useful free run."""
        if not model.n_u or not epochs:
            return 0.0
        records, done = records or self.holdout.excerpt, []

        def after_epoch() -> bool:
            done.append(None)
            return self.stop()

        objective = rehearse(model, records, epochs, self.recipe.prior, after_epoch, **options)
        self.work += (len(done) + 1) * epoch_work(model, len(objective)) + 3e-3 * len(records)
        self.converged = len(done) < epochs
        return float(objective.residuals().square().nanmean(0).sqrt().nanmean())

    def fresh(self) -> DynamicModel:
        """The recipe's model before free-run training; for a state-space recipe, a linear one."""
        recipe, records = self.recipe, self.holdout.excerpt
        if recipe.hidden:
            self.work += 0.05
            blank = StateSpace(recipe.order, 0, delay=recipe.delays).bind(records)
            return linear_model(blank, records, self.train)
        lags = self.pins.lags_of(recipe, records[0].input_names)
        if recipe.family in ("linear", "rbfn"):
            net = RBFN(
                n_centers=recipe.size, projection=recipe.projection, epochs=20, prior=recipe.prior
            )
            model = NARX(net, lags, despike=False)
            plan = net.plan(model.rows(model.prepare(records)))
            if recipe.size:
                descend(plan, self.stop)
                self.work += 0.05 + 15 * epoch_work(model, sum(map(len, records)))
            stabilize(model, 1.0)
            return model
        kernel = {
            "polynomial": Polynomial(max(recipe.size, 1)),
            "additive": Linear() + Additive(),
            "hammerstein": Hammerstein(),
        }.get(recipe.family, Linear() + Gaussian())
        options: dict[str, Any] = {
            "max_rank": 200 if recipe.family == "polynomial" else GAUSSIAN_RANK
        }
        if recipe.family == "iv4":
            model = IV4LSSVM(Linear() + Additive(), lags, despike=False, **options)
        else:
            model = NARX(LSSVM(kernel, **options), lags, despike=False)
        model.fit(records)
        terms = len(model.regressor.fitted_kernel.terms)  # type: ignore[union-attr]
        self.work += 0.02 * terms**1.5 + 0.3 * (recipe.family == "iv4")
        return model

    def _scored(self, model: DynamicModel, converged: bool) -> Candidate:
        parts = []
        for fold in self.holdout.folds:
            judged = model
            if self.holdout.short:
                self.train(judged := copy.deepcopy(model), FOLD_EPOCHS, fold.train, damping=1e-7)
            parts.append(self.holdout.errors(judged, fold))
        errors = np.concatenate(parts)
        if self.recipe.family == "polynomial" and model.n_u:
            for piece in self.holdout.excerpt:
                level = model.mean[model.n_y :]
                if len(piece) > model.warmup:
                    run = level + OVERDRIVE * (piece.u - level)
                    model.simulate(run, piece.y[: model.warmup].nan_to_num(float(model.mean[0])))
        rmse = np.sqrt(np.nansum(errors**2, 0) / np.maximum((errors == errors).sum(0), 1))
        if not len(errors) or not rmse.max() < 100:
            return Candidate(self.recipe, work=self.work)
        relative = torch.from_numpy(errors / (rmse + 1e-12))
        redundancy = max(noise_level(relative, torch.tensor(1e12)), 1.0)
        independent = sum(map(len, self.holdout.excerpt)) * model.n_y / redundancy
        charge = OPTIMISM[self.holdout.short] * parameter_count(model) / independent
        # Errors below the floor are round-off, and should not outweigh simplicity.
        rank = math.log(rmse.mean() + 1e-6) + charge
        return Candidate(self.recipe, model, rmse, redundancy, rank, self.work + 0.01, converged)
