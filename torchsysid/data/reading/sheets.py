"""Excel workbooks."""

from pathlib import Path

import numpy as np
import pandas as pd

from torchsysid.data.reading import cells
from torchsysid.data.reading.body import drop_blank, refuse_footer
from torchsysid.data.reading.layout import HEAD, Layout, find_layout
from torchsysid.data.reading.packed import require_small_text
from torchsysid.data.reading.table import Options, Table
from torchsysid.errors import DataError


def read_workbook(path: Path, options: Options) -> Table:
    """Read the chosen sheet, or else the only one that holds the wanted columns."""
    with _open(path) as book:
        sheet = _choose(path, book, options)
        frame, uncomputed = _values(path, book, sheet)
    layout = _layout(frame, uncomputed, options)
    uncomputed[: layout.start] = False
    first_uncomputed = {
        position: int(column.argmax()) + 1
        for position, column in enumerate(uncomputed.T)
        if column.any()
    }
    frame = frame.set_axis(pd.RangeIndex(1, len(frame) + 1)).iloc[layout.start :]
    empty = frame.map(lambda cell: isinstance(cell, str) and not cell.strip()).astype(bool)
    empty_rows = frame.index[empty.all(axis=1)].tolist()
    frame, doubt = drop_blank(frame.mask(empty), [], empty_rows, "skip", options)
    refuse_footer(frame, layout, options)
    names = layout.names + [""] * (frame.shape[1] - len(layout.names))
    columns = [frame[i].infer_objects() for i in frame]
    return Table(
        names,
        columns,
        decimal=options.decimal,
        doubt=doubt,
        uncomputed=first_uncomputed,
        empty_cells=lambda position: empty.loc[frame.index, position].to_numpy(),
        stated_dt=layout.stated_dt,
    )


def _open(path: Path) -> pd.ExcelFile:
    """The workbook. An `.xlsx` shows its formulas; an `.xls` has only their values."""
    if path.suffix.lower() == ".xls":
        return pd.ExcelFile(path, engine="calamine")
    require_small_text(path)
    return pd.ExcelFile(path, engine="openpyxl", engine_kwargs={"data_only": False})


def _grid(book: pd.ExcelFile, sheet: str, rows: int | None = None) -> pd.DataFrame:
    """A sheet's cells. Empty ones are empty strings, and error values are NaN."""
    return pd.read_excel(book, sheet, header=None, dtype=object, na_filter=False, nrows=rows)


def _values(
    path: Path, book: pd.ExcelFile, sheet: str, rows: int | None = None
) -> tuple[pd.DataFrame, np.ndarray]:
    """A sheet's values, and a mask of the formulas that were saved without theirs.

    openpyxl gives either formulas, as in `book`, or stored values, so a sheet with formulas is
    read again.
    """
    written = _grid(book, sheet, rows)
    formulas = written.map(_is_formula).to_numpy(bool, copy=True)
    if book.engine != "openpyxl" or not formulas.any():
        return written, np.zeros_like(formulas)
    with pd.ExcelFile(path, engine="openpyxl") as stored:
        values = _grid(stored, sheet, rows)
        values = values.reindex(written.index, columns=written.columns, fill_value="")
        uncomputed = formulas & (values == "").to_numpy(bool)
        if uncomputed.any():  # a formula that gave "" has no value either, but has the type of text
            height, width = uncomputed.shape
            stored_rows = stored.book[sheet].iter_rows(max_row=height, max_col=width)
            uncomputed &= [[cell.data_type != "str" for cell in row] for row in stored_rows]
    return values, uncomputed


def _is_formula(cell: object) -> bool:
    if isinstance(cell, str):
        return cell.startswith("=")
    return getattr(cell, "t", None) in ("array", "dataTable")  # openpyxl's other two kinds


def _layout(frame: pd.DataFrame, uncomputed: np.ndarray, options: Options) -> Layout:
    """Locate the table. Formulas without a value count as numbers, so that their rows stay."""
    rows = HEAD + (options.header_row or 0)
    head = np.where(uncomputed[:rows], "0.0", frame.iloc[:rows].to_numpy(object))
    return find_layout([[str(cell) for cell in row] for row in head], options)


def _choose(path: Path, book: pd.ExcelFile, options: Options) -> str:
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
            layout = _layout(*_values(path, book, name, HEAD), options)
        except DataError:
            continue  # notes, or nothing
        matches[name] = len(options.wanted & set(map(cells.name_key, layout.names)))
    best = [name for name, count in matches.items() if count == max(matches.values())]
    if len(best) > 1:
        raise DataError(f"the sheets {best} all hold a table. Choose one with sheet=.")
    return (best or sheets)[0]
