"""Workbooks, DataFrames, compressed text, and Parquet, MATLAB and NumPy files."""

import datetime
import zipfile

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
import xlwt
from scipy.io import savemat

import torchsysid as tsi
from torchsysid.data.reading import packed
from torchsysid.errors import DataError, SettingError, TooLargeError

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
    with pytest.warns(UserWarning, match="skip 1 of 5"):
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


def save_hdf5_mat(path, arrays):
    """As MATLAB's -v7.3 does: HDF5 after a header, with at least two axes, in reverse."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            is_text = isinstance(array, str)
            values = np.array([*map(ord, array)], "u2") if is_text else array
            file[name] = np.atleast_2d(values).T
            file[name].attrs["MATLAB_class"] = np.bytes_("char" if is_text else "double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return path


@pytest.fixture(params=["4", "5", "7.3", "npz"])
def variables(request, tmp_path):
    arrays = {"Ts": 0.5, "t": T, "u": U, "wide": U.T, "y": -T[:, None], "z": T * 1j, "few": T[:5]}
    if request.param == "npz":
        np.savez(tmp_path / "a.npz", notes=np.array([{}, {}]), **arrays)
        return tmp_path / "a.npz"
    if request.param == "7.3":
        return save_hdf5_mat(tmp_path / "A.MAT", arrays)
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
    ("output", "message"), [("z", "complex"), ("few", "differ in length"), ("x", "'t', 'u_0'")]
)
def test_unsuitable_variables(variables, output, message):
    with pytest.raises(DataError, match=message):
        tsi.read(variables, "u", output)


def test_structure_fields(tmp_path):
    savemat(tmp_path / "a.mat", {"run": {"y": T, "who": "Kim"}})
    np.testing.assert_array_equal(tsi.read(tmp_path / "a.mat", outputs="run.y").y[:, 0], T)


def test_structures_text_and_cells_in_version_7_3(tmp_path):
    path = save_hdf5_mat(tmp_path / "a.mat", {"run/y": T, "run/who": "Kim", "#refs#/a": T})
    np.testing.assert_array_equal(tsi.read(path, outputs="run.y").y[:, 0], T)
    with pytest.raises(DataError, match=r"The columns are 'run\.y'\.$"):
        tsi.read(path, outputs="run.who")


@pytest.mark.parametrize(
    ("start", "style"),
    [(45352, "DD.MM.YYYY hh:mm"), (0, "[h]:mm:ss"), (0, "hh:mm:ss")],
    ids=["dates", "durations", "clock"],
)
@pytest.mark.parametrize("suffix", [".xls", ".xlsx"])
def test_times_in_a_sheet_may_run_past_24_hours(tmp_path, suffix, start, style):
    rows = [["t", "y"], *([start + k / 4, k] for k in range(12))]
    old, new = xlwt.Workbook(), openpyxl.Workbook()
    sheet = old.add_sheet("log")
    for at, (stamp, value) in enumerate(rows):
        sheet.write(at, 0, stamp, xlwt.easyxf(num_format_str=style))
        sheet.write(at, 1, value)
        new.active.append([stamp, value])
        new.active.cell(at + 1, 1).number_format = style
    (old if suffix == ".xls" else new).save(path := tmp_path / f"a{suffix}")
    data = tsi.read(path, outputs="y", time="t")
    assert (data.dt, data.y[:, 0].tolist()) == (6 * 3600, list(range(12)))


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2024-03-01", periods=20, freq="500ms", tz="Europe/Paris"),
        pd.to_timedelta(T, "s"),
        pd.period_range("2024-03-01", periods=20, freq="500ms"),
    ],
)
def test_a_dataframes_index_of_dates_is_its_time(index):
    frame = pd.DataFrame({"u": U[:, 0], "y": T, "note": "ok"}, index)
    data = tsi.read(frame, "u", "y")
    assert (data.dt, data.y[:, 0].tolist()) == (0.5, T.tolist())
    assert tsi.read(frame, "u", "y", time=False).dt is None
    data.y.zero_()
    assert frame["y"].tolist() == T.tolist()


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_a_dataframe_of_any_types(backend):
    stamps = pd.date_range("2024-03-01", periods=3, freq="2s")
    frame = pd.DataFrame({"t": stamps, "n": [0, 5, 10], "u": ["1,5", "2", "3"], "y": [1, None, 3]})
    for time, dt in ("t", 2), ("n", 5):
        data = tsi.read(frame.convert_dtypes(dtype_backend=backend), "u", "y", time)
        assert data.dt == dt
        np.testing.assert_array_equal(np.c_[data.u, data.y], [[1.5, 1], [2, np.nan], [3, 3]])


@pytest.mark.parametrize("source", [[], U, {"y": T}, None])
def test_what_is_not_a_file_or_a_dataframe(source):
    with pytest.raises(SettingError, match="a path, a DataFrame, or a list of them"):
        tsi.read(source, outputs="y")


@pytest.mark.parametrize("suffix", [".csv.gz", ".txt.bz2", ".xz", ".zip"])
def test_compressed_text(tmp_path, suffix, monkeypatch):
    frame = pd.DataFrame({"t": T, "Höhe": np.where(T == 3, np.nan, T)})
    frame.to_csv(path := tmp_path / f"a{suffix}", sep=";", decimal=",", encoding="cp1252")
    data = tsi.read(path, outputs="höhe", time="t", encoding="cp1252")
    np.testing.assert_array_equal(data.y[:, 0], frame["Höhe"])

    monkeypatch.setattr(packed, "MOST_TEXT", 100)
    with pytest.raises(TooLargeError, match=f"a{suffix}: it unpacks to more than the limit"):
        tsi.read(path, outputs="höhe", encoding="cp1252")


def test_a_cut_off_download_is_refused(tmp_path):
    pd.DataFrame({"y": np.arange(10_000)}).to_csv(path := tmp_path / "a.csv.gz")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DataError, match=r"cannot be read as \.gz"):
        tsi.read(path, outputs="y")


@pytest.mark.parametrize(
    ("names", "message"), [(["a.csv", "b.csv"], "holds 2 files"), (["a.xlsx"], "only text")]
)
def test_archives_that_are_not_one_table(tmp_path, names, message):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in names:
            archive.writestr(name, "y\n1\n2\n")
    with pytest.raises(DataError, match=message):
        tsi.read(tmp_path / "a.zip", outputs="y")


def test_arrays_past_the_limit_are_refused_before_they_are_unpacked(tmp_path):
    with h5py.File(tmp_path / "a.mat", "w") as file:
        file.create_dataset("y", (1, 10**12), "f8", chunks=(1, 1000))
    with pytest.raises(TooLargeError, match=r"unpacks to 7\.45e\+03 GiB"):
        tsi.read(tmp_path / "a.mat", outputs="y")


def test_every_file_of_arrays_has_the_limit(variables, monkeypatch):
    monkeypatch.setattr(packed, "usable_memory", lambda: 1000)
    with pytest.raises(TooLargeError, match="a quarter of the memory"):
        tsi.read(variables, outputs="y")


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".mat", ".npz", ".xls", ".gz", ".tdms"])
def test_damaged_and_foreign_files(tmp_path, suffix):
    (path := tmp_path / f"a{suffix}").write_text("u,y\n1,2\n" * 40)
    with pytest.raises(DataError, match=rf"read as \{suffix}|\.tdms is not read.*DataFrame"):
        tsi.read(path, outputs="y")
