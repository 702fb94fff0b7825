"""Typed, named arrays: DataFrames, and Parquet, MATLAB and NumPy files."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from torchsysid.data.reading.cells import clean_name
from torchsysid.data.reading.packed import archive_size, require_small_arrays
from torchsysid.data.reading.table import Options, Table
from torchsysid.errors import DataError

FLOAT = 8  # bytes that a number takes once it is read
_MATLAB_NUMBERS = re.compile(r"double|single|logical|u?int\d+")


def read_frame(frame: pd.DataFrame, options: Options) -> Table:
    """Take a DataFrame's columns, followed by its index. NaN is its only kind of empty cell."""
    if frame.empty:
        raise DataError("the table is empty.")
    named = list(frame.items())
    time_index = None
    if not isinstance(frame.index, pd.RangeIndex) or frame.index.name:
        for level, name in enumerate(frame.index.names):
            values = frame.index.get_level_values(level)
            if isinstance(values, pd.PeriodIndex):
                values = values.to_timestamp()
            if values.dtype.kind in "mM":
                time_index = len(named)
            named.append((name or "index", values))
    names = [".".join(map(str, name)) if isinstance(name, tuple) else name for name, _ in named]
    columns = [_column(values.array) for _, values in named]
    return Table(
        [clean_name(str(name)) for name in names],
        columns,
        decimal=options.decimal,
        empty_cells=lambda position: columns[position].isna().to_numpy(),
        time_index=time_index,
    )


def read_parquet(path: Path, options: Options) -> Table:
    """Read a Parquet file. An index that pandas stored in it is a column like the others."""
    from pyarrow.parquet import read_metadata

    stated = read_metadata(path)
    require_small_arrays(FLOAT * stated.num_rows * stated.num_columns)
    return replace(read_frame(pd.read_parquet(path), options), time_index=None)


def read_matlab(path: Path, options: Options) -> Table:
    """Read a MATLAB file. A structure's fields are named `structure.field`."""
    import h5py
    from scipy.io import loadmat, whosmat

    if h5py.is_hdf5(path):
        return _table(_hdf5_variables(path), options)
    shapes = [shape for _, shape, _ in whosmat(path, appendmat=False)]
    require_small_arrays(FLOAT * sum(map(math.prod, shapes)))
    return _table(dict(_flatten(loadmat(path, appendmat=False, simplify_cells=True))), options)


def _hdf5_variables(path: Path) -> dict[str, np.ndarray]:
    """The numeric arrays of a v7.3 file, which is HDF5 with each array's axes in reverse."""
    import h5py

    arrays: dict[str, h5py.Dataset] = {}

    def collect(name: str, item: h5py.HLObject) -> None:
        if not isinstance(item, h5py.Dataset) or name.startswith("#"):  # the contents of cells
            return
        matlab_class = np.bytes_(item.attrs.get("MATLAB_class", "double")).decode()
        in_this_file = not (item.external or item.is_virtual)
        dense = "MATLAB_empty" not in item.attrs and "MATLAB_sparse" not in item.parent.attrs
        if _MATLAB_NUMBERS.fullmatch(matlab_class) and in_this_file and dense:
            arrays[name.replace("/", ".")] = item

    with h5py.File(path, "r", locking=False) as file:
        file.visititems(collect)
        require_small_arrays(FLOAT * sum(array.size for array in arrays.values()))
        return {name: np.asarray(array).T for name, array in arrays.items()}


def read_numpy(path: Path, options: Options) -> Table:
    """Read an `.npz` archive. Pickled objects are never loaded."""
    require_small_arrays(archive_size(path))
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
    elif isinstance(values.dtype, pd.ArrowDtype) and values.dtype.kind in "mM":
        values = pa.array(values).to_pandas().array
    return pd.Series(values, index=pd.RangeIndex(1, len(values) + 1), copy=False)
