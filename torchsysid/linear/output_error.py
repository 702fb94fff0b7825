"""Levenberg-Marquardt on the squared output error of a modal system."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from torchsysid.linear import modal
from torchsysid.linear.modal import System
from torchsysid.linear.normal import normal_matrix, parameters_of
from torchsysid.support.threads import spread

FIRST_DAMPING, LEAST_DAMPING = 1e-4, 1e-10  # relative to the curvature's diagonal
ATTEMPTS = 10  # to find a step that lowers the loss, each with `RAISE` times the damping
RAISE, LOWER = 5, 8
STATE_PULL = 1.0  # a first state of unit size costs as much as one typical error
THREAD_WORK = 100_000  # samples × states of a piece, from which it is worth handing to a thread


class Piece(NamedTuple):
    """Standardised inputs, which end in the constant 1, and outputs with NaN where missing."""

    u: np.ndarray
    y: np.ndarray


class Fit:
    """A modal system, and its runs through some pieces of data.

    Attributes:
        starts: The first state of each piece.
        paths: The states along each.
        errors: Of each, with 0 where nothing was measured.
        loss: The sum of their squares.
    """

    def __init__(self, system: System, starts: np.ndarray, pieces: Sequence[Piece]) -> None:
        self.system, self.starts, self.pieces = system, starts, pieces
        self._each = spread if len(pieces[0].u) * system.order > THREAD_WORK else map
        self.paths, self.errors = zip(*self._each(self._run, range(len(pieces))), strict=True)
        self.loss = float(sum(np.vdot(errors, errors) for errors in self.errors))

    def _run(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        u, y = self.pieces[index]
        path = modal.state_path(self.system, self.starts[index], u)
        errors = y - path @ self.system.C.T - u @ self.system.D.T
        errors[np.isnan(y)] = 0
        return path, errors

    @cached_property
    def values(self) -> int:
        """How many were measured."""
        return max(sum(int((~np.isnan(piece.y)).sum()) for piece in self.pieces), 1)

    def missed(self) -> list[Piece]:
        """The pieces, with its errors in place of the outputs."""
        pairs = zip(self.pieces, self.errors, strict=True)
        return [Piece(u, np.where(np.isnan(y), y, errors)) for (u, y), errors in pairs]

    def in_basis(self, basis: np.ndarray) -> Self:
        """With other states, which must be those of a modal form too."""
        starts = self.starts @ np.linalg.pinv(basis, rcond=1e-15).T
        return type(self)(modal.in_sections(self.system, basis), starts, self.pieces)

    def whitened(self) -> Self:
        """With each section's states of unit size."""
        covariance = np.sum([path.T @ path for path in self.paths], 0) / sum(map(len, self.paths))
        return self.in_basis(modal.whitening_basis(covariance))

    def with_fitted_gains(self) -> Self:
        """With the best `B`, `D` and first states. The outputs are linear in those."""
        n, n_u = self.system.B.shape
        of_states = np.tile(np.arange(2 + n_u) >= 2, n)
        of_outputs = np.tile(np.arange(n + n_u) >= n, len(self.system.C))
        return self._moved(self._linearized(), LEAST_DAMPING, np.inf, np.r_[of_states, of_outputs])

    def improved(self, steps: int, tolerance: float, radius: float) -> Self:
        """After up to so many steps, or one that removes under `tolerance` of the loss.

        A step that takes a pole beyond `radius` is projected back. Refusing it would stall.
        """
        fit, damping = self, FIRST_DAMPING
        for _ in range(steps):
            local = fit._linearized()
            for _ in range(ATTEMPTS):
                trial = fit._moved(local, damping, radius)
                if trial.loss < fit.loss:
                    break
                damping *= RAISE
            else:
                break
            fit, gain = trial, 1 - trial.loss / fit.loss
            damping = max(damping / LOWER, LEAST_DAMPING)
            if gain < tolerance:
                break
        return fit

    def _linearized(self) -> _Local:
        """The normal equations, with each piece's first state taken out by the Schur complement."""
        n, pull = self.system.order, STATE_PULL * self.loss / self.values + 1e-100
        size, responses = len(parameters_of(self.system)), []
        total = np.zeros((size, size + 1))
        matrices = self._each(self._normal_matrix, range(len(self.pieces)))
        for matrix, start in zip(matrices, self.starts, strict=True):
            own = matrix[-n - 1 : -1, -n - 1 : -1]
            coupling = np.c_[matrix[-n - 1 : -1, : -n - 1], matrix[-n - 1 : -1, -1] - pull * start]
            damped = own + np.diag(LEAST_DAMPING * own.diagonal() + pull)
            responses.append(np.linalg.solve(damped, coupling))
            rows = np.c_[matrix[: -n - 1, : -n - 1], matrix[: -n - 1, -1]]
            total += rows - coupling[:, :-1].T @ responses[-1]
        return _Local(total[:, :-1], total[:, -1], np.array(responses))

    def _normal_matrix(self, index: int) -> np.ndarray:
        u, y = self.pieces[index]
        measured = (~np.isnan(y)).astype(float)
        return normal_matrix(self.system, self.paths[index], u, self.errors[index], measured)

    def _moved(
        self, local: _Local, damping: float, radius: float, free: np.ndarray | None = None
    ) -> Self:
        """After one damped step in the `free` parameters; unchanged if there is none."""
        from scipy.linalg import cho_factor, cho_solve

        curvature = local.curvature if free is None else local.curvature[np.ix_(free, free)]
        diagonal = curvature.diagonal().clip(0)
        metric = diagonal + LEAST_DAMPING * self.values
        try:
            factor = cho_factor(curvature + np.diag(damping * metric), check_finite=False)
        except np.linalg.LinAlgError:
            return self
        step, chosen = np.zeros(len(local.descent)), slice(None) if free is None else free
        step[chosen] = cho_solve(factor, local.descent[chosen], check_finite=False)

        n, n_u = self.system.B.shape
        of_states, of_outputs = np.split(parameters_of(self.system) + step, [n * (2 + n_u)])
        rows, B = np.hsplit(of_states.reshape(n, -1), [2])
        C, D = np.hsplit(of_outputs.reshape(-1, n + n_u), [n])
        if radius < np.inf:
            rows = rows * modal.shrinkage(rows, radius)
        starts = self.starts + local.responses @ np.r_[-step, 1.0]
        return type(self)(System(modal.block_diagonal(rows), B, C, D), starts, self.pieces)


class _Local(NamedTuple):
    """The loss's quadratic model, and how each first state responds to a step."""

    curvature: np.ndarray
    descent: np.ndarray
    responses: np.ndarray
