"""From a time column, of numbers or of dates, to the sampling grid."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from torchsysid.data.reading import cells, dates
from torchsysid.data.reading.grid import Grid, fit_grid, is_descending
from torchsysid.data.reading.table import Table
from torchsysid.errors import DataError, SettingError

SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_PACKED = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([0-2]\d([0-5]\d){1,2})?")


@dataclass(frozen=True)
class Timing:
    """What the caller said about time. See `read` for each field."""

    dt: float | None
    time_unit: str | None
    time_format: str | None
    timezone: str | None

    def grid(
        self, table: Table, where: list[int], signals: list[np.ndarray], missing: Sequence[str]
    ) -> tuple[Grid, list[np.ndarray]]:
        """Fit the grid to the columns at `where`, and drop wholly missing rows from `signals`."""
        stamps = stamps_of(table, where, missing, self.time_format)
        absent = stamps.isna().to_numpy()
        if absent.any():
            orphans = absent & ~np.isnan(signals).all(0)
            if orphans.any():
                raise DataError(
                    f"row {stamps.index[orphans.argmax()]} has values but no time. "
                    "Fill its time in, or delete the row."
                )
            stamps, signals = stamps[~absent], [values[~absent] for values in signals]
        grid = self._numeric(stamps) if stamps.dtype.kind in "iuf" else self._dated(stamps)
        return grid, signals

    def _numeric(self, stamps: pd.Series) -> Grid:
        form = packed_format(stamps)
        if form and not self.time_unit:
            raise DataError(
                f"the time {stamps.iloc[0]:.0f} in row {stamps.index[0]} may be a date or a count. "
                f"Pass time_format={form!r}, or time_unit=."
            )
        newest_first = is_descending(steps_of(stamps))
        if newest_first:
            stamps = stamps.iloc[::-1]
        steps = steps_of(stamps)
        if self.time_unit:
            steps *= SECONDS[self.time_unit]
        grid = fit_grid(steps, stamps.index, self.dt)
        if grid.dt and not self.time_unit and (unit := _calendar_unit(stamps.iloc[0], grid.dt)):
            warnings.warn(
                f"The time column looks like dates counted in {unit!r}, and dt={grid.dt:g} is in "
                f"the column's unit. Pass time_unit={unit!r} for seconds.",
                stacklevel=5,
            )
        return replace(grid, newest_first=newest_first)

    def _dated(self, stamps: pd.Series) -> Grid:
        """Of the ways to read the dates, take the one that makes time even."""
        grids, faults = {}, []
        for form, instants in dates.readings(stamps, self.time_format).items():
            try:
                grids[form] = self._instants(instants)
            except DataError as fault:
                faults.append(fault)
        if not grids:
            raise faults[0]
        grids = {form: grid for form, grid in grids.items() if grid.samples is None} or grids
        first, *others = grids.values()
        if not all(map(first.equals, others)):
            raise DataError(
                f"dates such as {stamps.iloc[0]!r} in row {stamps.index[0]} can be read in more "
                f"than one order. Pass {' or '.join(f'time_format={form!r}' for form in grids)}."
            )
        return first

    def _instants(self, instants: pd.Series) -> Grid:
        newest_first = is_descending(steps_of(instants))
        if newest_first:  # before the zone is applied, which tells a repeated hour by its order
            instants = instants.iloc[::-1]
        if self.timezone and instants.dt.tz is None:
            instants = _localize(instants, self.timezone)
        local = instants.dt.tz is None
        steps = steps_of(instants)
        grid = fit_grid(steps, instants.index, self.dt)
        if local and grid.dt and grid.samples is not None:
            after = instants.iloc[1 + np.flatnonzero(np.abs(steps - 3600 - grid.dt) < grid.dt / 2)]
            spring = after.dt.month.isin([3, 4, 9, 10]) & (after.dt.day_of_week == 6)
            for row in after.index[spring & (after.dt.hour <= 4)][:1]:
                warnings.warn(
                    f"The hour missing before row {row} was read as a gap. If the clocks went "
                    "forward then, pass timezone=, such as 'Europe/Paris'.",
                    stacklevel=6,
                )
        return replace(grid, newest_first=newest_first)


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
    if column.dtype.kind == "i":  # nanoseconds since 1970 do not fit a float
        return column
    first = [str(cell) for cell in column.iloc[:20].dropna()]
    if sum(bool(cells.marks(cells.plain(cell))) for cell in first) >= len(first) / 2:
        return pd.Series(table.numbers(where[0], missing), column.index, copy=False)
    return column.mask(column.isin(missing)) if column.dtype == object else column


def steps_of(stamps: pd.Series) -> np.ndarray:
    """The differences of numbers, in their own unit, or of instants, in seconds."""
    if stamps.dtype.kind == "M":
        ticks = stamps.astype(np.int64).to_numpy()
        return np.diff(ticks) / round(1 / SECONDS[stamps.dt.unit])
    values = stamps.to_numpy(np.int64 if stamps.dtype.kind == "i" else np.float64)
    return np.diff(values).astype(np.float64, copy=False)


def packed_format(stamps: pd.Series) -> str | None:
    """The `strptime` format of numbers that may be dates, such as 20240131."""
    first, last = (f"{stamps.iloc[end]:.15g}" for end in (0, -1))
    if _PACKED.fullmatch(first) and _PACKED.fullmatch(last):
        return "%Y%m%d%H%M%S"[: len(first) - 2]
    return None


def _localize(instants: pd.Series, timezone: str) -> pd.Series:
    try:
        pd.Timestamp(0, tz=timezone)
    except (KeyError, ValueError):
        raise SettingError(f"timezone must be like 'Europe/Paris', got {timezone!r}.") from None
    try:
        return instants.dt.tz_localize(timezone, ambiguous="infer")
    except Exception as cause:  # its type depends on the version of pandas
        raise DataError(f"the times do not fit timezone={timezone!r}: {cause}") from None


def _calendar_unit(start: float, dt: float) -> str | None:
    """The unit in which `start` is a recent date, counted as Unix or a spreadsheet does."""
    for unit in ("ms", "us", "ns"):
        if 9e8 < start * SECONDS[unit] < 3e9:
            return unit
    seconds = dt * SECONDS["d"]
    whole_seconds = abs(seconds - round(seconds)) < 1e-3 * min(seconds, 1)
    return "d" if 35_000 < start < 60_000 and whole_seconds and dt != round(dt, 4) else None
