"""The dual LS-SVM system by conjugate gradients, preconditioned with a low-rank factor."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchsysid.data.rows import Rows
from torchsysid.errors import SettingError, SolverError
from torchsysid.kernels import Sum
from torchsysid.solvers.basis import choose_bases, features
from torchsysid.solvers.dense import split_bias, with_ones
from torchsysid.solvers.solution import LSSVMInfo, Solution
from torchsysid.solvers.symmetric import SHARES, SymmetricGram
from torchsysid.support.linalg import gram, product, require_memory, sharing
from torchsysid.support.threads import spread

TOLERANCE = 2e-9  # on the residual's norm, relative to the right-hand side's
MAX_ITERATIONS = 500

Operator = Callable[[Tensor], Tensor]


def solve_cg(kernel: Sum, rows: Rows, gamma: float, bias: bool) -> Solution:
    """Solve `(K + I / gamma) alpha + b = Y`, keeping one triangle of `K` in memory."""
    if rows.preview.Z is not None:
        raise SettingError('The IV system is not symmetric: use solver="lowrank" or "dense".')
    require_cg(rows)
    X, Y, _ = rows.sample(rows.total)
    level = Y.mean(0) * bias
    with sharing(X, 10 * len(X) ** 2):
        K = SymmetricGram(kernel, X)
        operators = (lambda V: K.times(V) + V / gamma), _preconditioner(kernel, X, gamma)
        solved, info = _iterate(*operators, with_ones(Y - level, bias).T.contiguous())
    alpha, constant = split_bias(solved.T, bias)
    return Solution.from_dual(kernel, X, alpha, constant + level, info)


def require_cg(rows: Rows) -> None:
    """Refuse rows for which one triangle of the Gram matrix does not fit in memory."""
    require_memory(
        0.6 * rows.total**2,
        rows.preview.X.device,
        f"Conjugate gradients on {rows.total:,} rows",
        'Use solver="lowrank".',
    )


def _preconditioner(kernel: Sum, X: Tensor, gamma: float) -> Operator:
    """By Woodbury, `(ΦΦᵀ + I/γ)⁻¹` is a multiple of `I - Φ (ΦᵀΦ + I/γ)⁻¹ Φᵀ`."""
    bases, _ = choose_bases(kernel, X, 1 / (gamma * len(X)), min(len(X) // 8 + 32, 2000))
    phi = list(spread(partial(features, bases), X.tensor_split(SHARES)))
    inner = sum(spread(gram, phi[1:], ahead=1), gram(phi[0]))
    inner.diagonal().add_(1 / gamma + 1e-14 * inner.diagonal().max())
    factor = torch.linalg.cholesky(inner)

    def apply(V: Tensor) -> Tensor:
        pairs = zip(V.tensor_split(SHARES, 1), phi, strict=True)
        moments = torch.stack(list(spread(lambda pair: _times(*pair), pairs))).sum(0)
        half = torch.linalg.solve_triangular(factor, moments.T, upper=False)
        weights = torch.linalg.solve_triangular(factor.T, half, upper=True).T
        return V - torch.cat(list(spread(lambda part: _times(weights, part.T), phi)), 1)

    return apply


def _iterate(
    multiply: Operator, precondition: Operator, residual: Tensor
) -> tuple[Tensor, LSSVMInfo]:
    """Solve for each row of `residual`, which is used up."""
    scale = residual.norm(dim=1).clamp_min(1e-300)
    solved, direction = torch.zeros_like(residual), torch.zeros_like(residual)
    energy = torch.ones_like(residual[:, :1])
    for iteration in range(1, MAX_ITERATIONS + 1):
        smoothed = precondition(residual)
        previous, energy = energy, (residual * smoothed).sum(1, keepdim=True).clamp_min(1e-300)
        direction = smoothed + energy / previous * direction
        image = multiply(direction)
        step = energy / (direction * image).sum(1, keepdim=True).clamp_min(1e-300)
        solved += step * direction
        residual -= step * image
        error = float((residual.norm(dim=1) / scale).max())
        if error <= TOLERANCE:
            return solved, LSSVMInfo("cg", iterations=iteration, residual=error)
    raise SolverError(
        f"Conjugate gradients stalled at a residual of {error:.1e} after {MAX_ITERATIONS} "
        'iterations. Lower gamma, or use solver="dense".'
    )


def _times(V: Tensor, matrix: Tensor) -> Tensor:
    """`V @ matrix`. With few rows, matrix-vector products beat the packing that a GEMM does."""
    if len(V) in (2, 3):
        return torch.cat([product(v, matrix) for v in V.split(1)])
    return product(V, matrix)
