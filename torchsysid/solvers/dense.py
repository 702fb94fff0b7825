"""The dual LS-SVM system, solved directly (IV paper, eq. 16 and 24)."""

import torch
from torch import Tensor

from torchsysid.data.record import spans
from torchsysid.data.rows import Rows
from torchsysid.errors import SolverError
from torchsysid.kernels import Sum
from torchsysid.solvers.solution import LSSVMInfo, Solution
from torchsysid.support.linalg import allocate, require_memory


def solve_dense(kernel: Sum, rows: Rows, gamma: float, bias: bool) -> Solution:
    """Solve `(K(X, Z) + I / gamma) alpha + b = Y`, with `Σ alpha = 0` if there is a bias."""
    require_dense(rows)
    X, Y, Z = rows.sample(rows.total)
    centers = X if Z is None else Z
    system = allocate(X, len(X), len(X))
    for span in spans(len(X), 256):
        system[span] = kernel.gram(X[span], centers)
    system.diagonal().add_(1 / gamma)
    targets = with_ones(Y, bias)

    failed = True
    if Z is None:
        factor, failed = torch.linalg.cholesky_ex(system.T)
        half = torch.linalg.solve_triangular(factor, targets, upper=False)
        solved = torch.linalg.solve_triangular(factor.T, half, upper=True)
        del factor
    if failed:
        solved, failed = torch.linalg.solve_ex(system, targets)
    if failed or not solved.isfinite().all():
        raise SolverError(f"The kernel system is singular at gamma={gamma:g}. Lower gamma.")
    alpha, constant = split_bias(solved, bias)
    return Solution.from_dual(kernel, centers, alpha, constant, LSSVMInfo("dense"))


def require_dense(rows: Rows) -> None:
    """Refuse rows whose Gram matrix and its factor do not fit in memory."""
    require_memory(
        2 * rows.total**2,
        rows.preview.X.device,
        f"A dense solve on {rows.total:,} rows",
        'Use solver="lowrank", or leave the choice to solver="auto".',
    )


def with_ones(Y: Tensor, bias: bool) -> Tensor:
    """The right-hand sides from which `split_bias` recovers the bordered system's solution."""
    return torch.cat([Y, torch.ones_like(Y[:, :1])], 1) if bias else Y


def split_bias(solved: Tensor, bias: bool) -> tuple[Tensor, Tensor]:
    """The dual weights and the bias that make the weights sum to zero."""
    if not bias:
        return solved, solved.new_zeros(solved.shape[1])
    constant = solved[:, :-1].sum(0) / solved[:, -1].sum()
    return solved[:, :-1] - solved[:, -1:] * constant, constant
