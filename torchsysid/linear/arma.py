"""An ARMA model of each output's error, and the Kalman filter that turns it into white noise.

    v[k] - Σ ar_i v[k-i] = e[k] - Σ ma_i e[k-i]

Its state is `z`, with `v[k] = z[0] + e[k]` and `z_i ← z_{i+1} + ar_i z_0 + (ar_i - ma_i) e[k]`.
The filter's gain varies with time, so the first samples and those after a gap count rightly.
"""

from typing import NamedTuple

import numpy as np

from torchsysid.support.jit import jit

DOUBLINGS = 24  # they sum 2²⁴ terms of the stationary covariance, enough for any allowed pole
SETTLED = 1e-12  # a variance of the state, relative to that of `e`, at which the gain is steady


class Arma(NamedTuple):
    """The coefficients `ar` and `ma`, each `(outputs, order)`."""

    ar: np.ndarray
    ma: np.ndarray

    @classmethod
    def from_reflections(cls, reflections: np.ndarray) -> Arma:
        """From `(outputs, 2, order)` values, whose tanh are each side's reflection coefficients.

        Any values give a model that is stable, and whose inverse is stable too.
        """
        polynomial = np.tanh(reflections)
        for m in range(1, reflections.shape[2]):  # Levinson's recursion
            polynomial[..., :m] -= polynomial[..., m, None] * polynomial[..., m - 1 :: -1]
        return cls(polynomial[:, 0].copy(), polynomial[:, 1].copy())

    def innovations(self, errors: np.ndarray) -> np.ndarray:
        """What earlier ones do not foretell of `(T, outputs)` errors; NaN where they are NaN."""
        return errors - self.states(errors)[..., :1].sum(2)

    def states(self, errors: np.ndarray) -> np.ndarray:
        """The estimate of `z` before each error, `(T, outputs, order)`."""
        states = np.zeros((*errors.shape, self.ar.shape[1]))
        if states.size:
            _track(
                self.ar, _gains(*self, ~np.isnan(errors))[0], np.ascontiguousarray(errors), states
            )
        return states

    def advanced(self, states: np.ndarray) -> np.ndarray:
        """`(..., outputs, order)` states one sample later, with no measurement."""
        after = self.ar * states[..., :1]
        after[..., :-1] += states[..., 1:]
        return after

    def whitened(self, errors: np.ndarray) -> np.ndarray:
        """`Whitening` of a whole run's `(T, outputs)` errors; NaN where they are NaN."""
        measured = ~np.isnan(errors)
        rows = np.where(measured, errors, 0.0)[..., None]
        return np.where(measured, Whitening(self, measured, 1)(rows)[..., 0], np.nan)

    def variance(self) -> np.ndarray:
        """That of `v` over that of `e`, for each output."""
        if not self.ar.size:
            return np.ones(len(self.ar))
        return _gains(*self, np.ones((1, len(self.ar)), bool))[1][0]


class Whitening:
    """Filters the errors of one run, or their derivatives, a chunk of samples at a time.

    The results are the innovations, each over its own standard deviation and times the geometric
    mean of those. Least squares on them is exact maximum likelihood (Ansley, 1979).

    Args:
        measured: `(T, outputs)`, for the whole run.
        columns: The number of signals that are filtered side by side.
    """

    def __init__(self, arma: Arma, measured: np.ndarray, columns: int) -> None:
        self._ar, self._done = arma.ar, 0
        self._gains, variances = _gains(*arma, measured)
        self._factors = _factors(variances, measured)
        self._state = np.zeros((*arma.ar.shape, columns))

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Filter the next `(samples, outputs, columns)` in place. Unmeasured rows become zero."""
        span = slice(self._done, self._done + len(rows))
        if self._ar.size:
            _filter(self._ar, self._gains[span], self._factors[span], self._state, rows)
        self._done = span.stop
        return rows


@jit
def _gains(ar: np.ndarray, ma: np.ndarray, measured: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Kalman gain at each sample, and the innovation's variance over that of `e`."""
    n = ar.shape[1]
    gains, variances = np.zeros((*measured.shape, n)), np.ones(measured.shape)
    for o in range(len(ar)):
        drive = ar[o] - ma[o]
        P = _stationary_covariance(ar[o], drive)
        FP = np.zeros((n + 1, n + 1))  # like P, it has a row and a column of zeros to spare
        for k in range(len(measured)):
            if P[0, 0] < SETTLED and measured[k, o]:
                for i in range(n):
                    gains[k, o, i] = drive[i]
                continue
            variances[k, o] = P[0, 0] + 1
            for i in range(n):
                for j in range(n):
                    FP[i, j] = ar[o, i] * P[0, j] + P[i + 1, j]
                if measured[k, o]:
                    gains[k, o, i] = (FP[i, 0] + drive[i]) / variances[k, o]
            for i in range(n):
                for j in range(n):
                    learnt = gains[k, o, i] * gains[k, o, j] * variances[k, o]
                    P[i, j] = FP[i, 0] * ar[o, j] + FP[i, j + 1] + drive[i] * drive[j] - learnt
            P[0, 0] = max(P[0, 0], 0.0)  # despite rounding
    return gains, variances


@jit
def _stationary_covariance(ar: np.ndarray, drive: np.ndarray) -> np.ndarray:
    """The solution of `P = F P Fᵀ + drive driveᵀ`, with a further row and column of zeros."""
    n = len(ar)
    F, P = np.zeros((n + 1, n + 1)), np.zeros((n + 1, n + 1))
    for i in range(n):
        F[i, 0], F[i, i + 1] = ar[i], 1.0
        for j in range(n):
            P[i, j] = drive[i] * drive[j]
    for _ in range(DOUBLINGS):
        P += F @ P @ F.T
        F = F @ F
    return P


@jit
def _factors(variances: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """What each innovation is multiplied by; 0 where there is none."""
    factors = np.zeros(variances.shape)
    for o in range(variances.shape[1]):
        logarithms, count = 0.0, 0
        for k in range(len(variances)):
            if measured[k, o]:
                count += 1
                if variances[k, o] > 1:
                    logarithms += np.log(variances[k, o])
        typical = np.exp(logarithms / max(count, 1))
        for k in range(len(variances)):
            if measured[k, o]:
                factors[k, o] = np.sqrt(typical / variances[k, o])
    return factors


@jit
def _filter(
    ar: np.ndarray, gains: np.ndarray, factors: np.ndarray, z: np.ndarray, rows: np.ndarray
) -> None:
    n, columns = ar.shape[1], rows.shape[2]
    first = np.empty(columns)
    for k in range(len(rows)):
        for o in range(len(ar)):
            for p in range(columns):
                first[p] = z[o, 0, p]
                rows[k, o, p] -= first[p]
            for i in range(n):
                pole, gain = ar[o, i], gains[k, o, i]
                for p in range(columns):
                    later = z[o, i + 1, p] if i + 1 < n else 0.0
                    z[o, i, p] = pole * first[p] + later + gain * rows[k, o, p]
            for p in range(columns):
                rows[k, o, p] *= factors[k, o]


@jit
def _track(ar: np.ndarray, gains: np.ndarray, errors: np.ndarray, states: np.ndarray) -> None:
    n = ar.shape[1]
    for k in range(len(errors) - 1):
        for o in range(len(ar)):
            first = states[k, o, 0]
            innovation = errors[k, o] - first if np.isfinite(errors[k, o]) else 0.0
            for i in range(n):
                later = states[k, o, i + 1] if i + 1 < n else 0.0
                states[k + 1, o, i] = ar[o, i] * first + later + gains[k, o, i] * innovation
