"""What a file holds, before any channel is chosen. Faults are described rather than refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pandas as pd

from torchsysid.data.reading.choosing import time_columns
from torchsysid.data.reading.formats import Source, label, load, naming
from torchsysid.data.reading.grid import fit_grid
from torchsysid.data.reading.rates import rate_of
from torchsysid.data.reading.repeats import FEW
from torchsysid.data.reading.request import Request
from torchsysid.data.reading.spacing import candidates, find_time
from torchsysid.data.reading.suspects import Suspect, is_number, numbers_and_suspects
from torchsysid.data.reading.table import Table
from torchsysid.data.reading.tags import Tags, tag_columns, value_column
from torchsysid.data.reading.timing import NUMBERS, Clock, clock_of, parsed, stamps_of
from torchsysid.errors import DataError

ROUND_OFF = 1e-9  # of a step: a smaller spread comes from subtracting in floating point
MIXED = 0.5  # of the rows whose tag differs from the row before, if tags take turns


@dataclass(frozen=True)
class Spacing:
    """How a channel's stamps are spaced, in the unit of `dt`.

    Attributes:
        step: The sample time, if one is evident.
        shortest: The shortest step between two different stamps.
        longest: The longest step.
        spread: The standard deviation of the steps that are not gaps.
        gaps: The number of steps that lack one sample or more.
        row_after_longest: The row that ends the longest step.
        repeats: The number of rows with the stamp of the row before.
    """

    step: float | None
    shortest: float
    longest: float
    spread: float
    gaps: int
    row_after_longest: int
    repeats: int


@dataclass(frozen=True)
class Entry:
    """A column or a tag.

    Attributes:
        name: The name that chooses it.
        values: Its numbers, from the oldest on; NaN for any other cell.
        times: Their times from the file's first stamp, if those are known.
        spacing: How those are spaced, if there are several.
        suspects: Text among numbers, marks such as -9999, and values far from all others.
    """

    name: str
    values: np.ndarray
    times: np.ndarray | None
    spacing: Spacing | None
    suspects: list[Suspect]


@dataclass(frozen=True)
class Survey:
    """A file's contents.

    Attributes:
        rows: The number of rows of samples.
        time: The names of the columns with the stamps.
        in_seconds: Whether times are in seconds, rather than in the column's own unit.
        tags: The name of the column of tags, if the table is a long one.
        entries: The columns with numbers, or the tags.
        others: The names of the remaining columns.
        remarks: Faults of the stamps, and what else `read` would warn of.
    """

    rows: int
    time: list[str]
    in_seconds: bool
    tags: str | None
    entries: list[Entry]
    others: list[str]
    remarks: list[str]


def survey(source: Source, request: Request) -> Survey:
    """Describe a file, read with the options of the request."""
    with naming(label(source)):
        table = load(source, request.options)
        time = time_columns(table, request)
    if not time and request.time is not False:
        time = _likely_time(table, request)
    rows = len(table.columns[time[0]]) if time else max(map(len, table.columns))
    remarks = [table.doubt] if table.doubt else []
    if table.stated_dt:
        remarks.append(f"The file states a sample time of {table.stated_dt:g}.")

    stamps = None
    with _remarking(remarks):
        stamps = _stamps(table, time, request)

    clocks: dict[str, Clock] = {}
    if long_form := _long_form(table, time, stamps):
        tags, value = long_form
        used = [*time, tags.position, value]
        groups = table.columns[value].groupby(tags.of_row)
        columns = {tags.names[key]: own for key, own in groups if key != -1}
        if stamps is not None:
            tag_of_stamp = tags.of_row[table.columns[value].index.isin(stamps.index)]
            for key, own in stamps[tag_of_stamp >= 0].groupby(tag_of_stamp[tag_of_stamp >= 0]):
                with _remarking(remarks):
                    clocks[tags.names[key]] = clock_of(own, request)
    else:
        numeric = [i for i in range(len(table.names)) if i not in time and _has_numbers(table, i)]
        used = [*time, *numeric]
        columns = {table.name(i): table.columns[i] for i in numeric}
        if stamps is not None:
            with _remarking(remarks):
                timed = [name for name, column in columns.items() if len(column) == rows]
                clocks = dict.fromkeys(timed, clock_of(stamps, request))
    remarks += [clock.doubt for clock in clocks.values() if clock.doubt]
    if any(clock.newest_first for clock in clocks.values()):
        remarks.append("Time runs from the newest row to the oldest.")

    return Survey(
        rows=rows,
        time=[table.name(i) for i in time],
        in_seconds=bool(request.time_unit) or any(c.kind != NUMBERS for c in clocks.values()),
        tags=table.name(long_form[0].position) if long_form else None,
        entries=_entries(table, columns, clocks, request),
        others=[table.name(i) for i in range(len(table.names)) if i not in used],
        remarks=list(dict.fromkeys(remarks)),
    )


@contextmanager
def _remarking(remarks: list[str]) -> Iterator[None]:
    try:
        yield
    except DataError as fault:
        remarks.append(f"The stamps cannot be used: {fault}")


def _stamps(table: Table, time: list[int], request: Request) -> pd.Series | None:
    if not time:
        return None
    stamps = stamps_of(table, time, request.marks, request.time_format).dropna()
    return parsed(stamps, request) if len(stamps) else None


def _likely_time(table: Table, request: Request) -> list[int]:
    """The column that `read` would check; failing that, any with dates or the name of time."""
    column, _ = find_time(table, [], request.marks)
    return column.where if column else next((where for where, _ in candidates(table, [])), [])


def _long_form(table: Table, time: list[int], stamps: pd.Series | None) -> tuple[Tags, int] | None:
    """The tags and the column of values, if the rows are of several signals.

    They are if the tags take turns or the stamps repeat or start again. Otherwise the text may
    as well be a remark on each row.
    """
    for position in tag_columns(table) if time else ():
        tags = Tags.of(table, position)
        take_turns = np.mean(np.diff(tags.of_row) != 0) > MIXED if len(tags.of_row) > 1 else False
        if len(tags.names) > len(tags.of_row) / 2 or not (take_turns or _is_several(stamps)):
            continue
        try:
            return tags, value_column(table, tags, time)
        except DataError:
            continue
    return None


def _is_several(stamps: pd.Series | None) -> bool:
    if stamps is None:
        return False
    in_order = stamps.is_monotonic_increasing or stamps.is_monotonic_decreasing
    return not in_order or bool(stamps.duplicated().mean() > FEW)


def _has_numbers(table: Table, position: int) -> bool:
    column = table.columns[position].dropna()
    if column.dtype.kind in "biufcmM":
        return column.dtype.kind in "biuf" and len(column) > 0
    return any(is_number(cell) for cell in column.unique())


def _entries(
    table: Table, columns: dict[str, pd.Series], clocks: dict[str, Clock], request: Request
) -> list[Entry]:
    origin = min((clock.origin for clock in clocks.values()), default=0)
    distinct = {id(clock): clock for clock in clocks.values()}
    spacing_of = {key: _spacing(clock) for key, clock in distinct.items()}
    entries = []
    for name, column in columns.items():
        values, suspects = numbers_and_suspects(table, name, column, request.marks)
        times = spacing = None
        if clock := clocks.get(name):
            values, spacing = values[clock.rows], spacing_of[id(clock)]
            times = clock.times + float(clock.origin - origin)
        entries.append(Entry(name, values.to_numpy(), times, spacing, suspects))
    return entries


def _spacing(clock: Clock) -> Spacing | None:
    times, first_rows = np.unique(clock.times, return_index=True)
    if len(times) < 2:
        return None
    rate = rate_of(times)
    grid = fit_grid(rate.steps, None)
    step = grid.dt if grid else rate.evident
    gaps = rate.gaps
    if grid:
        gaps = np.zeros_like(gaps) if grid.samples is None else np.diff(grid.samples) > 1
    spread = float(rate.steps[~gaps].std())
    return Spacing(
        step=step,
        shortest=float(rate.steps.min()),
        longest=float(rate.steps.max()),
        spread=spread if spread > ROUND_OFF * rate.steps.max() else 0.0,
        gaps=int(gaps.sum()),
        row_after_longest=int(clock.rows[first_rows[rate.steps.argmax() + 1]]),
        repeats=len(clock.times) - len(times),
    )
