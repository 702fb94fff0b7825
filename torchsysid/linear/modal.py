"""Linear systems in modal form.

`A` is block diagonal. States 2s and 2s + 1 make up section s, which holds a complex pair of poles
or two real ones; an odd order leaves a last state by itself. A section may be any 2 × 2 matrix,
so its poles can meet and change from real to complex.
"""

from typing import NamedTuple

import numpy as np

from torchsysid.support.jit import jit

DECAYED = 1e-100  # smaller states are dropped, before they turn denormal and slow
THINNEST = 1e-12  # the least variance of a section's states in one direction, over the other


class System(NamedTuple):
    """`x[k+1] = A x[k] + B u[k]` and `y[k] = C x[k] + D u[k]`. The last input is the constant 1."""

    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    D: np.ndarray

    @property
    def order(self) -> int:
        """The number of states."""
        return len(self.A)

    def in_basis(self, basis: np.ndarray) -> System:
        """The same system with the states `z`, where `x = basis @ z`."""
        inverse = np.linalg.pinv(basis, rcond=1e-15)
        return System(inverse @ self.A @ basis, inverse @ self.B, self.C @ basis, self.D)

    def of_states(self, states: np.ndarray) -> System:
        """Without the other states."""
        return System(self.A[np.ix_(states, states)], self.B[states], self.C[:, states], self.D)

    def plus(self, other: System) -> System:
        """Both in parallel: their outputs add up."""
        zeros = np.zeros((self.order, other.order))
        A = np.block([[self.A, zeros], [zeros.T, other.A]])
        return System(A, np.r_[self.B, other.B], np.c_[self.C, other.C], self.D + other.D)


def section_columns(order: int) -> np.ndarray:
    """For each state, the two states of its section. A last state by itself has `order` as mate."""
    return np.arange(order)[:, None] // 2 * 2 + np.arange(2)


def block_rows(A: np.ndarray) -> np.ndarray:
    """The entries of `A` that lie in its sections, `(order, 2)`."""
    beside = np.zeros((len(A), 1))
    return np.take_along_axis(np.hstack([A, beside]), section_columns(len(A)), 1)


def block_diagonal(rows: np.ndarray) -> np.ndarray:
    """The inverse of `block_rows`."""
    A = np.zeros((len(rows), len(rows) + 1))
    np.put_along_axis(A, section_columns(len(rows)), rows, 1)
    return A[:, :-1].copy()


def sections(rows: np.ndarray) -> np.ndarray:
    """`block_rows` as `(sections, 2, 2)`. An odd order is filled up with zeros."""
    return np.concatenate([rows, np.zeros((len(rows) % 2, 2))]).reshape(-1, 2, 2)


def dominant_poles(rows: np.ndarray) -> np.ndarray:
    """For each state, the pole of its section that has the largest modulus."""
    (a, b), (c, d) = sections(rows).transpose(1, 2, 0)
    centre, half_gap = (a + d) / 2, np.sqrt((a - d) ** 2 / 4 + b * c + 0j)
    return (centre + np.where(centre < 0, -half_gap, half_gap)).repeat(2)[: len(rows)]


def radii(rows: np.ndarray) -> np.ndarray:
    """The moduli of the `dominant_poles`."""
    return np.abs(dominant_poles(rows))


def shrinkage(rows: np.ndarray, radius: float | np.ndarray) -> np.ndarray:
    """The factor on each of the `block_rows` that moves the poles beyond `radius` onto it."""
    return (radius / np.maximum(radii(rows), radius))[:, None]


def mode_basis(A: np.ndarray) -> tuple[np.ndarray, list[list[int]]]:
    """A real basis in which `A` is block diagonal, and the states of each mode in it.

    The complex pairs come first. The real poles follow, each beside its nearest neighbour.
    """
    poles, vectors = np.linalg.eig(A)
    pairs = np.flatnonzero(poles.imag > 0)
    pairs = pairs[np.argsort(np.angle(poles[pairs]))]
    real = np.flatnonzero(poles.imag == 0)
    real = real[_paired(poles[real].real)]
    planes = np.stack([vectors[:, pairs].real, vectors[:, pairs].imag], 2).reshape(len(A), -1)
    modes = [[2 * i, 2 * i + 1] for i in range(len(pairs))]
    modes += [[i] for i in range(2 * len(pairs), len(A))]
    return np.hstack([planes, vectors[:, real].real]), modes


def _paired(poles: np.ndarray) -> np.ndarray:
    """An order of real poles in which the first two, the next two and so on lie close together."""
    ascending = np.argsort(poles)
    if len(poles) % 2 == 0:
        return ascending
    choices = [np.r_[np.delete(ascending, i), ascending[i]] for i in range(0, len(poles), 2)]
    return min(choices, key=lambda order: np.sqrt(np.diff(poles[order[:-1]])[::2]).sum())


def in_sections(system: System, basis: np.ndarray) -> System:
    """`System.in_basis`, for a basis that makes it modal; rounding errors are cleared from `A`."""
    changed = system.in_basis(basis)
    return changed._replace(A=block_diagonal(block_rows(changed.A)))


def whitening_basis(covariance: np.ndarray) -> np.ndarray:
    """The basis in which each section's states are uncorrelated and of unit variance."""
    blocks = sections(block_rows(covariance))
    if len(covariance) % 2:
        blocks[-1, 1, 1] = blocks[-1, 0, 0]
    variances, axes = np.linalg.eigh(blocks)
    variances = np.maximum(variances, THINNEST * variances[:, 1:])
    spread = np.sqrt(np.where(variances > 0, variances, 1.0))
    roots = axes * spread[:, None] @ axes.transpose(0, 2, 1)
    return block_diagonal(roots.reshape(-1, 2)[: len(covariance)])


def state_path(system: System, first: np.ndarray, u: np.ndarray) -> np.ndarray:
    """The state before each of the inputs, `(samples, order)`."""
    path = u @ system.B.T
    _recur(block_rows(system.A), first.copy(), path)
    return path


@jit
def _recur(rows: np.ndarray, x: np.ndarray, path: np.ndarray) -> None:
    """`path` comes in holding `B u`."""
    n = len(x)
    for k in range(len(path)):
        for i in range(0, n - 1, 2):
            a, b = x[i], x[i + 1]
            x[i] = rows[i, 0] * a + rows[i, 1] * b + path[k, i]
            x[i + 1] = rows[i + 1, 0] * a + rows[i + 1, 1] * b + path[k, i + 1]
            path[k, i], path[k, i + 1] = a, b
        if n % 2:
            x[n - 1], path[k, n - 1] = rows[n - 1, 0] * x[n - 1] + path[k, n - 1], x[n - 1]
        for i in range(n):
            x[i] = 0.0 if abs(x[i]) < DECAYED else x[i]
