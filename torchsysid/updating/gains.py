"""The simplest change of a plant: another gain and offset on its outputs, and on its inputs.

A worn valve or a replaced sensor does that. It has few unknowns and holds over the whole range,
so a short record settles it even where that record does not go.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsysid.data.record import IOData
from torchsysid.data.scaling import Scaling
from torchsysid.estimation.sensitivities import (
    Stretch,
    input_slopes,
    output_slopes,
    ridge_weights,
    whitened_jacobian,
    without_nuisance,
)
from torchsysid.estimation.updating import FixedDisturbanceCriterion
from torchsysid.linear.arma import Whitening
from torchsysid.models.base import DynamicModel
from torchsysid.models.hidden import HiddenStateModel
from torchsysid.models.regressor import RegressorModel
from torchsysid.regressors.base import FlatMap
from torchsysid.support.checks import as_array
from torchsysid.validation.runs import excerpt

SAMPLES = 4096  # that the gains are fitted to
STEPS = 8  # of Gauss-Newton
LONGEST_STEP = 0.3  # in a gain's logarithm, or in an offset over its channel's spread
RIDGE = 10.0  # on each step; it settles what the data cannot tell apart
SPAN = 0.5  # standard deviations on each side of the training mean that the new data must reach


def can_rescale(model: DynamicModel) -> bool:
    """Whether it has scalings of its own, and no part of it is meant to stay as it is."""
    built_in = isinstance(model, RegressorModel) and isinstance(model.regressor, FlatMap)
    return built_in and all(parameter.requires_grad for parameter in model.parameters())


def spans_the_range(model: DynamicModel, records: Sequence[IOData]) -> bool:
    """Whether the data is wide enough to tell a change of the whole plant from a local one."""
    signals = np.concatenate([np.c_[as_array(r.y), as_array(r.u)] for r in records])
    standard = (signals - as_array(model.mean)) / as_array(model.std)
    low, high = np.fmin.reduce(standard), np.fmax.reduce(standard)
    inputs = ((low < -SPAN) & (high > SPAN))[model.n_y :]
    outputs = (high - low > 2 * SPAN)[: model.n_y]  # a change may have moved their level
    return bool(inputs.any() and (outputs.any() or inputs.all()))


def fit_gains(
    model: DynamicModel, records: Sequence[IOData], error_size: np.ndarray, inputs_too: bool
) -> None:
    """Fit the outputs' gains and offsets in place and, if asked, the inputs'."""
    pieces, n_y = excerpt(records, SAMPLES, model.lead_in), model.n_y
    channels = n_y + model.n_u * inputs_too
    for _ in range(STEPS):
        stretches = FixedDisturbanceCriterion(model, pieces, error_size).stretches()
        rows = np.concatenate([_rows(model, each, error_size, inputs_too) for each in stretches])
        if not np.isfinite(rows).all():
            return
        step = ridge_weights(rows[..., -1:], rows[..., :-1], RIDGE)[:, 0]
        # The run is linear in the outputs' offsets, so those may take a step of any length.
        curved = np.delete(step, np.s_[channels : channels + n_y])
        step /= max(np.abs(curved).max() / LONGEST_STEP, 1)
        log_gains, offsets = np.pad(
            step.reshape(2, channels), ((0, 0), (0, len(model.mean) - channels))
        )
        _rescale(model, *map(model.mean.new_tensor, (log_gains, offsets)))


def _rows(
    model: DynamicModel, stretch: Stretch, error_size: np.ndarray, inputs_too: bool
) -> np.ndarray:
    """The whitened derivatives in the log gains and the offsets, and last the errors."""
    transition, disturbance, n_y = model.transition(), model.disturbance, model.n_y
    mean, std = as_array(model.mean), as_array(model.std)
    modelled = stretch.modelled(transition, disturbance)
    columns = []
    for moves in (np.c_[modelled, stretch.u] - mean, np.tile(std, (len(modelled), 1))):
        columns.append(output_slopes(model, stretch, moves[:, :n_y]))
        if inputs_too:
            columns.append(input_slopes(model, stretch, moves[:, n_y:]))
    measured = ~np.isnan(stretch.y)
    slopes = np.concatenate(columns, 2) * (measured / error_size)[..., None]
    if disturbance.with_plant and disturbance.order:
        slopes = Whitening(disturbance.arma(), measured, slopes.shape[2])(slopes)
    scales = as_array(model.state_scaling().scale), error_size
    rest = np.concatenate([*whitened_jacobian(transition, disturbance, stretch, *scales, False)])
    # The first state is unknown too.
    return without_nuisance(np.concatenate([slopes, rest[..., -1:]], 2), rest[..., :-1], 1.0)


@torch.no_grad()
def _rescale(model: DynamicModel, log_gains: Tensor, offsets: Tensor) -> None:
    """Change the regressor's own scalings. Gains act about the mean; offsets are in spreads."""
    assert isinstance(model, RegressorModel) and isinstance(model.regressor, FlatMap)
    wiring, n_y = model.wiring(), model.n_y
    # From a channel's old value to the new one that stands for it. A stronger input needs less.
    signs = torch.cat([torch.ones_like(model.std[:n_y]), -torch.ones_like(model.std[n_y:])])
    scale = (signs * log_gains).exp()
    shift = model.mean * (1 - scale) + signs * offsets * model.std
    change = Scaling(pad(shift, (0, 1)), pad(scale, (0, 1), value=1.0))  # the last is no change
    of_states = _channels_of_states(model)
    of_features = np.r_[of_states, n_y : len(scale)][wiring.features].tolist()
    of_results = [-1] * (wiring.n_results - n_y) + [*range(n_y)]
    regressor = model.regressor
    sides = zip("xy", model.regressor_units(), (of_features, of_results), strict=True)
    for side, units, channels in sides:
        own_shift, own_scale = (regressor.get_buffer(f"{side}_{name}") for name in Scaling._fields)
        picked = change.pick(channels)
        own_shift.copy_(units.apply(picked.undo(units.undo(own_shift))))
        own_scale.mul_(picked.scale)
    observers = [
        model.disturbance.gain,
        *([model.gain] if isinstance(model, HiddenStateModel) else []),
    ]
    for gain in filter(len, observers):
        gain[:, :-1] *= change.scale[of_states[: wiring.live]] / scale[:n_y, None]


def _channels_of_states(model: DynamicModel) -> list[int]:
    """The channel whose past value each state holds; -1 for a hidden state."""
    wiring = model.wiring()
    order, channels = len(wiring.shifts), model.outputs_in_state or [-1] * wiring.live
    for source in wiring.shifts[wiring.live :].tolist():
        while source < order:
            source = int(wiring.shifts[source])
        channels.append(model.n_y + source - order)
    return channels
