"""Enlarging a trained network while keeping what it has learnt."""

import copy
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsysid.data.record import IOData
from torchsysid.data.scaling import Scaling
from torchsysid.dynamics.freerun import FreeRunError, cut
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.statespace import StateSpace
from torchsysid.regressors.flat import PARAMETERS, Flat, Group
from torchsysid.regressors.rbfn import RBFN

M = TypeVar("M", bound=DynamicModel)


def _flat(model: DynamicModel) -> Flat:
    assert isinstance(model.regressor, RBFN)
    return model.regressor.flat()


def _holding(model: M, flat: Flat) -> M:
    assert isinstance(model.regressor, RBFN)
    model.regressor.adopt(
        replace(flat, groups=(Group(0, len(flat.centers), 0, flat.centers.shape[1]),)), PARAMETERS
    )
    return model


def _visits(model: DynamicModel, records: list[IOData]) -> tuple[Tensor, Tensor]:
    """The standardised features along the free run, and the size of the error there."""
    objective, loop = FreeRunError(model, cut(records, model.lead_in)), model.loop()
    runs = zip(objective.states, objective.data, strict=True)
    pools = [np.c_[loop.run(state[None], u[None], True).path[0], u] for state, (u, _) in runs]
    V = model.flat().inputs.apply(torch.from_numpy(np.concatenate(pools)[:, loop.wiring.features]))
    return V.nan_to_num(0.0).clamp(-10, 10), objective.residuals().square().nansum(1)


@torch.no_grad()
def more_centers(model: M, records: list[IOData], count: int, rng: np.random.Generator) -> M:
    """Add silent centres where the error is large, until there are `count`."""
    flat, (V, error) = _flat(model), _visits(model, records)
    new = count - len(flat.centers)
    odds = (error + 0.3 * error.mean() + 1e-300).numpy()
    Z = V @ flat.projection
    centers = Z[rng.choice(len(Z), new, p=odds / odds.sum())]
    widths = (Z.var(0).sum().sqrt() + 1e-3) * torch.from_numpy(10 ** rng.uniform(-1, 0, new))
    grown = replace(
        flat,
        centers=torch.cat([flat.centers, centers]),
        widths=torch.cat([flat.widths, widths]),
        weights=pad(flat.weights, (0, 0, 0, new)),
    )
    return _holding(copy.deepcopy(model), grown)


@torch.no_grad()
def fewer_centers(model: M, records: list[IOData], count: int) -> M:
    """Keep the `count` centres that matter most, and let the rest of the model stand in."""
    flat, (V, _) = _flat(model), _visits(model, records)
    atoms = flat.atoms(flat.groups[0], V)
    A, target = torch.cat([atoms, pad(V, (0, 1), value=1.0)], 1), atoms @ flat.weights
    kept = list(range(A.shape[1]))
    while True:
        inverse = torch.linalg.inv(A[:, kept].T @ A[:, kept] + 1e-8 * len(A) * torch.eye(len(kept)))
        W, left = inverse @ (A[:, kept].T @ target), len(kept) - V.shape[1] - 1
        if left <= count:
            break
        del kept[int((W.square().sum(1) / inverse.diagonal())[:left].argmin())]
    pruned = replace(
        flat,
        centers=flat.centers[kept[:left]],
        widths=flat.widths[kept[:left]],
        weights=W[:left],
        linear=flat.linear + W[left:-1],
        bias=flat.bias + W[-1],
    )
    return _holding(copy.deepcopy(model), pruned)


@torch.no_grad()
def wider_projection(model: M, rng: np.random.Generator) -> M:
    """Add a direction, along which the atoms are nearly flat to begin with."""
    flat = _flat(model)
    direction = torch.from_numpy(rng.normal(size=(len(flat.projection), 1)))
    reach = 0.1 * flat.widths.abs().min()
    offsets = reach * torch.from_numpy(rng.normal(size=(len(flat.centers), 1)))
    grown = replace(
        flat,
        projection=torch.cat([flat.projection, reach * direction / direction.norm()], 1),
        centers=torch.cat([flat.centers, 2 * offsets], 1),
    )
    return _holding(copy.deepcopy(model), grown)


@torch.no_grad()
def higher_order(model: StateSpace, records: list[IOData], rng: np.random.Generator) -> StateSpace:
    """Add a first state that filters the others, and that nothing depends on yet."""
    flat, pole = _flat(model), 1 - 10 ** rng.uniform(-2, 0.1)
    mix = torch.from_numpy(rng.normal(size=len(flat.linear)))
    step = min(abs(1 - pole) ** 0.5, 1.0)
    linear = pad(flat.linear, (1, 0, 1, 0))
    linear[0, 0], linear[1:, 0] = pole / step, step * mix / mix.norm()

    def padded(scaling: Scaling, scale: float) -> Scaling:
        return Scaling(pad(scaling.shift, (1, 0)), pad(scaling.scale, (1, 0), value=scale))

    grown = replace(
        flat,
        inputs=padded(flat.inputs, 1.0),
        outputs=padded(flat.outputs, step),
        bias=pad(flat.bias, (1, 0)),
        linear=linear,
        weights=pad(flat.weights, (1, 0)),
        projection=pad(flat.projection, (0, 0, 1, 0)),
    )
    result = StateSpace(**model.settings() | {"order": model.order + 1}).bind(records)
    precision = torch.block_diag(linear.new_ones(1, 1), model.precision)
    kept = {"examples": pad(model.examples, (1, 0)), "precision": precision}
    for name, value in (
        kept | {"noise": model.noise, "mean": model.mean, "std": model.std}
    ).items():
        result.put(name, value)
    return _holding(result, grown)
