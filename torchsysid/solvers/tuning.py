"""Widths and gamma of an LS-SVM, by closed-form leave-one-out error."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchsysid.kernels import Gaussian, Linear, Sum
from torchsysid.solvers.basis import choose_bases, features
from torchsysid.solvers.mixture import mixture
from torchsysid.support.linalg import gram, product

TUNING_ROWS = 2000
TUNING_RANK = 400
GAMMAS = [10 ** (half / 2) for half in range(-4, 19)]


def unset_widths(kernel: Sum) -> list[int]:
    """The positions of the Gaussian terms that have no width."""
    return [i for i, t in enumerate(kernel.terms) if isinstance(t, Gaussian) and t.width is None]


def with_widths(kernel: Sum, X: Tensor, factors: dict[int, float]) -> Sum:
    """Give some terms a width: a factor times the spread of their columns."""
    terms = list(kernel.terms)
    for i, factor in factors.items():
        spread = float(terms[i].select(X).var(0, correction=0).sum().sqrt())
        terms[i] = terms[i].changed(width=factor * (spread if spread > 1e-100 else 1.0))
    return Sum(tuple(terms))


def leave_one_out(phi: Tensor, Y: Tensor, gammas: list[float], bias: bool) -> Tensor:
    """The mean square leave-one-out error, `(gammas, outputs)`, from one eigendecomposition.

    Leaving row k out of a ridge fit changes its residual to `e_k / (1 - h_kk)`, where `h` is the
    hat matrix.
    """
    if bias:
        phi, Y = phi - phi.mean(0), Y - Y.mean(0)
    values, vectors = torch.linalg.eigh(gram(phi))
    rotated = product(phi, vectors)
    shrink = 1 / (values.clamp_min(1e-15 * values[-1])[:, None] + 1 / phi.new_tensor(gammas))
    leverage = rotated.square() @ shrink + bias / len(Y)
    fitted = rotated @ (shrink[:, :, None] * (rotated.T @ Y)[:, None]).flatten(1)
    error = Y[:, None] - fitted.unflatten(1, (len(gammas), -1))
    return (error / (1 - leverage).clamp_min(1e-12)[:, :, None]).square().mean(0)


class Choice(NamedTuple):
    """Settings, and the mean logarithm of their relative leave-one-out errors."""

    error: float
    kernel: Sum
    gamma: float


def tune_default(X: Tensor, Y: Tensor, gamma: float | None, bias: bool, max_rank: int) -> Choice:
    """The better of `Linear() + Gaussian()` and a `mixture`, which finds additive structure."""
    plain = tune((Linear() + Gaussian()).resolve(X.shape[1]), X, Y, gamma, bias, max_rank)
    mixed = tune(mixture(X, Y, plain.kernel.terms[1].width, bias), X, Y, gamma, bias, max_rank)
    return min(plain, mixed, key=lambda choice: choice.error)


def tune(
    kernel: Sum, X: Tensor, Y: Tensor, gamma: float | None, bias: bool, max_rank: int
) -> Choice:
    """Fill in the missing widths and gamma.

    All free widths first move together, in steps of two, and then one at a time.
    """
    gammas = GAMMAS if gamma is None else [gamma]
    free = unset_widths(kernel)
    spread = Y.var(0, correction=0).clamp_min(1e-100)
    tried: dict[tuple[int, ...], Choice] = {}

    def score(exponents: tuple[int, ...]) -> float:
        if exponents not in tried:
            trial = with_widths(
                kernel, X, {i: 2.0**e for i, e in zip(free, exponents, strict=True)}
            )
            bases, _ = choose_bases(trial, X, 1e-3 / max(gammas), max_rank)
            errors = leave_one_out(features(bases, X), Y, gammas, bias) / spread
            best = (errors + 1e-14).log().mean(1).nan_to_num(torch.inf).min(0)
            tried[exponents] = Choice(float(best.values), trial, gammas[int(best.indices)])
        return tried[exponents].error

    current = min(((e,) * len(free) for e in (1, -1)), key=score)
    moves = [[1] * len(free)]
    if 1 < len(free) <= 12:
        moves += [[int(i == j) for i in range(len(free))] for j in range(len(free))]
    for move in moves:
        for sign in (1, -1):
            while True:
                step = tuple(e + sign * m for e, m in zip(current, move, strict=True))
                if any(not -5 <= e <= 4 for e in step) or score(step) > score(current) - 1e-3:
                    break
                current = step
    return tried[current]
