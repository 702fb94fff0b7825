"""Correlation tests on residuals."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

LAGS = 25  # that are tested for whiteness, and that a plot shows at least
FEWEST = 20  # pairs of samples that a correlation needs
CONFIDENCE = 0.99
NEGLIGIBLE = 0.1  # a correlation that explains under 1% of the variance, however certain it is


@dataclass(frozen=True)
class Correlation:
    """The correlation of a residual with an earlier signal.

    Attributes:
        lags: How many samples earlier. They reach past the strongest significant one.
        values: The correlation coefficient at each lag.
        bound: What 99% of the values stay within if there is no true correlation.
        significant: Whether some value is beyond chance, given how many were looked at, and
            also larger than 0.1.
    """

    lags: np.ndarray
    values: np.ndarray
    bound: float
    significant: bool

    @property
    def strongest(self) -> int:
        """The lag of the largest value."""
        return int(self.lags[np.abs(self.values).argmax()])


class Signal:
    """One channel, transformed once for all its tests. NaN marks samples to leave out."""

    def __init__(self, values: np.ndarray) -> None:
        self.values, self.known = values, ~np.isnan(values)
        present = values[self.known]
        self.count = len(present)
        usable = self.count >= FEWEST and np.isfinite(present).all()
        self.varies = usable and present.std() > 1e-13 * np.abs(present).max()
        if self.varies:
            standard = np.where(self.known, (values - present.mean()) / present.std(), 0)
            # Padded, so that no lag up to half of the length wraps around.
            self.spectrum = np.fft.rfft(standard, 1 << int(1.5 * len(values) + LAGS).bit_length())
            self.own = self.against(self)

    def against(self, earlier: Signal) -> np.ndarray:
        """The correlation coefficients at lags from 0 to half of the length, or to `LAGS`."""
        sums = np.fft.irfft(self.spectrum * earlier.spectrum.conj())
        return sums[: max(len(self.values) // 2, LAGS) + 1] / (self.known & earlier.known).sum()

    def squared(self) -> Signal:
        """The square of its deviation, which shows an effect that is alike in both directions."""
        return Signal((self.values - np.nanmean(self.values)) ** 2) if self.varies else self


def autocorrelation(residual: Signal, tests: int = 1, spacing: int = 1) -> Correlation | None:
    """Test a residual for whiteness, as one of `tests`; `None` if there is too little of it.

    An output that is measured every `spacing` samples is tested at that many times more lags.
    """
    if not residual.varies:
        return None
    lags = np.arange(1, min(spacing * min(LAGS, residual.count // 4) + 1, len(residual.own)))
    values, variance = residual.own[lags], 1 / residual.count
    significant = np.abs(values).max() > _limit(variance, tests * len(lags))
    return Correlation(lags, values, _chance_bound(variance, 1), bool(significant))


def cross_correlation(residual: Signal, u: Signal, tests: int = 1) -> Correlation | None:
    """Test a residual for a trace of an input, at every lag up to half of their length.

    Bartlett's formula allows for their own colour.
    """
    if not (residual.varies and u.varies):
        return None
    reach = len(residual.values) // 10
    variance = max(2 * residual.own[:reach] @ u.own[:reach] - 1, 1) / residual.count
    values, shown = residual.against(u), min(LAGS, residual.count // 4) + 1
    # The first lags are the likeliest, so they share as much of the risk as all of the others.
    near = np.abs(values[:shown]).max() > _limit(variance, 2 * tests * shown)
    far = np.abs(values).max() > _limit(variance, 2 * tests * len(values))
    strongest = int(np.abs(values).argmax())
    if far and strongest >= shown:
        shown += strongest
    values = values[:shown]
    return Correlation(
        np.arange(len(values)), values, _chance_bound(variance, 1), bool(near or far)
    )


def _chance_bound(variance: float, looks: int) -> float:
    return NormalDist(0, variance**0.5).inv_cdf(1 - (1 - CONFIDENCE) / 2 / looks)


def _limit(variance: float, looks: int) -> float:
    return max(_chance_bound(variance, looks), NEGLIGIBLE)
