"""The poles of a flat form's linear term.

Gaussian atoms are bounded, so a model made of them and a stable linear part cannot diverge.
"""

from typing import NamedTuple

import numpy as np
import torch

from torchsysid.dynamics.wiring import Wiring
from torchsysid.regressors.flat import Flat
from torchsysid.support.checks import as_array

ROUNDING = 1e-10  # by which a pole on the unit circle may seem to lie outside it
TRIM_STEPS = 3  # of Newton's method; the poles are barely outside


class Excess(NamedTuple):
    """How far each of some poles lies beyond a radius, and that distance's derivatives."""

    distances: np.ndarray
    slopes: np.ndarray


class LinearPart:
    """Reads and changes the term in place.

    Attributes:
        first_column: Of its entries in a Jacobian; negative if they are not trained.
    """

    def __init__(self, flat: Flat, wiring: Wiring, first_column: int) -> None:
        self._flat, self._wiring, self.first_column = flat, wiring, first_column

    @property
    def trainable(self) -> bool:
        """Whether training may change the term."""
        return self.first_column >= 0

    @property
    def movable(self) -> bool:
        """Whether training may change the bias too, as `shrink_poles` does."""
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
            return Excess(np.zeros(0), np.zeros((0, self._flat.linear.numel())))
        left = np.linalg.pinv(right)[beyond] * np.exp(-1j * np.angle(poles[beyond]))[:, None]
        slopes = np.einsum("po,jp->pjo", left @ into, out_of @ right[:, beyond]).real
        return Excess(np.abs(poles[beyond]) - radius, slopes.reshape(len(beyond), -1))

    def has_poles_beyond(self, radius: float) -> bool:
        """Whether `excess` finds any."""
        return self.excess(radius).distances.size > 0

    @torch.no_grad()
    def trim_poles(self) -> None:
        """Move poles that lie just outside the unit circle onto it, by the least change."""
        linear = self._flat.linear
        for _ in range(TRIM_STEPS):
            distances, slopes = self.excess()
            if len(distances):
                change = np.linalg.lstsq(slopes, distances + ROUNDING, rcond=1e-8)[0]
                linear -= linear.new_tensor(change).view_as(linear)

    @torch.no_grad()
    def shrink_poles(self, radius: float, typical: np.ndarray) -> None:
        """Scale all poles by one factor until they are within `radius`.

        The bias takes over what the smaller slopes no longer give at the `typical` `[state, u]`.
        """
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
