"""How much of a disturbed run's error is the plant's own fault.

The error is the disturbance plus the plant's misfit, and only the misfit depends on the inputs. So
an error model is fitted to them, under the disturbance model's whitening, and its size is measured.
"""

from typing import NamedTuple

import numpy as np

from torchsysid.estimation.sensitivities import (
    Stretch,
    whitened_columns,
    whitened_jacobian,
    without_nuisance,
)
from torchsysid.linear.arma import Arma
from torchsysid.metrics import rms
from torchsysid.models.base import DynamicModel
from torchsysid.support.checks import as_array
from torchsysid.validation.error_model import explained_size, feature_families
from torchsysid.validation.evidence import Run

FEWEST = 50  # measured samples, with fewer of which nothing is estimated
RIDGE = 1e-6  # on offsets and first states, some of which an output may not show at all


class PlantError(NamedTuple):
    """Errors of one output, over the size of its response to the inputs; a constant offset apart.

    Attributes:
        misfit: What the inputs explain of this data's errors, or may explain unnoticed.
        uncertainty: What the training data left open, by the parameters' covariance.
        total: The estimate of the plant's own error, which is made of those two.
        noise: What is left one step ahead, which holds any misfit without a pattern. For an
            unstable plant it is over the size of the whole run.
    """

    output: str
    misfit: float
    uncertainty: float
    total: float
    noise: float


class _Part(NamedTuple):
    """A stretch with its run, the inputs' `response` in that, and the error model's features."""

    stretch: Stretch
    modelled: np.ndarray
    response: np.ndarray
    families: list[np.ndarray]


def plant_errors(model: DynamicModel, run: Run, uncertainty: np.ndarray) -> list[PlantError]:
    """For each output, given the response's `uncertainty`. NaN where too little was measured."""
    parts = [_part(model, stretch, run.simulated[rows]) for rows, stretch in run.excerpt()]
    response = rms(np.concatenate([part.response for part in parts]))
    variation = rms(np.concatenate([part.modelled - part.modelled.mean(0) for part in parts]))
    families = [np.concatenate(own) for own in zip(*(part.families for part in parts), strict=True)]
    edges, found = np.cumsum([family.shape[1] for family in families]), []
    for o, name in enumerate(model.output_names):
        white = np.concatenate([_whitened(model, o, part) for part in parts])
        if len(white) < FEWEST:
            found.append(PlantError(name, np.nan, np.nan, np.nan, np.nan))
            continue
        *whitened, rest = np.split(white, edges, 1)
        whitened_response, errors = rest.T
        # Whitened signals show a misfit of the quick response, and plain ones that of the slow.
        misfit = max(explained_size(own, own, errors) for own in whitened) / rms(whitened_response)
        if not model.disturbance.unstable:  # whose plain run depends on the predictor's gain
            pairs = zip(families, whitened, strict=True)
            misfit = max(misfit, *(explained_size(*pair, errors) / response[o] for pair in pairs))
        open_share = uncertainty[o] / response[o]
        shares = misfit, open_share, np.hypot(misfit, open_share), rms(errors) / variation[o]
        found.append(PlantError(name, *map(float, shares)))
    return found


def _part(model: DynamicModel, stretch: Stretch, modelled: np.ndarray) -> _Part:
    response = modelled
    if model.disturbance.unstable:  # the rest is due to the measurements that are fed back
        held = stretch._replace(u=np.tile(stretch.u.mean(0), (len(stretch.u), 1)))
        response = modelled - held.modelled(model.transition(), model.disturbance)
    signals = (np.c_[modelled, stretch.u] - as_array(model.mean)) / as_array(model.std)
    outputs, inputs = np.split(signals, [model.n_y], 1)
    families = [family - family.mean(0) for family in feature_families(inputs, outputs)]
    return _Part(stretch, modelled, response - response.mean(0), families)


def _whitened(model: DynamicModel, output: int, part: _Part) -> np.ndarray:
    """The features, and then the output's response and errors, at its measured samples.

    What a constant offset or another first state would explain is taken out of them.
    """
    stretch, arma = part.stretch, model.disturbance.arma()
    errors = (stretch.y - part.modelled)[:, output]
    measured = ~np.isnan(errors)
    columns = np.c_[np.ones(len(errors)), *part.families, part.response[:, output], errors]
    white = whitened_columns(Arma(arma.ar[[output]], arma.ma[[output]]), measured, columns)
    nuisance, transition = [white[:, :1]], model.transition()
    if transition.differentiable:
        scales = as_array(model.state_scaling().scale), model.output_spread
        chunks = whitened_jacobian(transition, model.disturbance, stretch, *scales, False)
        nuisance.append(np.concatenate([J[:, output, :-1] for J in chunks]))
    return without_nuisance(white[:, 1:], np.hstack(nuisance), RIDGE)[measured]
