"""The size of a model's free-run errors, learnt from its training data.

The error at sample k is taken to have the variance `noise² + J[k] Σ J[k]ᵀ`, with `J` the run's
sensitivity to the parameters and `Σ` their covariance. How many standard deviations a band needs
is read from the errors that each block of the data would have had, to first order, had the
model been fitted without it.

A plant that was trained with a disturbance model has its `Σ` from the whitened errors. Its `noise`
is the whole disturbance, and the quantiles follow from how slow that is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from torchsysid.data.record import IOData
from torchsysid.data.scaling import robust_std
from torchsysid.dynamics.transition import Transition
from torchsysid.errors import DivergenceError
from torchsysid.estimation.anchor import Anchor, independent_columns, inverse_root
from torchsysid.estimation.sensitivities import (
    Stretch,
    white_size,
    whitened_jacobian,
    without_nuisance,
)
from torchsysid.metrics import rms
from torchsysid.models.base import DynamicModel
from torchsysid.support.checks import as_array
from torchsysid.training.descent import redundancy
from torchsysid.validation.drift import disturbance_quantiles
from torchsysid.validation.runs import default_warmup, excerpt, run_errors, stretch_of
from torchsysid.validation.sensitivity import StandIn, sensitivities, stand_in_for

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

    @property
    def fresh_error(self) -> np.ndarray:
        """The root mean square that the error is expected to have on fresh data, per output."""
        return self.noise * rms(self.quantiles[:-1])


class Calibrated(NamedTuple):
    """With the `stand_in` whose parameters the other two describe, if the model has one."""

    calibration: Calibration
    stand_in: Transition | None
    anchor: Anchor | None


class _Linearised(NamedTuple):
    """The errors that the plant was trained on, and their derivatives; both over `size`."""

    errors: np.ndarray
    J: np.ndarray
    size: np.ndarray
    start_variance: np.ndarray  # of each error, from the noise in the run's first state


def calibrate(
    model: DynamicModel, records: Sequence[IOData], baseline: DynamicModel | None
) -> Calibrated:
    """Measure the errors on the training `records`, and the parameters' uncertainty."""
    warmup = default_warmup(model, records)
    pieces = excerpt(records, SAMPLES, warmup)
    stand_in = stand_in_for(model, pieces)
    if stand_in is not None:
        affordable = WORK / (model.n_y * stand_in.directions.size)
        pieces = excerpt(records, int(np.clip(affordable, 2048, SAMPLES)), warmup)
    errors, spread = run_errors(model, pieces, warmup), model.output_spread
    if np.isinf(errors).any():
        raise DivergenceError("The model diverges on its own training data.")
    linear = np.inf if baseline is None else run_errors(baseline, pieces, warmup)
    noise, curvature = error_scale(errors, spread), np.fmin(rms(errors - linear), spread)
    jitter, errors = _jitter(model, errors), errors / noise
    share = min(len(errors) / (sum(map(len, records)) - warmup * len(records)), 1)

    anchor, variance = None, np.zeros_like(errors)
    if stand_in is not None:
        stretches = [stretch_of(model, piece, warmup) for piece in pieces]
        if model.disturbance.with_plant:
            local = _whitened(model, stand_in, stretches)
        else:
            local = _free_run(model, stand_in, stretches, errors, noise, jitter)
        if np.abs(local.J * (local.size / spread)[:, None]).max() < CHAOTIC:
            directions, precision = stand_in.directions, stand_in.precision
            root, errors, variance = _leave_blocks_out(local.J, local.errors, precision, share)
            counts = np.array([[_repeats(local.errors)], [len(errors) / share]])
            anchor = Anchor(*independent_columns(directions, root, precision), local.size, *counts)
            variance += local.start_variance

    if model.disturbance.with_plant:
        quantiles = disturbance_quantiles(model.disturbance.arma(), len(errors), LEVELS)
    else:
        quantiles = _observed_quantiles(model, errors, variance, noise)
    root = np.zeros((0, 0)) if anchor is None else sketch(anchor.root)
    calibration = Calibration(noise, jitter, root, quantiles, curvature)
    return Calibrated(calibration, stand_in.transition if stand_in and anchor else None, anchor)


def _free_run(
    model: DynamicModel,
    stand_in: StandIn,
    stretches: Sequence[Stretch],
    errors: np.ndarray,
    noise: np.ndarray,
    jitter: np.ndarray,
) -> _Linearised:
    chunks, from_start = [], []
    for state, u, _ in stretches:
        for J, initial in sensitivities(stand_in.transition, model.output_spread, state, u):
            chunks.append(np.tensordot(J, stand_in.directions, 1) / noise[:, None])
            from_start.append(np.square(initial * jitter).sum(2) / noise**2)
    return _Linearised(errors, np.concatenate(chunks), noise, np.concatenate(from_start))


def _whitened(model: DynamicModel, stand_in: StandIn, stretches: Sequence[Stretch]) -> _Linearised:
    """As in training, each run's first state is fitted too, and so takes its share of the rows."""
    transition, directions, _ = stand_in
    spread, state_scale = model.output_spread, as_array(model.state_scaling().scale)
    parts = []
    for stretch in stretches:
        chunks = whitened_jacobian(transition, model.disturbance, stretch, state_scale, spread)
        in_parameters, in_state, error = np.split(
            np.concatenate([*chunks]), [len(directions), -1], 2
        )
        rows = np.concatenate([np.tensordot(in_parameters, directions, 1), error], 2)
        pull = np.square(error).mean()  # towards the state as it was first estimated
        parts.append(without_nuisance(rows, in_state, pull))
    rows = np.concatenate(parts) * spread[:, None]
    missing = np.isnan(np.concatenate([stretch.y for stretch in stretches]))
    errors = np.where(missing, np.nan, rows[..., -1])
    size = error_scale(errors, spread)
    return _Linearised(errors / size, rows[..., :-1] / size[:, None], size, np.zeros_like(errors))


def _observed_quantiles(
    model: DynamicModel, errors: np.ndarray, variance: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    sizes = np.abs(errors) / np.sqrt(1 + variance)
    sizes[:, np.isnan(sizes).all(0)] = np.inf  # an output that the excerpt does not show
    # Real held-out errors overrule the linearised ones if they are larger.
    held_out = np.array(model.fit_info.held_out_rmse or 0.0, float)
    stretch = np.fmax(np.nan_to_num(held_out / (noise * rms(errors) + 1e-300), posinf=1), 1)
    with np.errstate(invalid="ignore"):
        return stretch * np.nanquantile(sizes, LEVELS, axis=0)


def _repeats(errors: np.ndarray) -> float:
    return redundancy(torch.from_numpy(errors.clip(-5, 5)))


def error_scale(errors: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """The root mean square, with outliers counted as five standard deviations."""
    limit = 5 * as_array(robust_std(torch.from_numpy(errors), 0.9))
    return np.fmax(rms(errors.clip(-limit, limit)), 1e-9 * spread)


def _jitter(model: DynamicModel, errors: np.ndarray) -> np.ndarray:
    """A NARX model starts from measurements, so from the white part of the residual too."""
    if not model.outputs_in_state:
        return np.zeros(model.wiring().live)
    return np.nan_to_num(white_size(errors))[model.outputs_in_state]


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
    clipped, repeats = errors.clip(-5, 5), _repeats(errors)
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
    whole = inverse_root(total)
    pull -= weighted @ (whole @ (np.tensordot(pull, weighted, 2) @ whole)) / share
    unseen, variance = errors.copy(), np.zeros_like(errors)
    for block in np.array_split(np.arange(len(J)), BLOCKS):
        root = inverse_root(total - gram(weighted[block]))
        spread = np.tensordot(J[block], root, 1)
        unseen[block] += spread @ (np.tensordot(pull[block], weighted[block], 2) @ root)
        variance[block] = np.square(spread).sum(2)
    return whole, unseen, variance


def sketch(root: np.ndarray) -> np.ndarray:
    """Fewer columns with the same expected product, which bounds file sizes and run times."""
    if root.shape[1] <= SKETCH:
        return root
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(root.shape[1], SKETCH)))[0]
    return root @ axes * (root.shape[1] / SKETCH) ** 0.5
