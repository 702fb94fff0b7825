"""LS-SVM and IV in primal form (IV paper, eq. 11 and 21), summed over blocks of rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchsysid.data.record import BLOCK
from torchsysid.data.rows import PREVIEW, Block, Rows
from torchsysid.errors import SolverError
from torchsysid.kernels import Linear, Sum
from torchsysid.solvers.basis import TermBasis, choose_bases, cut
from torchsysid.solvers.solution import Solution
from torchsysid.support import ranks
from torchsysid.support.linalg import gram, require_memory

ACCURACY = 1e-9  # aimed-at distance from the dense solution, relative to the output
SLACK = 100  # how far above the tolerance a row may be left unexplained
WELL_CONDITIONED = 1e-6  # above this pivot, whitening the sums is as good as whitening the rows


@dataclass(frozen=True)
class Primal:
    """The sums `ZᵀΦ` and `ZᵀY` over all rows; the last feature is the constant."""

    bases: list[TermBasis]
    moments: Tensor
    targets: Tensor
    exact: bool

    def solve(self, gamma: float, bias: bool) -> Solution:
        """`ρ = (ZᵀΦ + I / gamma)⁻¹ ZᵀY`; the bias is not penalised."""
        sizes = [len(basis.centers) for basis in self.bases]
        rank = sum(sizes)
        system = self.moments[: rank + bias, : rank + bias].clone()
        diagonal = system.diagonal()[:rank]
        diagonal += (4e-16 * diagonal.abs()).clamp_min(1 / gamma)
        rho, failed = torch.linalg.solve_ex(system, self.targets[: rank + bias])
        if failed or not rho.isfinite().all():
            raise SolverError(f"The kernel system is singular at gamma={gamma:g}. Lower gamma.")
        parts = zip(self.bases, rho[:rank].split(sizes), strict=True)
        return Solution(
            tuple(basis.centers for basis in self.bases),
            tuple(basis.whitening @ part for basis, part in parts),
            rho[rank] if bias else rho.new_zeros(rho.shape[1]),
            {"solver": "lowrank", "rank": rank, "exact": self.exact},
        )


def accumulate(
    kernel: Sum, rows: Rows, gamma: float, max_rank: int, exact_only: bool = False
) -> Primal | None:
    """Build a basis that covers all regressors and instruments, and sum the moments in it.

    Args:
        kernel: A resolved kernel.
        rows: The training rows.
        gamma: The largest value that will be solved for; it sets the tolerance.
        max_rank: The most centres to keep.
        exact_only: Return `None` instead of a basis cut to `max_rank`.
    """
    points = _points(rows.preview if 2 * max_rank <= PREVIEW else rows.sample(2 * max_rank))
    largest = min(max_rank, len(points) * len(kernel.terms))
    require_memory(12 * largest**2, points.device, f"A rank of {largest:,}", "Lower max_rank.")
    if rows.total > PREVIEW and any(len(term.columns) == 1 for term in kernel.terms):
        points = torch.cat([points, _extremes(rows)])
    tolerance = ACCURACY / (gamma * rows.total**0.5)
    bases, capped = choose_bases(kernel, points, tolerance, max_rank)
    for passes_left in reversed(range(6)):
        if capped and exact_only:
            return None
        moments, targets, missed = _sum_over(rows, bases, check=not capped)
        covered = not any(map(len, missed))
        if covered or not passes_left:
            break
        wider = [
            TermBasis.factor(b.term, torch.cat([b.centers, more]), tolerance) if len(more) else b
            for b, more in zip(bases, missed, strict=True)
        ]
        bases, capped = cut(wider, max_rank)
    if exact_only and not covered:
        return None
    return Primal(bases, moments, targets, covered and not capped)


def _points(block: Block) -> Tensor:
    return block.X if block.Z is None else torch.cat([block.X, block.Z])


def _extremes(rows: Rows) -> Tensor:
    """Two rows that hold each column's least and greatest value."""
    columns = (_points(block).T for block in rows.blocks(BLOCK) if len(block.X))
    found = ranks.joined(torch.cat([torch.stack([c.amin(1), c.amax(1)]) for c in columns]))
    return torch.stack([found.amin(0), found.amax(0)])


def _sum_over(
    rows: Rows, bases: list[TermBasis], check: bool
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The moments and, if `check`, the points that each term's basis covers worst."""
    rank = sum(len(basis.centers) for basis in bases)
    raw = not check and all(b.pivots.min() > WELL_CONDITIONED * b.term.weight for b in bases)
    missed = [_Worst(basis) for basis in bases]

    def expand(index: int, x: Tensor) -> Tensor:
        basis = bases[index]
        if isinstance(basis.term, Linear):
            return x.T if raw else x.T * basis.term.weight**0.5
        result = basis.atoms(x) if raw else basis.features(x)
        if check:
            missed[index].note(x, result)
        return result

    like = rows.preview.Y
    sums = like.new_zeros(rank + 1, rank + 1 + like.shape[1])
    size = 1 << 16 if like.is_cuda else max(2048, (1 << 19) // (rank + 1))
    for X, Y, Z in rows.blocks(size):
        if not len(X):
            continue
        columns = [basis.term.select(X) for basis in bases]
        phi = [expand(i, x) for i, x in enumerate(columns)]
        ones = X.new_ones(1, len(X))
        if Z is None and len(phi) == 1:  # spares a copy of the wide matrix
            rest = torch.cat([ones, Y.T])
            sums[:rank, :rank] += gram(phi[0].T)
            sums[:rank, rank:] += (rest @ phi[0].T).T
            sums[rank, rank:] += rest.sum(1)
            sums[rank, :rank] = sums[:rank, rank]
        elif Z is None:
            sums += gram(torch.cat([*phi, ones, Y.T]).T)[: rank + 1]
        else:
            others = [basis.term.select(Z) for basis in bases]
            zeta = [
                p if z.equal(x) else expand(i, z)
                for i, (p, x, z) in enumerate(zip(phi, columns, others, strict=True))
            ]
            sums.addmm_(torch.cat([*zeta, ones]), torch.cat([*phi, ones, Y.T]).T)
    moments, targets = ranks.total(sums).split([rank + 1, like.shape[1]], 1)
    if raw:
        whitening = torch.block_diag(*(basis.whitening for basis in bases), like.new_ones(1, 1))
        moments, targets = whitening.T @ moments @ whitening, whitening.T @ targets
    return moments, targets, [worst.points() for worst in missed]


class _Worst:
    """The points that a basis explains least, among those it fails to cover."""

    def __init__(self, basis: TermBasis) -> None:
        self.basis = basis
        self.table = basis.centers.new_empty(0, basis.centers.shape[1] + 1)

    def note(self, x: Tensor, features: Tensor) -> None:
        gap = self.basis.unexplained(x, features)
        if gap.max() > SLACK * self.basis.tolerance:
            found = torch.cat([gap[:, None], x], 1)[gap > SLACK * self.basis.tolerance]
            self.table = self._top(torch.cat([self.table, found]))

    def _top(self, table: Tensor) -> Tensor:
        return table[table[:, 0].topk(min(len(table), 256 + len(self.basis.centers))).indices]

    def points(self) -> Tensor:
        table = ranks.joined(self.table)
        return (self._top(table) if len(table) else table)[:, 1:]
