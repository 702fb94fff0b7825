"""Rows that share a time stamp."""

from dataclasses import replace

import numpy as np

from torchsysid.data.reading.grid import fit_grid
from torchsysid.data.reading.logs import Channel, Log
from torchsysid.data.reading.timing import Clock
from torchsysid.errors import DataError

FEW = 0.1  # of the rows. More repeats than that, with other values, come from a coarse clock.


def with_distinct_stamps(log: Log, clock: Clock, dt: float | None, notes: list[str]) -> Log:
    """The log with a time of its own for each row."""
    steps = np.diff(clock.times)
    repeats = np.flatnonzero(steps == 0) + 1
    if not len(repeats):
        return log
    if len(repeats) == len(steps):
        raise DataError(
            f"row {clock.rows[1]} repeats the time of the row before, and so do all the others. "
            "Name another column with time=, or leave it out and pass dt=."
        )
    if dt and fit_grid(steps, dt):  # an even grid's stamps, rounded
        return replace(log, clock=replace(clock, times=dt * np.arange(len(clock.times))))
    outputs = [channel for channel in log.channels if not channel.choice.is_input] or log.channels
    if len(repeats) <= max(FEW * len(steps), 1) or not any(_changes(c, repeats) for c in outputs):
        return _merged(log, clock, repeats, notes)
    if not dt:
        raise DataError(
            f"row {clock.rows[repeats[0]]} repeats the time of the row before, as do "
            f"{len(repeats) - 1:,} more. Delete repeated rows, or if the stamps are rounded pass "
            f"dt= (about {steps.mean():.3g})."
        )
    notes.append("Rows that share a stamp were spread evenly over the clock's resolution.")
    return replace(log, clock=replace(clock, times=_spread(clock.times)))


def _changes(channel: Channel, rows: np.ndarray) -> bool:
    """Whether any of these rows has another value than the row before."""
    return bool((np.abs(channel.values[rows] - channel.values[rows - 1]) > 0).any())


def _merged(log: Log, clock: Clock, repeats: np.ndarray, notes: list[str]) -> Log:
    """Keep each stamp's last value, which is the one that lasts.

    A step test may start with a row before the step and a row after it. There the first row
    moves one step back, or the record would lose the step.
    """
    times = clock.times.copy()
    note = f"{len(repeats):,} row(s) repeat a stamp, from row {clock.rows[repeats[0]]}"
    inputs = [channel for channel in log.channels if channel.choice.is_input]
    at_start = repeats[times[repeats] == times[0]]
    if any(_changes(channel, at_start) for channel in inputs):
        times[0] -= np.median(np.diff(np.unique(times))[:5])
        note += ". The first row, from before the input's step, was put one sample earlier"
    last = np.flatnonzero(np.r_[np.diff(times) > 0, True])
    if len(last) < len(times):
        note += ". Of rows with one stamp, the last counts"
    notes.append(f"{note}.")

    first = np.r_[0, last[:-1] + 1]
    channels = []
    for channel in log.channels:
        absent = np.isnan(channel.values) if channel.empty is None else channel.empty
        latest = np.maximum.accumulate(np.where(absent, 0, np.arange(len(times))))
        channels.append(channel.take(np.maximum(latest[last], first)))
    merged = replace(clock, times=times[last], rows=clock.rows[last])
    return replace(log, channels=channels, clock=merged)


def _spread(times: np.ndarray) -> np.ndarray:
    stamps, first, counts = np.unique(times, return_index=True, return_counts=True)
    place_in_tick = np.arange(len(times)) - first.repeat(counts)
    return times + np.diff(stamps).min() * place_in_tick / counts.repeat(counts)
