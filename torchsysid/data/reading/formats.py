"""Choosing a reader by suffix, and putting its failures into words."""

import codecs
from pathlib import Path

from torchsysid.data.reading.arrays import read_matlab, read_numpy, read_parquet
from torchsysid.data.reading.sheets import read_workbook
from torchsysid.data.reading.table import Options, Table
from torchsysid.data.reading.text import read_text
from torchsysid.errors import DataError, SettingError, SysIdError

_READERS = {
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
    ".parquet": read_parquet,
    ".pq": read_parquet,
    ".mat": read_matlab,
    ".npz": read_numpy,
}
_FOREIGN = {".xls", ".xlsb", ".ods", ".npy", ".h5", ".hdf5", ".json", ".zip", ".gz"}


def load(path: Path, options: Options) -> Table:
    """Read any supported file as a table."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise DataError("this is not a file." if path.exists() else "there is no such file.")
    if suffix in _FOREIGN:
        raise DataError(f"{suffix} is not read. Save it as .csv, .xlsx, .parquet, .mat or .npz.")
    try:
        codecs.lookup(options.encoding)
    except LookupError:
        raise SettingError(f"encoding must be like 'cp1252', got {options.encoding!r}.") from None
    try:
        return _READERS.get(suffix, read_text)(path, options)
    except (SysIdError, MemoryError, ImportError):
        raise
    except UnicodeError:
        raise DataError(
            f"it is not {options.encoding.removesuffix('-sig')} text. Pass encoding=, such as "
            "'cp1252' or 'utf-16' for a file from Windows."
        ) from None
    except Exception as cause:  # each library reports a damaged file with types of its own
        form = suffix if suffix in _READERS else "a text table"
        raise DataError(f"it cannot be read as {form}: {str(cause).strip()}") from cause
