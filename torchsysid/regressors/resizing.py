"""Changing an RBFN's size in place, while keeping what it has learnt.

`V` is a sample of the standardised features that the network meets in use.
"""

from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import pad

from torchsysid.data.scaling import Scaling
from torchsysid.regressors.base import FlatMap
from torchsysid.regressors.flat import PARAMETERS, Flat
from torchsysid.regressors.rbfn import RBFN, gaussian_network
from torchsysid.regressors.start import Atoms
from torchsysid.regressors.tail import gaussians, regrouped, with_tail

ANYWHERE = 0.3  # of the mean error, added to each sample's odds of getting a new centre
GENTLE = 0.1  # a new direction's length, relative to the narrowest width


def make_affine(net: RBFN, slopes: Tensor, level: Tensor, scale: Tensor) -> RBFN:
    """Become `x @ slopes + level`, with no centres and with results of this typical `scale`."""
    flat = replace(
        gaussian_network(slopes[:0, :0], 1.0, slopes[:0], level / scale),
        inputs=Scaling.identity(len(slopes), slopes),
        outputs=Scaling(0 * scale, scale),
        linear=slopes / scale,
        projection=slopes[:, :0],
    )
    return net.set_flat(flat, PARAMETERS)


def affine_part(net: FlatMap) -> tuple[Tensor, Tensor]:
    """The `slopes` and `level` of `make_affine`."""
    flat = net.flat()
    return flat.linear.detach() * net.y_scale, flat.bias.detach() * net.y_scale


def put_first_centers(
    net: RBFN, projection: Tensor, atoms: Atoms, weights: Tensor, V: Tensor
) -> None:
    """Add atoms on `V @ projection` to an affine network, without changing its mean."""
    old = net.flat()
    bias = old.bias - atoms(V @ projection).mean(0) @ weights
    flat = replace(
        gaussian_network(atoms.centers / atoms.width, 1.0, weights, bias),
        inputs=old.inputs,
        outputs=old.outputs,
        linear=old.linear,
        projection=projection / atoms.width,
    )
    net.set_flat(flat, PARAMETERS)


def add_centers(net: RBFN, count: int, V: Tensor, errors: Tensor, rng: Generator) -> None:
    """Grow to `count` centres. The new ones have no weight, and lie where `errors` are large."""
    flat = net.flat()
    new, Z = count - gaussians(flat), V @ flat.projection
    odds = (errors + ANYWHERE * errors.mean() + 1e-300).numpy()
    radius = Z.var(0).sum().sqrt() + 1e-3
    widths = radius * torch.from_numpy(10 ** rng.uniform(-1, 0, new))
    centers = Z[rng.choice(len(Z), new, p=odds / odds.sum())]
    grown = replace(
        flat,
        centers=torch.cat([centers, flat.centers]),
        widths=torch.cat([widths, flat.widths]),
        weights=pad(flat.weights, (0, 0, new, 0)),
    )
    _adopt(net, grown)


def remove_centers(net: RBFN, count: int, V: Tensor, usable: Tensor) -> None:
    """Keep the `count` centres that matter most, by backward elimination.

    They and the linear term, on the features that are `usable`, stand in for the others. A tail
    stays as it is, and so does a linear term that is not trained, as in a `ModalNetwork`.
    """
    flat = net.flat()
    atoms, tail = flat.atoms(flat.groups[0], V), [*range(gaussians(flat), len(flat.weights))]
    affine = pad(V * usable, (0, 1), value=1.0)
    A = torch.cat([atoms, affine if net.linear.requires_grad else torch.zeros_like(affine)], 1)
    target = atoms @ flat.weights[flat.groups[0].atoms]
    kept = list(range(A.shape[1]))
    while True:
        gram = A[:, kept].T @ A[:, kept] + 1e-8 * len(A) * torch.eye(len(kept))
        inverse = torch.linalg.inv(gram)
        W, left = inverse @ (A[:, kept].T @ target), len(kept) - V.shape[1] - 1
        if left <= count:
            break
        loss_without = W.square().sum(1) / inverse.diagonal()
        del kept[int(loss_without[:left].argmin())]
    pruned = replace(
        flat,
        centers=flat.centers[kept[:left] + tail],
        widths=flat.widths[kept[:left] + tail],
        weights=torch.cat([W[:left], flat.weights[tail]]),
        linear=flat.linear + W[left:-1],
        bias=flat.bias + W[-1],
    )
    _adopt(net, pruned)


def add_tail(net: RBFN, degree: int, V: Tensor) -> None:
    """Give it a polynomial tail of no weight."""
    _adopt(net, with_tail(net.flat(), V, degree))


def add_direction(net: RBFN, usable: Tensor, rng: Generator) -> None:
    """Widen the projection by a random direction, along which the atoms are nearly flat."""
    flat = net.flat()
    direction = torch.from_numpy(rng.normal(size=(len(flat.projection), 1))) * usable[:, None]
    length = GENTLE * flat.widths.abs().min()
    offsets = 2 * length * torch.from_numpy(rng.normal(size=(len(flat.centers), 1)))
    grown = replace(
        flat,
        projection=torch.cat([flat.projection, length * direction / direction.norm()], 1),
        centers=torch.cat([flat.centers, offsets], 1),
    )
    _adopt(net, grown)


def add_filter_state(net: RBFN, usable: Tensor, rng: Generator) -> None:
    """Add a first feature and result: a state that filters the others, and affects nothing yet."""
    flat, pole = net.flat(), 1 - 10 ** rng.uniform(-2, 0.1)
    mix = torch.from_numpy(rng.normal(size=len(flat.linear))) * usable
    increment = float(np.minimum(1 - pole, 1.0))
    linear = pad(flat.linear, (1, 0, 1, 0))
    linear[0, 0], linear[1:, 0] = pole / increment, mix / mix.norm()

    def padded(scaling: Scaling, scale: float) -> Scaling:
        return Scaling(pad(scaling.shift, (1, 0)), pad(scaling.scale, (1, 0), value=scale))

    grown = replace(
        flat,
        inputs=padded(flat.inputs, 1.0),
        outputs=padded(flat.outputs, increment),
        bias=pad(flat.bias, (1, 0)),
        linear=linear,
        weights=pad(flat.weights, (1, 0)),
        projection=pad(flat.projection, (0, 0, 1, 0)),
    )
    _adopt(net, grown)


def _adopt(net: RBFN, flat: Flat) -> None:
    fixed = [] if net.linear.requires_grad else ["bias", "linear"]  # as in a `ModalNetwork`
    net.set_flat(regrouped(flat), set(PARAMETERS).difference(fixed))
