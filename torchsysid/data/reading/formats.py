"""Choosing a reader by suffix, and putting its failures into words."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from torchsysid.data.reading import packed
from torchsysid.data.reading.arrays import read_frame, read_matlab, read_numpy, read_parquet
from torchsysid.data.reading.sheets import read_workbook
from torchsysid.data.reading.table import Options, Table
from torchsysid.data.reading.text import read_text
from torchsysid.errors import DataError, SysIdError, TooLargeError

type Source = str | os.PathLike[str] | pd.DataFrame

_READERS = {
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
    ".xls": read_workbook,
    ".parquet": read_parquet,
    ".pq": read_parquet,
    ".mat": read_matlab,
    ".npz": read_numpy,
}
_FOREIGN = {
    *(".xlsb", ".ods", ".npy", ".h5", ".hdf5", ".json", ".tar", ".tgz", ".7z", ".zst"),
    *(".tdms", ".mdf", ".mf4", ".ulg", ".bag", ".mcap"),
}


def load(source: Source, options: Options) -> Table:
    """Read a DataFrame, or any supported file, as a table."""
    if isinstance(source, pd.DataFrame):
        return read_frame(source, options)
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if not path.is_file():
        raise DataError("this is not a file." if path.exists() else "there is no such file.")
    if suffix in _FOREIGN:
        raise DataError(
            f"{suffix} is not read. Save it as .csv, .xlsx, .parquet, .mat or .npz, or open it "
            "with its own library and give read a DataFrame."
        )
    try:
        if suffix in packed.COMPRESSED:
            return _read_compressed(path, options)
        return _READERS.get(suffix, read_text)(path, options)
    except SysIdError, MemoryError, ImportError:
        raise
    except UnicodeError:
        raise DataError(
            f"it is not {options.encoding.removesuffix('-sig')} text. Pass encoding=, such as "
            "'cp1252' or 'utf-16' for a file from Windows."
        ) from None
    except Exception as cause:  # each library reports a damaged file with types of its own
        form = suffix if suffix in (*_READERS, *packed.COMPRESSED) else "a text table"
        hint = " If it is text under that suffix, rename it to .csv." if suffix == ".xls" else ""
        raise DataError(f"it cannot be read as {form}: {str(cause).strip()}{hint}") from cause


def _read_compressed(path: Path, options: Options) -> Table:
    inner = packed.unpacked_name(path)
    if inner.suffix.lower() in (*_READERS, *_FOREIGN, *packed.COMPRESSED):
        raise DataError(f"it holds {inner.name}, but only text is read compressed. Unpack it.")
    packed.require_small_text(path)
    return read_text(path, options)


def label(source: Source) -> str:
    """What messages call a file or a DataFrame."""
    return "DataFrame" if isinstance(source, pd.DataFrame) else os.fspath(source)


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Put an error about the data on one line that starts with its subject, such as the file."""
    try:
        yield
    except (DataError, TooLargeError) as error:
        error.args = (" ".join(f"{subject}: {error}".splitlines()),)
        raise error from None
