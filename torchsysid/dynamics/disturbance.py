"""The part of a model that describes what its inputs do not explain."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsysid.dynamics.transition import NO_GAIN, Correction
from torchsysid.errors import SettingError
from torchsysid.linear.arma import Arma
from torchsysid.support.checks import as_array, require_count
from torchsysid.support.module import FittedModule

MAX_ORDER = 10


def require_order(noise: int | None) -> None:
    """Refuse a `noise=` that is no order of a disturbance model."""
    require_count("noise", noise, least=0)
    if (noise or 0) > MAX_ORDER:
        raise SettingError(f"noise must be at most {MAX_ORDER}, got {noise}.")


class Disturbance(FittedModule):
    """With the plant's step `(y, x) ← f(x, u)`, the predictor is

        v[k] = measured[k] - y[k],    x ← x + gain v[k],    v = ARMA(white noise)

    Without a gain, `v` is the free run's error, and the model is of the Box-Jenkins form.

    Attributes:
        reflections: Of each output's `Arma`, `(n_y, 2, order)`. The order may be 0.
        gain: As in `Correction`, on the live states; empty if the model has none of its own.
        noise: The white noise's standard deviation on each output; empty if it is not known.
        with_plant: Whether the plant was trained on the prediction errors, so that `v` is a real
            disturbance. Otherwise the ARMA model was fitted afterwards, to whatever was left.
        unstable: Whether the plant is, so that it was trained with the gain, and needs it to run.
    """

    reflections: Tensor
    gain: Tensor
    noise: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.with_plant = self.unstable = False
        self.put("reflections", torch.zeros(0, 2, 0, dtype=torch.float64))
        self.put("gain", torch.zeros(0, 0, dtype=torch.float64))
        self.put("noise", torch.zeros(0, dtype=torch.float64))

    def export_facts(self) -> dict[str, Any]:
        return {"with_plant": self.with_plant, "unstable": self.unstable}

    def import_facts(self, facts: dict[str, Any]) -> None:
        self.with_plant, self.unstable = facts["with_plant"], facts["unstable"]

    @property
    def order(self) -> int:
        """Of the ARMA model."""
        return self.reflections.shape[2]

    def arma(self) -> Arma:
        """The ARMA model's coefficients."""
        return Arma.from_reflections(as_array(self.reflections))

    def set(self, **arrays: np.ndarray) -> None:
        """Replace some of the buffers, keeping their dtype and device."""
        for name, values in arrays.items():
            self.put(name, self.noise.new_tensor(values))

    @property
    def training_gain(self) -> np.ndarray:
        """The gain with which the plant was trained: `NO_GAIN`, unless it is unstable."""
        return as_array(self.gain) if self.unstable else NO_GAIN

    def correction(self, measured: np.ndarray) -> Correction | None:
        """What a run over `(B, T, n_y)` measurements is fed back in training, if anything."""
        return Correction(measured, self.training_gain) if self.unstable else None

    def whitened(self, errors: np.ndarray) -> np.ndarray:
        """One run's errors, as the plant was trained on them."""
        return self.arma().whitened(errors) if self.with_plant and self.order else errors
