"""The poles of a plant's linear term.

Gaussian atoms are bounded, so a model made of them and a stable linear part cannot diverge.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch

from torchsysid.dynamics.wiring import Wiring
from torchsysid.linear import modal
from torchsysid.regressors.flat import Flat
from torchsysid.regressors.modal import ModalNetwork
from torchsysid.support.checks import as_array

ROUNDING = 1e-10  # by which a pole on the unit circle may seem to lie outside it
TRIM_STEPS = 3  # of Newton's method; the poles are barely outside


class Excess(NamedTuple):
    """How far each of some poles lies beyond a radius.

    Attributes:
        slopes: The distances' derivatives in the Jacobian's `columns`.
    """

    distances: np.ndarray
    slopes: np.ndarray
    columns: slice


STABLE = Excess(np.zeros(0), np.zeros((0, 0)), slice(0))


class LinearPart(ABC):
    """Reads and changes the term in place."""

    @property
    @abstractmethod
    def trainable(self) -> bool:
        """Whether training may change the poles."""

    @property
    def movable(self) -> bool:
        """Whether training may change all that `shrink_poles` does."""
        return self.trainable

    @abstractmethod
    def has_poles_beyond(self, radius: float) -> bool:
        """Whether any has a larger modulus."""

    @abstractmethod
    def after_step(self) -> Excess:
        """Deal with poles that a step has taken outside the unit circle; return those left."""

    @abstractmethod
    def trim_poles(self) -> None:
        """Move poles that lie just outside the unit circle onto it, by the least change."""

    @abstractmethod
    def shrink_poles(self, radius: float, typical: np.ndarray) -> None:
        """Move all poles within `radius`, keeping the step at the `typical` `[state, u]`."""


class ModalPart(LinearPart):
    """A modal core. Its poles are projected back after a step, so they need no penalty."""

    def __init__(self, network: ModalNetwork) -> None:
        self._network = network

    @property
    def trainable(self) -> bool:
        return self._network.state_rows.requires_grad

    def _rows(self) -> np.ndarray:
        return np.nan_to_num(modal.block_rows(self._network.core().A))

    def has_poles_beyond(self, radius: float) -> bool:
        return bool(modal.radii(self._rows()).max() > radius)

    def after_step(self) -> Excess:
        self.trim_poles()
        return STABLE

    def trim_poles(self) -> None:
        self.shrink_poles(1.0, np.zeros(0))

    @torch.no_grad()
    def shrink_poles(self, radius: float, typical: np.ndarray) -> None:
        """The typical state is zero, where the poles have no effect."""
        rows = self._network.state_rows
        rows[:, :2] *= rows.new_tensor(modal.shrinkage(self._rows(), radius))


class DensePart(LinearPart):
    """A flat form's linear term.

    Attributes:
        first_column: Of its entries in a Jacobian; negative if they are not trained.
    """

    def __init__(self, flat: Flat, wiring: Wiring, first_column: int) -> None:
        self._flat, self._wiring, self.first_column = flat, wiring, first_column

    @property
    def trainable(self) -> bool:
        return self.first_column >= 0

    @property
    def movable(self) -> bool:
        return self.trainable and self._flat.bias.requires_grad

    def _matrices(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`A = shift register + into @ linear.T @ out_of` between the live states, and both."""
        flat, wiring = self._flat, self._wiring
        known = len(wiring.shifts) + wiring.n_u
        pool = np.eye(known + wiring.n_results)
        moves = pool[wiring.shifts[: wiring.live]]
        into = moves[:, known:] * as_array(flat.outputs.scale)
        out_of = pool[wiring.features, : wiring.live] * (1 / as_array(flat.inputs.scale))[:, None]
        return moves[:, : wiring.live] + into @ as_array(flat.linear.T) @ out_of, into, out_of

    def excess(self, radius: float = 1 + ROUNDING) -> Excess:
        """The poles beyond `radius`."""
        A, into, out_of = self._matrices()
        poles, right = np.linalg.eig(np.nan_to_num(A))
        beyond = np.flatnonzero(np.abs(poles) > radius)
        if not len(beyond):
            return STABLE
        left = np.linalg.pinv(right)[beyond] * np.exp(-1j * np.angle(poles[beyond]))[:, None]
        slopes = np.einsum("po,jp->pjo", left @ into, out_of @ right[:, beyond]).real
        columns = slice(self.first_column, self.first_column + self._flat.linear.numel())
        return Excess(np.abs(poles[beyond]) - radius, slopes.reshape(len(beyond), -1), columns)

    def after_step(self) -> Excess:
        return self.excess()

    def has_poles_beyond(self, radius: float) -> bool:
        return self.excess(radius).distances.size > 0

    @torch.no_grad()
    def trim_poles(self) -> None:
        linear = self._flat.linear
        for _ in range(TRIM_STEPS):
            distances, slopes, _ = self.excess()
            if len(distances):
                change = np.linalg.lstsq(slopes, distances + ROUNDING, rcond=1e-8)[0]
                linear -= linear.new_tensor(change).view_as(linear)

    @torch.no_grad()
    def shrink_poles(self, radius: float, typical: np.ndarray) -> None:
        """All by one factor. The bias takes over what the smaller slopes no longer give."""
        flat, wiring = self._flat, self._wiring
        largest = np.abs(np.linalg.eigvals(self._matrices()[0])).max(initial=0)
        if largest <= radius:
            return
        age = np.ones(len(typical))  # of each live state, in samples since it was computed
        for i, source in enumerate(wiring.shifts):
            age[i] = 1 + age[source] if source < len(wiring.shifts) else 1
        age[wiring.live :] = 0
        factors = flat.linear.new_tensor((radius / largest) ** age[wiring.features])
        v = flat.inputs.apply(flat.linear.new_tensor(typical[wiring.features]))
        flat.bias.add_((v * (1 - factors)) @ flat.linear)
        flat.linear.mul_(factors[:, None])
