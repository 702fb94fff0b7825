"""Cells of a column that may not be measurements: text, marks such as -9999, and far values."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from torchsysid.data.marks import without_marks
from torchsysid.data.reading import cells
from torchsysid.data.reading.table import Table
from torchsysid.data.record import IOData
from torchsysid.errors import DataError

FAR = 3  # times the span of a channel's middle 98%, by which a suspect value lies outside it
MOST_WORDS = 3  # distinct texts that are named for one channel


@dataclass(frozen=True)
class Suspect:
    """Some such cells: `what` they hold, their `count`, and the first one's `row`."""

    what: str
    count: int
    row: int


def is_number(cell: object) -> bool:
    """Whether a cell is a number under either decimal mark, or a truth value."""
    text = cells.plain(str(cell))
    return bool(cells.marks(text)) or text.lower() in cells.BOOLEANS


def numbers_and_suspects(
    table: Table, name: str, column: pd.Series, missing: Sequence[str]
) -> tuple[pd.Series, list[Suspect]]:
    """The finite numbers among some cells of a table, and the cells that are suspect."""
    found = _texts(column, missing)
    if column.dtype.kind in "biuf":
        found["infinity"] = column.isin([np.inf, -np.inf])
    else:
        found["infinity"] = column.astype(str).str.fullmatch(r"[+-]?inf(inity)?\s*", case=False)
    unusable = np.any(list(found.values()), axis=0)
    usable = column.astype(object).mask(unusable) if unusable.any() else column
    try:
        numbers = replace(table, names=[name], columns=[usable]).numbers(0, missing)
    except DataError as fault:
        numbers = np.full(len(column), np.nan)
        found[f"no usable number ({fault})"] = usable.notna()
    values = pd.Series(numbers, column.index)
    found |= _outliers(values)
    suspects = [
        Suspect(what, int(where.sum()), int(where.idxmax()))
        for what, where in found.items()
        if where.any()
    ]
    return values, suspects


def _texts(column: pd.Series, missing: Sequence[str]) -> dict[str, pd.Series]:
    if column.dtype.kind in "biuf":
        return {}
    texts = (cell for cell in column.dropna().unique() if not is_number(cell))
    words = [text for text in texts if cells.plain(str(text)) not in ("", *missing)]
    found = {f"the text {str(word)[:60]!r}": column == word for word in words[:MOST_WORDS]}
    return found | {"other text": column.isin(words[MOST_WORDS:])}


def _outliers(values: pd.Series) -> dict[str, pd.Series]:
    with warnings.catch_warnings(action="ignore"):
        cleared = without_marks(IOData(y=values.to_numpy())).y[:, 0].numpy()
    marks = values[values.notna() & np.isnan(cleared)].unique()
    found = {f"{mark:g}, a likely mark for missing data,": values == mark for mark in marks}
    rest = pd.Series(cleared, values.index)
    low, high = rest.quantile(0.01, "higher"), rest.quantile(0.99, "lower")
    if high > low:
        reach = FAR * (high - low)
        found["a value far from the others"] = (rest < low - reach) | (rest > high + reach)
    return found
