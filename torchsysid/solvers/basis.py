"""A finite feature map for a kernel, from a pivoted Cholesky factor of each term."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torchsysid.kernels import Sum, Term
from torchsysid.support.checks import as_array
from torchsysid.support.linalg import lower_product
from torchsysid.support.threads import one_blas_thread

ROUND_OFF = 4e-15  # below this share of the largest kernel value, a pivot is noise


@dataclass(frozen=True)
class TermBasis:
    """Features `φ(x) = atoms(x, centers) @ whitening`, with `φ(x)·φ(z) ≈ weight k(x, z)`.

    Attributes:
        pivots: For each centre, the kernel variance that those before it leave unexplained.
        tolerance: The unexplained variance at which the factorisation stopped.
        complete: Whether it is known to cover every row, so that none needs checking.
    """

    term: Term
    centers: Tensor
    whitening: Tensor
    pivots: np.ndarray
    tolerance: float
    complete: bool = False

    @classmethod
    def factor(cls, term: Term, points: Tensor, tolerance: float) -> Self:
        """Pick centres among `points` until they explain all of them to `tolerance`."""
        from scipy.linalg.lapack import dpstrf

        identity = torch.eye(points.shape[1], dtype=points.dtype, device=points.device)
        if term.is_linear:
            pivots = np.full(len(identity), np.inf)
            return cls(term, identity, identity * term.weight**0.5, pivots, 0, True)
        matrix = as_array(term.atoms(points, points))
        np.fill_diagonal(matrix, as_array(term.diagonal(points)))  # or rounding would break ties
        floor = max(tolerance / term.weight, ROUND_OFF * matrix.diagonal().max())
        with one_blas_thread() if 128 < len(matrix) < 1500 else nullcontext():
            factor, order, rank, _ = dpstrf(matrix.T, tol=floor, overwrite_a=True)
        dimension = term.dimension(points.shape[1])
        rank = int(min(rank, dimension))  # any further pivots are rounding errors
        upper = torch.from_numpy(factor[:rank, :rank]).to(points)
        root = torch.diag(points.new_full((rank,), term.weight**0.5))
        return cls(
            term,
            points[torch.from_numpy(order[:rank] - 1)],
            torch.linalg.solve_triangular(upper, root, upper=True),
            term.weight * factor.diagonal()[:rank] ** 2,
            term.weight * floor,
            rank == dimension,
        )

    def across(self, points: Tensor) -> Self:
        """A complete basis for the range of a single column, if twice the centres will do."""
        rank = len(self.pivots)
        if self.complete or points.shape[1] > 1 or rank > 100:
            return self
        if not self.term.built_in:  # only a smooth formula is covered between the grid's points
            return self
        low, high = points.aminmax()
        angles = torch.linspace(0, np.pi / 2, 5 * rank + 8, dtype=points.dtype).to(points.device)
        grid = low + (high - low) * angles[:, None].sin() ** 2  # Chebyshev points
        wider = self.factor(self.term, grid, self.tolerance)
        return replace(wider, complete=True) if len(wider.pivots) <= 2 * rank else self

    def first(self, rank: int) -> Self:
        """The basis of the `rank` leading centres."""
        if rank >= len(self.pivots):
            return self
        parts = self.centers[:rank], self.whitening[:rank, :rank], self.pivots[:rank]
        return type(self)(self.term, *parts, self.tolerance)

    def atoms(self, x: Tensor) -> Tensor:
        """The raw kernel values, `(centres, rows)`."""
        if self.centers.shape[1] == 1:  # rows innermost, where they vectorise
            return self.term.atoms(self.centers, x)
        return self.term.atoms(x, self.centers).T

    def features(self, x: Tensor) -> Tensor:
        """The whitened features, `(centres, rows)`."""
        if self.term.is_linear:
            return x.T * self.term.weight**0.5
        return lower_product(self.whitening.T, self.atoms(x))

    def unexplained(self, x: Tensor, features: Tensor) -> Tensor:
        """The kernel variance at each row that the features miss."""
        return self.term.weight * self.term.diagonal(x) - features.square().sum(0)


def choose_bases(
    kernel: Sum, points: Tensor, tolerance: float, max_rank: int
) -> tuple[list[TermBasis], bool]:
    """Factor each term on as few of `points` as reveal its rank.

    Returns:
        The bases, and whether they had to be cut to `max_rank` centres in all.
    """
    low, high = points.min(0).indices, points.max(0).indices
    shuffled = torch.from_numpy(np.random.default_rng(0).permutation(len(points))).to(low)
    bases = []
    for term in kernel.terms:
        order = torch.cat([term.select(low), term.select(high), shuffled])
        size, most = 96, min(len(order), 3 * max_rank // 2 + 96)
        while True:
            basis = TermBasis.factor(term, term.select(points[order[:size]]), tolerance)
            if size >= most or len(basis.pivots) <= 0.6 * size or basis.complete:
                break
            size = 4 * size if 8 * size < most else most
        bases.append(basis)
    return cut(bases, max_rank)


def cut(bases: Sequence[TermBasis], max_rank: int) -> tuple[list[TermBasis], bool]:
    """Keep the `max_rank` largest pivots over all terms, and every linear feature."""
    pivots = np.concatenate([basis.pivots for basis in bases])
    if len(pivots) <= max_rank:
        return list(bases), False
    owner = np.repeat(np.arange(len(bases)), [len(basis.pivots) for basis in bases])
    keep = max(max_rank, int(np.isinf(pivots).sum()))
    counts = np.bincount(owner[np.argsort(-pivots, kind="stable")[:keep]], minlength=len(bases))
    pairs = zip(bases, counts.clip(1).tolist(), strict=True)
    return [basis.first(count) for basis, count in pairs], True


def features(bases: Sequence[TermBasis], X: Tensor) -> Tensor:
    """The features of all terms for full regressor rows, `(rows, rank)`."""
    return torch.cat([basis.features(basis.term.select(X)) for basis in bases]).T
