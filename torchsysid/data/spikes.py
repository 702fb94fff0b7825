"""Finding sensor spikes in recorded outputs, before they can enter any regressor.

Under a linear ARX model with polynomial `π(q)`, a spike of size ω leaves the pattern `ω π` in the
residuals. Samples that match the pattern are interpolated and the model is refitted, in turns.
Real events are spared by two tests: interpolating one sample does not explain them away, or they
go together with extreme regressors, as the effects of a nonlinearity do.
"""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from torchsysid.data.record import IOData, spans
from torchsysid.support.checks import as_array

ORDER = 5
THRESHOLD = 6.0  # robust standard deviations
SMALLEST = 0.05  # of the output's standard deviation
ROUNDS = 12


def despike(record: IOData, input_lags: Iterable[int] = ()) -> tuple[IOData, int]:
    """The record with its output spikes marked as missing, and their number."""
    lags = sorted({*range(ORDER + 1), *input_lags})
    rows, channels = [], []
    for stretch in record.stretches():
        for span in spans(stretch.stop, start=stretch.start):
            u, y = as_array(record.u[span]), as_array(record.y[span])
            for channel in range(record.n_y):
                rows.append(span.start + _find(y[:, channel], u, lags))
                channels.append(np.full(len(rows[-1]), channel))
    count = sum(map(len, rows))
    if not count:
        return record, 0
    cleaned = record.with_blank_outputs()
    cleaned.y.copy_(record.y)
    cleaned.y[np.concatenate(rows), np.concatenate(channels)] = torch.nan
    return cleaned, count


def bridged(y: np.ndarray) -> np.ndarray:
    """One channel with straight lines across its gaps."""
    missing = np.isnan(y)
    if not missing.any() or missing.all():
        return y
    return np.interp(np.arange(len(y)), np.flatnonzero(~missing), y[~missing])


def _find(measured: np.ndarray, u: np.ndarray, lags: list[int]) -> np.ndarray:
    missing, reach = np.isnan(measured), lags[-1]
    suspect = np.zeros(len(measured), bool)
    if (~missing).sum() - reach < 4 * (ORDER + 1 + len(lags) * u.shape[1]):
        return np.flatnonzero(suspect)
    y = bridged(measured)
    centre, spread = y.mean(), y.std()
    if spread <= 1e-12 * abs(centre):
        return np.flatnonzero(suspect)
    y, measured = (y - centre) / spread, (measured - centre) / spread
    inputs = [(signal - signal.mean()) / (signal.std() or 1.0) for signal in u.T]
    drive = [signal[reach - lag : len(y) - lag] for signal in inputs for lag in lags]

    for round_ in range(ROUNDS):
        columns = [y[reach - lag : -lag] for lag in range(1, ORDER + 1)] + drive
        pi, errors = _arx(columns, y[reach:])
        unknown = (missing | suspect)[reach - ORDER :]
        if unknown.any():
            _interpolate(y[reach - ORDER :], errors, pi, np.flatnonzero(unknown))
        typical = np.abs(errors[~unknown[ORDER:]][:: 1 + len(y) // 4096])
        sigma, norm = 1.4826 * np.median(typical), np.linalg.norm(pi)
        floor = SMALLEST * 1.4826 * np.median(np.abs(y[:: 1 + len(y) // 512]))
        least = max(THRESHOLD * sigma / norm, floor, 1e-9)
        size = np.abs(np.convolve(errors, pi[::-1])) / norm**2
        size[unknown] = 0
        found = size > least
        if round_ == ROUNDS - 1 or not found.any():
            break
        found &= size == sliding_window_view(np.pad(size, 2), 5).max(1)
        suspect &= np.abs(measured - y) > least / 2
        y = np.where(missing | suspect, y, measured)
        suspect[reach - ORDER :] |= found
        if suspect.mean() > 0.3:  # not spikes, but the signal's own nature
            return np.flatnonzero(suspect[:0])

    times = np.flatnonzero(suspect)
    if not len(times):
        return times
    size = np.abs(measured - y)[times]
    nearby = sliding_window_view(np.pad(errors, (reach + 2, ORDER)), ORDER + 3)[times]
    times = times[(size > least) & (size * norm > THRESHOLD * np.sqrt((nearby**2).mean(1)))]
    return times[~_explained(columns, np.maximum(times - reach, 0))]


def _arx(columns: list[np.ndarray], target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The output polynomial of a least-squares ARX fit, and its residuals."""
    stride = (len(target) // 8192) | 1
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


def _explained(columns: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Which suspects have an extreme value of a regressor that is extreme for them as a group."""
    explained = np.zeros(len(rows), bool)
    for column in columns if len(rows) else ():
        energy = (column - column.mean()) ** 2
        if energy[rows].mean() - energy.mean() > 4 * energy.std() / np.sqrt(len(rows)):
            explained |= energy[rows] > energy.mean()
    return explained
