"""Second-order epochs: anneal β, take one Levenberg-Marquardt step, and know when to stop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchsysid.support import ranks
from torchsysid.support.module import FittedModule
from torchsysid.training.levenberg import DAMPING, LevenbergMarquardt, Quadratic
from torchsysid.training.loss import Annealing, logistic_loss
from torchsysid.training.objective import RUN, Objective, Plan, Prior, flatten

PATIENCE = 4  # epochs of negligible gain that end a stage


class Descent(FittedModule):
    """The progress through a `Plan`, which a checkpoint can hold."""

    def __init__(self, annealing: Annealing) -> None:
        super().__init__()
        self.annealing = annealing
        self.facts = {"stage": 0, "epoch": 0, "calm": 0, "done": False}
        self._known: tuple[Objective, Tensor] | None = None

    @torch.no_grad()
    def epoch(self, plan: Plan, optimizer: Any) -> tuple[Objective, Tensor]:
        """Take one step; return the objective that it was taken on and the residuals after it."""
        state = self.facts
        objective = plan.objective(state["stage"])
        fresh = self._known is None or self._known[0] is not objective
        residuals = objective.residuals() if fresh else self._known[1]  # type: ignore[index]
        sample = objective.sample(residuals)
        beta = self.annealing.advance(sample, hurry=state["calm"] > 0)
        loss = _Loss(objective, plan.prior, beta, noise_level(sample, beta), residuals)
        optimizer.step(closure=loss.quadratic)
        gain = optimizer.param_groups[0]["gain"]
        if gain:
            residuals = loss.residuals
        else:
            objective.follow(None, 0.0)
        self._known = objective, residuals

        state["epoch"] += 1
        state["calm"] = state["calm"] + (1 if gain else 2) if gain < plan.tolerance else 0
        last = state["stage"] == len(plan.stages) - 1
        converged = state["calm"] >= PATIENCE and (self.annealing.facts["settled"] or not last)
        if converged or state["epoch"] >= plan.stages[state["stage"]].epochs:
            state |= (
                {"done": True} if last else {"stage": state["stage"] + 1, "epoch": 0, "calm": 0}
            )
        return self._known


def descend(
    plan: Plan, after_epoch: Callable[[], bool] = lambda: False, damping: float | None = None
) -> Objective:
    """Run a plan with no Trainer around it, until it ends or `after_epoch` returns true.

    Searches use this: they run many short plans at once, on several threads. It returns the last
    objective.
    """
    descent = Descent(Annealing(power=2))
    optimizer = LevenbergMarquardt(plan.objective(0).parameters, damping or DAMPING)
    while True:
        objective, _ = descent.epoch(plan, optimizer)
        if after_epoch() or descent.facts["done"]:
            return objective


def noise_level(sample: Tensor, beta: Tensor) -> float:
    """The residual variance, inflated by the number of neighbours that repeat each residual.

    It is the weight of the prior against the data.
    """
    pull = (sample * (1 + sample.square() / beta).rsqrt()).nan_to_num(0.0)
    runs = pull[: len(pull) // RUN * RUN].unflatten(0, (-1, RUN))
    variance = float(pull.square().mean())
    return max(variance, float(runs.sum(1).square().mean()) / RUN if len(runs) else 0.0)


class _Loss:
    """The logistic loss plus the prior's penalty, at one β and one noise level."""

    def __init__(
        self, objective: Objective, prior: Prior | None, beta: Tensor, noise: float, known: Tensor
    ) -> None:
        self.objective, self.prior, self.beta, self.noise = objective, prior, beta, noise
        self.residuals = known

    def _value(self) -> float:
        value = ranks.total(logistic_loss(self.residuals, self.beta).sum())
        if self.prior is not None:
            offset = self.prior.coordinates(flatten(self.objective.parameters))
            value = value + self.noise / 2 * self.prior.precision @ offset.square()
        return float(value) + self.objective.penalty(self.beta)

    def _evaluate(self, step: Tensor, fraction: float) -> float:
        self.objective.follow(step, fraction)
        self.residuals = self.objective.residuals()
        return self._value()

    def quadratic(self) -> Quadratic:
        matrix, spare = self.objective.normal_equations(self.beta)
        matrix[-1, -1] = spare  # an unused entry, so that one reduction carries everything
        matrix = ranks.total(matrix)
        curvature, descent, directions = matrix[:-1, :-1], matrix[-1, :-1], None
        if self.prior is not None:
            directions = self.prior.directions
            stiffness = self.noise * self.prior.precision
            offset = self.prior.coordinates(flatten(self.objective.parameters))
            curvature, descent = curvature + stiffness.diag(), descent - stiffness * offset
        spare = float(matrix[-1, -1])
        return Quadratic(self._value(), descent, curvature, self._evaluate, directions, spare)
