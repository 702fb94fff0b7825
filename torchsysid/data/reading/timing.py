"""From a time column, of numbers or of dates, to each row's time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pandas as pd

from torchsysid.data.reading import cells, dates
from torchsysid.data.reading.request import SECONDS, Request
from torchsysid.data.reading.table import Table
from torchsysid.errors import DataError, SettingError

_PACKED = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([0-2]\d([0-5]\d){1,2})?")
LEAP = 5  # times the usual step: a longer one speaks against a way of reading the stamps
NUMBERS, LOCAL_DATES, ZONED_DATES = "numbers", "dates without a zone", "dates with a zone"


@dataclass(frozen=True)
class Clock:
    """When some rows were recorded, from the oldest on, in the unit of `dt`.

    Attributes:
        origin: The first stamp. It is kept apart, since a float cannot hold a date in nanoseconds.
        times: Each row's time from `origin`.
        rows: Each row's number in the file.
        kind: `NUMBERS`, `LOCAL_DATES` or `ZONED_DATES`.
        newest_first: Whether the file lists the rows from the newest to the oldest.
        doubt: A warning about how the stamps were read.
    """

    origin: Fraction
    times: np.ndarray
    rows: pd.Index
    kind: str = NUMBERS
    newest_first: bool = False
    doubt: str | None = None


def stamps_of(
    table: Table, where: list[int], missing: Sequence[str], time_format: str | None = None
) -> pd.Series:
    """The stamps in a column, or in a date and a clock column: numbers, instants or text."""
    column = table.columns[where[0]]
    if len(where) == 2:
        clock = table.columns[where[1]]
        joined = column.astype(str) + " " + clock.astype(str)
        return joined.where(column.notna() & clock.notna())
    if column.dtype.kind in "mM":
        return column
    if time_format:
        whole = column.convert_dtypes() if column.dtype.kind == "f" else column
        return whole.astype(str).where(column.notna())
    if column.dtype.kind in "iu":  # nanoseconds since 1970 do not fit a float
        return column
    first = [str(cell) for cell in column.iloc[:20].dropna()]
    if sum(bool(cells.marks(cells.plain(cell))) for cell in first) >= len(first) / 2:
        return pd.Series(table.numbers(where[0], missing), column.index, copy=False)
    return column.mask(column.isin(missing)) if column.dtype == object else column


def parsed(stamps: pd.Series, request: Request) -> pd.Series:
    """Stamps without missing ones, as numbers or as instants."""
    if stamps.dtype.kind in "iuf":
        form = packed_format(stamps)
        if form and not request.time_unit:
            raise DataError(
                f"the time {stamps.iloc[0]:.0f} in row {stamps.index[0]} may be a date or a count. "
                f"Pass time_format={form!r}, or time_unit=."
            )
        return stamps
    readings = dates.readings(stamps, request.time_format)
    first, *others = forms = _likely_forms(readings) if len(readings) > 1 else list(readings)
    if not all(np.array_equal(steps_of(readings[first]), steps_of(readings[o])) for o in others):
        raise DataError(
            f"dates such as {stamps.iloc[0]!r} in row {stamps.index[0]} can be read in more "
            f"than one order. Pass {' or '.join(f'time_format={form!r}' for form in forms)}."
        )
    return readings[first]


def _likely_forms(readings: dict[str, pd.Series]) -> list[str]:
    """The orders of day, month and year that do not make time leap where another order does not."""
    longest, leaps = {}, {}
    for form, instants in readings.items():
        steps = np.diff(np.sort(ticks_of(instants), kind="stable"))
        steps = steps[steps > 0]
        longest[form] = steps.max(initial=0)
        leaps[form] = len(steps) > 0 and longest[form] > LEAP * np.quantile(
            steps, 0.25, method="lower"
        )
    least = min(longest.values())
    return [form for form in readings if not (leaps[form] and longest[form] > LEAP * least)]


def clock_of(stamps: pd.Series, request: Request) -> Clock:
    """The times of `parsed` stamps, which must rise or fall throughout."""
    dated = stamps.dtype.kind == "M"
    if dated and stamps.dt.tz is None and stamps.iloc[0].date() == dates.EPOCH.date():
        stamps = _past_midnight(stamps)
    newest_first = is_descending(steps_of(stamps))
    if newest_first:  # before the zone is applied, which tells a repeated hour by its order
        stamps = stamps.iloc[::-1]
    if dated and request.timezone and stamps.dt.tz is None:
        stamps = _localize(stamps, request.timezone)

    unit = stamps.dt.unit if dated else request.time_unit
    tick = Fraction(str(SECONDS[unit])) if unit else Fraction(1)
    ticks = ticks_of(stamps)
    times = (ticks - ticks[0]) / tick.denominator
    times *= tick.numerator
    steps = np.diff(times)
    if (backwards := steps < 0).any():
        at = backwards.argmax()
        raise DataError(
            f"time runs backwards at row {stamps.index[at + 1]}, by {-steps[at]:g}. Sort the rows "
            "or split the file. At midnight add the date, and at a clock change pass timezone=."
        )
    if not dated:
        kind, doubt = NUMBERS, None if unit else _doubt_of_unit(ticks[0], steps)
    elif stamps.dt.tz is None:
        kind, doubt = LOCAL_DATES, _doubt_of_zone(stamps, steps)
    else:
        kind, doubt = ZONED_DATES, None
    return Clock(Fraction(ticks[0].item()) * tick, times, stamps.index, kind, newest_first, doubt)


def ticks_of(stamps: pd.Series) -> np.ndarray:
    """Numbers as they are, and instants as counts of their resolution."""
    if stamps.dtype.kind == "M":
        return pd.DatetimeIndex(stamps).asi8
    return stamps.to_numpy(np.int64 if stamps.dtype.kind in "iu" else np.float64)


def steps_of(stamps: pd.Series) -> np.ndarray:
    """The differences of numbers, in their own unit, or of instants, in seconds."""
    steps = np.diff(ticks_of(stamps))
    if stamps.dtype.kind == "M":
        return steps / round(1 / SECONDS[stamps.dt.unit])
    return steps.astype(np.float64, copy=False)


def is_descending(steps: np.ndarray) -> bool:
    """Whether time steps back more often than forward."""
    return bool(np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0))


def packed_format(stamps: pd.Series) -> str | None:
    """The `strptime` format of numbers that may be dates, such as 20240131."""
    first, last = (f"{stamps.iloc[end]:.15g}" for end in (0, -1))
    if _PACKED.fullmatch(first) and _PACKED.fullmatch(last):
        return "%Y%m%d%H%M%S"[: len(first) - 2]
    return None


def _past_midnight(clock: pd.Series) -> pd.Series:
    """Clock times without a date, counted on where they start again within a few steps."""
    steps = steps_of(clock)
    if not len(steps):
        return clock
    days = -np.rint(steps / SECONDS["d"])
    usual = np.median(steps)
    wrapped = steps + days * SECONDS["d"]
    midnight = (steps * usual < 0) & (np.abs(wrapped) <= LEAP * abs(usual))
    return clock + np.r_[0, np.cumsum(days * midnight)].astype("m8[D]")


def _localize(instants: pd.Series, timezone: str) -> pd.Series:
    try:
        pd.Timestamp(0, tz=timezone)
    except KeyError, ValueError:
        raise SettingError(f"timezone must be like 'Europe/Paris', got {timezone!r}.") from None
    try:
        return instants.dt.tz_localize(timezone, ambiguous="infer")
    except Exception as cause:  # its type depends on the version of pandas
        raise DataError(f"the times do not fit timezone={timezone!r}: {cause}") from None


def _doubt_of_zone(instants: pd.Series, steps: np.ndarray) -> str | None:
    """A warning if an hour is missing early on a Sunday in a month when clocks go forward."""
    if steps.max(initial=0) <= SECONDS["h"]:
        return None
    usual = np.quantile(steps, 0.25, method="lower")
    an_hour_more = np.abs(steps - usual - SECONDS["h"]) < min(usual, SECONDS["h"]) / 2
    after = instants.iloc[1 + np.flatnonzero(an_hour_more)]
    spring = after.dt.month.isin([3, 4, 9, 10]) & (after.dt.day_of_week == 6) & (after.dt.hour <= 4)
    if not spring.any():
        return None
    return (
        f"The hour missing before row {spring.idxmax()} was read as a gap. If the clocks went "
        "forward then, pass timezone=, such as 'Europe/Paris'."
    )


def _doubt_of_unit(start: float, steps: np.ndarray) -> str | None:
    """A warning if `start` is a recent date, counted as Unix or a spreadsheet does."""
    units = [unit for unit in ("ms", "us", "ns") if 9e8 < start * SECONDS[unit] < 3e9]
    if 35_000 < start < 60_000 and len(steps):
        step = float(np.median(steps))
        seconds = step * SECONDS["d"]
        whole_seconds = abs(seconds - round(seconds)) < 1e-3 * min(seconds, 1)
        if whole_seconds and abs(step - round(step, 4)) > 1e-9:
            units = ["d"]
    if not units:
        return None
    return (
        f"The time column looks like dates counted in {units[0]!r}, and dt is in the column's "
        f"unit. Pass time_unit={units[0]!r} for seconds."
    )
