"""Predicting from the measurements so far, with the plant and its disturbances."""

import numpy as np
from torch import Tensor

from torchsysid.dynamics.plant import Plant
from torchsysid.support.checks import as_array


class Predictor:
    """Follows one record. Its samples count from the end of the plant's `warmup`."""

    def __init__(self, plant: Plant, u: Tensor, y: Tensor) -> None:
        self._transition = plant.transition()
        self._u = as_array(u[plant.warmup :])
        states, disturbances = plant.track(u, y)
        self._states = as_array(states)
        self._arma = plant.disturbance.arma() if plant.disturbance.order else None
        self._measured = as_array(y[plant.warmup :])
        if self._arma is not None:
            self._gain = plant.predictor_gain()[:, :-1]
            self._disturbances = (
                self._arma.states(self.errors) if disturbances is None else disturbances
            )

    @property
    @np.errstate(invalid="ignore")
    def errors(self) -> np.ndarray:
        """`v` of `Disturbance` at each sample: the one-step error of the plant alone."""
        modelled = self._transition.run(self._states, self._u[:, None]).y[:, 0]
        return self._measured - np.where(np.isnan(modelled), np.inf, modelled)

    def runs(self, starts: np.ndarray, length: int) -> np.ndarray:
        """The `(starts, length, n_y)` outputs that the measurements before each start foretell.

        Beyond the end of the record, the last input is held.
        """
        u = self._u[(starts[:, None] + np.arange(length)).clip(max=len(self._u) - 1)]
        state = self._states[starts]
        if self._arma is None:
            return self._transition.run(state, u).y
        expected, z = np.empty((*u.shape[:2], self._measured.shape[1])), self._disturbances[starts]
        for k in range(length):
            expected[:, k], z = z[..., 0], self._arma.advanced(z)
        if not self._gain.any():
            return self._transition.run(state, u).y + expected
        outputs = []
        for k in range(length):  # the expected error corrects the state, as the real one will
            y, state, _ = self._transition.run(state, u[:, k : k + 1].copy())
            state[:, : self._gain.shape[1]] += expected[:, k] @ self._gain
            outputs.append(y)
        return np.concatenate(outputs, 1) + expected
