"""What the estimates of a frequency response share, whether or not the input is periodic."""

from typing import NamedTuple

import numpy as np

MOST_FILLED = 0.1  # of a channel's samples; filling in gaps errs by about their share


class Estimate(NamedTuple):
    """The arrays of a `FrequencyResponse`, at frequencies in `cycles` per sample.

    Attributes:
        settled: Whether the periods that were used are free of the transient.
    """

    cycles: np.ndarray
    response: np.ndarray
    standard_error: np.ndarray
    coherence: np.ndarray
    samples: int
    noise: np.ndarray | None = None
    distortion: np.ndarray | None = None
    settled: bool = True


def coherence(explained: np.ndarray, unexplained: np.ndarray) -> np.ndarray:
    """The share of an output's power that is a linear response to the inputs."""
    total = explained + unexplained
    return explained / np.where(total > 0, total, 1)


def mean_power_nearby(
    gains: np.ndarray, spectra: np.ndarray, lines: np.ndarray, reach: int
) -> np.ndarray:
    """The mean of `|gains[i] @ spectra[p, k]|²` over all `p`, and `k` within `reach` of `lines[i]`.

    Args:
        gains: `(lines, outputs, channels)`.
        spectra: `(repeats, all lines, channels)`.
        lines: The position of each gain along the spectra.
        reach: The number of neighbours on each side.
    """
    first = np.clip(lines - reach, 0, max(spectra.shape[1] - 2 * reach - 1, 0))
    count = min(2 * reach + 1, spectra.shape[1])
    nearby = spectra[:, first[:, None] + np.arange(count)]
    columns = nearby.transpose(1, 3, 0, 2).reshape(len(lines), spectra.shape[2], -1)
    return np.square(np.abs(gains @ columns)).mean(-1)
