"""Growing and pruning the RBFN inside a trained plant, in place."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from torchsysid.data.pieces import cut
from torchsysid.data.record import IOData
from torchsysid.data.scaling import Scaling
from torchsysid.dynamics.plant import HiddenStatePlant, Plant
from torchsysid.estimation.prediction_error import criterion_for
from torchsysid.regressors import resizing
from torchsysid.regressors.modal import ModalNetwork
from torchsysid.regressors.rbfn import RBFN
from torchsysid.regressors.tail import gaussians

FARTHEST = 10  # standard deviations, at which the features of a straying run are clipped


class Shape(NamedTuple):
    """Of a state-space model's RBFN; the fields are as in `StateSpace`.

    Attributes:
        channels: With 0, the RBFN has a result for every equation.
    """

    centers: int
    projection: int
    channels: int = 0
    tail: int = 0


def network_of(plant: Plant) -> RBFN:
    """The plant's RBFN."""
    return next(module for module in plant.modules() if isinstance(module, RBFN))


def usable_features(plant: Plant) -> Tensor:
    """1 for each feature that the network may depend on, and 0 for a pure integrator."""
    usable = torch.ones(len(plant.wiring().features), dtype=torch.float64)
    if isinstance(plant, HiddenStatePlant) and plant.integrator:
        usable[plant.order - 1] = 0
    return usable


def grow[P: Plant](plant: P, records: Sequence[IOData], centers: int, rng: Generator) -> P:
    """Add centres without weight where the error is large, up to so many `centers`."""
    resizing.add_centers(network_of(plant), centers, *_features_and_errors(plant, records), rng)
    return plant


def prune[P: Plant](plant: P, records: Sequence[IOData], centers: int) -> P:
    """Keep so many `centers`."""
    V, _ = _features_and_errors(plant, records)
    resizing.remove_centers(network_of(plant), centers, V, usable_features(plant))
    return plant


def widen[P: Plant](plant: P, rng: Generator) -> P:
    """Add a direction to the projection."""
    resizing.add_direction(network_of(plant), usable_features(plant), rng)
    return plant


def add_channel[P: Plant](plant: P, rng: Generator) -> P:
    """Add a random channel to the feedback around a modal core."""
    (network,) = (module for module in plant.modules() if isinstance(module, ModalNetwork))
    direction = torch.from_numpy(rng.normal(size=network.channels.shape[1]))
    network.add_channel(direction / direction.norm())
    return plant


def enlarge[P: Plant](plant: P, records: Sequence[IOData], shape: Shape, rng: Generator) -> P:
    """Add directions, channels and centres up to those of `shape`, with little effect yet."""
    flat = network_of(plant).flat()
    for _ in range(shape.projection - flat.projection.shape[1]):
        widen(plant, rng)
    for _ in range(shape.channels - flat.weights.shape[1]):
        add_channel(plant, rng)
    return grow(plant, records, max(shape.centers, gaussians(flat)), rng)


def add_tail[P: Plant](plant: P, records: Sequence[IOData], degree: int) -> P:
    """Add a polynomial tail without weight."""
    resizing.add_tail(network_of(plant), degree, _features_and_errors(plant, records)[0])
    return plant


def _features_and_errors(plant: Plant, records: Sequence[IOData]) -> tuple[Tensor, Tensor]:
    """The network's standardised features along the free run, and the squared error there."""
    criterion = criterion_for(plant, cut(records, plant.lead_in))
    transition, pools = criterion.transition, []
    for state, (u, y) in zip(criterion.states, criterion.data, strict=True):
        run = transition.run(state[None], u[None], True, plant.disturbance.correction(y[None]))
        pools.append(np.c_[run.path[0], u])
    features = torch.from_numpy(np.concatenate(pools)[:, transition.wiring.features])
    net = network_of(plant)
    V = Scaling(net.x_shift, net.x_scale).after(plant.feature_scaling()).apply(features)
    V = V.nan_to_num(0.0).clamp(-FARTHEST, FARTHEST)
    return V, criterion.residuals().square().nansum(1)
