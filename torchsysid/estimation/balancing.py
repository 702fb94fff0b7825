"""Choosing the coordinates of a linear state-space model's states.

An affine model is `[x[k+1], y[k]] = [x[k], u[k]] @ slopes + level`, with states as rows.
"""

import numpy as np
import torch
from torch import Tensor

from torchsysid.support.linalg import pseudo_inverse, svd

SLOWEST = 1e-8  # the least mean square increment of a whitened state


def balanced(
    slopes: Tensor, level: Tensor, paths: list[np.ndarray], integrator: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The same model with whitened states, and the typical size of each of its results.

    A state's size is that of its increment, so that slow and fast equations count alike.

    Args:
        slopes: With `level`, the model. They are changed.
        paths: Its states in some runs, `(samples, order)`.
        integrator: Whether the last state is to be one.
    """
    path = torch.from_numpy(np.concatenate(paths))
    increments = torch.from_numpy(np.concatenate([np.diff(one, axis=0) for one in paths]))
    n, centre = path.shape[1], path.mean(0)

    variances, axes = torch.linalg.eigh((path - centre).T @ (path - centre) / len(path))
    whitening = axes / variances.clamp_min(1e-8 * variances[-1] + 1e-12).sqrt()
    if integrator:  # its axis is the direction that the dynamics care least about
        change = slopes[:n, :n] - torch.eye(n).to(slopes)
        whitening = whitening @ svd(torch.linalg.solve(whitening, change @ whitening))[0]

    # The other states are rotated so that their increments are uncorrelated too.
    others = whitening[:, : n - 1 if integrator else n].contiguous()
    rotation = torch.linalg.eigh((increments @ others).T @ (increments @ others)).eigenvectors
    basis = torch.cat([others @ rotation, whitening[:, len(rotation) :]], 1)
    speeds = (increments @ basis).square().mean(0)

    level = level + centre @ slopes[:n]
    level[:n] -= centre
    _change_basis(slopes, level, basis)
    if integrator and n > 1:  # shift it by the other states, so that the inputs miss it
        shear = torch.eye(n).to(slopes)
        shear[:-1, -1] = -pseudo_inverse(slopes[n:, : n - 1]) @ slopes[n:, n - 1]
        _change_basis(slopes, level, shear)
    return slopes, level, torch.cat([speeds.clamp(SLOWEST, 1).sqrt(), torch.ones_like(level[n:])])


def _change_basis(slopes: Tensor, level: Tensor, basis: Tensor) -> None:
    """In place, to the states `x @ basis`."""
    n = len(basis)
    slopes[:n] = torch.linalg.solve(basis, slopes[:n])
    slopes[:, :n] = slopes[:, :n] @ basis
    level[:n] = level[:n] @ basis
