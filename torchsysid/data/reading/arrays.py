"""Files of typed, named arrays: Parquet, MATLAB and NumPy."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchsysid.data.reading.cells import clean_name
from torchsysid.data.reading.table import Options, Table
from torchsysid.errors import DataError


def read_parquet(path: Path, options: Options) -> Table:
    """Read a Parquet file. An index that pandas stored in it follows the other columns."""
    frame = pd.read_parquet(path)
    named = list(frame.items())
    if not isinstance(frame.index, pd.RangeIndex) or frame.index.name:
        levels = enumerate(frame.index.names)
        named += [(name or "index", frame.index.get_level_values(i)) for i, name in levels]
    names = [clean_name(str(name)) for name, _ in named]
    return Table(names, [_column(values.array) for _, values in named], decimal=options.decimal)


def read_matlab(path: Path, options: Options) -> Table:
    """Read a MATLAB file up to version 7. A structure's fields are named `structure.field`."""
    from scipy.io import loadmat

    try:
        variables = loadmat(path, appendmat=False, simplify_cells=True)
    except NotImplementedError:
        raise DataError("MATLAB's v7.3 format is not read. Save it with the '-v7' flag.") from None
    return _table(dict(_flatten(variables)), options)


def read_numpy(path: Path, options: Options) -> Table:
    """Read an `.npz` archive. Pickled objects are never loaded."""
    variables = {}
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        for name in archive.files:
            try:
                variables[name] = np.asarray(archive[name])
            except ValueError:
                continue  # an array of objects
    return _table(variables, options)


def _flatten(variables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    for name, value in variables.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        elif isinstance(value, np.ndarray) and not name.startswith("__"):
            yield prefix + name, value


def _table(variables: Mapping[str, np.ndarray], options: Options) -> Table:
    """Vectors become a column, and matrices the columns `name_0`, `name_1` and so on."""
    names: list[str] = []
    columns, matrices = [], {}
    for name, array in variables.items():
        array = array.squeeze()
        if array.ndim not in (1, 2) or not array.size or array.dtype.kind in "OV":
            continue
        if array.ndim == 1:
            names.append(name)
            columns.append(_column(array))
            continue
        if array.shape[1] > max(len(array), 16):  # more channels than a record can have
            array = array.T
        matrices[name] = list(range(len(names), len(names) + array.shape[1]))
        names += [f"{name}_{i}" for i in range(array.shape[1])]
        columns += map(_column, array.T)
    if not names:
        raise DataError("there are no vectors or matrices in it.")
    return Table(names, columns, matrices, decimal=options.decimal)


def _column(values: Any) -> pd.Series:
    if isinstance(values, np.ndarray):
        values = values.astype(str if values.dtype.kind == "S" else values.dtype.newbyteorder("="))
    return pd.Series(values, index=pd.RangeIndex(1, len(values) + 1), copy=False)
