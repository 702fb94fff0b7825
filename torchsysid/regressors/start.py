"""An RBFN's first centres, widths and weights, by SVR and least squares."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchsysid.data.scaling import robust_std
from torchsysid.errors import SettingError, TooLargeError
from torchsysid.kernels import Gaussian, gaussian_atoms
from torchsysid.solvers.lsr import greedy_columns, ridge, weighted_ridge
from torchsysid.solvers.svr import Dual, solve_svr
from torchsysid.training.loss import logistic_weight

SVR_ROWS = 600  # the most rows that the start's SVR sees, and so the most centres
PENALTY = 1e-6  # plain least squares on overlapping Gaussians gives huge weights
INLIERS = 0.8  # the quantile of the errors that their robust standard deviation is read from
RIDGE_CUTOFF = 3  # robust standard deviations, at which a row has half its weight in a start
CLIP = 4  # robust standard deviations, which Gaussian noise all but never reaches


class Atoms(NamedTuple):
    """Gaussians of one width."""

    centers: Tensor
    width: float

    def __call__(self, z: Tensor) -> Tensor:
        return gaussian_atoms(z, self.centers, self.width)


def support_vectors(
    X: Tensor, y: Tensor, C: float, epsilon: float, width: float, tol: float
) -> tuple[Atoms, Tensor, Dual]:
    """The SVR's expansion (RBFN paper, eq. 8) and its weights, with repeated rows merged."""
    dual = solve_svr(Gaussian(width).resolve(X.shape[1]), X, y, C, epsilon, tol)
    points, beta = X[dual.beta != 0], dual.beta[dual.beta != 0]
    if not len(points):
        raise SettingError(
            f"epsilon (ε) = {epsilon:g} leaves no support vectors, and so no centres: the output "
            f"spans only {float(y.max() - y.min()):.3g}. Lower epsilon."
        )
    _, label = ((points - points[0]) / width * 1e6).round().unique(dim=0, return_inverse=True)
    centers = points.new_empty(int(label.max()) + 1, X.shape[1]).index_copy_(0, label, points)
    return Atoms(centers, width), beta.new_zeros(len(centers)).index_add_(0, label, beta), dual


def robust_ridge(A: Tensor, Y: Tensor, penalty: float, rounds: int = 6) -> tuple[Tensor, Tensor]:
    """`ridge` on the logistic loss, by reweighting each row for its worst output."""
    # `median` also finds indices, which torch refuses on CUDA in its deterministic mode.
    error = Y - Y.quantile(0.5, dim=0, interpolation="lower")
    for _ in range(rounds):
        cutoff = (RIDGE_CUTOFF * robust_std(error, INLIERS)).clamp_min(1e-9)
        worst = (error / cutoff).abs().amax(1, keepdim=True)
        W, b = weighted_ridge(A, Y, logistic_weight(worst, beta=1.0), penalty)
        error = Y - A @ W - b
    return W, b


def clip_outliers(errors: Tensor) -> Tensor:
    """Clip outliers, so that they do not steer a start."""
    limit = CLIP * robust_std(errors, INLIERS)
    return torch.where(limit > 0, errors.clamp(-limit, limit), errors)


def require_centers(count: int, rows: int) -> None:
    """Refuse a number of centres that the data would allow, but that no start can supply."""
    if min(count, rows) > SVR_ROWS:
        raise TooLargeError(
            f"A fit places at most {SVR_ROWS} centres, got n_centers={count:,}. Lower n_centers; "
            "for more, use LSSVM with max_rank=."
        )


def choose_atoms(
    Z: Tensor,
    target: Tensor,
    count: int | None,
    given: Tensor,
    C: float | None = None,
    epsilon: float | None = None,
    width: float | None = None,
    factors: tuple[float, ...] = (0.5, 1.0, 2.0),
    lead: Tensor | None = None,
) -> Atoms:
    """The `count` support vectors that best explain all columns of `target`.

    The SVR is fitted to the most varied column, on a bounded number of rows.

    Args:
        Z: The points.
        target: What the atoms should explain.
        count: The most atoms; `None` keeps every support vector.
        given: Columns that the model has besides the atoms.
        C: For the SVR, as are `epsilon` and `width`. Those left out come from the data.
        factors: The widths to try, as multiples of the points' spread.
        lead: What to fit the SVR to instead of that column.
    """
    require_centers(count or 0, len(Z))
    stride = -(-len(Z) // SVR_ROWS)
    y = (target[:, target.var(0, correction=0).argmax()] if lead is None else lead)[::stride]
    spread = float(y.std(correction=0))
    radius = float(Z.var(0, correction=0).sum().sqrt()) or 1.0
    if spread < 1e-12 and epsilon is None:
        return Atoms(Z[:1], width or radius)
    best: list[tuple[float, Atoms]] = []
    for trial in [width] if width else [factor * radius for factor in factors]:
        tube = 0.05 * spread if epsilon is None else epsilon
        tol = spread * (1e-2 if epsilon is None else 1e-6) or 1e-6
        atoms, _, _ = support_vectors(Z[::stride], y, C or spread, tube, trial, tol)
        chosen, error = greedy_columns(atoms(Z), target, count or len(Z), given, PENALTY)
        best.append((error, Atoms(atoms.centers[chosen], trial)))
    return min(best, key=lambda pair: pair[0])[1]


def active_directions(V: Tensor, target: Tensor, size: int) -> Tensor:
    """The `size` orthonormal directions along which a smooth fit to `target` curves most."""
    atoms = Atoms(V[:: -(-len(V) // 200)], float(V.var(0, correction=0).sum().sqrt()) or 1.0)
    values = atoms(V)
    weights = ridge(torch.cat([values, V], 1), target, PENALTY)[0][: len(atoms.centers)]
    scatter = 1e-12 * V.T @ V
    for w in weights.T:
        slopes = (values * w) @ atoms.centers - (values @ w)[:, None] * V
        slopes = slopes - slopes.mean(0)
        scatter += slopes.T @ slopes
    return torch.linalg.eigh(scatter).eigenvectors.flip(1)[:, :size]
