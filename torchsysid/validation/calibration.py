"""The size of a model's free-run errors, learnt from its training data.

The error at sample k is taken to have the variance `noise² + J[k] Σ J[k]ᵀ`, with `J` the run's
sensitivity to the parameters and `Σ` their covariance. How many standard deviations a band needs
is read from the errors that each block of the data would have had, to first order, had the
model been fitted without it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from torchsysid.data.record import IOData
from torchsysid.data.scaling import robust_std
from torchsysid.dynamics.transition import Transition
from torchsysid.errors import DivergenceError
from torchsysid.metrics import rms
from torchsysid.models.base import DynamicModel
from torchsysid.support.checks import as_array
from torchsysid.training.descent import redundancy
from torchsysid.validation.runs import default_warmup, excerpt, first_state, run_errors
from torchsysid.validation.sensitivity import sensitivities, stand_in_for

BLOCKS = 8
LEVELS = np.linspace(0, 1, 201)
SKETCH = 64  # random directions that stand for the covariance of more parameters than that
SAMPLES, WORK = 16_384, 1e9  # the most samples, and samples × outputs × parameters²
CHAOTIC = 1e8  # a sensitivity, in standard deviations, at which linearising says nothing


class Calibration(NamedTuple):
    """What the bands are made from.

    Attributes:
        noise: The free-run residual's scale, per output.
        jitter: The uncertainty of each live initial state.
        root: `Σ = root @ root.T`; empty if the run could not be linearised.
        quantiles: Of an error's size in standard deviations, `(LEVELS, n_y)`.
        curvature: How far the model's run lies from the linear model's, per output.
    """

    noise: np.ndarray
    jitter: np.ndarray
    root: np.ndarray
    quantiles: np.ndarray
    curvature: np.ndarray


def calibrate(
    model: DynamicModel, records: Sequence[IOData], baseline: DynamicModel | None
) -> tuple[Calibration, Transition | None]:
    """The calibration and, if the model has one, the stand-in whose parameters it describes."""
    warmup = default_warmup(model, records)
    pieces = excerpt(records, SAMPLES, warmup)
    stand_in = stand_in_for(model, pieces)
    if stand_in is not None:
        transition, directions, precision = stand_in
        affordable = WORK / (model.n_y * len(directions) * len(precision))
        pieces = excerpt(records, int(np.clip(affordable, 2048, SAMPLES)), warmup)
    errors, spread = run_errors(model, pieces, warmup), model.output_spread
    if np.isinf(errors).any():
        raise DivergenceError("The model diverges on its own training data.")
    linear = np.inf if baseline is None else run_errors(baseline, pieces, warmup)
    noise, curvature = _scale(errors, spread), np.fmin(rms(errors - linear), spread)
    jitter, errors = _jitter(model, errors), errors / noise
    root, variance = np.zeros((0, 0)), np.zeros_like(errors)

    if stand_in is not None:
        chunks, reused = [], []
        for piece in pieces:
            state = as_array(first_state(model, piece, warmup))
            for J, initial in sensitivities(transition, spread, state, as_array(piece.u[warmup:])):
                chunks.append(np.tensordot(J, directions, 1) / noise[:, None])
                reused.append(np.square(initial * jitter).sum(2) / noise**2)
        J = np.concatenate(chunks)
        if np.abs(J * (noise / spread)[:, None]).max() < CHAOTIC:
            share = len(errors) / (sum(map(len, records)) - warmup * len(records))
            root, errors, variance = _leave_blocks_out(J, errors, precision, min(share, 1))
            root, variance = directions @ _sketch(root), variance + np.concatenate(reused)
        else:
            stand_in = None

    sizes = np.abs(errors) / np.sqrt(1 + variance)
    sizes[:, np.isnan(sizes).all(0)] = np.inf  # an output that the excerpt does not show
    # Real held-out errors overrule the linearised ones if they are larger.
    held_out = np.array(model.fit_info.held_out_rmse or 0.0, float)
    stretch = np.fmax(np.nan_to_num(held_out / (noise * rms(errors) + 1e-300), posinf=1), 1)
    with np.errstate(invalid="ignore"):
        quantiles = stretch * np.nanquantile(sizes, LEVELS, axis=0)
    return Calibration(noise, jitter, root, quantiles, curvature), transition if stand_in else None


def _scale(errors: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """The root mean square, with outliers counted as five standard deviations."""
    limit = 5 * as_array(robust_std(torch.from_numpy(errors), 0.9))
    return np.fmax(rms(errors.clip(-limit, limit)), 1e-9 * spread)


def _jitter(model: DynamicModel, errors: np.ndarray) -> np.ndarray:
    """A NARX model starts from measurements, so from the white part of the residual too."""
    if not model.outputs_in_state:
        return np.zeros(model.wiring().live)
    white = np.nan_to_num(rms(np.diff(errors, axis=0))) / 2**0.5
    return white[model.outputs_in_state]


def _leave_blocks_out(
    J: np.ndarray, errors: np.ndarray, precision: np.ndarray, share: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One Gauss-Newton step away from each block of the data.

    Args:
        J: The sensitivities, `(samples, n_y, parameters)`, over the noise.
        errors: The residuals over the noise.
        precision: Of the prior.
        share: How much of the training data these samples are.

    Returns:
        The root of the parameters' covariance; and at each sample, the error and the variance
        of a model that has not seen its block.
    """
    clipped = errors.clip(-5, 5)
    repeats = redundancy(torch.from_numpy(clipped))
    weighted = J * (~np.isnan(errors) / repeats**0.5)[..., None]
    pull = np.nan_to_num(clipped) / repeats**0.5

    def gram(rows: np.ndarray) -> np.ndarray:
        rows = rows.reshape(-1, len(precision))
        return rows.T @ rows

    total = gram(weighted) / share + np.diag(precision)
    # A floor under the curvature keeps directions that rounding has erased from blowing up.
    total += np.diag(1e-11 * total.diagonal() + 1e-12)
    # Training may have stopped early, or minimised the one-step error. What a further step would
    # remove is a bias that all blocks share, not a pull of any one of them.
    whole = _inverse_root(total)
    pull -= weighted @ (whole @ (np.tensordot(pull, weighted, 2) @ whole)) / share
    unseen, variance = errors.copy(), np.zeros_like(errors)
    for block in np.array_split(np.arange(len(J)), BLOCKS):
        root = _inverse_root(total - gram(weighted[block]))
        spread = np.tensordot(J[block], root, 1)
        unseen[block] += spread @ (np.tensordot(pull[block], weighted[block], 2) @ root)
        variance[block] = np.square(spread).sum(2)
    return whole, unseen, variance


def _inverse_root(matrix: np.ndarray) -> np.ndarray:
    upper = torch.from_numpy(np.linalg.cholesky(matrix).T)
    return torch.linalg.solve_triangular(upper, torch.eye(len(upper)).to(upper), upper=True).numpy()


def _sketch(root: np.ndarray) -> np.ndarray:
    """Fewer columns with the same expected product, which bounds file sizes and run times."""
    if root.shape[1] <= SKETCH:
        return root
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(root.shape[1], SKETCH)))[0]
    return root @ axes * (root.shape[1] / SKETCH) ** 0.5
