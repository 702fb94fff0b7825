"""Linear state-space models by subspace identification, at a rate that suits the plant.

The past is usually a row of delays. In an oversampled record, those span too short a time, and
most states are spent above the excited band. So each delay is replaced by the all-pass filter
`(1 - a q) / (q - a)`, which delays slow signals by `stretch = (1 + a) / (1 - a)` samples. That does
what decimation would, but nothing is aliased, and the model converts back exactly.
"""

from collections.abc import Sequence

import numpy as np

from torchsysid.linear.modal import System
from torchsysid.support.jit import jit

ROWS, ROWS_PER_REGRESSOR = 6000, 40  # of the regression: the larger of the two is enough
RIDGE = 1e-12  # of the signals' variance; noise-free or band-limited data make the past singular
SETTLING = 1.2  # times the filters' delay, after which they have forgotten their start
# Pure noise gives squared singular values of up to about 4 times its variance × regressors / rows.
NOISE_MARGIN = 8


class Past:
    """The covariance of the present sample and of up to `lags` past ones.

    Args:
        signals: Standardised stretches of `[y, u]`, of which one is longer than `reach`.
        n_y: The number of outputs.
        lags: The most that a model may be based on.
        stretch: How many samples apart they are. Only with 1 is a model unbiased under feedback
            that acts a sample later.
    """

    def __init__(self, signals: Sequence[np.ndarray], n_y: int, lags: int, stretch: float) -> None:
        self.n_y, self.channels = n_y, signals[0].shape[1]
        self.pole = (stretch - 1) / (stretch + 1)
        first, width = self.reach(lags, stretch), (lags + 1) * self.channels
        usable = [signal for signal in signals if len(signal) > first]
        available = sum(len(signal) - first for signal in usable)
        step = available // max(ROWS, ROWS_PER_REGRESSOR * width) | 1  # odd, to miss a slow clock
        sums, products, self.rows = np.zeros(width), np.zeros((width, width)), 0
        for signal in usable:
            rows = _delayed(signal, self.pole, lags, first, step).reshape(-1, width)
            sums += rows.sum(0)
            products += rows.T @ rows
            self.rows += len(rows)
        self.covariance = products / self.rows - np.outer(sums, sums) / self.rows**2

    @staticmethod
    def reach(lags: int, stretch: float) -> int:
        """How many samples go by before the first row."""
        return lags if stretch == 1 else int(SETTLING * (lags + 3) * stretch)


class Subspace:
    """The functions of the last `lags` samples that best predict as many future outputs.

    The prediction is that of an ARX model, iterated without further input.

    Attributes:
        order: The number of singular values that stand out from the noise.
    """

    def __init__(self, past: Past, lags: int) -> None:
        self._past, n_y, channels = past, past.n_y, past.channels
        size = (lags + 1) * channels
        covariance = self._covariance = past.covariance[:size, :size]
        arx = _solve(covariance[n_y:, n_y:], covariance[n_y:, :n_y])
        innovations = (covariance[:n_y, :n_y] - covariance[:n_y, n_y:] @ arx).diagonal()
        predictor = _iterated(arx[channels - n_y :], lags)
        variances, axes = np.linalg.eigh(predictor.T @ covariance[channels:, channels:] @ predictor)
        variances, axes = variances[::-1], axes[:, ::-1]
        rounding = RIDGE * abs(variances[0]) + 1e-100
        self._to_state = predictor @ axes / np.sqrt(variances.clip(0) + rounding)
        noise = NOISE_MARGIN * max(innovations.max(), 0) * size / past.rows
        self.order = int((variances > noise + rounding).sum())

    def system(self, order: int) -> System:
        """Of the leading `order` functions as states, at the data's own rate, and with no level."""
        n_y, channels = self._past.n_y, self._past.channels
        to_state, present = self._to_state[:, :order], np.eye(len(self._covariance), channels)
        nothing = np.zeros((channels, order))
        given = np.c_[np.r_[nothing, to_state], present[:, n_y:]]
        wanted = np.c_[np.r_[to_state, nothing], present[:, :n_y]]
        weighted = given.T @ self._covariance
        matrix = np.pad(_solve(weighted @ given, weighted @ wanted).T, ((0, 0), (0, 1)))
        (A, B), (C, D) = (np.hsplit(rows, [order]) for rows in np.vsplit(matrix, [order]))
        return _unstretched(System(A, B, C, D), self._past.pole)


def _unstretched(system: System, a: float) -> System:
    """From the shift `(q - a) / (1 - a q)` to `q`."""
    A, B, C, D = system
    identity = np.eye(system.order)
    inverse = np.linalg.inv(identity + a * A)
    A = (A + a * identity) @ inverse
    return System(A, B - a * A @ B, C @ inverse, D - a * C @ inverse @ B)


def _iterated(arx: np.ndarray, lags: int) -> np.ndarray:
    """The map from the past to the next `lags` outputs of an ARX model, with no further input."""
    size, n_y = arx.shape
    channels = size // lags
    of_outputs = arx.reshape(lags, channels, n_y)[::-1, :n_y].reshape(-1, n_y)  # the oldest first
    outputs = np.zeros((size, lags * n_y))
    for step in range(lags):
        done = step * n_y
        new = outputs[:, :done] @ of_outputs[len(of_outputs) - done :]
        new[: size - step * channels] += arx[step * channels :]
        outputs[:, done : done + n_y] = new
    return outputs


def _solve(covariance: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.linalg.solve(covariance + RIDGE * np.eye(len(covariance)), right)


@jit
def _delayed(signal: np.ndarray, a: float, lags: int, first: int, step: int) -> np.ndarray:
    """`(rows, lags + 1, channels)`: the signal after each all-pass filter, at every `step`.

    A low-pass filter comes before them, so that white noise stays white from lag to lag.
    """
    channels = signal.shape[1]
    rows = np.empty(((len(signal) - first + step - 1) // step, lags + 1, channels))
    now, before = np.empty((lags + 1, channels)), np.empty((lags + 1, channels))
    before[:] = signal[0]
    for k in range(len(signal)):
        for c in range(channels):
            now[0, c] = a * before[0, c] + (1 - a) * signal[k, c]
        for lag in range(lags):
            for c in range(channels):
                now[lag + 1, c] = before[lag, c] + a * (before[lag + 1, c] - now[lag, c])
        if k >= first and (k - first) % step == 0:
            rows[(k - first) // step] = now
        now, before = before, now
    return rows
