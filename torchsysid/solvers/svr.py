"""The ε-SVR dual: minimise `½ βᵀKβ - yᵀβ + ε |β|₁` over `|β_i| ≤ C` and `Σ β = 0`."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.record import spans
from torchsysid.errors import SolverError
from torchsysid.kernels import Linear, Polynomial, Sum
from torchsysid.solvers.smo import descend, rates
from torchsysid.support.checks import as_array

MAX_STEPS = 200_000_000
# Under a linear or polynomial term, the steps needed grow with a power of the features' size.
UNSCALED = 2.0  # the root mean square from which a feature counts as not standardised
UNSCALED_WORK, UNSCALED_ROW_WORK = 4e9, 1e6  # spent on such features: in all, and more per row
WORKING_SET = 512, 4096  # least and most variables optimised at once


@dataclass(frozen=True)
class Dual:
    """The coefficients `β = α - α*` of all rows, the bias, and the objective at them."""

    beta: Tensor
    bias: float
    objective: float
    iterations: int


def solve_svr(kernel: Sum, X: Tensor, y: Tensor, C: float, epsilon: float, tol: float) -> Dual:
    """Optimise blocks of the worst violators until the KKT gap is below `tol`."""
    target = as_array(y)
    beta, residual = np.zeros(len(X)), target.copy()
    steps = work = 0
    size = _feature_size(kernel, X)
    while True:
        up, down = rates(beta, residual, C, epsilon)
        gap = up.max() - down.min()
        if gap < tol:
            break
        chosen = _working_set(beta, up, down, C)
        points = X[torch.from_numpy(chosen)]
        part = beta[chosen]
        goal = tol if len(chosen) == len(X) else max(0.9 * tol, 0.1 * gap)
        K = as_array(kernel.gram(points, points))
        taken, spent = descend(K, part, residual[chosen], C, epsilon, goal)
        steps, work = steps + taken, work + spent
        if size > UNSCALED and (not taken or work > UNSCALED_WORK + UNSCALED_ROW_WORK * len(X)):
            raise SolverError(
                f"The SVR converges too slowly on features as large as {size:.3g}. Scale each to "
                "zero mean and unit variance, as NARX does with scale=True, or use LSSVM."
            )
        if not taken or steps > MAX_STEPS:
            raise SolverError(
                f"The SVR stalled at a gap of {gap:.1e}. Scale the features to unit variance if "
                "they are not, and otherwise raise tol, lower C, or use LSSVM."
            )
        change = part - beta[chosen]
        moved = torch.from_numpy(np.flatnonzero(change))
        residual -= as_array(
            _apply(kernel, X, points[moved], torch.from_numpy(change)[moved].to(X))
        )
        beta[chosen] = part

    free = (beta != 0) & (np.abs(beta) < C)
    bias = up[free].mean() if free.any() else (up.max() + down.min()) / 2
    objective = epsilon * np.abs(beta).sum() - (beta * (target + residual)).sum() / 2
    return Dual(torch.from_numpy(beta).to(X), float(bias), float(objective), steps)


def _feature_size(kernel: Sum, X: Tensor) -> float:
    """The largest root mean square of a column that a linear or polynomial term reads."""
    read = [term.select(X) for term in kernel.terms if isinstance(term, Linear | Polynomial)]
    return max((float(columns.square().mean(0).sqrt().max()) for columns in read), default=0.0)


def _working_set(beta: np.ndarray, up: np.ndarray, down: np.ndarray, C: float) -> np.ndarray:
    """The variables strictly inside their bounds, and the worst violators in each direction."""
    free = np.flatnonzero((beta != 0) & (np.abs(beta) < C))
    fresh = max(WORKING_SET[0] // 2, len(free) // 4)
    if len(free) + 4 * fresh >= len(beta) <= WORKING_SET[1]:
        return np.arange(len(beta))
    fresh = min(fresh, WORKING_SET[1] // 4)
    if len(free) > (room := WORKING_SET[1] - 2 * fresh):
        free = free[np.argsort(-np.abs(up[free] - np.median(up[free])))[:room]]
    up, down = up.copy(), down.copy()
    up[free], down[free] = -np.inf, np.inf
    worst = np.argpartition(-up, fresh)[:fresh], np.argpartition(down, fresh)[:fresh]
    return np.unique(np.concatenate([free, *worst]))


def _apply(kernel: Sum, X: Tensor, points: Tensor, weights: Tensor) -> Tensor:
    """`K(X, points) @ weights`, in blocks that stay in the cache."""
    size = len(X) if X.is_cuda else (1 << 19) // max(len(points), 1)
    return torch.cat([kernel.gram(X[span], points) @ weights for span in spans(len(X), size)])
