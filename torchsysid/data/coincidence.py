"""Which suspected spikes go together with something that the plant did.

A sensor fails at random times. Real pulses follow an edge or an extreme of an input by a fixed lag,
or come while an input or an output is in a certain range. Each such event is tested by counting
the suspects that have it, against the share of all samples that do.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from torchsysid.data.record import IOData
from torchsysid.support.checks import as_array

LONGEST_LAG = 4096  # samples; and at most half of the longest record
NEAR = 5  # lags up to which a signal's level counts as its present one
TESTED = 256  # suspects that an event is found on; it then applies to all of them
REFERENCES = 2048  # evenly spread samples that show how often a present level occurs
TAILS = (0.5, 0.15, 0.04, 0.01)  # the shares of a signal's values that count as extreme
JITTER = 7  # samples within which the lag of a pulse may vary
NEIGHBOURS = 16  # lags on either side that a lag is compared with
AVERAGED = (8, 32, 128)  # samples over which an input's mean stands in for a slow state
SIGNIFICANCE = 0.05  # of all tests on one output together
ENRICHED = 2  # times as many suspects as chance would give, or else nearly all, must have an event


class Place(NamedTuple):
    """Some samples, each given by its record and its row there."""

    records: np.ndarray
    rows: np.ndarray

    def pick(self, which: np.ndarray) -> Place:
        """Those at some positions."""
        return Place(self.records[which], self.rows[which])


class Event(NamedTuple):
    """That a signal, `lag` to `lag + width - 1` samples earlier, was beyond a `threshold`.

    Attributes:
        channel: Outputs are counted first, then inputs.
        form: "level", "change" from the sample before, or "mean" over `width` samples.
        sign: 1 for above the threshold, -1 for below it.
    """

    channel: int
    form: str
    sign: int
    threshold: float
    lag: int
    width: int


def explained(records: Sequence[IOData], suspects: Place, output: int) -> np.ndarray:
    """For each suspect of one output, whether an event explains it.

    `records` have NaN in place of the suspects of all outputs.
    """
    found = np.zeros(len(suspects.rows), bool)
    # Neighbouring suspects are one disturbance, and count once.
    starts_group = np.r_[True, (np.diff(suspects.rows) > 2) | (np.diff(suspects.records) != 0)]
    group = starts_group.cumsum() - 1
    while (left := np.flatnonzero(starts_group & ~found)).size > 1:
        tested = suspects.pick(left[:: 1 + len(left) // TESTED])
        chance, event = min(_tests(records, tested, output), default=(1.0, None))
        if event is None or chance > SIGNIFICANCE:
            break
        found |= np.isin(group, group[_has(records, suspects, event)])
    return found


def _has(records: Sequence[IOData], at: Place, event: Event) -> np.ndarray:
    lags = event.lag + np.arange(event.width + 1)
    history = _history(records, at, event.channel, lags)
    if event.form == "mean":
        values = history[:, :-1].mean(1, keepdims=True)
    else:
        values = history[:, :-1] if event.form == "level" else -np.diff(history)
    return (event.sign * values > event.threshold).any(1)


def _tests(records: Sequence[IOData], at: Place, output: int) -> Iterator[tuple[float, Event]]:
    """Events, each with the chance of so many coincidences given how many were looked for."""
    n_y, n_u = records[0].n_y, records[0].n_u
    tests = 2 * len(TAILS) * (n_y + n_u * (3 + len(AVERAGED)))
    anywhere = _evenly_spread(records, REFERENCES)
    for channel in range(n_y + n_u):
        # The samples right before a spike may be disturbed by it, or by a neighbour of it.
        lags = np.arange(3 if channel == output else 0, NEAR + 1)
        levels = [_history(records, place, channel, lags) for place in (at, anywhere)]
        for chance, *event in _present(*levels):
            sign, threshold, column = event
            yield tests * chance, Event(channel, "level", sign, threshold, lags[column], 1)
        if channel < n_y:
            continue
        for width in AVERAGED:
            lags = np.arange(width)
            means = [_history(records, p, channel, lags).mean(1)[:, None] for p in (at, anywhere)]
            for chance, sign, threshold, _ in _present(*means):
                yield tests * chance, Event(channel, "mean", sign, threshold, 0, width)
        lags = np.arange(min(max(map(len, records)) // 2, LONGEST_LAG) + 2)
        history = _history(records, at, channel, lags)
        for form, values in (("level", history), ("change", -np.diff(history))):
            for chance, *event in _delayed(values):
                yield tests * chance, Event(channel, form, *event)


def _present(at_suspects: np.ndarray, anywhere: np.ndarray) -> Iterator[tuple]:
    """Whether a level is beyond a threshold more often at the suspects than it is anywhere."""
    for sign, threshold in _thresholds(anywhere):
        # A level that no reference has is still as likely as one that a single reference has.
        share = max((sign * anywhere > threshold).sum(), 1) / (~np.isnan(anywhere)).sum()
        chances = _chance((sign * at_suspects > threshold).sum(0), len(at_suspects), share)
        yield chances.min() * len(chances), sign, threshold, int(chances.argmin())


def _delayed(history: np.ndarray) -> Iterator[tuple]:
    """Whether the suspects' histories have an extreme at one lag more often than at its neighbours.

    Comparing with the neighbours allows for spikes that come in spells, during which a slow input
    has the same level at every lag.
    """
    from scipy.ndimage import convolve1d, maximum_filter1d

    count, lags = history.shape
    # Short lags are likelier, so they get more of the significance: in proportion to 1 / lag.
    looked_at = (np.arange(lags) + 1) * math.log(lags + 1)
    known = np.maximum((~np.isnan(history)).sum(0), 1)
    for sign, threshold in _thresholds(history):
        extreme = sign * history > threshold
        for width in (1, JITTER):
            hits = maximum_filter1d(extreme, width, origin=-(width // 2), mode="constant").sum(0)
            overall = hits.sum() / known.sum()
            around = np.repeat(
                [1.0, 0.0, 1.0], [NEIGHBOURS * width, 2 * width - 1, NEIGHBOURS * width]
            )
            nearby = convolve1d(np.minimum(hits / known, 1), around / around.sum(), mode="constant")
            chances = looked_at * _chance(hits, count, np.maximum(overall, nearby))
            yield chances.min(), sign, threshold, int(chances.argmin()), width


def _thresholds(values: np.ndarray) -> set[tuple[int, float]]:
    """Pairs such that `sign * values > threshold` picks one of the `TAILS`, or fewer values."""
    known = values[~np.isnan(values)]
    known = known[:: (len(known) // 20_000) | 1]
    if not len(known):
        return set()
    pairs = set()
    for sign in (1, -1):
        # A signal that saturates has nothing above its upper quantiles, but much at them.
        below_limit = np.nextafter((sign * known).max(), -np.inf)
        quantiles = np.quantile(sign * known, 1 - np.array(TAILS))
        pairs |= {(sign, float(threshold)) for threshold in quantiles.clip(max=below_limit)}
    return pairs


def _chance(hits: np.ndarray, count: int, share: np.ndarray | float) -> np.ndarray:
    """The binomial probability of so many hits or more; 1 where most of them would be chance."""
    from scipy.special import bdtrc

    telling = (hits >= ENRICHED * count * share) | (hits >= 0.9 * count)
    telling &= hits > 1
    chances = np.ones(len(hits))
    shares = np.broadcast_to(share, hits.shape).clip(0, 1)
    chances[telling] = bdtrc(hits[telling] - 1, count, shares[telling])
    return chances


def _evenly_spread(records: Sequence[IOData], count: int) -> Place:
    edges = np.cumsum([0, *map(len, records)])
    positions = np.unique(np.linspace(0, edges[-1] - 1, count).astype(int))
    which = np.searchsorted(edges, positions, "right") - 1
    return Place(which, positions - edges[which])


def _history(records: Sequence[IOData], at: Place, channel: int, lags: np.ndarray) -> np.ndarray:
    """A channel's values before each place, `(places, lags)`; NaN before its record begins."""
    history = np.full((len(at.rows), len(lags)), np.nan)
    for index in np.unique(at.records):
        record, own = records[index], at.records == index
        signal = record.y[:, channel] if channel < record.n_y else record.u[:, channel - record.n_y]
        times = at.rows[own, None] - lags
        values = as_array(signal[torch.from_numpy(times.clip(min=0))])
        history[own] = np.where(times >= 0, values, np.nan)
    return history
