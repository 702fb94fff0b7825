"""The free run that raises no error if it diverges."""

import numpy as np
import torch
from torch import Tensor

from torchsysid.dynamics.plant import Plant
from torchsysid.dynamics.transition import Correction, Run, Transition
from torchsysid.errors import DataError, DivergenceError
from torchsysid.support.checks import as_array


def guarded_run(
    transition: Transition,
    state: np.ndarray,
    u: np.ndarray,
    level: np.ndarray | float = 0.0,
    limit: np.ndarray | float = np.inf,
    correction: Correction | None = None,
) -> Run:
    """`Transition.run`, whose outputs are infinite once one is `limit` away from its `level`."""
    run = transition.run(state, u, correction=correction)
    near = np.abs(run.y - level) < limit
    if not near.all():
        run.y[np.logical_or.accumulate(~near.all(2), 1)] = np.inf
    return run


@torch.no_grad()
def free_run(plant: Plant, u: Tensor, y0: Tensor) -> np.ndarray:
    """The guarded run of one record after `y0`; infinite throughout if it cannot be started."""
    n = len(y0)
    try:
        state = as_array(plant.initial_state(u[:n], y0))
    except DataError, DivergenceError:
        return np.full((len(u) - n, plant.n_y), np.inf)
    return guarded_run(plant.transition(), state[None], as_array(u[None, n:].to(plant.mean))).y[0]
