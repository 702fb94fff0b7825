"""A channel's values at its own times, and their values on an even grid."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchsysid.data.reading.logs import Choice
from torchsysid.data.reading.rates import GAP, OUTAGE, Rate
from torchsysid.data.record import spans

ON_GRID = 1e-3  # of a step: a stamp this near a sample is at it, whatever rounding it has had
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

    @property
    def end(self) -> float:
        """The time of the last sample."""
        return self.start + (self.count - 1) * self.dt

    def positions(self, times: np.ndarray) -> np.ndarray:
        """Times, counted in samples."""
        positions = (times - self.start) / self.dt
        nearest = np.rint(positions)
        return np.where(np.abs(positions - nearest) < ON_GRID, nearest, positions)

    def latest(self, times: np.ndarray, values: np.ndarray) -> np.ndarray:
        """At each sample, the last value up to then; NaN before the first."""
        return self._latest(self.positions(times), values)

    def _latest(self, positions: np.ndarray, values: np.ndarray) -> np.ndarray:
        first_samples = np.ceil(positions).clip(0, self.count).astype(np.int64)
        return np.r_[np.nan, values].repeat(np.diff(first_samples, prepend=0, append=self.count))

    def step_means(self, times: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The mean from each sample to the next, of an input that keeps each value until its next.

        That is the value at the sample, plus each change times the share of the step after it.
        """
        positions = self.positions(times)
        step_of_change = np.floor(positions[1:])
        share_after = step_of_change + 1 - positions[1:]
        within = (share_after < 1) & (step_of_change >= 0) & (step_of_change < self.count)
        areas = (np.diff(values) * share_after)[within]
        changes = np.bincount(step_of_change[within].astype(np.int64), areas, self.count)
        return self._latest(positions, values) + changes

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

        positions = self.positions(times)
        if len(times) < 2:
            return np.where(np.arange(self.count) == np.rint(positions[0]), values[0], np.nan)
        reach = np.where(rate.gaps, 0.5, np.inf)  # in samples, from the ends of each step
        reach[rate.steps > OUTAGE * rate.usual] = 0
        reach[rate.usual > GAP[0] * self.dt] = 0.5

        result = np.empty(self.count)
        for span in spans(self.count):
            samples = np.arange(span.start, span.stop, dtype=np.float64)
            first, last = positions.searchsorted(samples[[0, -1]])
            near = slice(max(first - 3, 0), last + 3)  # a slope depends on the neighbours
            knots, distinct = np.unique(positions[near], return_index=True)
            step = (knots.searchsorted(samples, "right") - 1).clip(0, len(knots) - 2)
            distance = np.minimum(np.abs(samples - knots[step]), np.abs(knots[step + 1] - samples))
            curve = PchipInterpolator(knots, values[near][distinct])
            known = distance <= reach[near][distinct[step + 1] - 1]
            result[span] = np.where(known, curve(samples.clip(knots[0], knots[-1])), np.nan)
        return result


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
