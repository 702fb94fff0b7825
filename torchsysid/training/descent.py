"""Second-order epochs: anneal β, take one Levenberg-Marquardt step, and know when to stop."""

from typing import Any

import torch
from torch import Tensor

from torchsysid.support import ranks
from torchsysid.support.module import FittedModule
from torchsysid.training.levenberg import LevenbergMarquardt, Quadratic
from torchsysid.training.loss import RUN, Annealing, logistic_loss, logistic_weight
from torchsysid.training.objective import Objective, Plan, flatten
from torchsysid.training.prior import Prior

PATIENCE = 4  # epochs of negligible gain that end a stage
FIRST_REVISIONS = 3  # of the prior's precisions in the first epoch, when they are only a guess


class Descent(FittedModule):
    """The progress through a `Plan`, which a checkpoint can hold.

    Attributes:
        stage: The position of the present stage in the plan.
        stage_epochs: The epochs spent in that stage.
        stalled_epochs: The latest of them in a row that gained less than the plan's tolerance.
            One that found no better point at all counts twice.
        done: Whether the plan has ended.
        precision: The prior's precisions, as learnt so far.
    """

    precision: Tensor

    def __init__(self, annealing: Annealing) -> None:
        super().__init__()
        self.annealing = annealing
        self.put("precision", torch.zeros(0, dtype=torch.float64))
        self.stage = 0
        self.stage_epochs = 0
        self.stalled_epochs = 0
        self.done = False
        self._known: tuple[Objective, Tensor] | None = None

    def export_facts(self) -> dict[str, Any]:
        return {
            "stage": self.stage,
            "epoch": self.stage_epochs,
            "calm": self.stalled_epochs,
            "done": self.done,
        }

    def import_facts(self, facts: dict[str, Any]) -> None:
        self.stage, self.stage_epochs = facts["stage"], facts["epoch"]
        self.stalled_epochs, self.done = facts["calm"], facts["done"]

    @torch.no_grad()
    def epoch(self, plan: Plan, optimizer: Any) -> tuple[Objective, Tensor]:
        """Take one step; return the objective that it was taken on and the residuals after it."""
        objective = plan.objective(self.stage)
        if self._known is not None and self._known[0] is objective:
            residuals = self._known[1]
        else:
            residuals = objective.residuals()
        sample = objective.sample(residuals)
        beta = self.annealing.advance(sample, self.stalled_epochs > 0, objective.serial)
        beta = plan.lenience * beta
        loss = _Loss(objective, beta, residuals)
        if plan.prior is not None:
            noise = plan.prior.strength * noise_level(objective, sample, beta)
            first = not len(self.precision)
            precision = plan.prior.precision if first else self.precision
            revisions = FIRST_REVISIONS if first else 1
            self.precision = loss.add(plan.prior, precision, noise, revisions)
        optimizer.step(closure=loss.quadratic)
        gain = optimizer.param_groups[0]["gain"]
        if gain:
            residuals = loss.residuals
        else:
            objective.follow(None, 0.0)
        self._known = objective, residuals
        self._count_epoch(plan, gain)
        return self._known

    def _count_epoch(self, plan: Plan, gain: float) -> None:
        """Move on to the next stage, or finish, once this one has converged or run out."""
        self.stage_epochs += 1
        if gain < plan.tolerance:
            self.stalled_epochs += 1 if gain else 2
        else:
            self.stalled_epochs = 0
        last = self.stage == len(plan.stages) - 1
        converged = self.stalled_epochs >= PATIENCE and (self.annealing.at_floor or not last)
        if converged or self.stage_epochs >= plan.stages[self.stage].epochs:
            if last:
                self.done = True
            else:
                self.stage += 1
                self.stage_epochs = self.stalled_epochs = 0
        if plan.stop():
            self.done = True


def descend(plan: Plan) -> dict[str, Any]:
    """Run a plan with no Trainer around it, as searches do: they run many at once, on threads.

    Returns:
        The number of `epochs`, and the final `beta`.
    """
    descent, epochs = Descent(Annealing(power=2)), 0
    optimizer = LevenbergMarquardt(plan.objective(0).parameters)
    while not descent.done:
        descent.epoch(plan, optimizer)
        epochs += 1
    return {"epochs": epochs, "beta": descent.annealing.beta.tolist()}


def noise_level(objective: Objective, sample: Tensor, beta: Tensor) -> float:
    """The weighted mean square of the measured errors, times how often each is repeated."""
    weighted = sample * logistic_weight(sample, beta, power=0.5)
    variance = float(weighted.square().nanmean().nan_to_num(0.0))
    return variance * (redundancy(weighted) if objective.serial else 1)


def redundancy(errors: Tensor) -> float:
    """How many neighbours repeat each error: 1 for white noise, and at most `RUN`."""
    known = errors.nan_to_num(0.0)
    runs = known[: len(known) // RUN * RUN].unflatten(0, (-1, RUN))
    ratio = float(runs.sum(1).square().mean() / runs.square().sum(1).mean())
    return ratio if ratio > 1 else 1.0


class _Loss:
    """The logistic loss plus the prior's penalty, at one β and one noise level."""

    def __init__(self, objective: Objective, beta: Tensor, residuals: Tensor) -> None:
        self.objective, self.beta, self.residuals = objective, beta, residuals
        self.prior: Prior | None = None
        matrix, spare = objective.normal_equations(beta)
        matrix[-1, -1] = spare  # an unused entry, so that one reduction carries everything
        matrix = ranks.total(matrix)
        self.curvature, self.descent, self.spare = matrix[:-1, :-1], matrix[-1, :-1], matrix[-1, -1]

    def add(self, prior: Prior, precision: Tensor, noise: float, revisions: int) -> Tensor:
        """Revise the precisions, add the prior's terms, and return the precisions."""
        offset = prior.coordinates(flatten(self.objective.parameters))
        for _ in range(revisions if noise and prior.groups.any() else 0):
            precision = prior.revised(precision, offset, self.curvature, self.descent, noise)
        free = precision.isfinite()
        self.prior, self.stiffness = prior, torch.where(free, noise * precision, 0.0)
        diagonal = torch.where(free, self.stiffness, self.curvature.diagonal().median())
        self.curvature = self.curvature * (free & free[:, None]) + diagonal.diag()
        self.descent = (self.descent - self.stiffness * offset) * free
        return precision

    def _value(self) -> float:
        value = ranks.total(logistic_loss(self.residuals, self.beta).sum())
        if self.prior is not None:
            offset = self.prior.coordinates(flatten(self.objective.parameters))
            value = value + self.stiffness @ offset.square() / 2
        return float(value) + self.objective.penalty(self.beta)

    def _evaluate(self, step: Tensor, fraction: float) -> float:
        self.objective.follow(step, fraction)
        self.residuals = self.objective.residuals()
        return self._value()

    def quadratic(self) -> Quadratic:
        """The local model that Levenberg-Marquardt steps on."""
        directions = self.prior.directions if self.prior else None
        local = self.descent, self.curvature
        return Quadratic(self._value(), *local, self._evaluate, directions, float(self.spare))
