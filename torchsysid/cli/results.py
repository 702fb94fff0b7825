"""Where results go, without replacing anything unasked, and the CSV form of signals."""

import csv
import io
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from torchsysid.errors import SettingError
from torchsysid.export.writing import require_free
from torchsysid.support.files import replacing
from torchsysid.validation.document import SUFFIXES

REPORTS = ("report.html", "report.json")
COMPARISONS = ("comparison.html", "comparison.json")
# Where a spreadsheet would start a formula: in a cell, or after what some take for a separator.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[-=+@－＝＋＠])")


def new_folder(name: str) -> Path:
    """The first of `runs/name`, `runs/name-2` and so on that does not exist."""
    names = itertools.chain([name], (f"{name}-{count}" for count in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def report_paths(out: Path | None, names: Sequence[str]) -> list[Path]:
    """The one page or JSON file that `--out` names, or else these files in that folder."""
    if out is None:
        return []
    return [out] if out.suffix.lower() in SUFFIXES else [out / name for name in names]


@contextmanager
def reserved(
    paths: Sequence[Path], overwrite: bool, sources: Sequence[Path] = ()
) -> Iterator[None]:
    """Check that the files can be written, and keep other runs from them until the work is done.

    Folders that are made for them are removed again if they stay empty.

    Args:
        paths: The files that the command will write.
        overwrite: Whether earlier results may be replaced.
        sources: The command's measurements and model, which are not replaced even then.
    """
    for path in paths:
        _refuse_source(path, sources)
    require_free(paths, overwrite=True)  # folders and special files, before a lock is put there
    with ExitStack() as stack:
        for folder in sorted({path.parent for path in paths}):
            stack.enter_context(_writable(folder))
        for path in paths:
            stack.enter_context(_locked(path))
        require_free(paths, overwrite)  # under the locks, or a run could finish in between
        yield


def _refuse_source(path: Path, sources: Sequence[Path]) -> None:
    for source in map(Path.expanduser, sources):
        if path.exists() and source.exists() and path.samefile(source):
            raise SettingError(
                f"{path} is the input file {source}, which is never replaced. Choose another --out."
            )


@contextmanager
def _writable(folder: Path) -> Iterator[None]:
    made = [level for level in (folder, *folder.parents) if not level.exists()]
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise SettingError(f"Cannot write in {folder}: {error.strerror}.") from None
        yield
    finally:
        for level in made:
            with suppress(OSError):
                level.rmdir()


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold a lock beside a file. The operating system lets go of it if the process is killed."""
    target = Path(os.path.realpath(path))
    lock_file = target.with_name(f".{target.name}.lock")
    try:
        lock = FileLock(lock_file).acquire(blocking=False)
    except Timeout:
        raise SettingError(
            f"Another run is writing {path}. Wait for it to end, or choose another --out."
        ) from None
    with lock:
        try:
            yield
        finally:
            # filelock gives no one the lock of a deleted file. On Windows, where an open file
            # cannot be deleted, it does that itself.
            with suppress(OSError):
                lock_file.unlink()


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
