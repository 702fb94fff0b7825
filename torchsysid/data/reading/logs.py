"""The chosen channels of a table, with the times of their rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import pandas as pd

from torchsysid.data.reading.request import Request
from torchsysid.data.reading.spacing import check_rows
from torchsysid.data.reading.table import EmptyColumn, Table
from torchsysid.data.reading.timing import Clock, clock_of, parsed, stamps_of
from torchsysid.errors import DataError, SettingError

_COUNTER = re.compile(r"(?:sample|scan|record|point|seq|sequence)s?\W*(?:no|number)?|[xn#]", re.I)
REVERSED = (
    "Time runs from the newest row to the oldest, so the rows were reversed. "
    "Pass time=False to keep their order."
)


@dataclass(frozen=True)
class Choice:
    """A chosen channel.

    Attributes:
        name: Its name in the record.
        key: Its column's position, or in a long table its tag's number.
        is_input: Whether it is an input rather than an output.
        hold: Whether the caller said that it is logged on change.
    """

    name: str
    key: int
    is_input: bool
    hold: bool


@dataclass(frozen=True)
class Channel:
    """A channel's value in each row, and which of its NaN are empty cells, where that matters."""

    choice: Choice
    values: np.ndarray
    empty: np.ndarray | None = None

    def take(self, rows: np.ndarray | slice) -> Channel:
        """The channel in some of the rows."""
        empty = None if self.empty is None else self.empty[rows]
        return Channel(self.choice, self.values[rows], empty)


@dataclass(frozen=True)
class Log:
    """Channels that share their rows, from the oldest on.

    Attributes:
        channels: The channels.
        clock: The rows' times. Without one, the rows are taken as evenly spaced.
        source: Which of the files the rows are from.
    """

    channels: list[Channel]
    clock: Clock | None
    source: int = 0


def wide_log(
    table: Table, choices: Sequence[Choice], time: list[int], request: Request, notes: list[str]
) -> Log:
    """The channels of a table that has a column for each."""
    positions = [choice.key for choice in choices]
    lengths = {table.name(i): len(table.columns[i]) for i in positions + time}
    if len(set(lengths.values())) > 1:
        raise DataError(f"the chosen columns differ in length: {lengths}.")
    for position in positions + time:
        table.require_computed(position)
    channels = [Channel(choice, table.numbers(choice.key, request.marks)) for choice in choices]
    for channel in channels:
        require_values(channel)
    channels = _with_empty_cells(table, channels)
    if not time:
        return _without_time(table, channels, request, notes)

    stamps = stamps_of(table, time, request.marks, request.time_format)
    if not request.time_unit and (clock := _by_stated_step(table, stamps, notes)):
        return Log(channels, clock)
    name = table.name(time[0])
    if _COUNTER.fullmatch(name) and not (request.dt or request.time_unit) and _is_count(stamps):
        notes.append(
            f"Column {name!r} counts samples, so dt=1 is one sample. For a sample time in "
            "seconds, leave time= out and pass dt=."
        )
    if (absent := stamps.isna().to_numpy()).any():
        require_stamps(stamps, [channel.values for channel in channels])
        stamps, channels = stamps[~absent], [channel.take(~absent) for channel in channels]
    return timed_log(channels, parsed(stamps, request), request, notes)


def timed_log(
    channels: list[Channel], stamps: pd.Series, request: Request, notes: list[str]
) -> Log:
    """Channels in the file's order of rows, and their `parsed` stamps, as a log."""
    clock = clock_of(stamps, request)
    if clock.doubt:
        notes.append(clock.doubt)
    return Log(_reversed(channels, notes) if clock.newest_first else channels, clock)


def require_values(channel: Channel) -> None:
    """Refuse a channel that is missing throughout."""
    if np.isnan(channel.values[:1]).all() and np.isnan(channel.values).all():
        side = "inputs" if channel.choice.is_input else "outputs"
        raise EmptyColumn(f"column {channel.choice.name!r} has no values.", side)


def require_stamps(stamps: pd.Series, values: Sequence[np.ndarray]) -> None:
    """Refuse a row that has a value but no stamp."""
    absent = stamps.isna().to_numpy()
    if absent.all():
        raise DataError("the time column is empty. Leave time= out, and pass dt=.")
    orphans = absent & ~np.isnan(values).all(0)
    if orphans.any():
        raise DataError(
            f"row {stamps.index[orphans.argmax()]} has values but no time. "
            "Fill its time in, or delete the row."
        )


def _with_empty_cells(table: Table, channels: list[Channel]) -> list[Channel]:
    """Look the empty cells up, if a channel may have been logged on change."""
    incomplete = [bool(np.isnan(channel.values).any()) for channel in channels]
    may_hold = [channel.choice.is_input or channel.choice.hold for channel in channels]
    if table.empty_cells is None or not np.logical_and(incomplete, may_hold).any():
        return channels
    return [
        replace(channel, empty=table.empty_cells(channel.choice.key)) if has_nan else channel
        for channel, has_nan in zip(channels, incomplete, strict=True)
    ]


def _without_time(table: Table, channels: list[Channel], request: Request, notes: list[str]) -> Log:
    if request.time_unit or request.time_format or request.timezone:
        raise SettingError("time_unit, time_format and timezone describe a column; pass time=.")
    if table.doubt:
        notes.append(table.doubt)
    if request.time is False:
        return Log(channels, None)
    if table.stated_dt and not request.dt:
        step = f"{table.stated_dt:g}"
        notes.append(f"The file states a sample time of {step}. To use it, pass dt={step}.")
    positions = [channel.choice.key for channel in channels]
    newest_first, doubt = check_rows(table, positions, request.marks, request.dt)
    if doubt:
        notes.append(doubt)
    return Log(_reversed(channels, notes) if newest_first else channels, None)


def _by_stated_step(table: Table, stamps: pd.Series, notes: list[str]) -> Clock | None:
    """The rows' times from the step that the file states, if its stamps are absent or a count."""
    if table.stated_dt is None or table.stated_dt == 1:
        return None
    if not (stamps.isna().all() or _is_count(stamps)):
        return None
    notes.append(
        f"The time column does not hold times, so the sample time is the {table.stated_dt:g} that "
        "the file states above the table. If it does hold times, give their unit with time_unit=."
    )
    return Clock(Fraction(0), table.stated_dt * np.arange(len(stamps)), stamps.index)


def _is_count(stamps: pd.Series) -> bool:
    return stamps.dtype.kind in "iuf" and bool((np.diff(stamps.to_numpy(np.float64)) == 1).all())


def _reversed(channels: list[Channel], notes: list[str]) -> list[Channel]:
    notes.append(REVERSED)
    return [channel.take(slice(None, None, -1)) for channel in channels]
