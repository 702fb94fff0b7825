"""How a free run responds to errors in the parameters."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np

from torchsysid.data.record import IOData, spans
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.planning import prior_of
from torchsysid.dynamics.rollout import Loop
from torchsysid.regressors.base import Regressor
from torchsysid.regressors.compiled import chunk_rows, layout
from torchsysid.support.checks import as_array
from torchsysid.training.loss import SQUARED

MOST_PARAMETERS = 600  # of a kernel model; beyond it, the last centres' weights count as known


def linearized(
    model: DynamicModel, records: Sequence[IOData]
) -> tuple[Regressor, np.ndarray, np.ndarray]:
    """A stand-in for the model's regressor, with few enough parameters to differentiate in.

    Returns:
        The stand-in, between physical units; the directions in which its parameters are
        uncertain; and the prior's precision along each.
    """
    twin = copy.deepcopy(model).cpu().double().requires_grad_()
    prior = prior_of(twin, records, 1.0)
    stand_in = Regressor().adopt(twin.flat(), twin.regressor.free())  # type: ignore[operator]
    if prior.directions is None:
        precision = as_array(prior.precision)
        return (
            stand_in,
            np.eye(len(precision))[:, precision < np.inf],
            precision[precision < np.inf],
        )
    kept = slice(MOST_PARAMETERS)
    return stand_in, as_array(prior.directions[:, kept]), as_array(prior.precision[kept])


def sensitivities(
    model: DynamicModel, stand_in: Regressor, state: np.ndarray, u: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The derivatives of a free run, a `(samples, n_y, ·)` chunk at a time.

    Yields:
        Those in the stand-in's parameters, and those in the live initial states.
    """
    flat, ones = stand_in.flat(), np.ones(model.n_y)
    loop, starts = Loop(flat, model.wiring()), layout(flat, stand_in.free())
    rows = loop.jacobian(
        state, np.ones(len(state)), starts, scale := as_array(model.std[: len(ones)])
    )
    own = loop.run(state[None], u[None]).y[0]  # as measurements, so that every weight is 1
    for span in spans(len(u), chunk_rows(starts[-1], model.n_y)):
        J = rows(u[span], own[span], SQUARED * ones).reshape(*own[span].shape, -1)
        J *= scale[:, None]
        yield J[..., : starts[-1]], J[..., starts[-1] : -1]
