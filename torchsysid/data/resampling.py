"""Changing the sample time of evenly sampled signals."""

import math

import numpy as np

from torchsysid.errors import TooLargeError
from torchsysid.support.memory import usable_memory

MOST_VALUES = 10**8  # in a grid that has more samples than its source has rows: 800 MB
WORKING_COPIES = 8  # of a grid's values, which resampling may hold at once
PASSBAND = 0.8  # of the new Nyquist frequency, up to which the filter passes everything
ATTENUATION = 60  # dB, about, from the new Nyquist frequency on
ON_SAMPLE = 1e-6  # of a step: a new sample this near an old one is at it


def require_small_grid(samples: float, channels: int, rows: int) -> None:
    """Refuse to make a grid past the size limit out of fewer rows."""
    limit = min(MOST_VALUES, usable_memory() // (8 * WORKING_COPIES))
    if samples > rows and samples * channels > limit:
        raise TooLargeError(
            f"the grid would have {samples:.3g} samples of {channels} channel(s), and the limit "
            f"is {limit:.3g} values. Choose a longer sample time, or a shorter part of the data."
        )


def resampled(signals: np.ndarray, ratio: float) -> np.ndarray:
    """`(samples, channels)` signals at `ratio` times their sample time, from the first sample on.

    Every channel passes the same filter, which has no phase shift. The frequency response from
    any channel to any other therefore stays as it was.
    """
    count = math.floor(min((len(signals) - 1) / ratio + ON_SAMPLE, 1e300)) + 1
    require_small_grid(count, signals.shape[1], len(signals))
    positions = ratio * np.arange(count)
    nearest = np.rint(positions)
    positions = np.where(np.abs(positions - nearest) < ON_SAMPLE, nearest, positions)
    positions = positions.clip(max=len(signals) - 1)
    result = np.empty((count, signals.shape[1]))
    for channel, signal in enumerate(signals.T):
        result[:, channel] = _channel(signal.astype(np.float64), positions, ratio)
    return result


def _channel(signal: np.ndarray, positions: np.ndarray, ratio: float) -> np.ndarray:
    from scipy.interpolate import PchipInterpolator
    from scipy.ndimage import map_coordinates

    measured = np.flatnonzero(~np.isnan(signal))
    if len(measured) < 2:
        return np.where(np.isin(positions, measured), signal[positions.astype(int)], np.nan)
    curve = PchipInterpolator(measured, signal[measured])  # it never overshoots a step
    if ratio <= 1:
        values = curve(positions.clip(measured[0], measured[-1]))
    else:
        if len(measured) < len(signal):
            signal = curve(np.arange(len(signal)).clip(measured[0], measured[-1]))
        level = signal[0]  # taken out, so that a constant stays exactly constant
        smooth, margin = _low_pass(signal - level, ratio)
        values = level + map_coordinates(smooth, [positions + margin], order=5, mode="mirror")
    return np.where(_is_measured(measured, positions, ratio), values, np.nan)


def _low_pass(signal: np.ndarray, ratio: float) -> tuple[np.ndarray, int]:
    """The signal without what would alias, and the margin by which it is continued at each end.

    Each end is continued by its mirror image through the last point, which keeps level and slope.
    """
    from scipy.signal import firwin, kaiserord, oaconvolve

    length, beta = kaiserord(ATTENUATION, (1 - PASSBAND) / ratio)
    half = length // 2
    taps = firwin(2 * half + 1, (1 + PASSBAND) / 2 / ratio, window=("kaiser", beta))
    continued = np.pad(signal, 2 * half, "reflect", reflect_type="odd")
    return oaconvolve(continued, taps, "valid"), half


def _is_measured(measured: np.ndarray, positions: np.ndarray, ratio: float) -> np.ndarray:
    """Which new samples have measurements on both sides, no more than a step apart.

    A slower sensor, which skips samples as a rule, keeps the sample nearest each measurement.
    """
    after = measured.searchsorted(positions).clip(1, len(measured) - 1)
    earlier, later = measured[after - 1], measured[after]
    longest = max(math.ceil(ratio), 1)
    bridged = (earlier <= positions) & (positions <= later) & (later - earlier <= longest)
    distance = np.minimum(np.abs(positions - earlier), np.abs(later - positions))
    is_slow = np.median(np.diff(measured)) > longest
    return bridged | (distance <= (ratio / 2 if is_slow else 0))
