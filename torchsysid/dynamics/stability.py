"""Stability of a model's linear part.

Gaussian atoms are bounded, so a model made of them and a stable linear part cannot diverge.
"""

from typing import Any

import numpy as np
import torch

from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.rollout import Loop
from torchsysid.support.checks import as_array


def feedback(loop: Loop) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The linear part's transition matrix between the live states, as `(A, into, out_of)`.

    It is `A = shift register + into @ linear.T @ out_of`, in the flat form's `linear`.
    """
    wiring, net = loop.wiring, loop.net
    pool = np.eye(loop.order + wiring.n_u + len(net.linear))
    moves = pool[wiring.shifts[: wiring.live]]
    into = moves[:, loop.order + wiring.n_u :] * net.outputs[1]
    out_of = pool[wiring.features, : wiring.live] * net.inputs[1][:, None]
    return moves[:, : wiring.live] + into @ net.linear @ out_of, into, out_of


def excess(loop: Loop, radius: float = 1 + 1e-10) -> tuple[np.ndarray, np.ndarray]:
    """How far each pole lies beyond `radius`, and the derivative of that in `linear`."""
    A, into, out_of = feedback(loop)
    poles, right = np.linalg.eig(np.nan_to_num(A))
    beyond = np.flatnonzero(np.abs(poles) > radius)
    if not len(beyond):
        return np.zeros(0), np.zeros((0, loop.net.linear.size))
    left = np.linalg.pinv(right)[beyond] * np.exp(-1j * np.angle(poles[beyond]))[:, None]
    slopes = np.einsum("po,jp->pjo", left @ into, out_of @ right[:, beyond]).real
    return np.abs(poles[beyond]) - radius, slopes.reshape(len(beyond), -1)


@torch.no_grad()
def trim_poles(model: DynamicModel) -> None:
    """Move poles that lie just outside the unit circle onto it, by the least change."""
    held: Any = model.regressor
    for _ in range(3):
        beyond, slopes = excess(model.loop())
        if len(beyond):
            change = np.linalg.lstsq(slopes, beyond + 1e-10, rcond=1e-8)[0]
            held.linear -= held.linear.new_tensor(change).view_as(held.linear)


@torch.no_grad()
def stabilize(model: DynamicModel, radius: float) -> None:
    """Shrink all poles of the linear part by one factor, until they are within `radius`."""
    loop, regressor = model.loop(), model.regressor
    largest = np.abs(np.linalg.eigvals(feedback(loop)[0])).max(initial=0)
    if largest <= radius:
        return
    age = np.ones(loop.order + loop.wiring.n_u)
    for i, source in enumerate(loop.wiring.shifts):
        age[i] = 1 + age[source] if source < loop.order else 1
    age[loop.wiring.live :] = 0
    held: Any = regressor
    factors = held.linear.new_tensor((radius / largest) ** age[loop.wiring.features])
    # The bias takes over what the shrunken slopes no longer give at the typical state.
    typical = np.r_[as_array(model.state_scaling().shift), as_array(model.mean[model.n_y :])]
    v = model.flat().inputs.apply(held.linear.new_tensor(typical[loop.wiring.features]))
    held.bias += (v * (1 - factors)) @ held.linear
    held.linear *= factors[:, None]
