"""LS-SVM and IV in primal form (IV paper, eq. 11 and 21), summed over blocks of rows."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from torchsysid.data.record import BLOCK, spans
from torchsysid.data.rows import PREVIEW, Block, Rows
from torchsysid.errors import SolverError
from torchsysid.kernels import Sum
from torchsysid.solvers.basis import TermBasis, choose_bases, cut
from torchsysid.solvers.solution import LSSVMInfo, Solution
from torchsysid.support import ranks
from torchsysid.support.linalg import allocate, gram, memory, product, require_memory, sharing
from torchsysid.support.threads import spread

ACCURACY = 1e-9  # aimed-at distance from the dense solution, relative to the output
SLACK = 100  # how far above the tolerance a row may be left unexplained
MATRICES = 12  # of rank × rank numbers, which a fit holds at its peak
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
            LSSVMInfo("lowrank", rank=rank, exact=self.exact),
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
    require_rank(kernel, len(points), max_rank, points.device)
    if rows.total > PREVIEW and any(len(term.columns) == 1 for term in kernel.terms):
        points = torch.cat([points, _extremes(rows)])
    tolerance = ACCURACY / (gamma * rows.total**0.5)
    bases, capped = choose_bases(kernel, points, tolerance, max_rank)
    if not capped:
        wider = [basis.across(basis.term.select(points)) for basis in bases]
        bases = bases if cut(wider, max_rank)[1] else wider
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


def require_rank(kernel: Sum, points: int, max_rank: int, device: torch.device) -> None:
    """Refuse a `max_rank` whose basis might not fit in memory, given the number of points."""
    rank = min(max_rank, points * len(kernel.terms))
    most = math.isqrt(memory(device) // (8 * MATRICES))
    remedy = f"Lower max_rank to {most:,} or less."
    require_memory(MATRICES * rank**2, device, f"A rank of {rank:,}", remedy)


def _points(block: Block) -> Tensor:
    return block.X if block.Z is None else torch.cat([block.X, block.Z])


def _extremes(rows: Rows) -> Tensor:
    """Two rows that hold each column's least and greatest value."""
    parts = (part for X, _, Z in rows.blocks(BLOCK // 8) for part in (X, Z) if part is not None)
    columns = (part.T for part in chain([rows.preview.X], parts) if len(part))
    found = ranks.joined(torch.cat([torch.stack([c.amin(1), c.amax(1)]) for c in columns]))
    return torch.stack([found.amin(0), found.amax(0)])


def _sum_over(
    rows: Rows, bases: list[TermBasis], check: bool
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The moments and, if `check`, the points that each term's basis covers worst."""
    like, rank = rows.preview.Y, sum(len(basis.centers) for basis in bases)
    raw = not check and all(b.pivots.min() > WELL_CONDITIONED * b.term.weight for b in bases)
    sums = like.new_zeros(rank + 1, rank + 1 + like.shape[1])
    missed = [basis.centers.new_empty(0, basis.centers.shape[1] + 1) for basis in bases]
    size = 1 << 16 if like.is_cuda else max(4096, (1 << 18) // (rank + 1))
    blocks = (block for block in rows.blocks(size) if len(block.X))
    with sharing(like, len(rows) * (rank + 100) * rank, 3 * rank * (size + rank)):
        for part, found in spread(partial(_sum_block, bases, raw, check), blocks, ahead=2):
            sums += part
            for index, table in found:
                missed[index] = _worst(torch.cat([missed[index], table]), bases[index])
    moments, targets = ranks.total(sums).split([rank + 1, like.shape[1]], 1)
    if raw:
        whitening = torch.block_diag(*(basis.whitening for basis in bases), like.new_ones(1, 1))
        moments, targets = whitening.T @ moments @ whitening, whitening.T @ targets
    tables = zip(map(ranks.joined, missed), bases, strict=True)
    return moments, targets, [_worst(table, basis)[:, 1:] for table, basis in tables]


def _sum_block(
    bases: list[TermBasis], raw: bool, check: bool, block: Block
) -> tuple[Tensor, list[tuple[int, Tensor]]]:
    """One block's `[Z 1]ᵀ [Φ 1 Y]`, and by term the rows `[gap, x]` that are not covered."""
    X, Y, Z = block
    missed = []

    def expand(index: int, x: Tensor) -> Tensor:
        basis = bases[index]
        if raw:
            return x.T if basis.term.is_linear else basis.atoms(x)
        result = basis.features(x)
        if check and not basis.complete:
            gap = basis.unexplained(x, result)
            if (far := gap > SLACK * basis.tolerance).any():
                missed.append((index, torch.cat([gap[far, None], x[far]], 1)))
        return result

    def stack(X: Tensor, Y: Tensor) -> list[Tensor]:
        ones = X.new_ones(1, len(X))
        return [*(expand(i, b.term.select(X)) for i, b in enumerate(bases)), ones, Y.T]

    if Z is not None:
        phi, own = stack(X, Y), [basis.term.select(Z) for basis in bases]
        same = [z.equal(basis.term.select(X)) for z, basis in zip(own, bases, strict=True)]
        zeta = [phi[i] if same[i] else expand(i, z) for i, z in enumerate(own)]
        return product(torch.cat([*zeta, phi[-2]]), torch.cat(phi).T), missed
    width = sum(len(basis.centers) for basis in bases) + 1 + Y.shape[1]
    if not raw or X.is_cuda:
        both = torch.cat(stack(X, Y), out=allocate(X, width, len(X))).T
    else:  # a few rows at a time, so that the kernel is evaluated in the cache
        both = allocate(X, len(X), width)
        for span in spans(len(X), 256 + (1 << 17) // width):
            torch.cat([part.T for part in stack(X[span], Y[span])], 1, out=both[span])
    return gram(both)[: -Y.shape[1]], missed


def _worst(table: Tensor, basis: TermBasis) -> Tensor:
    """The rows with the largest gaps, as many as a new factorisation can use."""
    return table[table[:, 0].topk(min(len(table), 256 + len(basis.centers))).indices]
