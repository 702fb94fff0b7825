"""Text tables, as people save them."""

import numpy as np
import pytest

import torchsysid as tsi
from torchsysid.errors import DataError, SettingError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAN = np.nan
CLEAN = "t,valve,level\n0,1.5,1200.25\n0.5,-2,1300.5\n1,3.25,1100\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture
def read(tmp_path):
    def read(text, *columns, **options):
        path = tmp_path / "plant.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return tsi.read(path, *columns, **options)

    return read


SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r") + "\r",
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": "  " + CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "savetxt": "# " + CLEAN.replace(",", " "),
    "decimal commas": GERMAN,
    "decimal commas and spaces": GERMAN.replace(";", " "),
    "quoted decimal commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "thousands points": GERMAN.replace("1200", "1.200").replace("1100", "1.100"),
    "thousands spaces": GERMAN.replace("1200", "1\u202f200"),
    "thousands commas": CLEAN.replace("1200.25", '"1,200.25"').replace("1100", '"1,100"'),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n \n") + ",,\n,,\n",
    "title": "Tank test, March\n\n" + CLEAN,
    "quoted title": '"Tank test\nMarch",,\n' + CLEAN,
    "details": "Rate,2\n2024-03-01\nOperator,Kim,night\n" + CLEAN,
    "group names": "Clock,Signals,\n" + CLEAN,
    "units": f"{HEADER}\ns,%,mm\n{BODY}",
    "spelled units": f"{HEADER}\nseconds,percent,metres\n{BODY}",
    "dimensionless": f"{HEADER}\ns,1,-\n{BODY}",
    "stray spaces": CLEAN.replace(",", " , "),
    "typographic minus": CLEAN.replace("-", "−"),
    "notes": f"{HEADER},note\n{BODY}".replace("1300.5", '1300.5,"open; then\nshut"'),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("columns", [("valve", "level", "t"), (1, 2, 0)])
def test_every_way_of_saving_gives_the_clean_result(read, text, columns):
    data = read(text, *columns)
    assert data.u.tolist() == [[1.5], [-2], [3.25]]
    assert data.y.tolist() == [[1200.25], [1300.5], [1100]]
    assert (data.input_names, data.output_names, data.dt) == (("valve",), ("level",), 0.5)


@pytest.mark.parametrize("column", ["level", " LEVEL ", 2, -1, "2", "-1", "column2", np.int64(2)])
def test_ways_to_name_a_column(read, column):
    data = read(CLEAN, outputs=column)
    assert (data.output_names, data.n_u, data.dt, data.y[2, 0]) == (("level",), 0, None, 1100)


def test_non_ascii_names_match_in_either_composition(read):
    data = read("Ho\u0308he ,温度\n1,2\n3,4\n", "温度", "HÖHE")
    assert (data.output_names, data.u.tolist()) == (("Höhe",), [[2], [4]])


def test_a_name_of_digits_wins_over_a_position(read):
    assert read("t,2,1\n0,5,6\n1,7,8\n", outputs="1", time="t").y.tolist() == [[6], [8]]


@pytest.mark.parametrize("title", ["", "Tank test\n", "# logged on the second rig\n"])
@pytest.mark.parametrize("body", [BODY, BODY.replace(",", "\t").replace("\n", "\t\n")])
def test_headerless_names_reopen_the_file(read, title, body):
    data = read(title + body, [0, 1], -1)
    assert (data.input_names, data.output_names) == (("column0", "column1"), ("column2",))
    assert read(body, data.input_names, data.output_names).y[:, 0].tolist()[0] == 1200.25


def test_duplicate_names_are_chosen_by_position(read):
    data = read("a,a,y\n1,2,3\n4,5,6\n", [0, 1], "y")
    assert (data.input_names, data.u.tolist()) == (("column0", "column1"), [[1, 2], [4, 5]])


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("u,y\n1,\n2,#N/A\n3,4\n", {}, [NAN, NAN, 4]),
        ("u,y\n#N/A,#N/A\n2,3\n3,4\n", {}, [NAN, 3, 4]),
        ("u,y\nV,m\nNaN,NaN\n2,3\nNaN,NaN\n\n3,4\nNA,NA\n", {}, [NAN, 3, NAN, 4, NAN]),
        ("u,y\n1,2\n,\n\n3,4\n,\n", {"empty_rows": "missing"}, [2, NAN, 4]),
        ("u,y\n,\n1,2\n3,4\n", {"empty_rows": "missing"}, [NAN, 2, 4]),
        ("u,y\n1,2\n,\n3,4\n", {"empty_rows": "skip"}, [2, 4]),
        ("y\n1\n\n3\n", {"empty_rows": "missing"}, [1, NAN, 3]),
        ("u,y\nBad,Bad\n1,-9999.0\n3,4\n", {"missing": ["Bad", -9999]}, [NAN, NAN, 4]),
        ("u,y\n1,True\n2,False\n3,\n", {}, [1, 0, NAN]),
        ("Report 2024\n\nu,y\n1,2\n3,4\n", {}, [2, 4]),
        ("y\n1,5\n2,25\n", {}, [1.5, 2.25]),
        ("u;y\n1;1.234\n2;2.500\n", {"decimal": "."}, [1.234, 2.5]),
        ("u;y\n1;1.234\n2;2.500\n", {"decimal": ","}, [1234, 2500]),
        ("u;y\n1;1,234\n2;2,500\n", {}, [1.234, 2.5]),
        ("u,y,Ts,\n1,2,4,\n3,5,,\n3,6,,\n\n", {}, [2, 5, 6]),
        ("u\ty\n" + "1\t2\n" * 300 + "1\t2,5\t\t\n", {}, [2] * 300 + [2.5]),
        ("°C,y\n1,2\n3,4\n".encode("cp1252"), {"encoding": "cp1252"}, [2, 4]),
        ("u\ty\n1\t2\n\n3\t4\n".encode("utf-16"), {"encoding": "utf-16"}, [2, 4]),
    ],
)
def test_values(read, text, options, expected):
    np.testing.assert_array_equal(read(text, outputs="y", **options).y[:, 0], expected)


def test_header_row(read):
    assert read("t,101\n0,5\n1,6\n", outputs=1, header_row=1).output_names == ("101",)
    assert read("a b c\n0 5\n1 6\n", outputs=1, header_row=0).y.tolist() == [[5], [6]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("u,y\n1,2\n,\n3,4\n", [2, NAN, 4]), ('y\n2\n""\n4\n', [2, NAN, 4]), ("y\n2\n\n4\n", [2, 4])],
)
def test_rows_of_empty_cells_warn(read, text, expected):
    with pytest.warns(UserWarning, match="from row 3.*empty_rows="):
        np.testing.assert_array_equal(read(text, outputs="y").y[:, 0], expected)


@pytest.mark.parametrize(
    ("text", "output", "message"),
    [
        ("", "y", "empty"),
        ("u,y\n", "y", "no rows of numbers"),
        (CLEAN, "lvl", "no column 'lvl'. The columns are 't', 'valve', 'level'"),
        (CLEAN, 3, "position 3; positions run from 0 to 2"),
        (CLEAN, None, "outputs=. The columns are 't'"),
        (CLEAN, ["level", 2], "twice"),
        ("y,y\n1,2\n3,4\n", "y", r"positions \[0, 1\]"),
        ("u,y\n1,\n2,\n", "y", "no values"),
        ("Title\n\nu,y\n1,2\n\n3,oops\n5,6\n", "y", "row 6 of column 'y' holds 'oops'.*missing="),
        ("u,y\n1,~2\n3,4\n5,6\n", 1, "row 2 of column 'y' holds '~2'"),
        ("u,y\n1,2\n3,inf\n", "y", "row 3 of column 'y' is infinite"),
        ("u,y\n1,2\n3,4\nu,y\n5,6\n7,8\n", "y", "row 4 of column 'y' holds 'y'"),
        ("u,y\n1,2\nu,y\n5,6\n7,8\n", "y", "row 3 of column 'y' holds 'y'"),
        ("u,y\n1,2\n3,4\n5,6\nTotal,12\n", "y", "row 5, the last"),
        ("u,y,z\n1,2,3\n4,6\n7,8,9\n", "y", "row 3, starting '4', has only 2"),
        ("u,y,z\n" + "1,2,\n" * 300 + "1,2,3\n1,3\n1,2,3\n", "y", "row 303, starting"),
        ("1 2 3\n4 6\n7 8 9\n", 1, "row 2, starting '4', has only 2"),
        ("1,2\n3,4,5\n6,7\n8,9\n", 1, "row 2 has more cells"),
        ("u,y\n" + "1,2\n" * 300 + "1,2,5\n", "y", "row 302 has more cells"),
        ("u,y\n1,5,2,5\n3,5,4,5\n", 1, "row 2 has more cells.*decimal comma"),
        ("valve position y\n1 2\n3 4\n", "y", "3 names, but the rows below have 2"),
        ("t y\n2024-01-01 10:00 1\n2024-01-01 10:01 2\n", "y", "2 names, but"),
        ("t,101\n0,5\n1,6\n", 1, "header_row=1"),
        ("u;y\n1;1.234\n2;2.500\n", "y", "row 2 .*'1.234'.*decimal="),
        ('u,y\n1,"1,234"\n2,"2,500"\n', "y", "row 2 .*'1,234'.*decimal="),
        ("u;y\n1;1,5\n2;2.5\n", "y", "row 3 .*decimal mark"),
        ("°C,y\n1,2\n".encode("cp1252"), "y", "encoding="),
    ],
)
def test_errors_name_the_cause_in_one_line(read, text, output, message):
    with pytest.raises(DataError, match=message) as caught:
        read(text, outputs=output)
    assert "plant.csv: " in str(caught.value) and "\n" not in str(caught.value)


def test_missing_file(tmp_path):
    with pytest.raises(DataError, match=r"absent\.csv: there is no such file"):
        tsi.read(tmp_path / "absent.csv", outputs="y")


@pytest.mark.parametrize(
    "options", [{"decimal": ";"}, {"dt": 0}, {"encoding": "x"}, {"time_unit": "s"}, {"inputs": 1.5}]
)
def test_bad_settings(read, options):
    with pytest.raises(SettingError):
        read(CLEAN, outputs="level", **options)
