"""How a run's error is spread over frequency, beside the output itself."""

from dataclasses import dataclass

import numpy as np
from scipy.signal import welch

from torchsysid.data.gaps import bridged
from torchsysid.validation.evidence import Run

SEGMENTS = 4  # that fit end to end into a run; overlapping by half, seven are averaged
SHORTEST_SEGMENT = 16  # samples; fewer give too few frequencies to draw
LONGEST_SEGMENT = 8192  # samples; a page cannot show a finer resolution


@dataclass(frozen=True, eq=False)
class ErrorSpectrum:
    """One-sided power spectral densities by Welch's method, `(frequencies, n_y)`.

    Attributes:
        output: Of the measurements, without their outliers.
        error: Of what the run leaves of them, and `linear_error` is the linear model's. They are
            NaN if there is no such run, or if it diverges.
    """

    frequencies: np.ndarray
    output: np.ndarray
    error: np.ndarray
    linear_error: np.ndarray

    @classmethod
    def of(cls, run: Run, dt: float | None) -> ErrorSpectrum | None:
        """Over the stretches that are as long as a segment; `None` if there are none."""
        stretches = [rows for rows, _ in run.rows()]
        lengths = np.array([rows.stop - rows.start for rows in stretches])
        segment = int(min(lengths.sum() // SEGMENTS, lengths.max(), LONGEST_SEGMENT))
        if segment < SHORTEST_SEGMENT:
            return None
        y = run.screened
        signals = np.c_[y, y - run.simulated, y - run.linear]
        signals[:, np.isinf(signals).any(0)] = np.nan
        sums, weights = np.zeros((segment // 2 + 1, signals.shape[1])), np.zeros(signals.shape[1])
        for rows, length in zip(stretches, lengths, strict=True):
            if length >= segment:
                _, density = welch(bridged(signals[rows]), 1 / (dt or 1), nperseg=segment, axis=0)
                sums += length * np.nan_to_num(density)
                weights += length * np.isfinite(density[0])
        densities = sums[1:] / np.where(weights > 0, weights, np.nan)
        return cls(np.fft.rfftfreq(segment, dt or 1)[1:], *np.split(densities, 3, axis=1))
