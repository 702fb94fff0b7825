"""The final training on the free-run error, and the choice between its result and its start."""

import copy
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsysid.data.pieces import cut
from torchsysid.data.record import IOData
from torchsysid.data.rest import resting_samples, with_longer_rest
from torchsysid.data.screening import Screened
from torchsysid.dynamics.plant import Plant
from torchsysid.estimation.criterion import FreeRunCriterion
from torchsysid.estimation.planning import concluded, free_run_plan, train_logged
from torchsysid.estimation.prediction_error import criterion_for
from torchsysid.estimation.shuffled import ShuffledRuns
from torchsysid.support import ranks
from torchsysid.support.checks import as_array
from torchsysid.support.threads import workers
from torchsysid.training.descent import descend, noise_level
from torchsysid.training.loss import logistic_loss
from torchsysid.training.objective import Plan, flatten, trainable

STRENGTHS = (1.0, 3.0, 9.0, 27.0, 81.0)  # of the prior; at the last, most networks turn linear
AMPLE = 60  # measured values for each parameter, from which no model can go astray
# What each effective parameter adds to the log loss, times the number of values. Akaike's 2 holds
# for a linear model; a network that also places its centres fits more noise than that.
CHARGE = 4.0
START_CHARGE = CHARGE - 2  # so training must gain Akaike's 2 even over a start from other data
BRIEF = 500_000  # values × parameters, under which a Trainer would cost more than the epochs
OPTIMISM = 0.08  # the charge under which too little noise is fitted to guard against


class Trained(NamedTuple):
    """A plant after training, with its `errors` on the data, their cut-off and its `epochs`.

    Attributes:
        effective: The number of parameters that the data determines, and not the prior.
        refined: False if it is the start, which did better.
    """

    plant: Plant
    errors: Tensor
    beta: Tensor
    effective: float
    epochs: int
    refined: bool = True

    @property
    def downweighted(self) -> int:
        """The samples with an error whose weight ended below one half."""
        return int(ranks.total((self.errors.square() > self.beta).any(1).sum()))


class Refining:
    """One training of a `start`, which stays as it is. `run` does it; a Trainer can do the steps.

    Args:
        screened: The data.
        epochs: As in `refine`.
        strength: Of the prior; `None` chooses it.
        guarded: Whether to guard against overfitting. A start that was made for this very
            training needs no guard, and is compared by its plain loss.
        simulated: Further records to train on.
    """

    def __init__(
        self,
        start: Plant,
        screened: Screened,
        epochs: int | None,
        strength: float | None,
        guarded: bool = True,
        simulated: Sequence[IOData] = (),
    ) -> None:
        trainable(start.parameters())
        self.start, self.screened = start, screened
        self.simulated_count = sum(ranks.each(len(simulated)))
        self.epochs, self.guarded = epochs, guarded
        self.strength = STRENGTHS[0] if strength is None else strength
        rests = [resting_samples(record) for record in screened.clean]
        # The loss down-weights spikes by itself, but no run may start from one.
        self._measured = [
            *map(with_longer_rest, screened.measured, rests, strict=True),
            *simulated,
        ]
        self._clean = [*map(with_longer_rest, screened.clean, rests, strict=True), *simulated]

        self._reliable = True
        self._first: Trained | None = None
        self._best: Trained | None = None
        self._values = values = sum(ranks.each(sum(_count(record.y) for record in screened.clean)))
        self._brief = values * start.n_parameters < BRIEF
        if guarded and values < AMPLE * start.n_parameters:
            with workers():
                self._try_strengths(pinned=strength is not None)

    def run(
        self,
        validation: Sequence[IOData] | None = None,
        log_dir: str | os.PathLike[str] | None = None,
    ) -> Trained:
        """Train a float64 copy, and return it or the start."""
        if log_dir is None and self._best is None and self._brief:
            self._best = self._train(self.strength)
        if log_dir is None and self._best is not None:
            return self.better_of(self._best)
        twin = self.copy_of_start()
        plan = self.plan(twin)
        held = criterion_for(twin, cut(validation, twin.lead_in)) if validation else None
        return self.better_of(
            assessed(plan, **train_logged(twin, plan, validation=held, log_dir=log_dir))
        )

    def copy_of_start(self) -> Plant:
        """In float64, and in evaluation mode: dropout would make the loss jump about."""
        with torch.inference_mode(False):
            return copy.deepcopy(self.start).double().eval()

    def plan(self, twin: Plant, strength: float | None = None) -> Plan:
        """The training of a copy of the start."""
        strength = self.strength if strength is None else strength
        return free_run_plan(twin, self._measured, self._clean, self.epochs, strength)

    def better_of(self, trained: Trained) -> Trained:
        """The trained plant, or else the start, whichever should do better on fresh data."""
        twin, beta = self.copy_of_start(), trained.beta
        pieces, clean = (cut(records, twin.lead_in) for records in (self._measured, self._clean))
        if twin.disturbance.with_plant:  # both are judged under one filter
            twin.disturbance.set(reflections=as_array(trained.plant.disturbance.reflections))
        errors, _ = _with_fitted_states(criterion_for(twin, pieces, clean), beta)
        charges = 0.0, 0.0
        least_regularised = self._first or trained
        if self.guarded and self._may_overfit(least_regularised):
            charges = START_CHARGE * least_regularised.effective, CHARGE * trained.effective
        before = _expected_loss(errors, beta, charges[0])
        after = _expected_loss(trained.errors, beta, charges[1])
        if self._reliable and after <= before:
            return trained
        return trained._replace(plant=twin, errors=errors, refined=False)

    def _may_overfit(self, trained: Trained) -> bool:
        return CHARGE * trained.effective > OPTIMISM * self._values

    def _try_strengths(self, pinned: bool) -> None:
        """Train under ever stronger priors, until two in a row are no better."""
        check = ShuffledRuns(self.start, self.screened.clean)
        first = self._first = self._best = self._train(self.strength)
        passed = {self.strength: first} if check.passes(first.plant) else {}
        if not pinned and (not passed or self._may_overfit(first)):
            for step, strength in enumerate(STRENGTHS[1:], 1):
                trained = self._train(strength)
                if check.passes(trained.plant):
                    passed[strength] = trained
                if passed and STRENGTHS.index(_best_strength(passed)) <= step - 2:
                    break
        self._reliable = bool(passed)
        if passed:
            self.strength = _best_strength(passed)
            self._best = passed[self.strength]

    def _train(self, strength: float) -> Trained:
        plan = self.plan(self.copy_of_start(), strength)
        return assessed(plan, **descend(plan))


def assessed(plan: Plan, beta: Any, epochs: int) -> Trained:
    """The plant of a plan that has been trained for some `epochs`, to the cut-off `beta`."""
    criterion = concluded(plan)
    beta = criterion.plant.mean.new_tensor(beta)
    errors, normal = _with_fitted_states(criterion, beta)
    noise = noise_level(criterion, criterion.sample(errors), beta)
    assert plan.prior is not None
    effective = plan.prior.effective(flatten(criterion.parameters), normal, noise)
    return Trained(criterion.plant, errors, beta, effective, epochs)


def _best_strength(results: dict[float, Trained]) -> float:
    beta = torch.stack([trained.beta for trained in results.values()]).amin(0)
    losses = {s: _expected_loss(t.errors, beta, CHARGE * t.effective) for s, t in results.items()}
    return min(losses, key=losses.__getitem__)


def _expected_loss(errors: Tensor, beta: Tensor, charge: float) -> float:
    """The logarithm of the loss that fresh data would have: that on this data, plus a charge."""
    values = max(sum(ranks.each(_count(errors))), 1)
    return math.log(_loss(errors, beta) + 1e-300) + charge / values


def _with_fitted_states(criterion: FreeRunCriterion, beta: Tensor) -> tuple[Tensor, Tensor]:
    """The residuals once only the initial states have been fitted, and the normal equations."""
    best = criterion.residuals()
    for _ in range(2):
        matrix, _ = criterion.normal_equations(beta)
        criterion.follow(torch.zeros_like(matrix[-1, :-1]), 1.0)
        errors = criterion.residuals()
        if _loss(errors, beta) >= _loss(best, beta):
            criterion.follow(None, 0.0)
            break
        best = errors
    return best, ranks.total(matrix)


def _loss(errors: Tensor, beta: Tensor) -> float:
    return float(ranks.total(logistic_loss(errors, beta).sum()))


def _count(signal: Tensor) -> int:
    return int((~signal.isnan()).sum())
