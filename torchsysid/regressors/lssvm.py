"""Least-squares support vector machines, with or without instrumental variables."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import torch

from torchsysid.data.rows import MatrixRows, Rows
from torchsysid.errors import SolverError
from torchsysid.kernels import Gaussian, Kernel, Linear, Sum
from torchsysid.regressors.expansion import Expansion
from torchsysid.solvers.cg import require_cg, solve_cg
from torchsysid.solvers.dense import require_dense, solve_dense
from torchsysid.solvers.lowrank import accumulate, require_rank
from torchsysid.solvers.solution import LSSVMInfo, Solution
from torchsysid.solvers.tuning import TUNING_RANK, TUNING_ROWS, tune, tune_default, unset_widths
from torchsysid.support.checks import require_choice, require_count, require_positive
from torchsysid.support.linalg import memory, sharing

# When the kernel is not of low rank, the most rows that "auto" gives to each exact solver.
DENSE_ROWS, CG_ROWS, DENSE_IV_ROWS = 2500, 25_000, 6000
DEFAULT_RANK = 1000


class LSSVM(Expansion):
    """Minimises `½ |ρ|² + ½ gamma Σ e²` for `y = φ(x)·ρ + b + e`, where `φ(x)·φ(z) = k(x, z)`.

    Args:
        kernel: By default a linear term (term 0) plus the Gaussians on one, two or all
            standardised features that the data supports; `fitted_kernel` shows them.
        gamma: Larger means less regularisation. This is the LS-SVM papers' γ, not
            scikit-learn's `gamma`. A missing gamma or width is chosen by leave-one-out error.
        bias: Whether to fit the constant `b`, which is not penalised.
        solver: `"dense"`, `"lowrank"`, `"cg"` or `"auto"`.
        max_rank: The most centres of a low-rank fit; `info["exact"]` says if they sufficed.
    """

    info_type = LSSVMInfo

    def __init__(
        self,
        kernel: Kernel | None = None,
        gamma: float | None = None,
        *,
        bias: bool = True,
        solver: str = "auto",
        max_rank: int | None = None,
    ) -> None:
        super().__init__(kernel)
        require_positive("gamma", gamma)
        require_choice("solver", solver, ("auto", "dense", "lowrank", "cg"))
        require_count("max_rank", max_rank)
        self.gamma, self.fit_bias, self.solver, self.max_rank = gamma, bool(bias), solver, max_rank

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"bias": self.fit_bias}

    def fit(self, X: Any, Y: Any, instruments: Any = None, *, device: Any = None) -> Self:
        """Fit all outputs with one factorisation; with `instruments` shaped like `X`, by IV."""
        return self.fit_rows(MatrixRows.checked(X, Y, instruments, device))

    @torch.no_grad()
    def fit_rows(self, rows: Rows, search: bool = False) -> Self:  # type: ignore[override]
        """`fit` on rows. `search` chooses a kernel as the default does, but in the rows' units."""
        kernel, rows, inputs = self._prepare(rows, Linear() + Gaussian())
        gamma, max_rank = self.gamma, self.max_rank
        # Sizes are refused before the tuning, which would take minutes to reach them.
        if self.solver == "dense":
            require_dense(rows)
        if self.solver == "cg":
            require_cg(rows)
        if gamma is None or unset_widths(kernel):
            # The choice is only valid at the rank at which it was made.
            max_rank = max_rank or TUNING_RANK
            require_rank(kernel, rows.total, max_rank, rows.preview.X.device)
            X, Y, _ = rows.sample(max(TUNING_ROWS, 4 * max_rank))
            problem = X, Y, gamma, self.fit_bias, max_rank
            search = search or self.kernel is None
            with sharing(X, 10 * len(X) * max_rank**2):
                _, kernel, gamma = tune_default(*problem) if search else tune(kernel, *problem)
        solution = self._solve(kernel, rows, gamma, max_rank)
        assert isinstance(solution.info, LSSVMInfo)
        info = replace(solution.info, gamma=float(gamma), max_rank=max_rank and int(max_rank))
        return self.adopt_solution(kernel, replace(solution, info=info), rows, inputs)

    def sweep(self, rows: Rows, gammas: Sequence[float]) -> Iterator[float]:
        """Become the low-rank fit at each gamma in turn, from one pass over the rows."""
        kernel, rows, inputs = self._prepare(rows, Linear() + Gaussian())
        primal = accumulate(kernel, rows, max(gammas), self.max_rank or TUNING_RANK)
        assert primal is not None
        for gamma in gammas:
            self.adopt_solution(kernel, primal.solve(gamma, self.fit_bias), rows, inputs)
            yield gamma

    def _solve(self, kernel: Sum, rows: Rows, gamma: float, max_rank: int | None) -> Solution:
        problem = kernel, rows, gamma, self.fit_bias
        if self.solver in ("dense", "cg"):
            return solve_dense(*problem) if self.solver == "dense" else solve_cg(*problem)
        n, symmetric = rows.total, rows.preview.Z is None
        room = memory(rows.preview.X.device) / 8 / n**2  # in Gram matrices
        dense = n <= DENSE_IV_ROWS and room > 2
        cg = symmetric and DENSE_ROWS < n <= CG_ROWS and room > 0.6
        if self.solver == "lowrank" or max_rank or not (dense or cg):
            full = n * len(kernel.terms) if self.solver == "lowrank" and n <= DENSE_ROWS else 0
            primal = accumulate(kernel, rows, gamma, max_rank or max(full, DEFAULT_RANK))
        else:
            primal = accumulate(kernel, rows, gamma, min(max(n // 6, 64), 500), exact_only=True)
        if primal is not None:
            return primal.solve(gamma, self.fit_bias)
        try:
            return solve_cg(*problem) if cg else solve_dense(*problem)
        except SolverError:
            if not cg or room <= 2:
                raise
            return solve_dense(*problem)
