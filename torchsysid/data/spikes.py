"""Samples of an output that have the shape of a sensor spike.

Under a linear ARX model with output polynomial `π(q)`, a spike of size ω leaves the pattern `ω π`
in the residuals. Samples that match the pattern are interpolated and the model is refitted, in
turns. Whether such a suspect really is a spike is decided in `screening`.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from torchsysid.data.gaps import bridged, usual_spacing

ORDER = 5  # lags of the output and of each input
THRESHOLD = 6.0  # robust standard deviations; Gaussian noise passes it twice in 10⁹ samples
SMALLEST = 0.05  # of the output's standard deviation; a smaller spike does no harm
ROUNDS = 12  # of interpolating and refitting
MOST = 0.3  # of the samples; more suspects than that are the signal's own nature
SAMPLES_PER_PARAMETER = 4  # fewer leave an ARX fit no residual to judge by
MAD_TO_STD = 1.4826  # for a Gaussian
QUIET = 0.1  # of the suspects' size: an output that otherwise varies less consists of its pulses
FEWEST_PULSES = 4  # from which that is assumed


class Suspects(NamedTuple):
    """Their ascending `rows`, and by how much each `exceeds` what its neighbours suggest."""

    rows: np.ndarray
    exceeds: np.ndarray


NONE = Suspects(np.zeros(0, int), np.zeros(0))


def find_suspects(y: np.ndarray, u: np.ndarray) -> Suspects:
    """Search one output, with NaN where it is missing, given `(samples, n_u)` inputs."""
    if usual_spacing(y) == 1:
        return _search(y, u)
    # A slow output is searched at its own rate, beside the inputs' means between its samples.
    measured = np.flatnonzero(~np.isnan(y))
    sums = np.diff(u.cumsum(0)[measured], axis=0, prepend=0)
    means = sums / np.diff(measured, prepend=-1)[:, None]
    rows, exceeds = _search(y[measured], np.hstack([means, u[measured]]))
    return Suspects(measured[rows], exceeds)


def _search(measured: np.ndarray, u: np.ndarray) -> Suspects:
    missing = np.isnan(measured)
    if (~missing).sum() - ORDER < SAMPLES_PER_PARAMETER * (ORDER + 1) * (1 + u.shape[1]):
        return NONE
    y = bridged(measured)
    centre, spread = y.mean(), y.std()
    if spread <= 1e-12 * abs(centre):
        return NONE
    y, measured = (y - centre) / spread, (measured - centre) / spread
    inputs = [(signal - signal.mean()) / (signal.std() or 1.0) for signal in u.T]
    drive = [signal[ORDER - lag : len(y) - lag] for signal in inputs for lag in range(ORDER + 1)]

    suspect = np.zeros(len(y), bool)
    for round_ in range(ROUNDS):
        pi, errors = _arx(y, drive)
        unknown = missing | suspect
        if unknown.any():
            _interpolate(y, errors, pi, np.flatnonzero(unknown))
        norm = np.linalg.norm(pi)
        noise = _robust_size(errors[~unknown[ORDER:]]) / norm
        least = max(THRESHOLD * noise, SMALLEST * _robust_size(y), 1e-9)
        size = np.abs(np.convolve(errors, pi[::-1])) / norm**2  # the ω that fits at each sample
        size[unknown] = 0
        found = size > least
        if round_ == ROUNDS - 1 or not found.any():
            break
        found &= size == sliding_window_view(np.pad(size, 2), 5).max(1)
        suspect &= np.abs(measured - y) > least / 2
        y = np.where(missing | suspect, y, measured)
        suspect |= found
        if suspect.mean() > MOST:
            return NONE

    rows = np.flatnonzero(suspect)
    if not len(rows):
        return NONE
    exceeds = (measured - y)[rows]
    if _consists_of_pulses(y, errors, exceeds):
        return NONE
    # Interpolating one sample removes a spike, but leaves most of a step or a transient.
    nearby = sliding_window_view(np.pad(errors, (ORDER + 2, ORDER)), ORDER + 3)[rows]
    left_over = np.sqrt((nearby**2).mean(1)) / norm
    isolated = np.abs(exceeds) > np.maximum(least, THRESHOLD * left_over)
    # Under feedback, a move of the input alone can leave the pattern in the residuals.
    own_pi, own_errors = _arx(y, [])
    _interpolate(y, own_errors, own_pi, np.flatnonzero(unknown))
    visible = (measured - y)[rows] / exceeds > 0.5
    kept = isolated & visible & ~_on_an_edge(measured, unknown, rows)
    return Suspects(rows[kept], spread * exceeds[kept])


def _on_an_edge(measured: np.ndarray, unknown: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Which suspects lie between the two levels of a sudden step."""
    known = np.flatnonzero(~unknown)
    after = np.searchsorted(known, rows).clip(1, len(known) - 1)
    low, high = np.sort([measured[known[after - 1]], measured[known[after]]], 0)
    usual_change = _robust_size(np.diff(measured[known]))
    between = np.abs(measured[rows] - (low + high) / 2) < 0.75 * (high - low)  # with some noise
    return between & (high - low > 2 * THRESHOLD * usual_change)


def _consists_of_pulses(rest: np.ndarray, errors: np.ndarray, exceeds: np.ndarray) -> bool:
    """Whether the suspects are all that there is: one-sided, on a level with at most noise on it.

    That is how a counter or an impact sensor reads.
    """
    one_sided = len(exceeds) >= FEWEST_PULSES and abs(np.sign(exceeds).mean()) > 0.9
    size = np.median(np.abs(exceeds))
    only_noise = errors.std() > 0.8 * rest.std() or rest.std() < 1e-3 * size
    return bool(one_sided and only_noise and rest.std() < QUIET * size)


def _robust_size(values: np.ndarray) -> float:
    """The standard deviation about zero, from the median of a few thousand of the values."""
    return MAD_TO_STD * float(np.median(np.abs(values[:: 1 + len(values) // 4096])))


def _arx(y: np.ndarray, drive: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The output polynomial of a least-squares ARX fit, and its residuals."""
    target, columns = y[ORDER:], [y[ORDER - lag : -lag] for lag in range(1, ORDER + 1)] + drive
    stride = (len(target) // 8192) | 1  # odd, so as not to lock onto a periodic signal
    A = np.array([*(column[::stride] for column in columns), np.ones_like(target[::stride])])
    moments = np.einsum("ik,jk->ij", A, A)
    theta = np.linalg.solve(
        moments + 1e-9 * len(target) * np.eye(len(A)), (A * target[::stride]).sum(1)
    )
    errors = target - theta[-1]
    for weight, column in zip(theta, columns, strict=False):
        errors -= weight * column
    return np.r_[1, -theta[:ORDER]], errors


def _interpolate(y: np.ndarray, errors: np.ndarray, pi: np.ndarray, times: np.ndarray) -> None:
    """Move `y[times]` to where the residuals are least, and update the residuals."""
    from scipy import sparse
    from scipy.sparse.linalg import spsolve

    effect = sparse.diags_array(pi[::-1], offsets=range(ORDER + 1), shape=(len(errors), len(y)))
    effect = effect.tocsc()[:, times]
    change = spsolve(effect.T @ effect + 1e-6 * sparse.eye_array(len(times)), -effect.T @ errors)
    y[times] += change
    errors += effect @ change
