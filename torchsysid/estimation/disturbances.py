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
    criterion = FreeRunCriterion(plant, cut(records, plant.lead_in, PIECE, SAMPLES))
    runs = _of_all_ranks([errors / criterion.scale for errors in criterion.errors()])
    order = disturbance.order
    disturbance.set(reflections=first_guess(runs) if order == 1 else fit_arma(runs, order))


def allow_instability(plant: Plant) -> None:
    """Feed the measurements back in training, so that only the predictor has to be stable."""
    live, A, C = _typical_slopes(plant)
    spread = as_array(plant.state_scaling().scale)[:live]
    gain = steady_gain(A, C, PROCESS_NOISE * spread, plant.output_spread)
    if gain is not None:
        plant.disturbance.unstable = True
        plant.disturbance.set(gain=np.c_[gain, np.full(len(gain), np.inf)])
        plant.disturbance.set(reflections=0 * as_array(plant.disturbance.reflections))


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
def fit_predictor(plant: Plant, records: Sequence[IOData], most_order: int = 0) -> None:
    """After free-run training, choose the gain and the ARMA model that predict `records` best.

    Args:
        plant: It stays as it is.
        records: Its training data, without spikes.
        most_order: Of the ARMA model. With 0, the one that it was trained with is kept, if any.
    """
    disturbance, pieces = plant.disturbance, cut(records, plant.warmup, PIECE, SAMPLES)
    if not disturbance.with_plant:
        disturbance.set(reflections=np.zeros((plant.n_y, 2, 0)), gain=NO_GAIN)
    gains = [] if disturbance.with_plant else plant.possible_gains()
    best, least = {}, np.inf
    for gain in gains or [as_array(disturbance.gain)]:
        disturbance.set(gain=gain)
        runs = _of_all_ranks(_one_step_errors(plant, pieces))
        if not runs:
            continue
        reflections = (
            choose_arma(runs, most_order) if most_order else as_array(disturbance.reflections)
        )
        arma = Arma.from_reflections(reflections)
        noise = rms(np.concatenate([arma.innovations(run) for run in runs]), empty=1) + 1e-300
        if np.log(noise).sum() < least:
            least = np.log(noise).sum()
            best = {"gain": gain, "reflections": reflections, "noise": noise * plant.output_spread}
    disturbance.set(**best)


def refit_predictor(plant: Plant, records: Sequence[IOData]) -> None:
    """After further training, bring up to date whatever disturbance model the plant has."""
    disturbance = plant.disturbance
    if disturbance.with_plant:
        fit_predictor(plant, records)
    elif len(disturbance.noise):
        fit_predictor(plant, records, disturbance.order)


def _one_step_errors(plant: Plant, pieces: Sequence[IOData]) -> list[np.ndarray]:
    """Standardised, for each piece that a predictor can be started on."""
    runs = []
    for piece in pieces:
        try:
            errors = Predictor(plant, piece.u.to(plant.mean), piece.y.to(plant.mean)).errors
        except DataError:
            continue
        if len(errors) >= SHORTEST:
            runs.append(errors / plant.output_spread)
    return runs


def _of_all_ranks(runs: list[np.ndarray]) -> list[np.ndarray]:
    return [run.clip(-FARTHEST, FARTHEST) for share in ranks.each(runs) for run in share]
