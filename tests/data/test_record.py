import numpy as np
import pandas as pd
import pytest
import torch

import torchsysid as tsi
from torchsysid.data.record import as_records
from torchsysid.errors import DataError

RAMP = np.arange(40.0)


def test_vectors_become_float64_columns_with_default_names():
    data = tsi.IOData(u=np.c_[RAMP, RAMP].astype(int), y=torch.arange(40.0))
    assert (data.u.shape, data.y.shape) == ((40, 2), (40, 1))
    assert data.u.dtype == data.y.dtype == torch.float64
    assert (data.input_names, data.output_names, data.dt) == (("u1", "u2"), ("y",), None)
    assert tsi.IOData(y=RAMP).u.shape == (40, 0)
    with pytest.raises(TypeError):
        tsi.IOData(RAMP, RAMP)


@pytest.mark.parametrize("source", [RAMP.copy(), torch.arange(40.0).double(), pd.Series(RAMP)])
def test_the_callers_array_is_not_shared(source):
    tsi.IOData(y=source).y.zero_()
    assert source[39] == 39


def test_pandas_brings_names_and_missing_values():
    frame = pd.DataFrame({"débit": pd.array([1, None, 3], "Int64"), "level": [4.0, 5.0, 6.0]})
    data = tsi.IOData(u=frame[["débit"]], y=frame["level"])
    assert (data.input_names, data.output_names) == (("débit",), ("level",))
    assert data.u.isnan()[:, 0].tolist() == [False, True, False]
    assert tsi.IOData(y=np.ma.masked_equal(RAMP, 1)).y[1].isnan()


def test_slices_keep_names_and_follow_the_sample_time():
    part = tsi.IOData(u=RAMP, y=-RAMP, dt=0.5, outputs=["level"])[10:30:4]
    assert part.y[:, 0].tolist() == [-10, -14, -18, -22, -26]
    assert (part.dt, part.output_names) == (2.0, ("level",))
    for index in (3, slice(None, None, -1)):
        with pytest.raises(DataError, match="forward slice"):
            part[index]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"u": RAMP[1:]}, "differ in length"),
        ({"u": np.array([RAMP, RAMP])}, "transpose"),
        ({"u": RAMP[None], "y": RAMP[None]}, "transpose"),
        ({"y": np.zeros((4, 3, 2))}, r"\(rows, columns\)"),
        ({"y": []}, "empty"),
        ({"y": np.r_[RAMP, np.inf], "outputs": ["level"]}, "inf in channel 'level', row 40"),
        ({"y": ["a", "b"]}, "real numbers"),
        ({"y": RAMP * 1j}, "complex"),
        ({"y": pd.Series(RAMP * 1j)}, "complex"),
        ({"y": pd.date_range("2020-01-01", periods=3).to_numpy()}, "real numbers"),
        ({"outputs": ["a", "b"]}, "2 names"),
        ({"u": RAMP, "inputs": ["y"]}, "must differ"),
        ({"dt": 0}, "dt"),
    ],
)
def test_bad_records_name_the_cause(arguments, cause):
    with pytest.raises(tsi.SysIdError, match=cause) as caught:
        tsi.IOData(**{"y": RAMP} | arguments)
    assert isinstance(caught.value, ValueError)


def test_recordings_are_matched_by_name_and_sample_time():
    first = tsi.IOData(y=np.c_[RAMP, -RAMP], outputs=["a", "b"], dt=1)
    second = tsi.IOData(y=np.c_[-RAMP, RAMP], outputs=["b", "a"])
    assert as_records([first, second])[1].y.equal(first.y)
    with pytest.raises(DataError, match="rename"):
        as_records([first, second.rename(outputs=["c", "a"])])
    with pytest.raises(DataError, match="dt=1, got dt=2"):
        as_records([first, first[::2]])


def test_a_missing_input_splits_the_record():
    data = tsi.IOData(u=[np.nan, 1, 1, np.nan, np.nan, 1], y=[1, 1, np.nan, 1, 1, 1])
    assert data.stretches() == [slice(1, 3), slice(5, 6)]
