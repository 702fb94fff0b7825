"""Correlation tests on residuals."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

LAGS = 25
FEWEST = 20  # samples
CONFIDENCE = 0.99
NEGLIGIBLE = 0.1  # a correlation that explains under 1% of the variance, however certain it is


@dataclass(frozen=True)
class Correlation:
    """The correlation of a residual with an earlier signal.

    Attributes:
        lags: How many samples earlier.
        values: The correlation coefficient at each lag.
        bound: What 99% of the values stay within if there is no true correlation.
        significant: Whether some value is beyond chance, given how many were looked at, and
            also larger than 0.1.
    """

    lags: np.ndarray
    values: np.ndarray
    bound: float
    significant: bool


class Signal:
    """One channel, transformed once for all its tests. NaN marks samples to leave out."""

    def __init__(self, values: np.ndarray) -> None:
        self.known = ~np.isnan(values)
        present = values[self.known]
        self.count = len(present)
        usable = self.count >= FEWEST and np.isfinite(present).all()
        self.varies = usable and present.std() > 1e-13 * np.abs(present).max()
        if self.varies:
            standard = np.where(self.known, (values - present.mean()) / present.std(), 0)
            self.spectrum = np.fft.rfft(standard, 2 << int(0.55 * len(values) + LAGS).bit_length())
            self.own = self.against(self)[: self.count // 10 + LAGS]

    def against(self, earlier: "Signal") -> np.ndarray:
        """The correlation coefficients at lags 0, 1, ..."""
        sums = np.fft.irfft(self.spectrum * earlier.spectrum.conj())
        return sums / (self.known & earlier.known).sum()


def autocorrelation(residual: Signal, tests: int = 1) -> Correlation | None:
    """Test a residual for whiteness, as one of `tests`; `None` if there is too little of it."""
    if not residual.varies:
        return None
    lags = np.arange(min(LAGS, residual.count // 4)) + 1
    return _judged(lags, residual.own[lags], 1 / residual.count, tests)


def cross_correlation(residual: Signal, u: Signal, tests: int = 1) -> Correlation | None:
    """Test a residual for a trace of an input. Bartlett's formula allows for their own colour."""
    if not (residual.varies and u.varies):
        return None
    lags, reach = np.arange(min(LAGS, residual.count // 4) + 1), residual.count // 10
    variance = max(2 * residual.own[:reach] @ u.own[:reach] - 1, 1) / residual.count
    return _judged(lags, residual.against(u)[lags], variance, tests)


def _judged(lags: np.ndarray, values: np.ndarray, variance: float, tests: int) -> Correlation:
    def bound(looks: int) -> float:
        return NormalDist(0, variance**0.5).inv_cdf(1 - (1 - CONFIDENCE) / 2 / looks)

    limit = max(bound(tests * len(values)), NEGLIGIBLE)
    return Correlation(lags, values, bound(1), bool(np.abs(values).max() > limit))
