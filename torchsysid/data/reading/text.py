"""CSV, TSV and whitespace tables.

The first rows settle the separator, header and decimal mark; pandas then parses the samples
in one call. Only rows that come back suspicious are looked at a second time.
"""

import csv
import io
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from torchsysid.data.reading import cells
from torchsysid.data.reading.body import drop_blank, refuse_footer
from torchsysid.data.reading.layout import HEAD, Layout, find_layout
from torchsysid.data.reading.packed import open_unpacked
from torchsysid.data.reading.quotes import refuse_stray_quotes
from torchsysid.data.reading.table import Options, Table
from torchsysid.errors import DataError

SPACES = r"\s+"
SEPARATORS = ("\t", ";", "|", ",", SPACES)  # in order of preference, where several fit


def read_text(path: Path, options: Options) -> Table:
    """Read a delimited text file, which may be compressed."""
    with _open(path, options.encoding) as file:
        lines = list(islice(file, HEAD + (options.header_row or 0)))
    source = _Source(path, options.encoding, _separator(lines, options))
    head = list(split(lines, source.separator))
    layout = find_layout(head, options)
    proven = cells.proven_marks(cell for row in head[layout.start :] for cell in row)
    decimal = options.decimal or (proven.pop() if len(proven) == 1 else None)
    customary = "," if source.separator == ";" else "."

    samples = head[layout.start :]
    width = max(len(layout.names), *map(len, samples))
    try:
        frame = source.parse(layout.start, width, decimal or customary, options)
    except pd.errors.ParserError:  # a longer row further down, which `_width` will judge
        source.check_quotes(layout, options)  # or a quote that is never closed
        width = max(map(len, islice(source.rows(), layout.start, None)))
        frame = source.parse(layout.start, width, decimal or customary, options)
    if len(head) < len(lines) or _has_line_breaks(frame):
        source.check_quotes(layout, options)
    frame = frame.iloc[:, : _width(frame, samples, layout, source.separator)]
    frame, doubt = drop_blank(frame, *_inspect(frame, layout, source), options)
    refuse_footer(frame, layout, options)
    names = layout.names + [""] * (frame.shape[1] - len(layout.names))
    return Table(
        names,
        [frame[i] for i in frame],
        decimal=decimal,
        customary=customary,
        doubt=doubt,
        empty_cells=partial(source.empty_cells, layout.start, width, frame.index),
        stated_dt=layout.stated_dt,
    )


@contextmanager
def _open(path: Path, encoding: str) -> Iterator[TextIO]:
    with open_unpacked(path) as file:
        yield io.TextIOWrapper(file, encoding)


def split(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """Cut lines into cells as pandas does."""
    if separator != SPACES:
        return csv.reader(lines, delimiter=separator, skipinitialspace=True)
    spaced = (re.sub(r"^([#%]) +(?=\S)", r"\1", line.replace("\t", " ").strip()) for line in lines)
    return csv.reader(spaced, delimiter=" ", skipinitialspace=True)


def _separator(lines: list[str], options: Options) -> str:
    """The separator that puts most digits into whole values; on a tie, that fits the header."""
    last = [line for line in lines if re.search(r"\d", line)]
    last = last[len(last) // 2 :][-10:]  # samples, rather than titles

    def digits(separator: str) -> int:
        found = (cell for row in split(last, separator) for cell in row)
        values = (cell for cell in found if cells.kind(cell, ()) is cells.Kind.VALUE)
        return sum(map(str.isdigit, "".join(values)))

    def fit(separator: str) -> tuple[bool, bool]:
        try:
            layout = find_layout(list(split(lines, separator)), options)
        except DataError:  # an open question must not hand the file to another separator
            return True, any(len(row) > 1 for row in split(last, separator))
        several = layout.numeric[-1] > 0 and separator != options.decimal
        return len(layout.names) > layout.numeric[-1], several

    scores = {separator: digits(separator) for separator in SEPARATORS}
    best = [separator for separator, score in scores.items() if score == max(scores.values())]
    return best[0] if len(best) == 1 else max(best, key=fit)


@dataclass(frozen=True)
class _Source:
    path: Path
    encoding: str
    separator: str

    def parse(self, start: int, width: int, decimal: str, options: Options) -> pd.DataFrame:
        """Every row from `start` on, blank ones too, indexed by row number."""
        marks = [mark for mark in options.missing if not cells.marks(mark)]
        return self._read(start, width, decimal=decimal, na_values=["", *marks])

    def empty_cells(self, start: int, width: int, rows: pd.Index, position: int) -> np.ndarray:
        """Which cells of a column are empty. `parse` gives NaN for those and for marks alike."""
        column = self._read(start, width, dtype={position: str}, na_values=[""])[position]
        return (column.fillna("").str.strip() == "").loc[rows].to_numpy()

    def _read(self, start: int, width: int, **settings: Any) -> pd.DataFrame:
        quiet = warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning)
        with quiet, open_unpacked(self.path) as file:
            frame = pd.read_csv(
                file,
                sep=self.separator,
                encoding=self.encoding,
                header=None,
                names=range(width),
                skiprows=start,
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,
                **settings,
            )
        frame.index = pd.RangeIndex(start + 1, start + 1 + len(frame))
        return frame

    def rows(self) -> Iterator[list[str]]:
        with _open(self.path, self.encoding) as file:
            yield from split(file, self.separator)

    def check_quotes(self, layout: Layout, options: Options) -> None:
        with _open(self.path, self.encoding) as file:
            refuse_stray_quotes(file, partial(split, separator=self.separator), layout, options)


def _has_line_breaks(frame: pd.DataFrame) -> bool:
    """Whether any cell runs over several lines."""
    text = (column for _, column in frame.items() if column.dtype.kind not in "biuf")
    return any(column.astype(str).str.contains("[\r\n]").any() for column in text)


def _width(frame: pd.DataFrame, head: list[list[str]], layout: Layout, separator: str) -> int:
    """The number of columns, leaving out trailing separators. Refuses rows with more cells."""
    lengths = [len(row) for row in head if any(map(str.strip, row))]
    usual = max(set(lengths), key=lambda length: (lengths.count(length), length))
    width = len(layout.names) or usual
    if layout.header is not None and separator == SPACES and usual != width:
        raise DataError(
            f"the header in row {layout.header + 1} has {width} names, but the rows below have "
            f"{usual} cells. Quote names and dates that contain spaces, or pass header_row=0."
        )
    for position in range(width, frame.shape[1]):
        if (row := frame[position].first_valid_index()) is not None:
            raise DataError(
                f"row {row} has more cells than the {width} of "
                f"{'the header' if layout.names else 'the other rows'}. Look for a stray "
                "separator or an unquoted decimal comma; pass header_row=0 if there is no header."
            )
    while not layout.names and width > 1 and not frame[width - 1].count():
        width -= 1
    return width


def _inspect(
    frame: pd.DataFrame, layout: Layout, source: _Source
) -> tuple[list[int], list[int], str]:
    """Find blank lines and rows of empty cells, for `drop_blank`; refuse rows that stop short.

    pandas fills all three with NaN, so each has a NaN in the last column of values.
    """
    last = max((i for i in layout.numeric if i < frame.shape[1]), default=0)
    later = (i for i in frame.columns[last + 1 :] if frame[i].dtype.kind == "f")
    last = max((i for i in later if frame[i].count() > 1), default=last)
    column = frame[last]
    if last == 0 and column.dtype.kind not in "biuf":
        column = column.mask(column.astype(str).str.strip() == "")
    suspect = column.isna().to_numpy()
    rows = compress(islice(source.rows(), layout.start, None), suspect)
    blank, empty, usual = [], [], "skip"
    for number, row in zip(column.index[suspect].tolist(), rows, strict=False):
        if "".join(row).strip():
            if len(row) <= last:
                raise DataError(
                    f"row {number}, starting {row[0][:40]!r}, has only {len(row)} of the table's "
                    f"{last + 1} cells. Complete it, with NaN for missing values, or delete it."
                )
        elif len(row) > 1 or frame.shape[1] == 1:
            empty.append(number)
            usual = "missing" if row else usual  # a lone column's empty line has no cell
        else:
            blank.append(number)
    return blank, empty, usual
