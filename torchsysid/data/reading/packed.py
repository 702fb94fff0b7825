"""Compressed files, and the limits on what any file may unpack to."""

import bz2
import gzip
import lzma
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from torchsysid.errors import DataError, TooLargeError
from torchsysid.support.memory import usable_memory

GIB = 1 << 30
MOST_TEXT = GIB  # bytes of text in a compressed file or a workbook: 10⁷ rows of 100 characters
MEMORY_SHARE = 0.25  # that a file's arrays may take, since a record is made of copies of them

_STREAMS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
COMPRESSED = (*_STREAMS, ".zip")


@contextmanager
def open_unpacked(path: Path) -> Iterator[IO[bytes]]:
    """A file's bytes, unpacked if its suffix says that it is compressed."""
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive, archive.open(_only_member(archive)) as member:
            yield member
    else:
        with _STREAMS.get(suffix, open)(path, "rb") as file:
            yield file


def unpacked_name(path: Path) -> Path:
    """The name of what a compressed file holds."""
    if path.suffix.lower() != ".zip":
        return Path(path.stem)
    with zipfile.ZipFile(path) as archive:
        return Path(_only_member(archive).filename)


def _only_member(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    """The archive's one file, apart from those that macOS adds."""
    members = [m for m in archive.infolist() if not m.is_dir() and "__MACOSX/" not in m.filename]
    if len(members) != 1:
        names = [member.filename for member in members[:10]]
        raise DataError(f"it holds {len(members)} files, {names}. Unpack the one to read.")
    return members[0]


def archive_size(path: Path) -> int:
    """The bytes that a zip archive unpacks to. Reading a member stops at the size stated here."""
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def require_small_text(path: Path) -> None:
    """Refuse a compressed file or a workbook that unpacks to more than `MOST_TEXT`.

    A zip archive states its size. A stream does not, and is run through without being kept.
    """
    if path.suffix.lower() in _STREAMS:
        with open_unpacked(path) as file:
            size = file.seek(MOST_TEXT + 1)  # it stops at the end
    else:
        size = archive_size(path)
    if size > MOST_TEXT:
        raise TooLargeError(
            f"it unpacks to more than the limit of {MOST_TEXT / GIB:g} GiB. "
            "Unpack it or save it as CSV, and read that."
        )


def require_small_arrays(size: int) -> None:
    """Refuse arrays of so many bytes, as a file's directory states them, if memory is short."""
    limit = MEMORY_SHARE * usable_memory()
    if size > limit:
        raise TooLargeError(
            f"it unpacks to {size / GIB:.3g} GiB, and the limit is {limit / GIB:.3g} GiB, a "
            "quarter of the memory. Save only the channels that you need."
        )
