"""Checking the rows' order and spacing against a time column that the caller did not name."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from torchsysid.data.reading import cells, dates
from torchsysid.data.reading.grid import StepConflict, fit_grid
from torchsysid.data.reading.request import SECONDS
from torchsysid.data.reading.table import Table
from torchsysid.data.reading.timing import is_descending, packed_format, stamps_of, steps_of
from torchsysid.errors import DataError

FIRST_CELLS = 20  # of a column, which show whether it holds dates
# Below this share of rows with a new stamp, repeats come from a coarse clock, not from repeated
# rows. It is two rows to a stamp, and a margin for the first and last stamps.
COARSE = 0.55

_UNIT = r"(?:[mnuμ]|milli|micro|nano)?(?:s|secs?|seconds?)|mins?|minutes?|h|hrs?|hours?|d|days?"
# `T (°C)` is a temperature and `Ts` a sample time, so `t` takes only a unit of time, set apart.
_TIME_NAME = re.compile(
    rf"\W*time(?:[_-]?stamp)?(?:[(\[].*|[\W_]*(?:in_?)?(?:{_UNIT}|utc))?"
    rf"|t(?:[\W_]+(?:in_?)?(?:{_UNIT})\W*)?"
)


@dataclass(frozen=True)
class TimeColumn:
    """A column, or a date column and a clock column, that tells when the rows were recorded.

    Attributes:
        where: The columns' positions.
        names: The columns' names.
        rows: The numbers of the rows that have a stamp.
        distances: How many samples each of those rows lies after the one before.
        readings: The steps between the stamps, for each way in which they can be read.
        dated: Whether the stamps have dates, and so cannot be anything but time.
    """

    where: list[int]
    names: list[str]
    rows: pd.Index
    distances: np.ndarray
    readings: list[np.ndarray]
    dated: bool

    @property
    def argument(self) -> str | list[str]:
        """What `time=` takes to name it."""
        return self.names[0] if len(self.names) == 1 else self.names

    @property
    def is_coarse(self) -> bool:
        """Whether two rows or more share each stamp."""
        return bool(np.count_nonzero(self.readings[0]) <= COARSE * self.distances.sum())

    def merit(self) -> tuple[bool, bool, bool]:
        """Stamps for every row are the best evidence; then dates; then a name other than `t`."""
        spelled_out = "time" in cells.name_key(self.names[0])
        return not self.is_coarse, self.dated, spelled_out


def check_rows(
    table: Table, channels: list[int], missing: Sequence[str], dt: float | None
) -> tuple[bool, str | None]:
    """Refuse rows that a time column shows to be uneven.

    Returns:
        Whether the newest row is the first, and a warning if the stamps cannot tell.
    """
    column, fault = find_time(table, channels, missing)
    if column is None:
        doubt = fault and (
            f"The rows' order and spacing were not checked, because {fault} Name the time "
            "column with time=, or pass time=False if the rows are in order and evenly spaced."
        )
        return False, doubt
    newest_first = _is_newest_first(column, dt)
    if not column.is_coarse:
        return newest_first, None
    name = column.argument
    repeats = column.rows[1:][column.readings[0] == 0]
    values = pd.concat([table.columns[position] for position in channels], axis=1)
    if values.loc[repeats].equals(values.shift().loc[repeats].astype(values.dtypes)):
        raise DataError(
            f"the rows are not evenly spaced in time: row {repeats[0]} repeats the stamp and the "
            f"values of the row before, as do {len(repeats) - 1:,} more. Pass time={name!r} to "
            "drop the repeats, or time=False to take each row as a sample."
        )
    return newest_first, (
        f"Several rows share each stamp in {name!r}, and each was taken as a sample of its own. "
        f"Pass time={name!r} to place them by their stamps, or time=False if that is right."
    )


def find_time(
    table: Table, channels: list[int], missing: Sequence[str]
) -> tuple[TimeColumn | None, str | None]:
    """The column that best tells the rows' time, and the fault of one that should but cannot."""
    columns, fault = [], None
    for where, dated in candidates(table, channels):
        try:
            column = _time_column(table, where, dated, missing)
        except DataError as error:
            fault = str(error)
            continue
        if column is not None:
            columns.append(column)
    return max(columns, key=TimeColumn.merit, default=None), fault


def candidates(table: Table, channels: list[int]) -> Iterator[tuple[list[int], bool]]:
    """The positions of the columns that may be time, and whether those have dates."""
    length = len(table.columns[channels[0]]) if channels else max(map(len, table.columns))
    forms = {
        position: _form(column)
        for position, column in enumerate(table.columns)
        if position not in channels and len(column) == length
    }
    for position, form in forms.items():
        structure, _, field = table.names[position].rpartition(".")
        if form == "date":
            clocks = [
                beside for beside in (position + 1, position - 1) if forms.get(beside) == "clock"
            ]
            yield [position, *clocks[:1]], True
        elif form == "date and clock":
            yield [position], True
        elif form == "clock" or _is_time_name(table.names[position]):
            yield [position], False
        elif _is_time_name(field) and all(
            table.names[channel].startswith(f"{structure}.") for channel in channels[:1]
        ):
            yield [position], False  # as `run.t` is for `run.y`


def _is_time_name(name: str) -> bool:
    return bool(_TIME_NAME.fullmatch(cells.name_key(name)))


def _form(column: pd.Series) -> str | None:
    """Whether a column's first cells are a `"date"`, a `"clock"`, a `"date and clock"` or none."""
    if column.dtype.kind in "biufc":
        return None
    first = column.dropna().iloc[:FIRST_CELLS].astype(str)
    stamps = [text for text in map(cells.plain, first) if cells.is_stamp(text)]
    if len(stamps) <= len(first) / 2:
        return None
    if all(map(cells.is_clock, stamps)):
        return "clock"
    return "date and clock" if ":" in "".join(stamps) else "date"


def _time_column(
    table: Table, where: list[int], dated: bool, missing: Sequence[str]
) -> TimeColumn | None:
    """Read the stamps, unless they are not the rows' time.

    They are not if most rows lack one, if they are constant, or if they rise and fall without
    being dates.
    """
    stamps = stamps_of(table, where, missing)
    present = stamps.notna().to_numpy()
    if stamps.dtype.kind not in "iufmM":  # text such as "Bad" stands for an absent stamp
        present = present & stamps.astype(str).str.contains("[0-9]").to_numpy()
    if not present.all():
        stamps = stamps[present]
    names = [table.name(position) for position in where]
    if len(stamps) <= max(len(present) / 2, 1):
        return None
    if (stamps == stamps.iloc[0]).all():
        if "time" in cells.name_key(names[0]) and _is_time_name(names[0]):
            raise DataError(f"every row has the same stamp in {names[0]!r}.")
        return None
    readings = [steps for steps in _readings(stamps, dated) if steps.any()]
    if not dated:
        readings = [steps for steps in readings if steps.min() >= 0 or steps.max() <= 0]
    if not readings:
        return None
    distances = np.diff(np.flatnonzero(present))
    return TimeColumn(where, names, stamps.index, distances, readings, dated)


def _readings(stamps: pd.Series, dated: bool) -> list[np.ndarray]:
    """The steps between the stamps, for each way in which they can be read."""
    if stamps.dtype.kind in "iuf":
        form = packed_format(stamps)
        if form is None:
            return [steps_of(stamps)]
        instants = pd.to_datetime(stamps.astype("int64").astype(str), format=form, errors="coerce")
        return [steps_of(stamps)] if instants.hasnans else [steps_of(stamps), steps_of(instants)]
    readings = [steps_of(instants) for instants in dates.readings(stamps, None).values()]
    if dated:
        return readings
    day = SECONDS["d"]  # a clock without a date starts again at midnight
    return readings + [steps - day * np.rint(steps / day) for steps in readings]


def _is_newest_first(column: TimeColumn, dt: float | None) -> bool:
    """The direction in which the rows are even. If there is none, an error names the worst row."""
    for steps in sorted(column.readings, key=is_descending):
        forward = -steps if is_descending(steps) else steps
        if _is_even(forward, dt):
            return is_descending(steps)
        # A row without a stamp is either spacing, as above, or a sample between its neighbours.
        if _is_even(np.repeat(forward / column.distances, column.distances), dt):
            return is_descending(steps)

    steps = min(column.readings, key=np.ptp)
    usual = np.median(steps[steps != 0])
    worst = int(np.abs(steps / column.distances - usual).argmax())
    name = column.argument
    raise DataError(
        f"the rows are not evenly spaced in time: {name!r} steps by {steps[worst]:g} at row "
        f"{column.rows[worst + 1]}, and usually by {usual:g}. Pass time={name!r} to place the rows "
        "by their stamps, or time=False to take them as they are, in order and evenly spaced."
    )


def _is_even(steps: np.ndarray, dt: float | None) -> bool:
    """Whether `time=` would find a grid without gaps.

    Rounded stamps can need a sample time to be told from dropped or repeated rows. The caller's
    `dt` is tried for that, but may be in another unit, and so is never held against the stamps.
    """
    sample_times: list[float | None] = [None, dt] if dt else [None]
    if np.count_nonzero(steps) < COARSE * len(steps):
        sample_times.append(float(steps.mean()))
    for sample_time in sample_times:
        try:
            grid = fit_grid(steps, sample_time)
        except StepConflict:
            continue
        if grid is not None and grid.samples is None:
            return True
    return False
