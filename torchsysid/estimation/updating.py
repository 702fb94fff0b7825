"""Training a plant on new data, with its parameters anchored to what earlier data has shown.

The parameters move by `anchor.root @ z`. If the plant is as it was, z has the variance 1, and the
result is that of training on the old and the new data together. A changed plant is allowed for by
a larger variance, which forgets a part of the old data's information. The change is then the least
that explains the new data, as measured by the response to the old inputs.

The anchor is a linearisation, blind to steps that only show at second order. So the plant is also
held to its own earlier runs on probing inputs, which weigh as much as the old data.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import null_space
from torch import Tensor

from torchsysid.data.pieces import cut
from torchsysid.data.record import IOData
from torchsysid.dynamics.plant import Plant
from torchsysid.dynamics.transition import Transition
from torchsysid.estimation.anchor import Anchor, independent_columns, inverse_root
from torchsysid.estimation.criterion import FreeRunCriterion
from torchsysid.estimation.planning import UNSTABLE
from torchsysid.estimation.probing import probe_runs
from torchsysid.estimation.sensitivities import ROUNDING, Stretch, whitened_jacobian
from torchsysid.regressors.compiled import apply_logistic_weights
from torchsysid.support.checks import as_array
from torchsysid.training.levenberg import LevenbergMarquardt, Quadratic
from torchsysid.training.loss import SQUARED, beta_floor, logistic_loss

EPOCHS = 30
FIRST_DAMPING = 1e-6  # the prior already keeps the steps short
TOLERANCE = 0.01  # of -log likelihood; a step that gains less ends the training
FORGETTING = np.r_[0, np.geomspace(0.3, 1e7, 31)]  # variances that a change may add to that of z
CHANGE_OVER_PRIOR = 0.1  # and the most that it adds, as a share of the variance before any data
CUTOFF = 9.0  # the least β, in variances of the errors


class FixedDisturbanceCriterion(FreeRunCriterion):
    """The prediction error under the plant's disturbance model, which stays as it is.

    Args:
        error_size: The unit of each output's error.
        directions: As in `Prior`.
    """

    def __init__(
        self,
        plant: Plant,
        pieces: Sequence[IOData],
        error_size: np.ndarray,
        directions: Tensor | None = None,
    ) -> None:
        super().__init__(plant, pieces, directions=directions)
        self.scale = error_size

    def stretches(self) -> list[Stretch]:
        """Each piece, from its present first state."""
        return [Stretch(x, *signals) for x, signals in zip(self.states, self.data, strict=True)]

    def _shaped(self, errors: np.ndarray) -> np.ndarray:
        return self.plant.disturbance.whitened(errors)

    def _gram(self, transition: Transition, beta: np.ndarray, index: int) -> np.ndarray:
        stretch, size = Stretch(self.states[index], *self.data[index]), self._n_parameters
        scales, total = (self.state_scale, self.scale), 0.0
        for chunk in whitened_jacobian(transition, self.plant.disturbance, stretch, *scales):
            J = chunk.reshape(-1, chunk.shape[2])
            if self.directions is not None:
                J = np.hstack([J[:, :size] @ self.directions, J[:, size:]])
            apply_logistic_weights(J, beta)
            total = total + J.T @ J
        return np.asarray(total)


class Updated(NamedTuple):
    """A plant after training, and its new anchor.

    Attributes:
        errors: Of its runs on the new data, in physical units.
        loss: -2 log likelihood of the new data, with all parameters integrated out.
    """

    plant: Plant
    anchor: Anchor
    errors: np.ndarray
    loss: float


class Task(NamedTuple):
    """What a plant is updated from.

    Attributes:
        anchor: Of all its parameters.
        extent: The lowest and highest values of the old data's outputs and inputs.
        records: The new data, without spikes.
        error_size: Of white errors that would tell as much as the new data's, per output.
    """

    anchor: Anchor
    extent: tuple[np.ndarray, np.ndarray]
    records: Sequence[IOData]
    error_size: np.ndarray


def train_anchored(plant: Plant, task: Task, most_forgetting: float) -> Updated:
    """Train in place. Parameters that do not require gradients stay.

    Args:
        plant: In float64.
        task: The old knowledge and the new data.
        most_forgetting: Up to this, the variance of z grows by what makes the new data likeliest.
    """
    frozen = {parameter for parameter in plant.parameters() if not parameter.requires_grad}
    plant.requires_grad_()
    anchor, pieces = task.anchor, cut(task.records, plant.lead_in)
    root, runs = torch.from_numpy(anchor.root), probe_runs(plant, *task.extent)
    criterion = FixedDisturbanceCriterion(plant, pieces, task.error_size, root)
    probe_error = anchor.independent_error * np.sqrt(max(sum(map(len, runs)), 1) / anchor.samples)
    probes = FixedDisturbanceCriterion(plant, runs, probe_error, root)
    held = np.concatenate([np.full(p.numel(), p in frozen) for p in criterion.parameters])
    training = _Training(criterion, probes, anchor, held, FORGETTING[most_forgetting >= FORGETTING])
    optimizer = LevenbergMarquardt(criterion.parameters, FIRST_DAMPING)
    for _ in range(EPOCHS):
        if training.step(optimizer) < TOLERANCE:
            break
    criterion.overflowed = False  # a refused step may have set it
    errors = np.concatenate(criterion.errors())
    # The derivatives of a run that overflows, or nearly does, say nothing about the parameters.
    updated = Updated(plant, anchor, errors, np.inf)
    with suppress(np.linalg.LinAlgError):
        if not criterion.overflowed:
            updated = Updated(plant, training.posterior(), errors, training.loss())
    for parameter in frozen:
        parameter.requires_grad_(False)
    return updated


class _Training:
    """The loss in z, whose prior is chosen afresh at each linearisation.

    Args:
        criterion: On the new data; `probes` on the plant's earlier runs.
        held: Which of the parameters must stay. They restrict z to a subspace.
        amounts: Of forgetting, to choose from.
    """

    def __init__(
        self,
        criterion: FixedDisturbanceCriterion,
        probes: FixedDisturbanceCriterion,
        anchor: Anchor,
        held: np.ndarray,
        amounts: np.ndarray,
    ) -> None:
        self.criterion, self.probes, self.anchor, self.amounts = criterion, probes, anchor, amounts
        self._squared = torch.full((criterion.plant.n_y,), SQUARED, dtype=torch.float64)
        root = anchor.root
        self._subspace = null_space(root[held]) if held.any() else np.eye(root.shape[1])
        self._directions = torch.from_numpy(np.where(held[:, None], 0.0, root @ self._subspace))
        self._position = self._trial = np.zeros(self._subspace.shape[1])
        self._keep_stable = criterion.plant.stable_if_linear_part_is and not self._is_unstable()

    def step(self, optimizer: LevenbergMarquardt) -> float:
        """One of Levenberg-Marquardt; returns the loss that it removed."""
        local = self._quadratic()
        loss = optimizer.step(lambda: local)
        if optimizer.gain:
            self._position = self._trial
        else:
            self.criterion.follow(None, 0.0)
            self.probes.follow(None, 0.0)
        return local.loss - loss

    def _quadratic(self) -> Quadratic:
        residuals = self.criterion.residuals()
        # The cut-off follows the errors down, so that a large change is not taken for outliers.
        floor = beta_floor(residuals)
        self._beta = floor.clamp_min(CUTOFF)
        matrix, spare = self.criterion.normal_equations(self._beta)
        self._information = as_array(matrix[:-1, :-1])
        curvature, descent = self._in_subspace(matrix)
        probed, probe_spare = self.probes.normal_equations(self._squared)
        probe_curvature, probe_descent = self._in_subspace(probed)

        def prior(amount: float) -> tuple[np.ndarray, np.ndarray]:
            """Its curvature and descent, from the anchor and the probes."""
            anchored, weight = self._anchored(amount), 1 / (1 + amount)
            pull = weight * probe_descent - anchored @ self._position
            return anchored + weight * probe_curvature, pull

        def cost(amount: float) -> float:
            """-2 log likelihood under the linearisation, up to a constant."""
            stiffness, pull = prior(amount)
            alone = pull @ np.linalg.solve(stiffness, pull)
            together = (pull + descent) @ np.linalg.solve(stiffness + curvature, pull + descent)
            return float(alone - together + _occam_factor(curvature, stiffness))

        self._amount = min(self.amounts, key=cost)
        stiffness, pull = prior(self._amount)
        self._occam_factor = _occam_factor(curvature, stiffness)
        return Quadratic(
            self._value(self._position, self._beta),
            torch.from_numpy(descent + pull),
            torch.from_numpy(curvature + stiffness),
            self._evaluate,
            self._directions,
            spare + probe_spare / (1 + self._amount),
        )

    def _in_subspace(self, normal: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The curvature and the descent of some normal equations."""
        matrix, subspace = as_array(normal), self._subspace
        return subspace.T @ matrix[:-1, :-1] @ subspace, matrix[-1, :-1] @ subspace

    def _precision(self, amount: float) -> np.ndarray:
        """Of each coordinate of z. Forgetting leaves none much freer than before any data."""
        return 1 / (1 + amount / (1 + amount * self.anchor.prior_share / CHANGE_OVER_PRIOR))

    def _anchored(self, amount: float) -> np.ndarray:
        return self._subspace.T * self._precision(amount) @ self._subspace

    def _value(self, position: np.ndarray, beta: Tensor) -> float:
        def loss(criterion: FreeRunCriterion, beta: Tensor) -> float:
            return float(logistic_loss(criterion.residuals(), beta).sum()) + criterion.penalty(beta)

        anchored = position @ self._anchored(self._amount) @ position / 2
        probed = loss(self.probes, self._squared) / (1 + self._amount)
        return loss(self.criterion, beta) + probed + float(anchored)

    def _evaluate(self, step: Tensor, fraction: float) -> float:
        for criterion in (self.criterion, self.probes):
            criterion.follow(torch.from_numpy(self._subspace) @ step, fraction)
        self._trial = self._position + as_array(step)
        if self._keep_stable and self._is_unstable():
            return np.inf
        return self._value(self._trial, self._beta)

    def _is_unstable(self) -> bool:
        linear = self.criterion.plant.transition().linear_part
        return bool(linear and linear.has_poles_beyond(UNSTABLE))

    def loss(self) -> float:
        """As in `Updated`; at one fixed cut-off, so that plants can be compared."""
        value = self._value(self._position, torch.full_like(self._beta, CUTOFF))
        value -= self.probes.penalty(self._squared) / (1 + self._amount)  # on their first states
        return 2 * value + self._occam_factor

    def posterior(self) -> Anchor:
        """What is left of the old information, plus the new data's."""
        old = self.anchor
        kept = np.maximum(self._precision(self._amount), old.prior_share)
        information = self._information + np.diag(kept + ROUNDING * self._information.diagonal())
        root, share = independent_columns(old.root, inverse_root(information), old.prior_share)
        samples = old.samples / (1 + self._amount) + len(self.criterion)
        return old._replace(root=root, prior_share=share, samples=samples)


def _occam_factor(curvature: np.ndarray, prior: np.ndarray) -> float:
    """The log determinant of the posterior's precision, over that of the prior's."""
    return float(np.linalg.slogdet(curvature + prior)[1] - np.linalg.slogdet(prior)[1])
