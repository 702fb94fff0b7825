"""Where results go, without replacing anything unasked, and the CSV form of signals."""

import csv
import io
import itertools
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torchsysid.errors import SettingError
from torchsysid.export.writing import require_free
from torchsysid.support.files import replacing

REPORTS = ("report.html", "report.json")
# Where a spreadsheet would start a formula: in a cell, or after what some take for a separator.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[-=+@－＝＋＠])")


def new_folder(name: str) -> Path:
    """The first of `runs/name`, `runs/name-2` and so on that does not exist."""
    names = itertools.chain([name], (f"{name}-{count}" for count in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())


@contextmanager
def reserved(paths: Sequence[Path], overwrite: bool) -> Iterator[None]:
    """Check that the files can be written, before the work that makes them.

    Folders that are made for them are removed again if they stay empty.
    """
    require_free(paths, overwrite)
    made = {folder for path in paths for folder in path.parents if not folder.exists()}
    try:
        for folder in {path.parent for path in paths}:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                raise SettingError(f"Cannot write in {folder}: {error.strerror}.") from None
        yield
    finally:
        for folder in sorted(made, reverse=True):
            with suppress(OSError):
                folder.rmdir()


def write_csv(path: Path | None, columns: Sequence[tuple[str, Any]]) -> None:
    """Write named arrays to a file, or to standard output. NaN becomes an empty cell."""
    text = io.StringIO()
    names = [_FORMULA.sub(r"\1'", name) for name, _ in columns]
    cells = ([value if value == value else None for value in c.tolist()] for _, c in columns)
    csv.writer(text, lineterminator="\n").writerows([names, *zip(*cells, strict=True)])
    if path is None:
        sys.stdout.write(text.getvalue())
        return
    with replacing(path) as file:  # Excel takes a file for UTF-8 only by its byte-order mark
        file.write(text.getvalue().encode("ascii" if "".join(names).isascii() else "utf-8-sig"))
