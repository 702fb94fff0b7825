"""Support vector regression with the ε-insensitive loss."""

from typing import Any, Self

import torch

from torchsysid.data.rows import MatrixRows, Rows
from torchsysid.errors import SettingError, TooLargeError
from torchsysid.kernels import Gaussian, Kernel
from torchsysid.regressors.expansion import Expansion
from torchsysid.solvers.solution import Solution, SVRInfo
from torchsysid.solvers.svr import solve_svr
from torchsysid.solvers.tuning import unset_widths, with_widths
from torchsysid.support.checks import require_positive

MAX_ROWS = 200_000


class SVR(Expansion):
    """Minimises `½ |θ|² + C Σ max(|e| - epsilon, 0)`, for each output separately.

    Args:
        kernel: The default is a Gaussian on standardised features. A missing width is the
            spread of the term's columns.
        C: The bound on each dual coefficient; by default 10 standard deviations of the output.
        epsilon: The half-width of the tube; by default 0.05 standard deviations.
        tol: The KKT gap at which to stop, as in libsvm; by default 1e-3 standard deviations,
            or 1e-5 for up to 500 rows.
    """

    info_type = SVRInfo

    def __init__(
        self,
        kernel: Kernel | None = None,
        C: float | None = None,
        epsilon: float | None = None,
        *,
        tol: float | None = None,
    ) -> None:
        super().__init__(kernel)
        require_positive("C", C)
        require_positive("epsilon", epsilon, or_zero=True)
        require_positive("tol", tol)
        self.C, self.epsilon, self.tol = C, epsilon, tol

    def fit(self, X: Any, Y: Any, *, device: Any = None) -> Self:
        """Solve the dual QP; `info["objective"]` holds its minimum for each output."""
        return self.fit_rows(MatrixRows.checked(X, Y, device=device))

    @torch.no_grad()
    def fit_rows(self, rows: Rows) -> Self:  # type: ignore[override]
        if rows.total > MAX_ROWS:
            raise TooLargeError(f"SVR takes {MAX_ROWS:,} rows, got {rows.total:,}. Use LSSVM.")
        kernel, rows, inputs = self._prepare(rows, Gaussian())
        X, Y, _ = rows.sample(rows.total)
        kernel = with_widths(kernel, X, dict.fromkeys(unset_widths(kernel), 1.0))
        duals = []
        for y in Y.T:
            spread = float(y.std(correction=0)) if y.max() > y.min() else 1.0
            epsilon = 0.05 * spread if self.epsilon is None else self.epsilon
            tol = self.tol or spread * (1e-5 if len(X) <= 500 else 1e-3)
            duals.append(solve_svr(kernel, X, y, self.C or 10 * spread, epsilon, tol))
        beta = torch.stack([dual.beta for dual in duals], 1)
        support = beta.any(1)
        span = float((Y.amax(0) - Y.amin(0)).max())
        if not support.any() and span > 0:
            raise SettingError(
                f"epsilon (ε) = {self.epsilon} leaves no support vectors: the output spans only "
                f"{span:.3g}. Lower epsilon, or leave it out."
            )
        support[0] |= ~support.any()
        solution = Solution.from_dual(
            kernel,
            X[support],
            beta[support],
            X.new_tensor([dual.bias for dual in duals]),
            SVRInfo([dual.objective for dual in duals], [dual.iterations for dual in duals]),
        )
        return self.adopt_solution(kernel, solution, rows, inputs)
