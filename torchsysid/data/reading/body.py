"""Rows among and below the samples that may not be samples."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from torchsysid.data.reading import cells
from torchsysid.data.reading.cells import Kind
from torchsysid.data.reading.layout import Layout
from torchsysid.data.reading.table import Options
from torchsysid.errors import DataError


def drop_blank(
    frame: pd.DataFrame, blank: Sequence[int], empty: Sequence[int], usual: str, options: Options
) -> tuple[pd.DataFrame, str | None]:
    """Drop blank lines, and rows of empty cells unless those stand for missing samples.

    Args:
        frame: The samples, indexed by row number.
        blank: The rows that hold nothing at all.
        empty: The rows of empty cells, which may be spacing or missing samples.
        usual: What such rows are in this kind of file: `"skip"` or `"missing"`.
        options: Its `empty_rows` overrides `usual`.

    Returns:
        The remaining rows, and a warning if the result rests on `usual`.
    """
    if not len(blank) + len(empty):
        return frame, None
    first, keep = frame.index[0], np.ones(len(frame), bool)
    keep[np.array([*blank, *empty], int) - first] = False
    kept = (options.empty_rows or usual) == "missing"
    top, end = 0 if kept else keep.argmax(), len(keep) - keep[::-1].argmax()
    inner = [row for row in empty if top <= row - first < end]
    keep[np.array(inner, int) - first] = kept
    frame, keep = frame.iloc[:end], keep[:end]
    doubt = None
    if inner and not options.empty_rows:
        doubt = (
            f"{len(inner)} row(s) of empty cells, from row {inner[0]}, were "
            f"{'read as missing samples' if kept else 'skipped'}. Pass empty_rows='missing' if "
            "they are samples, or empty_rows='skip' if they are spacing."
        )
    return frame if keep.all() else frame[keep], doubt


def refuse_footer(frame: pd.DataFrame, layout: Layout, options: Options) -> None:
    """Refuse a last row that is labelled, as totals are, where samples have a value."""
    column = frame.iloc[-2:, layout.numeric[0]]
    found = [cells.kind(str(cell), options.missing) for cell in column]
    if found == [Kind.VALUE, Kind.TEXT] and not frame.iloc[-1, : layout.numeric[0]].count():
        raise DataError(
            f"row {frame.index[-1]}, the last, starts with {str(column.iloc[-1])[:60]!r} and is "
            "not a sample. Delete totals and notes below the table."
        )
