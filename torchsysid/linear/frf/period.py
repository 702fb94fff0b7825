"""Finding an input's period, and the periods of a record in which the plant has settled."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.fft import next_fast_len

from torchsysid.data.gaps import bridged
from torchsysid.errors import DataError
from torchsysid.linear.frf.estimate import MOST_FILLED

SHORTEST_PERIOD = 4  # samples; shorter ones only come from the sampling itself
LONGEST_SEARCH = 1 << 21  # samples at the end of a record, in which its period is looked for
REPEATS = 0.02  # the share of an input's variance that may differ between periods, as noise does
UNLIKE = 0.5  # a mismatch that a periodic signal exceeds within its period, where the mean is 1
NEAR_BEST = 1.5  # times the least mismatch of any lag, within which the shortest lag is taken
EXACT = 1e-10  # a share of a signal's variance that is rounding
TRANSIENT = 3.0  # times the noise's power, from which a change between periods is a transient
SHORTEST_SPAN = 32  # samples over which such a power is taken


class Periods(NamedTuple):
    """A record's `(periods, samples, channels)`, and whether the transient is over in them."""

    signals: np.ndarray
    settled: bool


def find_period(inputs: Sequence[np.ndarray]) -> int | None:
    """The fewest samples after which the `(samples, n_u)` inputs of every record repeat."""
    lags = min(min(map(len, inputs)), LONGEST_SEARCH) // 2 + 1
    mismatch = np.zeros(lags)
    for u in inputs:
        for channel in u[-LONGEST_SEARCH:].T:
            if _moves(channel):
                mismatch = np.maximum(mismatch, _mismatch(channel, lags))
    # A slow signal matches itself at short lags. A period only follows a lag that does not match.
    possible = (np.maximum.accumulate(mismatch) > UNLIKE) & (np.arange(lags) >= SHORTEST_PERIOD)
    mismatch = np.where(possible, mismatch, np.inf)
    if mismatch.min() > REPEATS:
        return None
    first = int(np.argmax(mismatch <= NEAR_BEST * mismatch.min() + EXACT))
    period = first + int(np.argmin(mismatch[first : first + first // 2]))
    return period if all(_repeats(u, period) for u in inputs) else None


def _mismatch(signal: np.ndarray, lags: int) -> np.ndarray:
    """At each lag, the mean of `(u[k + lag] - u[k])² / 2` over the variance; NaN is left out."""
    size, present = next_fast_len(len(signal) + lags), ~np.isnan(signal)
    scaled = np.nan_to_num((signal - np.nanmean(signal)) / np.nanstd(signal))
    ones, values, squares = np.fft.rfft([present, scaled, scaled**2], size)
    pairs = np.fft.irfft(np.abs(ones) ** 2, size)[:lags].round()
    halves = np.fft.irfft((ones.conj() * squares).real - np.abs(values) ** 2, size)[:lags]
    return np.where(pairs > 0, halves / pairs.clip(1), np.inf)


def _repeats(u: np.ndarray, period: int) -> bool:
    """Whether the record's halves match too, which they do not if the period slips."""
    periods = _whole_periods(u, period)
    half = len(periods) // 2
    for channel in periods.transpose(2, 0, 1):
        changes = channel[half:] - channel[: len(periods) - half]
        if np.isnan(changes).all():
            return False
        if _moves(channel) and np.nanmean(changes**2) / 2 > REPEATS * np.nanvar(channel):
            return False
    return True


def _moves(signal: np.ndarray) -> bool:
    return bool(np.fmax.reduce(signal, None) > np.fmin.reduce(signal, None))


def settled_periods(record: np.ndarray, n_u: int, period: int) -> Periods:
    """The whole periods after the transient, and at least the last two.

    Periods with long gaps are left out. In the others, a missing sample becomes the mean of its
    repeats. A steady drift is removed.
    """
    periods = _whole_periods(record, period)
    usable = np.flatnonzero(np.isnan(periods).mean(1).max(1) <= MOST_FILLED)
    if len(usable) < 2:
        raise DataError(
            f"A record needs two periods of {period} samples in which at most {MOST_FILLED:.0%} of "
            "each channel is missing. Pass period=0 to treat the input as not periodic."
        )
    outputs = np.concatenate(periods)[:, n_u:]
    transient = max(_transient_samples(y, period) for y in outputs.T)
    after = usable[usable * period >= transient]
    settled = len(after) >= 2
    kept = after if settled else usable[-2:]
    signals = _filled(periods[kept])
    time = kept[:, None, None] + np.arange(period)[:, None] / period
    drift = (signals[-1].mean(0) - signals[0].mean(0)) / (kept[-1] - kept[0])
    return Periods(signals - drift * time, settled)


def _whole_periods(record: np.ndarray, period: int) -> np.ndarray:
    """They are counted from the end, where the transient is smallest."""
    return record[len(record) % period :].reshape(-1, period, record.shape[1])


def _transient_samples(y: np.ndarray, period: int) -> int:
    """For how long an output differs from its next period by more than it does in the end."""
    change = y[period:] - y[:-period]
    measured = np.flatnonzero(~np.isnan(change))
    span = max(period // 4, SHORTEST_SPAN)
    if len(measured) < 2 * span:
        return 0
    final = change[measured[-max(len(measured) // 4, span) :]]
    limit = TRANSIENT * final.var() + EXACT * np.nanvar(y)
    for start in range(0, len(measured), span):
        rows = measured[start : start + span]
        if np.square(change[rows] - final.mean()).mean() <= limit:
            return int(rows[0]) if start else 0
    return len(change)


def _filled(periods: np.ndarray) -> np.ndarray:
    present = ~np.isnan(periods)
    with np.errstate(invalid="ignore"):
        mean = np.nansum(periods, 0) / present.sum(0)
    return np.where(present, periods, bridged(mean))
