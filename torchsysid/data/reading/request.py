"""What the caller of `read` asked for, checked and brought to one form."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torchsysid.data.reading import cells
from torchsysid.data.reading.table import Column, Options
from torchsysid.errors import SettingError
from torchsysid.support.checks import require_choice, require_count, require_positive

Columns = Column | Sequence[Column]

ENCODING = "utf-8-sig"  # UTF-8, with or without a byte-order mark
SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}


@dataclass(frozen=True)
class Request:
    """The arguments of `read`, which describes them. With `inputs_only` no output is required."""

    inputs: Columns | None = None
    outputs: Columns | None = None
    time: Columns | Literal[False] | None = None
    dt: float | None = None
    hold: Columns | Literal[False] | None = None
    decimal: str | None = None
    missing: str | float | Sequence[str | float] = ()
    header_row: int | None = None
    empty_rows: str | None = None
    sheet: str | int | None = None
    encoding: str = ENCODING
    time_unit: str | None = None
    time_format: str | None = None
    timezone: str | None = None
    inputs_only: bool = False

    def __post_init__(self) -> None:
        require_positive("dt", self.dt)
        require_count("header_row", self.header_row, least=0)
        for name, value, choices in (
            ("decimal", self.decimal, (".", ",")),
            ("empty_rows", self.empty_rows, ("skip", "missing")),
            ("time_unit", self.time_unit, SECONDS),
        ):
            if value is not None:
                require_choice(name, value, choices)
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise SettingError(f"encoding must be like 'cp1252', got {self.encoding!r}.") from None
        for argument in ("inputs", "outputs", "time", "hold", "missing"):
            if isinstance(given := getattr(self, argument), Iterable):  # it may be read only once
                object.__setattr__(self, argument, _as_list(given))

    def columns(self, argument: str) -> list[Column]:
        """The columns given as `"inputs"`, `"outputs"`, `"time"` or `"hold"`."""
        given = getattr(self, argument)
        return [] if given is False else _as_list(given)

    @property
    def marks(self) -> tuple[str, ...]:
        """The usual marks for missing data, and the caller's."""
        return (*cells.MISSING, *(cells.plain(str(mark)) for mark in _as_list(self.missing)))

    @property
    def options(self) -> Options:
        """What the readers of the formats need to know."""
        chosen = (column for side in ("inputs", "outputs", "time") for column in self.columns(side))
        keys = (cells.name_key(column) for column in chosen if isinstance(column, str))
        return Options(
            wanted=frozenset(key for key in keys if not key.lstrip("-").isdigit()),
            missing=self.marks,
            decimal=self.decimal,
            header_row=self.header_row,
            empty_rows=self.empty_rows,
            sheet=self.sheet,
            encoding=self.encoding,
        )


def _as_list(given: Any) -> list[Any]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [] if given is None else [given]
