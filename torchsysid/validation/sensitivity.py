"""How a free run responds to errors in the parameters."""

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from torchsysid.data.record import IOData, spans
from torchsysid.dynamics.plant import Plant
from torchsysid.dynamics.transition import NO_GAIN, Correction, Transition
from torchsysid.regressors.compiled import chunk_rows
from torchsysid.support.checks import as_array
from torchsysid.training.loss import SQUARED

MOST_DIRECTIONS = 600  # of a kernel model; beyond it, the last centres' weights count as known
MOST_PARAMETERS = 3000  # their covariance takes seconds, and grows with the cube of their number


class StandIn(NamedTuple):
    """A model's transition, with few enough parameters to differentiate in.

    Attributes:
        directions: In which its parameters are uncertain.
        precision: The prior's, along each.
    """

    transition: Transition
    directions: np.ndarray
    precision: np.ndarray


def stand_in_for(plant: Plant, records: Sequence[IOData]) -> StandIn | None:
    """`None` if it has no parameters, too many, or no derivatives."""
    if not plant.n_parameters:
        return None
    twin = copy.deepcopy(plant).cpu().double().eval().requires_grad_()
    prior = twin.parameter_prior(records, 1.0)
    transition, precision = twin.transition(), as_array(prior.precision)
    if prior.directions is not None:
        kept = slice(MOST_DIRECTIONS)
        return StandIn(transition, as_array(prior.directions[:, kept]), precision[kept])
    if len(precision) > MOST_PARAMETERS or not transition.differentiable:
        return None
    free = precision < np.inf
    return StandIn(transition, np.eye(len(precision))[:, free], precision[free])


def sensitivities(
    transition: Transition,
    scale: np.ndarray,
    state: np.ndarray,
    u: np.ndarray,
    correction: Correction | None = None,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The derivatives of a run whose outputs have this `scale`, a chunk at a time.

    Yields:
        Those in the parameters, and those in the live initial states, as `(samples, n_y, ·)`.
    """
    size = sum(parameter.numel() for parameter in transition.parameters)
    if correction is None:  # the run stands for the measurements, so that every row is there
        correction = Correction(transition.run(state[None], u[None]).y, NO_GAIN)
    y = correction.measured[0]
    rows = transition.jacobian(state, np.ones(len(state)), scale, gain=correction.gain)
    for span in spans(len(u), chunk_rows(size, len(scale))):
        J = rows(u[span], y[span], np.full(len(scale), SQUARED)).reshape(*y[span].shape, -1)
        J *= scale[:, None]
        yield J[..., :size], J[..., size:-1]
