"""Excel workbooks."""

from pathlib import Path

import pandas as pd

from torchsysid.data.reading import cells
from torchsysid.data.reading.body import drop_blank, refuse_footer
from torchsysid.data.reading.layout import HEAD, find_layout
from torchsysid.data.reading.table import Options, Table
from torchsysid.errors import DataError


def read_workbook(path: Path, options: Options) -> Table:
    """Read the chosen sheet, or else the only one that holds the wanted columns."""
    with pd.ExcelFile(path, engine="openpyxl") as book:
        sheet = _choose(book, options)
        frame = _grid(book, sheet)
    head = _as_text(frame.iloc[: HEAD + (options.header_row or 0)])
    layout = find_layout(head, options)
    frame = frame.set_axis(pd.RangeIndex(1, len(frame) + 1)).iloc[layout.start :]
    empty = frame.map(lambda cell: isinstance(cell, str) and not cell.strip()).astype(bool)
    empty_rows = frame.index[empty.all(axis=1)].tolist()
    frame, doubt = drop_blank(frame.mask(empty), [], empty_rows, "skip", options)
    refuse_footer(frame, layout, options)
    names = layout.names + [""] * (frame.shape[1] - len(layout.names))
    columns = [frame[i].infer_objects() for i in frame]
    return Table(names, columns, decimal=options.decimal, doubt=doubt)


def _grid(book: pd.ExcelFile, sheet: str, rows: int | None = None) -> pd.DataFrame:
    """A sheet's cells. Empty ones are empty strings, and error values are NaN."""
    return pd.read_excel(book, sheet, header=None, dtype=object, na_filter=False, nrows=rows)


def _as_text(frame: pd.DataFrame) -> list[list[str]]:
    return [[str(cell) for cell in row] for row in frame.to_numpy()]


def _choose(book: pd.ExcelFile, options: Options) -> str:
    sheets, wanted = book.sheet_names, options.sheet
    if wanted is not None:
        keys = {str(i): name for i, name in enumerate(sheets)}
        keys |= {cells.name_key(name): name for name in sheets}
        if (key := cells.name_key(str(wanted))) not in keys:
            raise DataError(f"there is no sheet {wanted!r}. The sheets are {sheets}.")
        return keys[key] if isinstance(wanted, str) else sheets[wanted]
    matches = {}
    for name in sheets if len(sheets) > 1 else ():
        try:
            layout = find_layout(_as_text(_grid(book, name, HEAD)), options)
        except DataError:
            continue  # notes, or nothing
        matches[name] = len(options.wanted & set(map(cells.name_key, layout.names)))
    best = [name for name, count in matches.items() if count == max(matches.values())]
    if len(best) > 1:
        raise DataError(f"the sheets {best} all hold a table. Choose one with sheet=.")
    return (best or sheets)[0]
