"""Putting the first centres on a linear state-space model."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.pieces import cut
from torchsysid.data.record import IOData
from torchsysid.dynamics.plant import NetworkPlant
from torchsysid.estimation.linear_start import FEW_MODES, dense, standardised
from torchsysid.estimation.resizing import Shape, network_of, usable_features
from torchsysid.linear.smoother import smooth
from torchsysid.regressors.base import FlatMap
from torchsysid.regressors.modal import ModalNetwork
from torchsysid.regressors.resizing import add_tail, affine_part, put_first_centers
from torchsysid.regressors.start import Atoms, active_directions, choose_atoms, clip_outliers
from torchsysid.solvers.lsr import ridge
from torchsysid.support.checks import as_array
from torchsysid.support.linalg import svd

DENSE_ORDER = 12  # the highest at which an RBFN with a result for every equation is affordable
CENTER_ROWS = 2500  # on which the first centres are placed
WIDTH_FACTORS = (0.4, 0.7, 1.0)  # on the spread of the points; each start draws one
FIRST_WEIGHTS = 0.01  # of their best values: the linear fit stays, yet the centres get a gradient


@torch.no_grad()
def with_centers[P: NetworkPlant](
    linear: P, records: Sequence[IOData], shape: Shape, rng: np.random.Generator
) -> P:
    """A copy of a linear model with centres where its equations fit the data worst.

    Args:
        linear: From `linear_start`.
        records: The training data, without spikes.
        shape: It may get fewer centres.
        rng: Varies how far the smoother trusts the linear model, and which samples are used.
    """
    plant = copy.deepcopy(linear) if shape.channels else dense(linear, records)
    V, target = _equation_errors(plant, records, trust=10 ** rng.uniform(-2, 0.3))
    chosen, usable = torch.from_numpy(rng.permutation(len(V))[:CENTER_ROWS]), usable_features(plant)
    V, target = V[chosen] * usable, clip_outliers(target[chosen])
    projection = active_directions(V, target, min(shape.projection, V.shape[1]))
    projection *= usable[:, None]
    Z = V @ projection
    atoms = choose_atoms(Z, target, max(shape.centers, 1), V, factors=(rng.choice(WIDTH_FACTORS),))
    weights = ridge(torch.cat([atoms(Z), V], 1), target, 1e-4)[0][: len(atoms.centers)]
    atoms = Atoms(atoms.centers[: shape.centers], atoms.width)
    if isinstance(plant.regressor, ModalNetwork):
        channels = svd(weights)[2][: shape.channels]
        weights = FIRST_WEIGHTS * weights[: shape.centers] @ channels.T
        plant.regressor.set_feedback(projection, atoms, weights, channels)
    else:
        weights = FIRST_WEIGHTS * weights[: shape.centers]
        put_first_centers(network_of(plant), projection, atoms, weights, V)
    if shape.tail:
        add_tail(network_of(plant), shape.tail, V)
    return plant


def _equation_errors(
    plant: NetworkPlant, records: Sequence[IOData], trust: float
) -> tuple[Tensor, Tensor]:
    """Smoothed `[x, u]`, and the scaled errors that the linear equations make along them."""
    net, n = plant.regressor, plant.order
    assert isinstance(net, FlatMap)
    slopes, level = map(as_array, affine_part(net))
    A, C, scale = slopes[:n, :n].T, slopes[:n, n:].T, as_array(net.y_scale)
    points, errors = [], []
    for piece in cut(records, plant.lead_in, *FEW_MODES):
        inputs, y = standardised(plant, piece)
        u = inputs[:, :-1]
        drive = u @ slopes[n:] + level
        x = smooth(A, C, drive[:, :n], y - drive[:, n:], trust / scale[:n])
        points.append(np.c_[x[:-1], u])
        errors.append(np.nan_to_num(np.c_[x[1:], y] - x[:-1] @ slopes[:n] - drive) / scale)
    return torch.from_numpy(np.concatenate(points)), torch.from_numpy(np.concatenate(errors))
