"""Regularised least squares, and greedy selection of its columns."""

import numpy as np
import torch
from torch import Tensor

from torchsysid.support.checks import as_array


def ridge(A: Tensor, Y: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """Weights and bias minimising `mean |Y - A W - b|² + penalty |W|²`."""
    return weighted_ridge(A, Y, torch.ones_like(Y[:, :1]), penalty)


def weighted_ridge(A: Tensor, Y: Tensor, weight: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """`ridge`, with a `weight` for each row, as a column."""
    weight = weight / weight.sum()
    a_mean, y_mean = (weight * A).sum(0), (weight * Y).sum(0)
    centred = A - a_mean
    weighted = (weight * centred).T
    system = weighted @ centred
    system.diagonal().mul_(1 + 1e-14).add_(penalty)
    W = torch.linalg.solve(system, weighted @ (Y - y_mean))
    return W, y_mean - a_mean @ W


def greedy_columns(
    A: Tensor, Y: Tensor, count: int, given: Tensor, penalty: float
) -> tuple[list[int], float]:
    """Orthogonal least squares: pick columns of `A`, one at a time, that best explain all of `Y`.

    Args:
        A: The candidates.
        Y: The targets.
        count: The most columns to pick.
        given: Columns that are in the model anyway, besides the constant.
        penalty: As in `ridge`; it keeps nearly dependent columns from looking attractive.

    Returns:
        The chosen columns and the mean square error that they leave.
    """
    both = torch.cat([A, Y], 1)
    W, b = ridge(given, both, 1e-10)
    A, Y = ((both - given @ W - b) / len(A) ** 0.5).split([A.shape[1], Y.shape[1]], 1)
    # The bookkeeping is sequential and small, so it runs on the host.
    energy, overlap = as_array(A.square().sum(0)) + penalty, as_array(Y.T @ A)
    factor = np.zeros((min(count, A.shape[1]), A.shape[1]))
    chosen: list[int] = []
    error = float(Y.square().sum())
    for step in range(len(factor)):
        floored = np.maximum(energy, penalty)
        gain = (overlap**2).sum(0) / floored
        gain[chosen] = -1
        best = int(gain.argmax())
        chosen.append(best)
        norm = floored[best] ** 0.5
        known = np.einsum("s,sj->j", factor[:step, best], factor[:step])
        factor[step] = row = (as_array(A[:, best] @ A) - known) / norm
        overlap = overlap - overlap[:, best, None] / norm * row
        energy, error = energy - row**2, error - gain[best]
    return chosen, float(error)
