"""Resizing a trained network while keeping what it has learnt.

Each move may change the model that it is given, and returns one that fits the new recipe.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import pad

from torchsysid.data.record import IOData
from torchsysid.data.scaling import Scaling
from torchsysid.dynamics.freerun import FreeRunError, cut
from torchsysid.dynamics.statespace import StateSpace
from torchsysid.regressors.flat import PARAMETERS, Flat, Group
from torchsysid.selection.recipe import Recipe


def grow(model: Any, records: list[IOData], recipe: Recipe, rng: Generator) -> Any:
    """Add silent centres where the error is large."""
    flat, (V, error) = model.regressor.flat(), _visits(model, records)
    new, Z = recipe.size - len(flat.centers), V @ flat.projection
    odds = (error + 0.3 * error.mean() + 1e-300).numpy()
    widths = (Z.var(0).sum().sqrt() + 1e-3) * torch.from_numpy(10 ** rng.uniform(-1, 0, new))
    grown = replace(
        flat,
        centers=torch.cat([flat.centers, Z[rng.choice(len(Z), new, p=odds / odds.sum())]]),
        widths=torch.cat([flat.widths, widths]),
        weights=pad(flat.weights, (0, 0, 0, new)),
    )
    return _holding(model, grown)


def prune(model: Any, records: list[IOData], recipe: Recipe, rng: Generator) -> Any:
    """Keep the centres that matter most, and let them and the linear part stand in."""
    flat, (V, _) = model.regressor.flat(), _visits(model, records)
    atoms = flat.atoms(flat.groups[0], V)
    V[:, recipe.order - 1 :][:, :1] *= not recipe.integrator
    A, target = torch.cat([atoms, pad(V, (0, 1), value=1.0)], 1), atoms @ flat.weights
    kept = list(range(A.shape[1]))
    while True:
        inverse = torch.linalg.inv(A[:, kept].T @ A[:, kept] + 1e-8 * len(A) * torch.eye(len(kept)))
        W, left = inverse @ (A[:, kept].T @ target), len(kept) - V.shape[1] - 1
        if left <= recipe.size:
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
    return _holding(model, pruned)


def widen(model: Any, records: list[IOData], recipe: Recipe, rng: Generator) -> Any:
    """Add a direction to the projection, along which the atoms are nearly flat to begin with."""
    flat = model.regressor.flat()
    direction = torch.from_numpy(rng.normal(size=(len(flat.projection), 1)))
    direction[recipe.order - 1 :][:1] *= not recipe.integrator
    reach = 0.1 * flat.widths.abs().min()
    offsets = 2 * reach * torch.from_numpy(rng.normal(size=(len(flat.centers), 1)))
    grown = replace(
        flat,
        projection=torch.cat([flat.projection, reach * direction / direction.norm()], 1),
        centers=torch.cat([flat.centers, offsets], 1),
    )
    return _holding(model, grown)


def deepen(model: StateSpace, records: list[IOData], recipe: Recipe, rng: Generator) -> Any:
    """Add a first state that filters the others, and that nothing depends on yet."""
    flat, pole = model.regressor.flat(), 1 - 10 ** rng.uniform(-2, 0.1)
    mix, step = torch.from_numpy(rng.normal(size=len(flat.linear))), min(1 - pole, 1.0)
    mix[model.order - 1] *= not model.integrator
    linear = pad(flat.linear, (1, 0, 1, 0))
    linear[0, 0], linear[1:, 0] = pole / step, mix / mix.norm()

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
    result = StateSpace(recipe.order, delay=model.delay, integrator=model.integrator).bind(records)
    result.put("examples", pad(model.examples, (1, 0)))
    result.put("precision", torch.block_diag(linear.new_ones(1, 1), model.precision))
    for name in ("noise", "mean", "std"):
        result.put(name, getattr(model, name))
    return _holding(result, grown)


def _holding(model: Any, flat: Flat) -> Any:
    group = Group(0, len(flat.centers), 0, flat.centers.shape[1])
    model.regressor.adopt(replace(flat, groups=(group,)), PARAMETERS)
    return model


def _visits(model: Any, records: list[IOData]) -> tuple[Tensor, Tensor]:
    """The standardised features along the free run, and the size of the error there."""
    objective, loop = FreeRunError(model, cut(records, model.lead_in)), model.loop()
    runs = zip(objective.states, objective.data, strict=True)
    pools = [np.c_[loop.run(state[None], u[None], True).path[0], u] for state, (u, _) in runs]
    V = model.flat().inputs.apply(torch.from_numpy(np.concatenate(pools)[:, loop.wiring.features]))
    return V.nan_to_num(0.0).clamp(-10, 10), objective.residuals().square().nansum(1)
