"""The frequency response from local models, in bands that are as wide as the data allows.

Narrow bands resolve sharp modes, and wide ones average more noise away. Neighbouring bands are
joined in pairs while one model fits both about as well as two do. The estimate comes from the last
width but one, where the bias is small beside the standard error.

A local model is poorest at the edges of its band. So the lines are divided in two ways, the two
estimates are averaged, and their disagreement adds to the variance.
"""

from typing import NamedTuple

import numpy as np

from torchsysid.linear.frf.band import TERMS, BandFit, Bands, fit_bands, parameter_count

SPARE_LINES = 10  # at least so many more than parameters, from which a band's noise is estimated
MOST_DOUBLINGS = 7  # of a band's width; a wider band would cost time and gain little
STAGGER = 2**0.5  # between the two divisions' widths, so that their edges seldom meet
CHANCE = 3.0  # standard deviations of the likelihood that joining two bands may lose
HOPELESS = 3.0  # times that much more, from which no wider band is tried


class LocalEstimate(NamedTuple):
    """What the local models give at each line.

    Attributes:
        response: `(lines, outputs, inputs)`, and `variance` is that of its error.
        noise: The variance of what they leave of each output's spectrum, `(lines, outputs)`.
    """

    response: np.ndarray
    variance: np.ndarray
    noise: np.ndarray


def narrowest_band(columns: int) -> int:
    """The lines that a local model of so many inputs and impulses needs."""
    parameters = parameter_count(columns)
    return parameters + max(SPARE_LINES, parameters // 2)


def local_estimate(lines: np.ndarray, U: np.ndarray, Y: np.ndarray, n_u: int) -> LocalEstimate:
    """From the spectra at ascending frequencies, of which there are at least `narrowest_band`.

    Args:
        lines: The frequencies, in any unit.
        U: `(lines, columns)`: the `n_u` inputs, then an impulse at the start of each transient.
        Y: `(lines, outputs)`.
        n_u: The number of inputs.
    """
    narrowest = narrowest_band(U.shape[1])
    first = _from_bands_of(narrowest, lines, U, Y, n_u)
    second = _from_bands_of(min(round(STAGGER * narrowest), len(lines)), lines, U, Y, n_u)
    disagreement = np.square(np.abs(first.response - second.response) / 2)
    return LocalEstimate(
        response=(first.response + second.response) / 2,
        variance=(first.variance + second.variance) / 2 + disagreement,
        noise=(first.noise + second.noise) / 2,
    )


def _from_bands_of(
    narrowest: int, lines: np.ndarray, U: np.ndarray, Y: np.ndarray, n_u: int
) -> LocalEstimate:
    """The estimate from one division of the lines, into bands of `narrowest` times a power of 2."""
    doublings = min(int(np.log2(len(lines) / narrowest)), MOST_DOUBLINGS)
    widest = narrowest << doublings
    shape = len(lines), Y.shape[1], n_u
    estimate = LocalEstimate(np.empty(shape, complex), np.empty(shape), np.empty(shape[:2]))
    for start in reversed(range(0, len(lines), widest)):
        start = min(start, len(lines) - widest)  # the last part overlaps the one before it
        rows = slice(start, start + widest)
        with np.errstate(all="ignore"):  # a fit that fails has no finite cost, and is not chosen
            part = _widened(lines[rows], U[rows], Y[rows], n_u, doublings)
        for whole, values in zip(estimate, part, strict=True):
            whole[rows] = values
    return estimate


def _widened(
    lines: np.ndarray, U: np.ndarray, Y: np.ndarray, n_u: int, doublings: int
) -> LocalEstimate:
    """Start from `2 ** doublings` bands, and join them for each output as far as they go."""
    parameters = parameter_count(U.shape[1])
    hopeful = np.ones((1 << doublings, Y.shape[1]), bool)
    narrow = fit_bands(_cut(lines, U, Y, n_u, len(hopeful)), hopeful)
    least_cost = narrow.cost  # of any way to divide each band, with a charge for each division
    chosen = narrow_estimate = _by_line(narrow)
    while len(hopeful) > 1 and (hopeful[::2] & hopeful[1::2]).any():
        hopeful = hopeful[::2] & hopeful[1::2]
        width = len(lines) // len(hopeful)
        wide = fit_bands(_cut(lines, U, Y, n_u, len(hopeful)), hopeful)
        charge = CHANCE * np.sqrt(parameters * width / (width - 2 * parameters))
        divided = least_cost[::2] + least_cost[1::2] + charge
        confirmed = (hopeful & (wide.cost < divided)).repeat(width, 0)
        for kept, values in zip(chosen, narrow_estimate, strict=True):
            kept[confirmed] = values[confirmed]
        hopeful &= wide.cost < divided + HOPELESS * charge
        least_cost, narrow_estimate = np.minimum(wide.cost, divided), _by_line(wide)
    return chosen


def _cut(lines: np.ndarray, U: np.ndarray, Y: np.ndarray, n_u: int, count: int) -> Bands:
    lines = lines.reshape(count, -1)
    x = 2 * (lines - lines[:, :1]) / np.ptp(lines, axis=1, keepdims=True) - 1
    powers = x[..., None] ** np.arange(TERMS)
    return Bands(powers, U.reshape(*lines.shape, -1), Y.reshape(*lines.shape, -1), n_u)


def _by_line(fit: BandFit) -> LocalEstimate:
    """From `(bands, outputs, lines, ...)` to `(all lines, outputs, ...)`."""
    swapped = (values.swapaxes(1, 2) for values in (fit.response, fit.variance, fit.noise))
    return LocalEstimate(*(values.reshape(-1, *values.shape[2:]) for values in swapped))
