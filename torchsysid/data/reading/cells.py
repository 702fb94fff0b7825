"""What one cell holds: a number, a date, a mark for missing data, or text."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from enum import Enum, auto

MISSING = (
    *("NaN", "nan", "NAN", "-nan", "NaT", "NA", "<NA>", "N/A", "n/a", "NULL", "null", "None"),
    *("#N/A", "#NV", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"),
)
BOOLEANS = {"true": 1.0, "false": 0.0}


def _grammar(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}([{thousands}' ])\d{{3}}(?:\1\d{{3}})*"
    bare = r"|\." if decimal == "." else ""  # "1." is a number, but "1," is a list
    digits = rf"(?:{whole})(?:[{decimal}]\d+{bare})?|[{decimal}]\d+"
    return re.compile(rf"[+-]?(?:(?:{digits})(?:[ed][+-]?\d+)?|inf|infinity)", re.I | re.A)


_NUMBER = {".": _grammar(".", ","), ",": _grammar(",", ".")}
_TO_PYTHON = {
    ".": str.maketrans("dD", "ee", ",' "),
    ",": str.maketrans("dD,", "ee.", ".' "),
}
_CLOCK = r"\d+:\d\d(?::\d\d)?(?:[.,]\d+)?(?: ?[AP]M)?(?: ?[A-Z]{1,5}| ?[+-][\d:]+)?"
_DURATION = rf"(?:\d+ ?d(?:ays?)?,? +)?{_CLOCK}"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_NO_YEAR = r"(?:\d\d?[-/.]\d\d?\.?|\d\d?[- ][^\W\d]{3,9}|[^\W\d]{3,9}[- ]+\d\d?)"
_DATE = re.compile(
    r"(?:\d+([-/.])\d+\1\d+|\d+[- ][^\W\d]{3,9}[- ]\d+|[^\W\d]{3,9} \d+,? \d{4})"
    rf"(?:(?:T|,? +){_CLOCK})?|{_DURATION}"
    rf"|{_NO_YEAR},? +{_CLOCK}|\d\d?/\d\d?|\d\d?[- ]{_MONTH}|{_MONTH}[- ]+\d\d?",
    re.I,
)


class Kind(Enum):
    """The kinds of cell. A value is a number, a truth value, a date or a clock time."""

    EMPTY = auto()
    MISSING = auto()
    VALUE = auto()
    TEXT = auto()


def kind(cell: str, missing: Collection[str]) -> Kind:
    """Classify a cell, whichever decimal mark it uses."""
    text = plain(cell)
    if not text:
        return Kind.EMPTY
    if text in missing:
        return Kind.MISSING
    if _NUMBER["."].fullmatch(text) or _NUMBER[","].fullmatch(text):
        return Kind.VALUE
    if text.lower() in BOOLEANS or _DATE.fullmatch(text):
        return Kind.VALUE
    return Kind.TEXT


def is_stamp(text: str) -> bool:
    """Whether a plain cell is a date, a clock time or both. `1.234.567` is a number."""
    return bool(_DATE.fullmatch(text)) and not marks(text)


def is_clock(text: str) -> bool:
    """Whether a plain cell is a clock time or a duration, without a date."""
    return bool(re.fullmatch(_DURATION, text, re.I))


def plain(cell: str) -> str:
    """Strip a cell, and replace typographic spaces, minus signs and full-width digits."""
    if cell.isascii():
        return cell.strip()
    wide = (unicodedata.normalize("NFKC", c) if c.isspace() or c > "\uff00" else c for c in cell)
    return "".join(wide).replace("−", "-").replace("’", "'").strip()


def marks(text: str) -> list[str]:
    """The decimal marks under which `text` is a number: both for `12` and for `1,234`."""
    return [mark for mark, grammar in _NUMBER.items() if grammar.fullmatch(text)]


def proven_marks(cells: Iterable[str]) -> set[str]:
    """The decimal marks that some cell cannot be read without."""
    readings = (marks(plain(cell)) for cell in cells)
    return {found[0] for found in readings if len(found) == 1}


def number(text: str, decimal: str) -> float | None:
    """The value of a plain cell, or `None` if it is not a number under this decimal mark."""
    if _NUMBER[decimal].fullmatch(text):
        return float(text.translate(_TO_PYTHON[decimal]))
    return BOOLEANS.get(text.lower())


def clean_name(cell: str) -> str:
    """A header cell as a channel name: composed characters and single spaces."""
    return " ".join(unicodedata.normalize("NFC", cell).split())


def name_key(name: str) -> str:
    """What two names share when they differ only in spaces or letter case."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())
