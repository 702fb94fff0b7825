"""Workbooks, Parquet, MATLAB and NumPy files."""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy.io import savemat

import torchsysid as tsi
from torchsysid.errors import DataError

T = np.arange(20) * 0.5
U = np.arange(40.0).reshape(20, 2)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "stamp",
    [
        lambda s: s,
        lambda s: datetime.datetime(2024, 3, 1, 10, 0, s),
        lambda s: datetime.time(10, 0, s),
        lambda s: datetime.timedelta(seconds=s),
    ],
)
def test_workbook(tmp_path, stamp):
    rows = [[], ["Tank test"], ["t", " Valve", "level"], ["s", "%", "m"], [stamp(0), 1, "#N/A"]]
    rows += [[], [stamp(2), "2.5", 4], [stamp(4), None, 5.5], [stamp(8), 3, 6]]
    path = workbook(tmp_path / "plant.XLSX", notes=[["Read me"]], log=rows)
    data = tsi.read(path, "valve", "level", "t")
    assert (data.dt, data.input_names) == (2, ("Valve",))
    np.testing.assert_array_equal(data.u[:, 0], [1, 2.5, np.nan, np.nan, 3])
    np.testing.assert_array_equal(data.y[:, 0], [np.nan, 4, 5.5, np.nan, 6])


def test_sheets(tmp_path):
    path = workbook(tmp_path / "a.xlsx", a=[["y"], [1], [2]], b=[[], ["y"], [3], ["x"], [4]])
    assert tsi.read(path, outputs="y", sheet="A").y.tolist() == [[1], [2]]
    for sheet, message in (None, "sheet="), ("c", "no sheet 'c'"), (2, "row 4 of column 'y'"):
        with pytest.raises(DataError, match=message):
            tsi.read(path, outputs="y", sheet=sheet)


def test_parquet(tmp_path):
    index = pd.date_range("2024-03-01", periods=3, freq="250ms", tz="Europe/Paris", name="t")
    columns = {"u": [True, False, True], "y": pd.array([1, None, 3], "Int32")}
    pd.DataFrame(columns, index).to_parquet(tmp_path / "a.parquet")
    data = tsi.read(tmp_path / "a.parquet", 0, "y", "t")
    assert (data.dt, data.u.tolist()) == (0.25, [[1], [0], [1]])
    np.testing.assert_array_equal(data.y[:, 0], [1, np.nan, 3])
    with pytest.raises(DataError, match="holds dates"):
        tsi.read(tmp_path / "a.parquet", outputs="t")


@pytest.fixture(params=["4", "5", "npz"])
def variables(request, tmp_path):
    arrays = {"Ts": 0.5, "t": T, "u": U, "wide": U.T, "y": -T[:, None], "z": T * 1j, "few": T[:5]}
    if request.param == "npz":
        np.savez(tmp_path / "a.npz", notes=np.array([{}, {}]), **arrays)
        return tmp_path / "a.npz"
    savemat(tmp_path / "A.MAT", arrays, appendmat=False, format=request.param)
    return tmp_path / "A.MAT"


def test_variables(variables):
    data = tsi.read(variables, "u", "y", "t")
    assert (data.input_names, data.dt) == (("u_0", "u_1"), 0.5)
    np.testing.assert_array_equal(data.u, U)
    np.testing.assert_array_equal(data.y[:, 0], -T)
    np.testing.assert_array_equal(tsi.read(variables, outputs="wide").y, U)
    np.testing.assert_array_equal(tsi.read(variables, outputs="u_1").y, U[:, 1:])


@pytest.mark.parametrize(
    ("output", "message"), [("z", "complex"), ("few", "differ in length"), ("x", "are 't', 'u_0'")]
)
def test_unsuitable_variables(variables, output, message):
    with pytest.raises(DataError, match=message):
        tsi.read(variables, "u", output)


def test_structure_fields(tmp_path):
    savemat(tmp_path / "a.mat", {"run": {"y": T, "who": "Kim"}})
    np.testing.assert_array_equal(tsi.read(tmp_path / "a.mat", outputs="run.y").y[:, 0], T)


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".mat", ".npz", ".xls"])
def test_damaged_and_foreign_files(tmp_path, suffix):
    (path := tmp_path / f"a{suffix}").write_text("u,y\n1,2\n" * 40)
    with pytest.raises(DataError, match=rf"read as \{suffix}|\.xls is not read"):
        tsi.read(path, outputs="y")
