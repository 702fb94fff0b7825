"""A kernel for data of unknown structure: a sum of simple terms, weighted by their evidence."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchsysid.kernels import Gaussian, Linear, Sum, Term
from torchsysid.solvers.basis import choose_bases, features
from torchsysid.support.linalg import gram

ROUNDS = 30
WEIGHTS = 1e-8, 1e9  # the least and most, in units of the noise variance
USELESS = 0.3  # the degrees of freedom below which a term is dropped


def mixture(X: Tensor, Y: Tensor, width: float, bias: bool) -> Sum:
    """A linear term, and those Gaussians on one, two or all columns that the data supports.

    Args:
        X: The regressors.
        Y: The targets.
        width: One that suits a single Gaussian on all columns.
        bias: Whether the model has a free constant.
    """
    size, spread = X.shape[1], X.std(0, correction=0)
    varied = [(i, s) for i, s in enumerate(spread.tolist()) if s > 1e-100]
    singles = [Gaussian(f * s, columns=[i]) for i, s in varied for f in (0.25, 0.7, 2)]
    pairs = [Gaussian(0.7 * (s + t), columns=[i, j]) for (i, s), (j, t) in combinations(varied, 2)]
    families: list[tuple[Sequence[Term], int]] = [
        ([Linear()], size),
        (singles * (1 < size <= 16), 400),
        (pairs * (2 < size <= 6), 300),
        ([Gaussian(width)], 250),
        ([Gaussian(3 * width)], 100),
    ]
    bases = [
        basis
        for terms, rank in families
        if terms
        for basis in choose_bases(Sum(tuple(terms)).resolve(size), X, 1e-7, rank)[0]
    ]
    owner = torch.tensor([i for i, b in enumerate(bases) for _ in b.pivots], device=X.device)
    both = torch.cat([features(bases, X), Y], 1)
    weights = _by_evidence(gram(both - bias * both.mean(0)), owner, len(X)).tolist()
    kept: list[Term] = [
        replace(basis.term, weight=float(f"{weight / max(weights):.2g}"))
        for basis, weight in zip(bases, weights, strict=True)
        if weight
    ]
    return Sum(tuple(kept))


def _by_evidence(moments: Tensor, owner: Tensor, rows: int) -> Tensor:
    """Each term's prior variance over the noise's, by MacKay's fixed-point iteration.

    `moments` is the Gram matrix of `[Φ Y]`, and `owner` gives each feature's term. A term's
    variance is the square of its coefficients, per degree of freedom that the data determines.
    """
    rank = len(owner)
    targets, energy = moments[:rank, rank:], moments.diagonal()[rank:]
    weights = moments.new_full((int(owner[-1]) + 1,), 10.0)
    # The linear term stays free, so that wide Gaussians do not stand in for it.
    slack = (rows / moments.diagonal()[:rank][owner == 0].mean()).clamp(*WEIGHTS)
    for round_ in range(ROUNDS):
        live = weights[owner].nonzero()[:, 0]
        system = moments[live][:, live]
        precision = 1 / weights[owner[live]] + 1e-13 * system.diagonal().max()
        covariance = torch.linalg.inv(system + precision.diag())
        rho = covariance @ targets[live]
        noise = (energy - (rho * targets[live]).sum(0)).maximum(1e-12 * energy + 1e-200) / rows
        each = torch.stack([(rho.square() / noise).mean(1), 1 - covariance.diagonal() * precision])
        squares, freedom = each @ one_hot(owner[live], len(weights)).to(each)
        previous = weights
        weights = (squares / freedom.clamp_min(1e-12)).clamp(*WEIGHTS) * (weights > 0)
        weights[0] = weights[0].maximum(slack)
        if round_ >= 3:
            weights[1:] *= freedom[1:] > USELESS
            if weights.allclose(previous, rtol=0.1, atol=0):
                break
    return weights
