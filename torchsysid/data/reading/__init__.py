"""Reading records from files and DataFrames.

`formats` loads each as a table. `choosing` finds the channels in the tables and gives them as
logs, with their rows' times. `sampling` puts the logs on one even grid.
"""

import os
import warnings
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
import torch

from torchsysid.data.reading.choosing import choose
from torchsysid.data.reading.formats import Source, label, load, naming
from torchsysid.data.reading.request import ENCODING, Columns, Request
from torchsysid.data.reading.sampling import sample
from torchsysid.data.record import IOData
from torchsysid.errors import SettingError

__all__ = ["decimal_mark", "read", "read_record"]


def read(
    path: Source | Sequence[Source],
    inputs: Columns | None = None,
    outputs: Columns | None = None,
    time: Columns | Literal[False] | None = None,
    dt: float | None = None,
    *,
    hold: Columns | Literal[False] | None = None,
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
    """Read a record from a text, Excel, Parquet, `.mat` or `.npz` file, or from a DataFrame.

    A column is given by name, in any letter case, or by 0-based position: `3`, `"3"`,
    `"column3"` or `-1`. In a long table of stamps, tags and values, the names are tags. The
    options after `dt` settle what a file leaves open, and the error for such a file names the one
    it needs. A warning tells of anything that was resampled, filled in or held.

    Args:
        path: The file or DataFrame, or a list of them to join on time. A file's suffix sets its
            format; unknown suffixes are read as text.
        inputs: The input columns; none for a time series.
        outputs: The output columns. Required.
        time: The time column, or a date column and a clock column; for a DataFrame, by default
            its index of dates. It sets `dt`, in seconds for dates and otherwise in its own unit,
            and uneven rows are resampled. Without it, a column of dates or one named like time
            still has to show evenly spaced rows; `False` turns that check off. Rows that run
            from newest to oldest are reversed.
        dt: The sample time. Uneven stamps and joined files are resampled to it; even stamps must
            agree with it.
        hold: The channels that are logged only when they change, and keep each value until the
            next. An input that plainly is so is held in any case, unless this is `False`.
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
        DataError: A file is absent, damaged or ambiguous, lacks a column, or has no evident step.
        TooLargeError: The unpacked file or the record would be past its size limit.
    """
    request = Request(
        inputs,
        outputs,
        time,
        dt,
        hold=hold,
        decimal=decimal,
        missing=missing,
        header_row=header_row,
        empty_rows=empty_rows,
        sheet=sheet,
        encoding=encoding,
        time_unit=time_unit,
        time_format=time_format,
        timezone=timezone,
    )
    return read_record(list(path) if isinstance(path, list | tuple) else [path], request)


def read_record(sources: Sequence[Source], request: Request) -> IOData:
    """`read`, with its arguments as a request. A record of inputs only has them as its outputs."""
    if not sources or not all(isinstance(s, str | os.PathLike | pd.DataFrame) for s in sources):
        given = [type(source).__name__ for source in sources]
        raise SettingError(f"read takes a path, a DataFrame, or a list of them; got {given}.")
    notes: list[str] = []
    logs, choices = choose(sources, request, notes)
    subject, common_notes = ", ".join(map(label, sources)), list[str]()
    with naming(subject):
        sampled = sample(logs, request, common_notes)
    for note in notes + [f"{subject}: {note}" for note in dict.fromkeys(common_notes)]:
        warnings.warn(note, stacklevel=3)

    inputs = [choice.name for choice in choices if choice.is_input and not request.inputs_only]
    outputs = [choice.name for choice in choices[len(inputs) :]]
    y = np.stack([sampled.channels[name] for name in outputs], axis=1)
    u = np.stack([sampled.channels[name] for name in inputs], axis=1) if inputs else y[:, :0]
    # The arrays are new and checked, so the record takes them over without its usual copy.
    with naming(subject):
        head = IOData(u=u[: len(choices)], y=y[: len(choices)], dt=sampled.dt)
        head = head.rename(inputs, outputs)
    with torch.inference_mode(False):
        return head.with_signals(torch.from_numpy(u), torch.from_numpy(y))


def decimal_mark(source: Source, request: Request) -> str:
    """The decimal mark that `read` finds in a file."""
    with naming(label(source)):
        return load(source, request.options).decimal_mark()
