"""The dual LS-SVM system by conjugate gradients, preconditioned with a low-rank factor."""

import torch
from torch import Tensor

from torchsysid.data.record import spans
from torchsysid.data.rows import Rows
from torchsysid.errors import SettingError, SolverError
from torchsysid.kernels import Sum
from torchsysid.solvers.basis import choose_bases, features
from torchsysid.solvers.dense import split_bias, with_ones
from torchsysid.solvers.solution import Solution
from torchsysid.support.linalg import gram, require_memory

TOLERANCE = 2e-9  # on the residual's norm, relative to the right-hand side's
MAX_ITERATIONS = 500


def solve_cg(kernel: Sum, rows: Rows, gamma: float, bias: bool) -> Solution:
    """Solve `(K + I / gamma) alpha + b = Y`, keeping one triangle of `K` in memory."""
    if rows.preview.Z is not None:
        raise SettingError('The IV system is not symmetric: use solver="lowrank" or "dense".')
    require_memory(
        0.6 * rows.total**2,
        rows.preview.X.device,
        f"Conjugate gradients on {rows.total:,} rows",
        'Use solver="lowrank".',
    )
    X, Y, _ = rows.sample(rows.total)
    panels = [(span, kernel.gram(X[span], X[span.start :])) for span in spans(len(X), 128)]

    def multiply(V: Tensor) -> Tensor:
        result = V / gamma
        for span, panel in panels:
            result[:, span] += _times(V[:, span.start :], panel.T)
            result[:, span.stop :] += _times(V[:, span], panel[:, len(panel) :])
        return result

    # By Woodbury, (ΦΦᵀ + I/γ)⁻¹ is a multiple of I - Φ (ΦᵀΦ + I/γ)⁻¹ Φᵀ.
    bases, _ = choose_bases(kernel, X, 1 / (gamma * len(X)), min(len(X) // 8 + 32, 2000))
    phi = features(bases, X)
    inner = gram(phi)
    inner.diagonal().add_(1 / gamma + 1e-14 * inner.diagonal().max())
    factor = torch.linalg.cholesky(inner)

    def precondition(V: Tensor) -> Tensor:
        return V - _times(torch.cholesky_solve(_times(V, phi).T, factor).T, phi.T)

    level = Y.mean(0) * bias
    residual = with_ones(Y - level, bias).T.contiguous()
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
            alpha, constant = split_bias(solved.T, bias)
            info = {"solver": "cg", "exact": True, "iterations": iteration, "residual": error}
            return Solution.from_dual(kernel, X, alpha, constant + level, **info)
    raise SolverError(
        f"Conjugate gradients stalled at a residual of {error:.1e} after {MAX_ITERATIONS} "
        'iterations. Lower gamma, or use solver="dense".'
    )


def _times(V: Tensor, matrix: Tensor) -> Tensor:
    """`V @ matrix`. With few rows, matrix-vector products beat the packing that a GEMM does."""
    return torch.stack([matrix.T.mv(v) for v in V]) if len(V) <= 3 else V @ matrix
