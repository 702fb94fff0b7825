"""Marks for missing data, stray quotes and unusable cells never change a record in silence."""

import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from openpyxl.worksheet.formula import ArrayFormula
from scipy.io import savemat

import torchsysid as tsi
from torchsysid.errors import DataError

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

NAN = np.nan


@pytest.fixture
def read(tmp_path):
    def read(text, outputs="y", **options):
        path = tmp_path / "plant.csv"
        path.write_bytes(text.encode())
        return tsi.read(path, outputs=outputs, **options).y[:, 0].numpy()

    return read


@pytest.mark.parametrize("suffix", [".mat", ".parquet", ".npz"])
@pytest.mark.parametrize("mark", [-999.9, "-999,9", 9.96921e36, -3.4028235e38, 99999999])
@pytest.mark.parametrize("saved_as", [np.float32, np.float64])
def test_marks_in_single_precision(tmp_path, suffix, mark, saved_as):
    code = np.float32(str(mark).replace(",", "."))
    neighbour = np.nextafter(code, np.float32(0))
    y, path = np.array([0, code, neighbour], saved_as), tmp_path / f"a{suffix}"
    if suffix == ".mat":
        savemat(path, {"y": y})
    elif suffix == ".npz":
        np.savez(path, y=y)
    else:
        pd.DataFrame({"y": y}).to_parquet(path)
    data = tsi.read(path, outputs="y", missing=[mark, 1e-99, 1e99])
    np.testing.assert_array_equal(data.y[:, 0], [0, NAN, neighbour])


@pytest.mark.parametrize("dtype", ["float16", "Float32"])
def test_marks_in_other_narrow_types(tmp_path, dtype):
    pd.DataFrame({"y": pd.Series([1, -999.9], dtype=dtype)}).to_parquet(tmp_path / "a.parquet")
    data = tsi.read(tmp_path / "a.parquet", outputs="y", missing=-999.9)
    np.testing.assert_array_equal(data.y[:, 0], [1, NAN])


@pytest.mark.parametrize("separator", [";", "\t"])
@pytest.mark.parametrize(
    ("cell", "mark"),
    [
        ("-999,9", "-999,9"),
        ("-999,900", "−999,9"),
        ("-999,9", -999.9),
        ("-999,9", "-999.9"),
        ("-9,999", "-9,999"),
        ("-9.999,9", "-9999,9"),
    ],
)
def test_marks_with_decimal_commas(read, separator, cell, mark):
    text = f"u;y\n1;1,5\n2;{cell}\n3;-9999\n".replace(";", separator)
    np.testing.assert_array_equal(read(text, missing=mark), [1.5, NAN, -9999])


def noted(notes, columns=("u", "y", "note"), separator=",", end="\n"):
    """600 samples with a column of notes. `notes` is keyed by the row's number in the file."""
    samples = ({"u": k % 7, "y": k, "note": notes.get(k + 2, "ok")} for k in range(600))
    rows = [columns, *([str(sample[name]) for name in columns] for sample in samples)]
    return "".join(separator.join(row) + end for row in rows)


@pytest.mark.parametrize("columns", [("u", "y", "note"), ("note", "u", "y"), ("u", "note", "y")])
@pytest.mark.parametrize(("separator", "end"), [(",", "\n"), (";", "\r\n"), (" ", "\n")])
@pytest.mark.parametrize(
    "notes",
    [
        {2: '"a', 5: 'b"'},
        {9: '"', 10: '"'},
        {50: '"a', 400: '"b'},
        {300: '"a', 301: 'b"'},
        {300: '"a', 601: 'b"'},
        {20: '"a'},
        {601: '"a'},
    ],
    ids=str,
)
def test_stray_quotes_are_refused_with_their_row(read, notes, columns, separator, end):
    with pytest.raises(DataError, match=f"row {min(notes)} opens a double quote"):
        read(noted(notes, columns, separator, end))


@pytest.mark.parametrize("columns", [("u", "y", "note"), ("note", "u", "y")])
@pytest.mark.parametrize(
    "note", ['2" pipe', '"2"" pipe"', '"filled,\n10:30, by Kim\n\nand shut"', '"a" or "b"']
)
def test_quotes_that_lose_no_rows_are_read(read, note, columns):
    np.testing.assert_array_equal(read(noted({9: note, 300: note}, columns)), range(600))


@pytest.mark.parametrize("outputs", ["y", 1])
@pytest.mark.parametrize(
    ("above", "row"),
    [
        ("Bad,Bad\n", 2),
        ("Bad,Bad\nBad,Bad\n", 2),
        ("V,m\nBad,Bad\n", 3),
        ("Bad Input,I/O Timeout\n", 2),
        (",No Data\n", 2),
        ("Störung,Störung\n", 2),
        ("####,####\n", 2),
        ("---,---\n---,---\n", 2),
        ("E1,E2\nE1,E2\n", 2),
    ],
)
def test_text_in_place_of_the_first_samples(read, above, row, outputs):
    text = f"u,y\n{above}1,2\n3,4\n"
    marks = above.splitlines()[-1].split(",")
    with pytest.raises(DataError, match=f"row {row} of column 'y' holds '{marks[1]}'.*missing="):
        read(text, outputs)
    lost = above.count(f"{marks[1]}\n")
    np.testing.assert_array_equal(read(text, outputs, missing=marks), [NAN] * lost + [2, 4])


def test_a_status_is_not_taken_for_the_header(read):
    with pytest.raises(DataError, match=r"row 1 .* a header or a sample"):
        read("Bad,Bad\n1,2\n3,4\n", 1)
    with pytest.raises(DataError, match="row 1 of column 'column1' holds 'Bad'"):
        read("Bad,Bad\n1,2\n3,4\n", 1, header_row=0)


@pytest.mark.parametrize(
    "labels",
    [
        "V,V",
        "# fault test",
        "counts,counts",
        "mmWS,Skt",
        "Set point,Position error",
        "V,m\nAvg,Max",
    ],
)
def test_labels_under_the_header_are_not_samples(read, labels):
    assert read(f"u,y\n{labels}\n1,2\n3,4\n").tolist() == [2, 4]


def workbook(path, rows):
    """As a script saves it: openpyxl computes no formulas. A sheet of notes comes first."""
    book = openpyxl.Workbook()
    sheet = book.create_sheet("log")
    for row in rows:
        sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    ("rows", "row"),
    [
        ([[1, 2], [3, "=A3*2"], [5, 6]], 3),
        ([["=1", "=2"], [3, 4], [5, 6]], 2),
        ([[1, 2], [3, 4], ["=A3", "=B3"]], 4),
        ([["=1", "=2"], ["=A2", "=B2"]], 2),
        ([[1, 2], [3, ArrayFormula("B3", "=SUM(A2:A3)")]], 3),
    ],
)
def test_formulas_without_a_value_are_refused(tmp_path, rows, row):
    path = workbook(tmp_path / "a.xlsx", [["u", "y"], *rows])
    with pytest.raises(DataError, match=f"row {row} of column 'y' is a formula with no stored"):
        tsi.read(path, outputs="y")


def test_formulas_in_other_cells_do_no_harm(tmp_path):
    rows = [["=TODAY()"], ["y", "twice"], [1, "=A3*2"], [2, "=A4*2"], [None, "=SUM(B3:B4)"]]
    assert tsi.read(workbook(tmp_path / "a.xlsx", rows), outputs="y").y.tolist() == [[1], [2]]


def test_stored_results_are_read(tmp_path):
    path = workbook(tmp_path / "a.xlsx", [["u", "y"], [1, "=2*2"], [], [2, "=T(1)"], [3, 6]])
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as computed:
        for name in source.namelist():
            xml = source.read(name).replace(b"<v />", b"<v></v>").replace(b"<v/>", b"<v></v>")
            xml = xml.replace(b"2*2</f><v>", b"2*2</f><v>4")
            computed.writestr(name, xml.replace(b"><f>T(1)", b' t="str"><f>T(1)'))
    data = tsi.read(tmp_path / "b.xlsx", outputs="y", empty_rows="skip")
    np.testing.assert_array_equal(data.y[:, 0], [4, NAN, 6])


def test_long_decimals_keep_their_digits(read):
    written = ["0.00000000000000012345678", "0.000123456789012345678", "000000000000000000012.5"]
    assert read("\n".join(["y", *written])).tolist() == list(map(float, written))
