"""Long tables, as historians export them: a stamp, a tag and a value in each row."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from torchsysid.data.reading import cells
from torchsysid.data.reading.formats import naming
from torchsysid.data.reading.logs import (
    Channel,
    Choice,
    Log,
    require_stamps,
    require_values,
    timed_log,
)
from torchsysid.data.reading.request import Request
from torchsysid.data.reading.spacing import candidates
from torchsysid.data.reading.table import FIRST_ROWS, Table, listed
from torchsysid.data.reading.timing import parsed, stamps_of
from torchsysid.errors import DataError

RARE = 0.1  # of a tag's rows: a spelling with more, such as `t` beside `T`, is a tag of its own
_TAG_NAME = re.compile(r"(?:tag|sensor|signal|channel|point)_?(?:id|index|name)|tag")
_VALUE_NAME = re.compile(r"_?(?:(?:tag|num|numeric|raw)_?)?(?:val|value|reading|(?:mess)?wert)")
_QUALITY_NAME = re.compile(r"(?:opc|data)?_?(?:quality|status)(?:_?(?:code|text))?")


@dataclass(frozen=True)
class Tags:
    """A column of text, as the names of channels.

    Attributes:
        position: The column's position.
        names: Its distinct texts.
        of_row: Each row's text, as a number among the names; -1 for none.
    """

    position: int
    names: list[str]
    of_row: np.ndarray

    @classmethod
    def of(cls, table: Table, position: int) -> Tags:
        """Read a column. A rare spelling of a tag, in other case or spacing, is that tag."""
        written, texts = pd.factorize(table.columns[position])
        spellings = [cells.clean_name(str(text)) for text in texts]
        counts = np.bincount(written + 1, minlength=len(texts) + 1)[1:]
        commonest: dict[str, int] = {}
        for i in np.argsort(-counts, kind="stable"):
            usual = commonest.setdefault(cells.name_key(spellings[i]), i)
            if counts[i] < RARE * counts[usual]:
                spellings[i] = spellings[usual]
        of_text, names = pd.factorize(pd.Index(spellings, dtype=object))
        return cls(position, list(names), np.r_[of_text, -1][written])

    def find(self, wanted: object) -> list[int]:
        """The tags of that name. Case and spaces matter only where they tell two apart."""
        for form in (cells.clean_name, cells.name_key) if isinstance(wanted, str) else ():
            if found := [i for i, name in enumerate(self.names) if form(name) == form(str(wanted))]:
                return found
        return []


def tag_columns(table: Table) -> list[int]:
    """The columns that may hold tags: those that start with text, and those named like tags."""
    return [
        position
        for position, column in enumerate(table.columns)
        if (column.dtype.kind not in "biufcmM" and _mostly(column, cells.Kind.TEXT))
        or _TAG_NAME.fullmatch(cells.name_key(table.names[position]))
    ]


def _mostly(column: pd.Series, kind: cells.Kind) -> bool:
    first = column.dropna().iloc[:FIRST_ROWS]
    return sum(cells.kind(str(cell), ()) is kind for cell in first) > len(first) / 2


def find_tags(table: Table, wanted: Sequence[object], more_than: int) -> Tags | None:
    """The column that has most of the wanted names among its values, if it has enough of them."""
    columns = [Tags.of(table, position) for position in tag_columns(table)]
    counts = [sum(bool(tags.find(name)) for name in wanted) for tags in columns]
    return columns[int(np.argmax(counts))] if max(counts, default=0) > more_than else None


def stamp_columns(table: Table, tags: Tags) -> list[int]:
    """The column of dates, or the one named like time. One that never changes comes last."""
    found = list(candidates(table, [tags.position]))
    if not found:
        raise DataError(f"a long table needs its stamps: name them with time=. {table.available()}")

    def merit(candidate: tuple[list[int], bool]) -> tuple[bool, bool]:
        where, dated = candidate
        return bool(table.columns[where[-1]].iloc[[0, -1]].nunique() > 1), dated

    return max(found, key=merit)[0]


def value_column(table: Table, tags: Tags, time: list[int]) -> int:
    """The column named like `value`, or else the only other one with numbers."""
    others = [i for i in range(len(table.names)) if i != tags.position and i not in time]
    found = [i for i in others if _VALUE_NAME.fullmatch(cells.name_key(table.names[i]))]
    if not found:
        found = [i for i in others if _mostly(table.columns[i], cells.Kind.VALUE)]
        found = [i for i in found if i not in _quality_columns(table)]
    if len(found) != 1:
        raise DataError(
            f"the channels are tags in column {table.name(tags.position)!r}, but their values may "
            f"be in {listed([table.name(i) for i in found or others]) or 'no column'}. "
            "Name the one that holds them 'value'."
        )
    return found[0]


def _quality_columns(table: Table) -> list[int]:
    return [
        i for i, name in enumerate(table.names) if _QUALITY_NAME.fullmatch(cells.name_key(name))
    ]


def long_logs(
    table: Table,
    tags: Tags,
    choices: Sequence[Choice],
    time: list[int],
    request: Request,
    notes: list[str],
) -> list[Log]:
    """A log for each chosen tag, or a single one if they all have the same stamps."""
    if request.time is False:
        raise DataError("a long table's rows are matched by their stamps. Leave time=False out.")
    time = time or stamp_columns(table, tags)
    value = value_column(table, tags, time)
    for position in (value, *time):
        table.require_computed(position)

    chosen = np.isin(tags.of_row, [choice.key for choice in choices])
    bad = _of_bad_quality(table)[chosen]
    if bad.any():
        notes.append(f"{bad.sum():,} value(s) have a bad quality, and count as missing.")
    table = replace(table, columns=[column[chosen] for column in table.columns])
    columns = [column[~bad] if i == value else column for i, column in enumerate(table.columns)]
    values = np.full(len(bad), np.nan)
    values[~bad] = replace(table, columns=columns).numbers(value, request.marks)

    stamps = stamps_of(table, time, request.marks, request.time_format)
    require_stamps(stamps, [values])
    stamped = stamps.notna().to_numpy()
    stamps = parsed(stamps[stamped], request)
    values, tag_of_row = values[stamped], tags.of_row[chosen][stamped]

    channels = [Channel(choice, values[tag_of_row == choice.key]) for choice in choices]
    own_stamps = [stamps[tag_of_row == choice.key] for choice in choices]
    for channel in channels:
        require_values(channel)
    if all(own.array.equals(own_stamps[0].array) for own in own_stamps):
        return [timed_log(channels, own_stamps[0], request, notes)]
    logs = []
    for channel, own in zip(channels, own_stamps, strict=True):
        with naming(f"tag {channel.choice.name!r}"):
            logs.append(timed_log([channel], own, request, notes))
    return logs


def _of_bad_quality(table: Table) -> np.ndarray:
    """The rows whose column of quality or status says `Bad`, or has a mark for missing data."""
    bad = np.zeros(len(table.columns[0]), bool)
    for position in _quality_columns(table):
        quality = table.columns[position]
        bad |= quality.astype(str).str.match(r"\s*bad", case=False, na=False).to_numpy(bool)
        if quality.hasnans and table.empty_cells:
            bad |= quality.isna().to_numpy() & ~table.empty_cells(position)
    return bad
