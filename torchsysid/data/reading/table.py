"""The form that every file format is brought to, and the choice of columns from it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np
import pandas as pd

from torchsysid.data.reading import cells
from torchsysid.errors import DataError, SettingError

Column = str | int

FIRST_ROWS = 200  # enough to show the decimal mark of numbers that are stored as text
MOST_LISTED = 40  # names in one message


class AbsentColumn(DataError):
    """A column is not there. `side` is the argument of `read` that asked for it."""

    def __init__(self, message: str, side: str | None = None) -> None:
        super().__init__(message)
        self.side = side


class EmptyColumn(AbsentColumn):
    """A column is there, but has no values."""


@dataclass(frozen=True)
class Options:
    """What the caller said about the file's layout. See `read` for each field.

    `wanted` holds the keys of the names asked for, which help to find the header.
    """

    wanted: frozenset[str]
    missing: tuple[str, ...]
    decimal: str | None
    header_row: int | None
    empty_rows: str | None
    sheet: Column | None
    encoding: str


@dataclass(frozen=True)
class Table:
    """Named columns, not yet converted. Each is indexed by its rows' numbers in the file.

    Attributes:
        names: The header's cleaned names, empty where there is none.
        columns: One series for each name.
        matrices: The positions of each matrix variable's columns.
        decimal: The decimal mark, if it is known.
        customary: The decimal mark that such a file has unless its numbers show otherwise.
        doubt: A warning about the rows, to be given unless a time column places them.
        uncomputed: For a sheet's columns, the first row with a formula but no stored value.
        empty_cells: Which cells of a column are empty, as opposed to marked as missing. By
            default none are.
        time_index: The position of a DataFrame's index, if that holds dates or durations.
        stated_dt: The sample time that the file states above the table.
    """

    names: list[str]
    columns: list[pd.Series]
    matrices: dict[str, list[int]] = field(default_factory=dict)
    decimal: str | None = None
    customary: str = "."
    doubt: str | None = None
    uncomputed: dict[int, int] = field(default_factory=dict)
    empty_cells: Callable[[int], np.ndarray] | None = None
    time_index: int | None = None
    stated_dt: float | None = None

    def name(self, position: int) -> str:
        """A name that finds this column again: the header's, if it is unique."""
        name = self.names[position]
        return name if name and self.names.count(name) == 1 else f"column{position}"

    def find(self, column: Column, side: str | None = None) -> list[int]:
        """The position of a column, or the positions of a matrix variable's columns."""
        if isinstance(column, str):
            if found := self._named(column):
                return found
            digits = re.fullmatch(r"(?:column)?(-?\d+)", cells.name_key(column))
            if not digits:
                raise AbsentColumn(f"there is no column {column!r}. {self.available()}", side)
            column = int(digits[1])
        if isinstance(column, bool) or not isinstance(column, Integral):
            raise SettingError(f"A column is a name or a 0-based position, got {column!r}.")
        if not -len(self.names) <= column < len(self.names):
            raise AbsentColumn(
                f"there is no column at position {column}; positions run from 0 to "
                f"{len(self.names) - 1}. {self.available()}",
                side,
            )
        return [int(column) % len(self.names)]

    def _named(self, wanted: str) -> list[int]:
        known = [*((name, [i]) for i, name in enumerate(self.names)), *self.matrices.items()]
        for form in (cells.clean_name, cells.name_key):
            found = [where for name, where in known if name and form(name) == form(wanted)]
            if len(found) > 1:
                raise DataError(
                    f"{wanted!r} names the columns at positions {[i for i, *_ in found]}. "
                    "Choose one by its position."
                )
            if found:
                return found[0]
        return []

    def available(self) -> str:
        """A sentence that lists the columns."""
        return f"The columns are {listed([n or f'column{i}' for i, n in enumerate(self.names)])}."

    def require_computed(self, position: int) -> None:
        """Refuse a sheet's column if one of its formulas was saved without a value."""
        if position in self.uncomputed:
            raise DataError(
                f"row {self.uncomputed[position]} of column {self.name(position)!r} is a formula "
                "with no stored value. Open the workbook in a spreadsheet program, and save it "
                "again."
            )

    def numbers(self, position: int, missing: Sequence[str]) -> np.ndarray:
        """A column as float64, with NaN for missing data."""
        column, name = self.columns[position], self.name(position)
        if column.dtype.kind in "mMc":
            held = "complex numbers" if column.dtype.kind == "c" else "dates or times"
            raise DataError(f"column {name!r} holds {held}, but a channel takes real numbers.")
        if column.dtype.kind in "biuf":
            values = np.asarray(column.astype("float64"))
        else:
            values = self._parse(column.astype(object), name, missing)
        for mark in missing:
            code = self._code(mark)
            if code is not None:
                values = np.where(np.isin(values, _as_stored(code, column)), np.nan, values)
        if (infinite := np.isinf(values)).any():
            raise DataError(
                f"row {column.index[infinite.argmax()]} of column {name!r} is infinite. "
                "Empty the cell to mark it as missing."
            )
        return values

    def _code(self, mark: str) -> float | None:
        """The value of a numeric mark for missing data. In `-9,999` the file decides the comma."""
        decimals = cells.marks(mark)
        if decimals == [","] or (len(decimals) == 2 and "," in mark and self.decimal_mark() == ","):
            return cells.number(mark, ",")
        return cells.number(mark, ".")

    def decimal_mark(self) -> str:
        """The decimal mark: as given, as the first cells of text show it, or the customary one."""
        first = (cell for column in self.columns for cell in column.iloc[:FIRST_ROWS])
        proven = cells.proven_marks(filter(_is_text, first))
        return self.decimal or (proven.pop() if len(proven) == 1 else self.customary)

    def _parse(self, column: pd.Series, name: str, missing: Sequence[str]) -> np.ndarray:
        """Convert a column that pandas could not, each distinct cell once."""
        if pd.api.types.infer_dtype(column) in ("decimal", "floating", "integer"):
            return np.asarray(column.where(column.notna(), np.nan), dtype=np.float64)
        codes, distinct = pd.factorize(column)
        proven = set() if self.decimal else cells.proven_marks(filter(_is_text, distinct))
        decimal = self.decimal or (proven.pop() if len(proven) == 1 else None)
        values = np.full(len(distinct) + 1, np.nan)  # the code -1, for NaN, takes the last
        for code, cell in enumerate(distinct):
            try:
                values[code] = self._value(cell, decimal, missing)
            except ValueError as cause:
                row = column.index[(codes == code).argmax()]
                shown = str(cell).strip()[:60]
                raise DataError(f"row {row} of column {name!r} holds {shown!r}, {cause}") from None
        return values[codes]

    def _value(self, cell: object, decimal: str | None, missing: Sequence[str]) -> float:
        if isinstance(cell, int | float):
            return cell
        text = cells.plain(str(cell))
        if not text or text in missing:
            return np.nan
        value = cells.number(text, decimal or self.customary)
        if value is None and cells.marks(text):
            raise ValueError(
                f"whose decimal mark is not the {decimal or self.customary!r} expected from the "
                "rest of the file. Use one mark throughout, or name it with decimal=."
            )
        if value is None and cells.kind(text, ()) is cells.Kind.VALUE:
            raise ValueError("a date or a time, but a channel takes real numbers.")
        if value is None:
            raise ValueError(
                f"which is not a number. Correct it, or pass missing={text[:60]!r} if it marks "
                "missing data."
            )
        if (
            not decimal
            and len(cells.marks(text)) == 2
            and set(text) & {",", "."} - {self.customary}
        ):
            raise ValueError(
                "which has either a decimal mark or a thousands separator. "
                "Pass decimal='.' or decimal=','."
            )
        return value


def listed(names: Sequence[str]) -> str:
    """Names for a message, of which a long list shows only the first."""
    more = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    return ", ".join(map(repr, names[:MOST_LISTED])) + more


def _as_stored(code: float, column: pd.Series) -> list[float]:
    """The values that a mark has in a file: -999.9 is -999.90002 once it has been a float32."""
    if column.dtype.kind in "biu":
        return [code]
    precision = np.float16 if column.dtype == np.float16 else np.float32
    with np.errstate(over="ignore"):
        rounded = float(precision(code))
    return [code, rounded] if rounded else [code]  # a tiny mark must not take the zeros with it


def _is_text(cell: object) -> bool:
    return isinstance(cell, str)
