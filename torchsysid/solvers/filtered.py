"""The IV system in primal form, with its rows filtered along time by a noise model's inverse."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.rows import LaggedRows
from torchsysid.solvers.basis import features
from torchsysid.solvers.lowrank import Primal
from torchsysid.solvers.solution import Solution
from torchsysid.support import ranks
from torchsysid.support.checks import as_array

BLOCK_ROWS = 2048  # whose features are in memory at once

# Given which rows of a recording are complete and a number of columns, it returns the filter for
# that recording. This takes the next `(rows, columns)`, and returns zeros for incomplete rows.
Filters = Callable[[np.ndarray, int], Callable[[np.ndarray], np.ndarray]]


def solve_filtered(
    plain: Primal, rows: LaggedRows, filters: list[Filters], gamma: float, bias: bool
) -> Solution:
    """`ρ = (Z_fᵀ Φ_f + I / gamma)⁻¹ Z_fᵀ Y_f`, where `_f` marks filtered columns.

    Args:
        plain: The unfiltered system, whose bases give the features.
        rows: With instruments.
        filters: One for each output, so each output has a system of its own.
    """
    solutions = []
    for output, own in enumerate(filters):
        moments, target = _sums(plain, rows, output, own).tensor_split([-1], 1)
        solutions.append(replace(plain, moments=moments, targets=target).solve(gamma, bias))
    by_term = zip(*(solution.weights for solution in solutions), strict=True)
    return replace(
        solutions[0],
        weights=tuple(torch.cat(columns, 1) for columns in by_term),
        bias=torch.cat([solution.bias for solution in solutions]),
    )


def _sums(plain: Primal, rows: LaggedRows, output: int, filters: Filters) -> Tensor:
    """`[Z 1]_fᵀ [Φ 1 y]_f` over all recordings and ranks."""
    size = len(plain.moments)
    sums = plain.moments.new_zeros(size, size + 1)
    for index in range(len(rows.pairs)):
        complete = torch.cat([block.complete() for block in rows.sequence(index, BLOCK_ROWS)])
        whiten = filters(complete.numpy(force=True), 2 * size + 1)
        for block in rows.sequence(index, BLOCK_ROWS):
            X, Y, Z = block.map(torch.nan_to_num)
            assert Z is not None
            ones = torch.ones_like(Y[:, :1])
            zeta, phi = features(plain.bases, Z), features(plain.bases, X)
            columns = torch.cat([zeta, ones, phi, ones, Y[:, output, None]], 1)
            filtered = torch.from_numpy(whiten(as_array(columns))).to(sums)
            sums += filtered[:, :size].T @ filtered[:, size:]
    return ranks.total(sums)
