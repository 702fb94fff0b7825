"""Giving a plant a disturbance model: one to train with it, or one for what its training left."""

from collections.abc import Sequence

import numpy as np
import torch

from torchsysid.data.pieces import cut
from torchsysid.data.record import IOData
from torchsysid.dynamics.plant import Plant
from torchsysid.dynamics.prediction import Predictor
from torchsysid.dynamics.transition import NO_GAIN
from torchsysid.errors import DataError
from torchsysid.estimation.criterion import FreeRunCriterion
from torchsysid.linear.arma import Arma
from torchsysid.linear.arma_fit import choose_arma, first_guess, fit_arma
from torchsysid.linear.kalman import steady_gain
from torchsysid.metrics import rms
from torchsysid.support import ranks
from torchsysid.support.checks import as_array

SAMPLES, PIECE = 8192, 4096  # that an ARMA model is fitted to; far more than its few values need
HIDDEN_LEVEL = 0.1  # the whitening filter's static gain, under which training loses the level
CENTRED_SAMPLES = 65_536  # over which the mean of a drift is taken
# A run starts from the measurements, and so hides a part of the offset. Each pass takes the rest.
CENTRINGS, CENTRED = 5, 1e-3  # the most passes, and the standard deviations that end them
FARTHEST = 100  # standard deviations, at which a diverged run's errors are clipped
SHORTEST = 10  # errors of a piece, below which it shows nothing of their colour
# An unstable plant's first gain is Kalman's for this much process noise, relative to the sensor's.
PROCESS_NOISE = 1.0
# A pole counts as unstable if it would multiply a deviation by e to this power over the record.
GROWTH = 5.0


def train_with_disturbances(plant: Plant, order: int) -> None:
    """From now on, train the plant with a disturbance model of this order; with none if it is 0."""
    disturbance = plant.disturbance
    if disturbance.with_plant and order == disturbance.order:
        return
    disturbance.with_plant = order > 0
    disturbance.unstable = disturbance.unstable and order > 0
    disturbance.set(reflections=np.zeros((plant.n_y, 2, order)), noise=np.zeros(0))
    disturbance.set(gain=disturbance.training_gain)


def start_disturbances(plant: Plant, records: Sequence[IOData]) -> None:
    """Fit a new disturbance model to the errors of the plant as it is."""
    disturbance = plant.disturbance
    if not disturbance.with_plant or disturbance.reflections.any():
        return
    runs, order = _run_errors(plant, records), disturbance.order
    disturbance.set(reflections=first_guess(runs) if order == 1 else fit_arma(runs, order))


def allow_instability(plant: Plant) -> None:
    """Feed the measurements back in training, so that only the predictor has to be stable."""
    live, A, C = _typical_slopes(plant)
    spread = as_array(plant.state_scaling().scale)[:live]
    gain = steady_gain(A, C, PROCESS_NOISE * spread, plant.output_spread)
    if gain is not None:
        plant.disturbance.unstable = True
        plant.disturbance.set(gain=np.c_[gain, np.full(len(gain), np.inf)])


def is_unstable(plant: Plant, records: Sequence[IOData]) -> bool:
    """Whether it has a pole too far outside the circle for an integrator, at its typical state."""
    _, A, _ = _typical_slopes(plant)
    radius = np.abs(np.linalg.eigvals(np.nan_to_num(A))).max(initial=0)
    return bool(radius > 1 + GROWTH / min(max(ranks.each(max(map(len, records)))), PIECE))


def _typical_slopes(plant: Plant) -> tuple[int, np.ndarray, np.ndarray]:
    """The number of live states, and the matrices A and C among them."""
    transition = plant.transition()
    _, slopes = transition.linearize(plant.state_scaling().shift, plant.mean[plant.n_y :])
    live, matrix = transition.live, as_array(slopes)
    return live, matrix[:live, :live], matrix[transition.order :, :live]


@torch.no_grad()
def center_outputs(plant: Plant, records: Sequence[IOData]) -> None:
    """Make the free run's mean error zero, on outputs whose whitened errors hardly show it."""
    ar, ma = plant.disturbance.arma()
    drifts = 1 - ar.sum(1) < HIDDEN_LEVEL * (1 - ma.sum(1))
    if plant.disturbance.unstable or not drifts.any():
        return
    pieces = cut(records, plant.lead_in, PIECE, CENTRED_SAMPLES)
    for _ in range(CENTRINGS):
        criterion = FreeRunCriterion(plant, pieces)
        runs = _of_all_ranks([run / criterion.scale for run in criterion.errors()])
        errors = np.concatenate(runs)
        mean = np.where(drifts, np.nansum(errors, 0) / (~np.isnan(errors)).sum(0).clip(1), 0.0)
        if any(ranks.each(criterion.overflowed)) or np.abs(mean).max() < CENTRED:
            return
        plant.shift_outputs(mean * criterion.scale)


@torch.no_grad()
def fit_predictor(
    plant: Plant,
    records: Sequence[IOData],
    most_order: int = 0,
    held_out: Sequence[tuple[Plant, Sequence[IOData]]] = (),
) -> None:
    """After free-run training, choose the gain and the ARMA model that predict best.

    Args:
        plant: It stays as it is, but for `center_outputs`.
        records: Its training data, without spikes.
        most_order: Of the ARMA model. With 0, the one that it was trained with is kept, if any.
        held_out: Models like it, each with data that it has not seen. Their errors count too: a
            model fits its own data so well that measurements would seem to add nothing.
    """
    disturbance, cases = plant.disturbance, [(plant, records), *held_out]
    if disturbance.with_plant:
        center_outputs(plant, records)
        runs = _run_errors(plant, records)
        if most_order:
            disturbance.set(reflections=choose_arma(runs, most_order, least=1))
        disturbance.set(noise=_noise(as_array(disturbance.reflections), runs) * plant.output_spread)
        return
    disturbance.set(reflections=np.zeros((plant.n_y, 2, 0)), gain=NO_GAIN)
    best, least = {}, np.inf
    for gain in plant.possible_gains() or [NO_GAIN]:
        runs = _of_all_ranks([run for case in cases for run in _one_step_errors(*case, gain)])
        if not runs:
            continue
        reflections = choose_arma(runs, most_order)
        noise, count = _noise(reflections, runs), sum(map(len, runs))
        criterion = 2 * count * np.log(noise).sum() + np.count_nonzero(reflections) * np.log(count)
        if criterion < least:  # the Bayesian information criterion
            least = criterion
            best = {"gain": gain, "reflections": reflections, "noise": noise * plant.output_spread}
    disturbance.set(**{"gain": NO_GAIN} | best)


def _noise(reflections: np.ndarray, runs: Sequence[np.ndarray]) -> np.ndarray:
    """The innovations' size, without each run's first, which nothing foretells."""
    arma = Arma.from_reflections(reflections)
    return rms(np.concatenate([arma.innovations(run)[1:] for run in runs]), empty=1) + 1e-300


def _run_errors(plant: Plant, records: Sequence[IOData]) -> list[np.ndarray]:
    """The standardised errors of its runs as they are in training, before any whitening."""
    criterion = FreeRunCriterion(plant, cut(records, plant.lead_in, PIECE, SAMPLES))
    return _of_all_ranks([errors / criterion.scale for errors in criterion.errors()])


def refit_predictor(plant: Plant, records: Sequence[IOData]) -> None:
    """After further training, bring up to date whatever disturbance model the plant has."""
    disturbance = plant.disturbance
    if disturbance.with_plant:
        fit_predictor(plant, records)
    elif len(disturbance.noise):
        fit_predictor(plant, records, disturbance.order)


def _one_step_errors(plant: Plant, records: Sequence[IOData], gain: np.ndarray) -> list[np.ndarray]:
    """Under a gain, standardised, for each piece that a predictor can be started on."""
    plant.disturbance.set(gain=gain)
    runs = []
    for piece in cut(records, plant.warmup, PIECE, SAMPLES):
        try:
            errors = Predictor(plant, piece.u.to(plant.mean), piece.y.to(plant.mean)).errors
        except DataError:
            continue
        if len(errors) >= SHORTEST:
            runs.append(errors / plant.output_spread)
    return runs


def _of_all_ranks(runs: list[np.ndarray]) -> list[np.ndarray]:
    return [run.clip(-FARTHEST, FARTHEST) for share in ranks.each(runs) for run in share]
