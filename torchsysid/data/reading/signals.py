"""A channel's values at its own times, and their values on an even grid."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchsysid.data.reading.logs import Choice
from torchsysid.data.reading.rates import GAP, OUTAGE, Rate
from torchsysid.data.record import spans

ON_GRID = 1e-3  # of a step: a stamp this near a sample is at it, whatever rounding it has had
BLOCK = 1 << 15  # samples that are computed at once, so that they stay in the cache
MARGIN = 3  # rows beyond a block that its interpolation depends on
MOST_PARTS = 64  # of a straight line across a gap, where one sample spans very many rows


@dataclass(frozen=True)
class Signal:
    """A channel in time. Those of one table share their array of `times`.

    Attributes:
        choice: Which channel it is.
        source: Which of the files it is from.
        times: Its rows' times, ascending.
        values: Its value in each row.
        empty: Which rows have an empty cell, if that is known and any has.
    """

    choice: Choice
    source: int
    times: np.ndarray
    values: np.ndarray
    empty: np.ndarray | None

    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        """The times and values of the cells that are not empty."""
        if self.empty is None:
            return self.times, self.values
        return self.times[~self.empty], self.values[~self.empty]


class Measurements(NamedTuple):
    """A channel that is sampled rather than held: its values, and how their times are spaced."""

    times: np.ndarray
    values: np.ndarray
    rate: Rate


@dataclass(frozen=True)
class Samples:
    """The even grid `start + k * dt`, for `k` below `count`."""

    start: float
    dt: float
    count: int

    def positions(self, times: np.ndarray) -> np.ndarray:
        """Times, counted in samples."""
        positions = (times - self.start) / self.dt
        nearest = np.rint(positions)
        return np.where(np.abs(positions - nearest) < ON_GRID, nearest, positions)

    def _blocks(self, times: np.ndarray) -> Iterator[tuple[slice, slice, np.ndarray]]:
        """Blocks of samples, each with the rows around it and their positions from its start."""
        for span in spans(self.count, BLOCK):
            ends = self.start + self.dt * np.array([span.start - 1, span.stop + 1])
            first, last = times.searchsorted(ends)
            rows = slice(max(first - MARGIN, 0), last + MARGIN)
            yield span, rows, self.positions(times[rows]) - span.start

    def latest(self, times: np.ndarray, values: np.ndarray) -> np.ndarray:
        """At each sample, the last value up to then; NaN before the first."""
        return _latest(self.positions(times), values, self.count)

    def step_means(self, times: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The mean from each sample to the next, of an input that keeps each value until its next.

        That is the value at the sample, plus each change times the share of the step after it.
        """
        result = np.empty(self.count)
        for span, rows, positions in self._blocks(times):
            count = span.stop - span.start
            step_of_change = np.floor(positions[1:])
            share_after = step_of_change + 1 - positions[1:]
            within = (share_after < 1) & (step_of_change >= 0) & (step_of_change < count)
            areas = (np.diff(values[rows]) * share_after)[within]
            changes = np.bincount(step_of_change[within].astype(np.int64), areas, count)
            result[span] = _latest(positions, values[rows], count) + changes
        return result

    def input_means(self, entries: Measurements, held: bool) -> tuple[np.ndarray, np.ndarray]:
        """An input's `step_means` if it is `held`, or else its `line_means`, with holes filled.

        Returns:
            The means, and the times of the entries that were filled in.
        """
        result, filled = np.empty(self.count), []
        for span, rows, _ in self._blocks(entries.times):
            block = Samples(self.start + span.start * self.dt, self.dt, span.stop - span.start)
            rate = entries.rate.within(rows)
            times, values, new = with_holes_filled(
                entries.times[rows], entries.values[rows], rate, self.dt
            )
            result[span] = (block.step_means if held else block.line_means)(times, values)
            sample = np.floor(self.positions(new))
            filled.append(new[(span.start <= sample) & (sample < span.stop)])
        return result, np.concatenate(filled)

    def line_means(self, times: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The mean from each sample to the next, of the straight lines through the values."""
        edges = np.union1d(times, self.start + self.dt * np.arange(self.count + 1))
        middles = (edges[:-1] + edges[1:]) / 2
        return self.step_means(edges[:-1], np.interp(middles, times, values))

    def measured(self, times: np.ndarray, values: np.ndarray, rate: Rate) -> np.ndarray:
        """An output at each sample, interpolated where it was measured about that often.

        Across a gap, or between the stamps of a slower sensor, a sample is missing unless it is
        the nearest to a measurement. Within an outage all are.
        """
        from scipy.interpolate import PchipInterpolator

        result = np.full(self.count, np.nan)
        for span, rows, positions in self._blocks(times):
            samples = np.arange(float(span.stop - span.start))
            distinct = np.flatnonzero(np.diff(positions, prepend=-np.inf))
            knots = positions[distinct]
            if len(knots) < 2:
                result[span][samples == np.rint(knots[0])] = values[rows][0]
                continue
            steps = rows.start + distinct[1:] - 1
            reach = np.where(rate.gaps[steps], 0.5, np.inf)  # in samples, from a step's ends
            reach[rate.steps[steps] > OUTAGE * rate.usual[steps]] = 0
            reach[rate.usual[steps] > GAP[0] * self.dt] = 0.5

            step = (knots.searchsorted(samples, "right") - 1).clip(0, len(knots) - 2)
            distance = np.minimum(np.abs(samples - knots[step]), np.abs(knots[step + 1] - samples))
            inside = samples.clip(knots[0], knots[-1])
            known = (distance <= reach[step]) & (np.abs(samples - inside) <= 0.5)
            curve = PchipInterpolator(knots, values[rows][distinct])
            result[span] = np.where(known, curve(inside), np.nan)
        return result


def _latest(positions: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    first_samples = np.ceil(positions).clip(0, count).astype(np.int64)
    return np.r_[np.nan, values].repeat(np.diff(first_samples, prepend=0, append=count))


def with_holes_filled(
    times: np.ndarray, values: np.ndarray, rate: Rate, dt: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An input with entries for its dropped rows: on a straight line, or NaN in an outage.

    Returns:
        The times, the values, and the times of the entries that were filled in.
    """
    gaps = np.flatnonzero(rate.gaps)
    steps, usual = rate.steps[gaps], rate.usual[gaps]
    outage = steps > OUTAGE * np.maximum(usual, dt)
    parts = np.rint(steps / usual)  # of each gap, in usual steps
    counts = np.where(outage, 1, parts.clip(2, MOST_PARTS) - 1).astype(np.int64)
    gap_of_entry = np.repeat(np.arange(len(gaps)), counts)
    number_in_gap = np.arange(1, len(gap_of_entry) + 1) - (np.cumsum(counts) - counts)[gap_of_entry]
    share = number_in_gap / np.where(outage, steps / usual, counts + 1)[gap_of_entry]

    before, lost = gaps[gap_of_entry], outage[gap_of_entry]
    new_times = times[before] + share * rate.steps[before]
    new_values = values[before] + share * (values[before + 1] - values[before])
    new_values[lost] = np.nan
    filled = new_times[~np.isnan(new_values)]
    return (
        np.insert(times, before + 1, new_times),
        np.insert(values, before + 1, new_values),
        filled,
    )
