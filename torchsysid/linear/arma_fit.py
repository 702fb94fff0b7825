"""Fitting an `Arma` to given errors, by maximum likelihood."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from torchsysid.linear.arma import Arma

LARGEST = 5.0  # reflection value; its pole has a time constant of 11,000 samples
# First-order guesses: white, coloured and drifting errors, under little or much white noise.
POLES, ZEROS = (0.0, 0.8, 0.97, 0.998), (0.0, 0.6, 0.93)
# A filter may suit the training errors by amplifying frequencies at which they happen to be tiny.
# On other data it would amplify the model's errors there, so its gain is limited.
AMPLIFICATION = 3.0
FREQUENCIES = 1024
EVALUATIONS = 25
TOLERANCE = 1e-4  # of the sum of squares


def first_guess(runs: Sequence[np.ndarray]) -> np.ndarray:
    """The `(outputs, 2, 1)` reflections of the best of a few first-order models.

    Args:
        runs: The `(T, outputs)` errors of each stretch of data, with NaN where there is none.
    """
    guesses = np.arctanh(np.array([*product(POLES, ZEROS)]))[:, :, None]
    n_y = runs[0].shape[1]
    costs = [np.square(_whitened(np.tile(guess, (n_y, 1, 1)), runs)).sum(0) for guess in guesses]
    return guesses[np.argmin(costs, 0)]


def fit_arma(runs: Sequence[np.ndarray], order: int) -> np.ndarray:
    """The reflections of the most likely model of an order. It is reached one order at a time."""
    reflections = first_guess(runs)
    for n in range(1, order + 1):
        reflections = _optimised(_extended(reflections, n), runs)
    return reflections


def choose_arma(runs: Sequence[np.ndarray], most: int, least: int = 0) -> np.ndarray:
    """The same, with each output's order chosen by the Bayesian information criterion.

    Lower orders are filled up with zeros, to the highest or the `least`. Those change nothing.
    """
    counts = np.maximum(sum((~np.isnan(run)).sum(0) for run in runs), 1)

    def criterion(reflections: np.ndarray, order: int) -> np.ndarray:
        squares = np.square(_whitened(reflections, runs)).sum(0) + 1e-300
        return counts * np.log(squares) + 2 * order * np.log(counts)

    best, trial = np.zeros((len(counts), 2, 1)), first_guess(runs)
    lowest, highest = criterion(best, 0), 0
    for order in range(1, most + 1):
        if order > highest + 2:  # a resonance takes two orders to show
            break
        trial = _optimised(_extended(trial, order), runs)
        value = np.where(_amplification(trial) < AMPLIFICATION, criterion(trial, order), np.inf)
        if (value < lowest).any():
            best = np.where((value < lowest)[:, None, None], trial, _extended(best, order))
            lowest, highest = np.minimum(value, lowest), order
    return best[:, :, : max(highest, least)]


def _amplification(reflections: np.ndarray) -> np.ndarray:
    """For each output, the whitening filter's largest gain over the frequencies."""
    sides = Arma.from_reflections(reflections)
    ar, ma = (np.fft.rfft(np.c_[np.ones(len(side)), -side], FREQUENCIES) for side in sides)
    return np.abs(ar / ma).max(1)


def _extended(reflections: np.ndarray, order: int) -> np.ndarray:
    return np.pad(reflections, ((0, 0), (0, 0), (0, order - reflections.shape[2])))


def _whitened(reflections: np.ndarray, runs: Sequence[np.ndarray]) -> np.ndarray:
    arma = Arma.from_reflections(reflections)
    return np.nan_to_num(np.concatenate([arma.whitened(run) for run in runs]))


def _optimised(reflections: np.ndarray, runs: Sequence[np.ndarray]) -> np.ndarray:
    from scipy.optimize import least_squares

    found = reflections.copy()
    for output, start in enumerate(reflections):
        own = [run[:, output, None] for run in runs]
        size = np.sqrt(np.square(_whitened(start[None], own)).mean())
        if not 0 < size < np.inf:
            continue

        def residuals(values: np.ndarray, own: list = own, size: float = size) -> np.ndarray:
            return _whitened(values.reshape(1, 2, -1).clip(-LARGEST, LARGEST), own)[:, 0] / size

        fit = least_squares(residuals, start.ravel(), ftol=TOLERANCE, max_nfev=EVALUATIONS)
        found[output] = fit.x.reshape(2, -1).clip(-LARGEST, LARGEST)
    return found
