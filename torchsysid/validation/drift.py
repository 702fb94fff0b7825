"""How far a fresh disturbance may go, given a record that shows it only a few times."""

import numpy as np
from scipy.signal import lfilter
from scipy.special import stdtrit

from torchsysid.linear.arma import Arma

REACH = 1 << 16  # lags of an autocorrelation; six time constants of the slowest allowed pole
POLE_BIAS = 4.0  # over the samples: by so much a fitted slow pole falls short, on average
FEWEST_DEGREES = 3.0  # of freedom; with fewer, Student's distribution has no variance
LARGEST_LEVEL_SHARE = 0.5  # of a drift's variance, that a fitted level is taken to have absorbed


def disturbance_quantiles(arma: Arma, samples: int, levels: np.ndarray) -> np.ndarray:
    """Of a fresh error's size, over the root mean square of so many training errors.

    A record shows a slow disturbance only a few times. Its size is then uncertain, which Student's
    distribution allows for. It is also too small, because the plant's level has been fitted to it.
    """
    correlation = _autocorrelation(arma)[:samples]
    correlation *= np.exp(POLE_BIAS * np.arange(len(correlation)) / samples)[:, None]
    correlation = correlation.clip(-1, 1)
    pairs = 2 * (1 - np.arange(len(correlation)) / samples) / samples  # the share at each lag
    pairs[0] /= 2
    absorbed = np.clip(pairs @ correlation, 0, LARGEST_LEVEL_SHARE)
    degrees = np.maximum(1 / (pairs @ correlation**2) - 1, FEWEST_DEGREES)
    below = np.minimum((1 + levels[:, None]) / 2, 1 - 0.5 / max(samples, len(levels) ** 2))
    return stdtrit(degrees, below) / np.sqrt(1 - absorbed)


def _autocorrelation(arma: Arma) -> np.ndarray:
    """`(REACH, outputs)`."""
    impulse = np.r_[1.0, np.zeros(REACH - 1)]
    responses = [
        lfilter(np.r_[1, -ma], np.r_[1, -ar], impulse) for ar, ma in zip(*arma, strict=True)
    ]
    covariance = np.fft.irfft(np.abs(np.fft.rfft(responses, 2 * REACH)) ** 2)[:, :REACH].T
    return covariance / covariance[0]
