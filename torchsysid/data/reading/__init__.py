"""Reading records from files: text tables, Excel, Parquet, MATLAB and NumPy."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from torchsysid.data.reading import cells
from torchsysid.data.reading.formats import load
from torchsysid.data.reading.grid import Grid
from torchsysid.data.reading.spacing import check_rows
from torchsysid.data.reading.table import AbsentColumn, Column, Options, Table
from torchsysid.data.reading.timing import SECONDS, Timing
from torchsysid.data.record import IOData
from torchsysid.errors import DataError, SettingError
from torchsysid.support.checks import require_choice, require_count, require_positive

__all__ = ["AbsentColumn", "decimal_mark", "read"]

Columns = Column | Sequence[Column]

ENCODING = "utf-8-sig"  # UTF-8, with or without a byte-order mark


def read(
    path: str | os.PathLike[str],
    inputs: Columns | None = None,
    outputs: Columns | None = None,
    time: Columns | Literal[False] | None = None,
    dt: float | None = None,
    *,
    decimal: str | None = None,
    missing: str | float | Sequence[str | float] = (),
    header_row: int | None = None,
    empty_rows: str | None = None,
    sheet: str | int | None = None,
    encoding: str = ENCODING,
    time_unit: str | None = None,
    time_format: str | None = None,
    timezone: str | None = None,
) -> IOData:
    """Read a record from a text table or an xlsx, Parquet, `.mat` or `.npz` file.

    A column is given by name, in any letter case, or by 0-based position: `3`, `"3"`,
    `"column3"` or `-1`. The options after `dt` settle what a file leaves open, and the error
    for such a file names the one it needs.

    Args:
        path: The file. Its suffix sets the format; unknown suffixes are read as text.
        inputs: The input columns; none for a time series.
        outputs: The output columns. Required.
        time: The time column, or a date column and a clock column. It sets `dt`, in seconds
            for dates and otherwise in its own unit. Dropped samples become NaN. Without it, a
            column of dates or one named like time still has to show evenly spaced rows;
            `False` turns that check off. Rows that run from newest to oldest are reversed.
        dt: The sample time. It must agree with `time`, if both are given.
        decimal: The decimal mark, `"."` or `","`.
        missing: Further marks for missing data, such as `"Bad"` or `-9999`.
        header_row: The row of names, counting from 1, or 0 if there is none.
        empty_rows: Whether rows of empty cells are to `"skip"` or are `"missing"` samples.
        sheet: A workbook's sheet, by name or 0-based position.
        encoding: A text file's encoding.
        time_unit: The unit of a numeric time column, to get `dt` in seconds: `"ns"`, `"us"`,
            `"ms"`, `"s"`, `"min"`, `"h"` or `"d"`.
        time_format: The `strptime` format of the time column, or of its dates alone.
        timezone: The zone of local dates, such as `"Europe/Paris"`, to undo clock changes.

    Raises:
        DataError: The file is absent, damaged, ambiguous or unevenly sampled, or lacks a column.
    """
    require_positive("dt", dt)
    require_count("header_row", header_row, least=0)
    for name, value, choices in (
        ("decimal", decimal, (".", ",")),
        ("empty_rows", empty_rows, ("skip", "missing")),
        ("time_unit", time_unit, SECONDS),
    ):
        if value is not None:
            require_choice(name, value, choices)
    check_time = time is not False
    if time is False:
        time = None
    if time is None and (time_unit or time_format or timezone):
        raise SettingError("time_unit, time_format and timezone describe a column; pass time=.")

    chosen = [_as_list(columns) for columns in (inputs, outputs, time)]
    wanted = _name_keys(column for side in chosen for column in side)
    marks = _marks(missing)
    options = Options(wanted, marks, decimal, header_row, empty_rows, sheet, encoding)
    timing = Timing(dt, time_unit, time_format, timezone)
    with _naming(path):
        table = load(Path(path).expanduser(), options)
        data, notes = _record(table, chosen, marks, timing, check_time)
    for note in notes:
        warnings.warn(f"{path}: {note}", stacklevel=2)
    return data


def decimal_mark(path: Path, columns: Sequence[Column], reading: Mapping[str, Any]) -> str:
    """The decimal mark that `read` finds in a file, given these columns and keyword arguments."""
    options = Options(
        wanted=_name_keys(columns),
        missing=_marks(reading.get("missing")),
        decimal=reading.get("decimal"),
        header_row=reading.get("header_row"),
        empty_rows=reading.get("empty_rows"),
        sheet=reading.get("sheet"),
        encoding=reading.get("encoding", ENCODING),
    )
    with _naming(path):
        return load(path.expanduser(), options).decimal_mark()


@contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Put a `DataError` on one line that starts with the file."""
    try:
        yield
    except DataError as error:
        error.args = (" ".join(f"{path}: {error}".splitlines()),)
        raise error from None


def _name_keys(columns: Iterable[Column]) -> frozenset[str]:
    """The keys of the columns that are given by name, rather than by position."""
    keys = (cells.name_key(column) for column in columns if isinstance(column, str))
    return frozenset(key for key in keys if not key.lstrip("-").isdigit())


def _marks(missing: Any) -> tuple[str, ...]:
    return (*cells.MISSING, *(cells.plain(str(mark)) for mark in _as_list(missing)))


def _as_list(given: Any) -> list[Any]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [] if given is None else [given]


def _record(
    table: Table,
    chosen: list[list[Column]],
    missing: Sequence[str],
    timing: Timing,
    check_time: bool,
) -> tuple[IOData, list[str]]:
    """The chosen columns as a record, and what the caller should be told about its rows."""
    inputs, outputs, time = (
        [i for name in names for i in table.find(name, side)]
        for names, side in zip(chosen, ("inputs", "outputs", "time"), strict=True)
    )
    if not outputs:
        raise DataError(f"name at least one column with outputs=. {table.available()}")
    if len(time) > 2:
        raise DataError(f"time takes one column, or a date and a clock column; got {len(time)}.")
    channels = inputs + outputs
    if twice := [i for i in channels if channels.count(i) > 1]:
        raise DataError(f"column {table.name(twice[0])!r} is chosen as a channel twice.")
    lengths = {table.name(i): len(table.columns[i]) for i in channels + time}
    if len(set(lengths.values())) > 1:
        raise DataError(f"the chosen columns differ in length: {lengths}.")
    for i in channels + time:
        if i in table.uncomputed:
            raise DataError(
                f"row {table.uncomputed[i]} of column {table.name(i)!r} is a formula with no "
                "stored value. Open the workbook in a spreadsheet program, and save it again."
            )

    signals = [table.numbers(i, missing) for i in channels]
    for i, values in zip(channels, signals, strict=True):
        if np.isnan(values[:1]).all() and np.isnan(values).all():
            side = "outputs" if i in outputs else "inputs"
            raise AbsentColumn(f"column {table.name(i)!r} has no values.", side)
    if time:
        grid, signals = timing.grid(table, time, signals, missing)
        notes = []
    elif check_time:
        newest_first, unchecked = check_rows(table, channels, missing, timing.dt)
        grid = Grid(timing.dt, newest_first=newest_first)
        notes = [table.doubt, unchecked]
    else:
        grid = Grid(timing.dt)
        notes = [table.doubt]
    if grid.newest_first:
        notes.append(
            "Time runs from the newest row to the oldest, so the rows were reversed. "
            "Pass time=False to keep their order."
        )
    sides = signals[: len(inputs)], signals[len(inputs) :]
    u, y = (grid.spread(side, len(signals[0])) for side in sides)
    # The arrays are new and checked, so the record takes them over without its usual copy.
    head = IOData(u=u[: len(channels)], y=y[: len(channels)], dt=grid.dt)
    head = head.rename([table.name(i) for i in inputs], [table.name(i) for i in outputs])
    with torch.inference_mode(False):
        data = head.with_signals(torch.from_numpy(u), torch.from_numpy(y))
    return data, [note for note in notes if note]
