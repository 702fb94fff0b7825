"""What instruments write above their samples."""

import numpy as np
import pytest

import torchsysid as tsi
from torchsysid.errors import DataError

pytestmark = pytest.mark.filterwarnings("error")

SAMPLES = np.c_[np.arange(40) // 5 + 0.5, np.arange(40) / 4]
LABVIEW = (
    "LabVIEW Measurement\t\nWriter_Version\t2\nX_Columns\tNo\n***End_of_Header***\t\n\t\n"
    "Channels\t2\t\t\nSamples\t40\t40\t\nDate\t2024/03/01\t2024/03/01\t\n"
    "Y_Unit_Label\tVolts\trpm\t\nX0\t0.0E+0\t0.0E+0\t\nDelta_X\t0.002000\t0.002000\t\n"
    "***End_of_Header***\t\t\t\nX_Value\tu\ty\tComment\n"
) + "".join(f"\t{u}\t{y}\n" for u, y in SAMPLES)
COUNTED = "".join(f"{k},{u},{y}\n" for k, (u, y) in enumerate(SAMPLES))
STATED = {
    "labview": LABVIEW,
    "labview with commas": LABVIEW.replace(".", ","),
    "oscilloscope": "X,u,y,Start,Increment,\nSequence,Volt,Volt,-4e-04,2e-03\n" + COUNTED,
    "one cell": "# Sample interval: 0.002 s\nn,u,y\n" + COUNTED,
    "rate": "Sample rate,500,Hz\nn,u,y\n" + COUNTED,
}


@pytest.fixture
def read(tmp_path):
    def read(text, *columns, **options):
        (path := tmp_path / "plant.txt").write_text(text)
        data = tsi.read(path, *columns, **options)
        assert (data.input_names, data.output_names) == (("u",), ("y",))
        np.testing.assert_array_equal(np.c_[data.u, data.y], SAMPLES)
        return data

    return read


@pytest.mark.parametrize("columns", [("u", "y"), (1, 2)])
@pytest.mark.parametrize(
    "preamble",
    [
        "1000,2,0.5\n",
        "3\n40,2\n",
        "Rate,Gain,Offset\n1000,2,0.5\n\n",
        "Gain,1.5,2\nOffset,0,0.1\nRange,10,10\nFilter,50,50\nBits,16,16\n",
        "Started,2024-03-01,10:00:00\nChannel,1,2\n",
    ],
)
@pytest.mark.parametrize("units", ["", "s,V,mm\n"])
def test_numbers_above_the_header_are_neither_names_nor_samples(read, preamble, units, columns):
    assert read(f"{preamble}t,u,y\n{units}{COUNTED}", *columns, 0).dt == 1


def test_the_wanted_names_find_the_header_below_a_table_of_settings(read):
    read("point,raw,volts\n" + "1,2,3\n" * 12 + "\nt,u,y\n" + COUNTED, "u", "y")


def test_samples_above_a_second_header_are_never_dropped(read):
    with pytest.raises(DataError, match="row 43 has more cells"):
        read(f"t,u,y\n{COUNTED}t,u,y,\n" + COUNTED.replace("\n", ",1\n"), "u", "y")


@pytest.mark.parametrize("text", STATED.values(), ids=STATED)
@pytest.mark.parametrize("columns", [("u", "y"), (1, 2)])
def test_a_stated_sample_time_stands_in_for_absent_or_counting_stamps(read, text, columns):
    with pytest.warns(UserWarning, match="the 0.002 that the file states"):
        assert read(text, *columns, time=0).dt == 0.002
    with pytest.warns(UserWarning, match="states a sample time of 0.002.*dt=0.002"):
        assert read(text, *columns).dt is None
    assert read(text, *columns, dt=0.002).dt == 0.002


@pytest.mark.parametrize("preamble", ["Sample interval,1000,ms", "Sample rate,5", "dt,0"])
def test_a_number_in_an_unknown_unit_is_not_the_sample_time(read, preamble):
    assert read(f"{preamble}\nt,u,y\n{COUNTED}", "u", "y", "t").dt == 1


def test_a_counter_as_the_time_column_draws_a_warning(read):
    with pytest.warns(UserWarning, match="'Sample' counts samples"):
        assert read(f"Sample,u,y\n{COUNTED}", "u", "y", 0).dt == 1


def test_an_empty_time_column_gets_advice_that_works(read):
    text = LABVIEW.replace("Delta_X", "Delta")
    with pytest.raises(DataError, match=r"time column is empty\. Leave time= out, and pass dt="):
        read(text, "u", "y", "X_Value")
    assert read(text, "u", "y", dt=2).dt == 2
