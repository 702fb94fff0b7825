"""The criterion that trains a plant together with its disturbance model."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.record import IOData, spans
from torchsysid.dynamics.plant import Plant
from torchsysid.dynamics.transition import Transition
from torchsysid.estimation.criterion import FreeRunCriterion
from torchsysid.linear.arma import Arma, Whitening
from torchsysid.linear.arma_fit import LARGEST
from torchsysid.regressors.compiled import apply_logistic_weights, chunk_rows
from torchsysid.support import ranks
from torchsysid.support.checks import as_array

NUDGE = 1e-6  # of a reflection value, for the errors' derivative in it
DAMPING = 1e-3  # of the disturbance model's curvature; a pole and a zero that cancel have none
LONGEST_MOVE = 0.7  # of a reflection value or a standardised gain, in one epoch


def criterion_for(
    plant: Plant,
    pieces: Sequence[IOData],
    clean: Sequence[IOData] | None = None,
    directions: Tensor | None = None,
    keep_stable: bool = False,
) -> FreeRunCriterion:
    """The one that the plant is trained on; arguments as in `FreeRunCriterion`."""
    if not plant.disturbance.with_plant:
        return FreeRunCriterion(plant, pieces, clean, directions, keep_stable)
    # The filter would spread a spike over the samples after it, so those are left out.
    return PredictionCriterion(plant, clean or pieces, None, directions, keep_stable)


class PredictionCriterion(FreeRunCriterion):
    """The one-step error of the predictor in `Disturbance`, which is changed in place.

    Its gain and its reflections are unknowns of the criterion's own, like the initial states.
    They take part in each Levenberg-Marquardt step, and are then eliminated from its equations.
    """

    _own_at: np.ndarray  # their values at the last linearisation
    _own_response: np.ndarray  # and how they respond to a step in the parameters

    def residuals(self) -> Tensor:
        self._arma = self.plant.disturbance.arma()
        return super().residuals()

    def _shaped(self, errors: np.ndarray) -> np.ndarray:
        return self._arma.whitened(errors)

    def _gain_units(self) -> np.ndarray:
        """The physical size of each standardised entry of the gain, if that is trained."""
        if not self.plant.disturbance.unstable:
            return np.zeros((0, 0))
        return self.state_scale[: self.transition.live] / self.scale[:, None]

    def _own(self) -> np.ndarray:
        disturbance = self.plant.disturbance
        gain = disturbance.training_gain[:, :-1] / self._gain_units()
        return np.r_[gain.ravel(), as_array(disturbance.reflections).ravel()]

    def _set_own(self, values: np.ndarray) -> None:
        disturbance, units = self.plant.disturbance, self._gain_units()
        gain, reflections = np.split(values, [units.size])
        disturbance.set(
            reflections=reflections.reshape(self.plant.n_y, 2, -1).clip(-LARGEST, LARGEST)
        )
        if disturbance.unstable:
            disturbance.set(
                gain=np.c_[gain.reshape(units.shape) * units, np.full(len(units), np.inf)]
            )

    def _unknowns(self) -> int:
        return super()._unknowns() + len(self._own())

    def normal_equations(self, beta: Tensor) -> tuple[Tensor, float]:
        matrix, spare = super().normal_equations(beta)
        total, size = as_array(ranks.total(matrix)), super()._unknowns()
        total[:, -1] = total[-1]
        own, rest = slice(size, -1), np.r_[:size, len(total) - 1]
        curvature, coupling = total[own, own], total[own, rest]
        damping = DAMPING * curvature.diagonal() + float(beta.min()) / 10
        self._own_at = self._own()
        self._own_response = np.linalg.solve(curvature + np.diag(damping), coupling)
        reduced = total[np.ix_(rest, rest)] - coupling.T @ self._own_response
        promised = coupling[:, -1] @ self._own_response[:, -1] / 2
        share = 1.0 if ranks.rank() == 0 else 0.0  # the caller sums over the ranks again
        return torch.from_numpy(share * reduced).to(matrix), spare + share * promised

    def follow(self, step: Tensor | None, fraction: float) -> None:
        if step is None:
            self._set_own(self._own_at)
            super().follow(None, fraction)
            return
        move = self._own_response @ np.r_[-as_array(step), fraction]
        move = move.clip(-LONGEST_MOVE, LONGEST_MOVE)
        self._set_own(self._own_at + move)
        super().follow(torch.cat([step, step.new_tensor(move)]), fraction)

    def _gram(self, transition: Transition, beta: np.ndarray, index: int) -> np.ndarray:
        (u, y), size, n_y = self.data[index], self._n_parameters, self.plant.n_y
        disturbance, units = self.plant.disturbance, self._gain_units().ravel()
        rows = transition.jacobian(
            self.states[index],
            self.state_scale,
            self.scale,
            gain=disturbance.training_gain,
            in_gain=disturbance.unstable,
        )
        in_reflections = self._in_reflections(self._errors(transition, index) / self.scale)
        whiten = Whitening(
            disturbance.arma(), ~np.isnan(y), size + len(units) + transition.live + 1
        )
        total, unweighted = 0.0, np.full(n_y, np.inf)
        for span in spans(len(u), chunk_rows(size, n_y)):
            J = whiten(rows(u[span], y[span], unweighted).reshape(*y[span].shape, -1))
            in_plant, in_gain, rest = np.split(J, [size, size + len(units)], 2)
            if self.directions is not None:
                in_plant = np.tensordot(in_plant, self.directions, 1)
            J = np.concatenate([in_plant, in_gain * units, in_reflections[span], rest], 2)
            J = J.reshape(-1, J.shape[2])
            apply_logistic_weights(J, beta)
            total = total + J.T @ J
        return np.asarray(total)

    def _in_reflections(self, errors: np.ndarray) -> np.ndarray:
        """The prediction's derivatives, `(T, n_y, reflections)`, by finite differences."""
        reflections = as_array(self.plant.disturbance.reflections)
        white = Arma.from_reflections(reflections).whitened(errors)
        slopes, outputs = np.zeros((*errors.shape, *reflections.shape)), np.arange(len(reflections))
        for side, lag in np.ndindex(reflections.shape[1:]):
            nudged = reflections.copy()  # for all outputs at once, as each has its own filter
            nudged[:, side, lag] += NUDGE
            change = white - Arma.from_reflections(nudged).whitened(errors)
            slopes[:, outputs, outputs, side, lag] = np.nan_to_num(change) / NUDGE
        return slopes.reshape(*errors.shape, -1)
