"""Finding the header and the samples among titles, units and blank rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from torchsysid.data.reading import cells
from torchsysid.data.reading.cells import Kind
from torchsysid.data.reading.preamble import stated_sample_time
from torchsysid.data.reading.table import Options
from torchsysid.errors import DataError

HEAD = 200  # rows examined at the top of a file
FEW = 3  # rows like samples that may be a preamble's settings, if a header follows them

Rows = Sequence[Sequence[str]]

_BASE = (
    r"(?:[kmMGcdhnuµμ]?(?:m|g|s|A|V|W|Wh|J|N|Nm|Pa|Hz|K|l|L|bar|mol|rad|Ohm|Ω)"
    r"|[°º][CF]?|deg ?[CF]?|C|%|h|min|sec|rpm|psi|ppm|1|-+"
    r"|ft|inch|lbf?|psi[ag]|bar[ag]|gpm|mmHg|dB|p\.?u\.?|a\.u\.|k?VA|RPM"
    r"|(?i:second|minute|hour|volt|amp|ampere|watt|metre|meter|degree|percent|count)s?)"
    r"\^?-?[23²³]?"
)
_UNIT = re.compile(rf"\[.*\]|\(.*\)|{_BASE}(?:[/*·]{_BASE})*")
# What loggers and historians write in place of a value.
_STATUS = re.compile(
    r"\b(?:bad|err|error|fail|failed|failure|fault|invalid|missing|no ?(?:data|value|signal)"
    r"|off|offline|(?:over|under) ?(?:flow|load|range)|shutdown|time ?out|uncertain|unknown)\b"
    r"|^#{3,}$",
    re.I,
)


@dataclass(frozen=True)
class Layout:
    """Where a table lies. Rows count from 0.

    Attributes:
        header: The row of names, if there is one.
        start: The first row of samples.
        names: The header's cleaned cells, without trailing empty ones.
        numeric: The positions of the columns that hold values rather than text.
        stated_dt: The sample time, if the rows above the samples state one.
    """

    header: int | None
    start: int
    names: list[str]
    numeric: list[int]
    stated_dt: float | None


def find_layout(rows: Rows, options: Options) -> Layout:
    """Locate the table from a file's first rows."""
    kinds = [[cells.kind(cell, options.missing) for cell in row] for row in rows]
    numeric = _numeric_columns(kinds)
    if not numeric:
        if all(kind is Kind.EMPTY for row in kinds for kind in row):
            raise DataError("the table is empty.")
        where = f" among the first {len(rows)}" if len(rows) >= HEAD else ""
        raise DataError(f"there are no rows of numbers{where}.")
    all_rows = rows
    skipped = _numeric_preamble(rows, kinds, numeric, options) if options.header_row is None else 0
    rows = [*[[]] * skipped, *rows[skipped:]]
    kinds = [_kinds_at(row, numeric) for row in [*[[]] * skipped, *kinds[skipped:]]]
    header = _named_row(rows, kinds, options)
    top = 0 if header is None else header + 1
    start = _first_sample(rows, kinds, top)
    while start > top and _is_status(rows[start - 1], numeric):
        start -= 1
    if header is None and options.header_row is None:
        header = _likely_header(rows[:start], numeric)
        if header is None and Kind.TEXT in kinds[start]:
            raise DataError(
                f"row {start + 1} has text in place of numbers, so it may be a header or a sample. "
                f"Pass header_row={start + 1} if it names the columns, or else header_row=0."
            )
    if header is not None:
        start = _first_faulty_sample(rows, numeric, header + 1, start)
    while header is not None and start > header + 1 and not "".join(rows[start - 1]).strip():
        start -= 1  # rows of empty cells may be missing samples
    names = [] if header is None else _names(rows[header])
    return Layout(header, start, names, numeric, stated_sample_time(all_rows[:start]))


def _numeric_preamble(
    rows: Rows, kinds: list[list[Kind]], numeric: list[int], options: Options
) -> int:
    """The number of rows up to the last one that holds numbers and yet lies above the header.

    A row of text below numbers is the header if it has more of the wanted names than any row
    above, or if it has as many and hardly any of the rows above look like samples. Those that
    start with a label, as `Gain, 2, 2` does, do not.
    """
    values = [_kinds_at(row, numeric) for row in kinds]
    solid = [at for at, row in enumerate(values) if _is_solid(row)]
    for at in reversed(range(solid[0], solid[-1]) if solid else ()):
        if Kind.VALUE in values[at] or values[at].count(Kind.TEXT) <= len(numeric) / 2:
            continue
        words = _cells_at(rows[at], numeric)
        repeats = rows.count(rows[at]) > 1 or len(set(words)) < len(words)
        if repeats or _is_status(rows[at], numeric):
            continue
        above = [row for row in solid if row < at]
        below = solid[len(above) :]
        samples_are_labelled = kinds[below[-1]][0] is Kind.TEXT
        alike = sum(samples_are_labelled or kinds[row][0] is not Kind.TEXT for row in above)
        own = _count_wanted(rows[at], options)
        earlier = max(_count_wanted(row, options) for row in rows[:at])
        few = not alike or (alike <= FEW and alike < len(below) and len(numeric) > 1)
        if own > earlier or (own == earlier and few):
            return above[-1] + 1
    return 0


def _kinds_at(row: Sequence[Kind], positions: list[int]) -> list[Kind]:
    return [row[i] if i < len(row) else Kind.EMPTY for i in positions]


def _count_wanted(row: Sequence[str], options: Options) -> int:
    return len(options.wanted & {cells.name_key(name) for name in _names(row)})


def _numeric_columns(kinds: list[list[Kind]]) -> list[int]:
    """The columns with more values than text in the later half of the rows with values."""
    body = [row for row in kinds if Kind.VALUE in row]
    body = body[(len(body) - 1) // 2 :]
    columns = (
        [row[i] for row in body if i < len(row)] for i in range(max(map(len, kinds or [[]])))
    )
    return [
        i
        for i, column in enumerate(columns)
        if column.count(Kind.VALUE) >= max(column.count(Kind.TEXT), 1)
    ]


def _named_row(rows: Rows, kinds: list[list[Kind]], options: Options) -> int | None:
    """The header that the caller gave: by number, or as the one row with the wanted names."""
    if options.header_row is not None:
        if options.header_row >= len(rows):
            raise DataError(f"header_row={options.header_row} is past the {len(rows)} rows read.")
        return options.header_row - 1 if options.header_row else None
    best, most = None, 0
    for at, row in enumerate(rows):
        if best is not None and _is_solid(kinds[at]):
            break
        if Kind.VALUE in kinds[at] and any(cells.is_stamp(cells.plain(cell)) for cell in row):
            continue  # a long table's row, which has a wanted name as its tag
        if Kind.TEXT in kinds[at] and len(row) >= len(kinds[at]) / 2:
            count = _count_wanted(row, options)
            if count and count >= most:
                best, most = at, count
    # Names that come only after the samples have begun are tags, or head a second table.
    return best if best is not None and sum(map(_is_solid, kinds[:best])) < 2 else None


def _is_solid(kinds: list[Kind]) -> bool:
    """Whether a row is beyond doubt a sample."""
    return Kind.TEXT not in kinds and kinds.count(Kind.VALUE) > len(kinds) / 2


def _first_sample(rows: Rows, kinds: list[list[Kind]], top: int) -> int:
    """Go up from the first sure sample over sparse, missing and faulty ones, to a label."""
    below = range(top, len(rows))
    valued = [at for at in below if Kind.VALUE in kinds[at]]
    if not valued:
        raise DataError("there are no rows of numbers below the header.")
    start = next((at for at in valued if _is_solid(kinds[at])), valued[-1])
    for at in reversed(range(top, start)):
        filled = [cell.strip() for cell in rows[at] if cell.strip()]
        if Kind.TEXT in kinds[at] and (
            Kind.VALUE not in kinds[at]
            or all(map(_UNIT.fullmatch, filled))
            or (filled[0][0] in "#%" and filled[0] not in cells.MISSING)
        ):
            break
        if set(kinds[at]) != {Kind.EMPTY}:
            start = at
    return start


def _first_faulty_sample(rows: Rows, numeric: list[int], top: int, start: int) -> int:
    """The first row from `top` with text in place of its values, or else `start`.

    Rows between the header and the first value hold units and other labels, unless they give
    a status, the same word for every channel, or words that come again further down.
    """
    texts = [_cells_at(row, numeric) for row in rows]
    for at in range(top, start):
        words = {column: text for column, text in enumerate(texts[at]) if text}
        if not words:
            continue
        if len(words) > 1 and len(set(texts[at])) == 1 and not _UNIT.fullmatch(texts[at][0]):
            return at
        if rows[at][0].lstrip().startswith(("#", "%")):
            continue
        again = all(any(row[i] == word for row in texts[at + 1 :]) for i, word in words.items())
        if again or all(map(_STATUS.search, words.values())):
            return at
    return start


def _cells_at(row: Sequence[str], positions: list[int]) -> list[str]:
    return [cells.plain(row[i]) if i < len(row) else "" for i in positions]


def _is_status(row: Sequence[str], numeric: list[int]) -> bool:
    """Whether a row gives a status for each of several columns, as no header would."""
    return len(numeric) > 1 and all(map(_STATUS.search, _cells_at(row, numeric)))


def _likely_header(labels: Rows, numeric: list[int]) -> int | None:
    """Of the rows above the samples, the last that names most columns and is not units."""
    ranked = []
    for at, row in enumerate(labels):
        names = _names(row)
        named = [names[i] for i in numeric if i < len(names) and names[i]]
        comment = bool(names) and row[0].lstrip().startswith(("#", "%"))
        adjoins = at == len(labels) - 1 and len(named) > 1 and not comment
        if adjoins or (len(names) > numeric[-1] and len(named) >= len(numeric) / 2):
            units = sum(bool(_UNIT.fullmatch(name)) for name in named) > len(named) / 2
            fits = len(names) == numeric[-1] + 1
            if fits or not comment:
                once = labels.count(row) == 1
                ranked.append((once, not units, len(set(named)), fits, -at if units else at, at))
    return max(ranked)[-1] if ranked else None


def _names(row: Sequence[str]) -> list[str]:
    names = [cells.clean_name(cell) for cell in row]
    if names:
        names[0] = re.sub(r"^(?:#+|%+ ) *(?=\S)", "", names[0])
    while names and not names[-1]:
        names.pop()
    return names
