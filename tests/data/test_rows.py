"""Lags, scaling, and the regression rows that they make of a record."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid.data.lags import tap_names
from torchsysid.data.rows import Block, LaggedRows
from torchsysid.data.scaling import Scaling, robust_std
from torchsysid.errors import SettingError


@pytest.mark.parametrize(
    ("lags", "names"),
    [
        (tsi.Lags(y=2, u=1), "p[k-1] p[k-2] a[k-1] b[k-1]"),
        (tsi.Lags(y=np.array([3]), u=iter([2, 0, 2])), "p[k-3] a[k] a[k-2] b[k] b[k-2]"),
        (tsi.Lags(u={"b": 2, "a": [0]}), "a[k] b[k-1] b[k-2]"),
        (tsi.Lags(y=1, u={"b": [4]}), "p[k-1] b[k-4]"),
    ],
)
def test_lags_give_regressors_in_order(lags, names):
    assert tap_names(lags.taps(["p"], ["a", "b"]), "pab") == names.split()


@pytest.mark.parametrize("spec", [{"y": [0]}, {"u": -1}, {"y": 1.5}, {"u": {"c": 1}}, {}])
def test_impossible_lags(spec):
    with pytest.raises(SettingError):
        tsi.Lags(**spec).taps(["p"], ["a", "b"])


def test_rows_touch_neither_a_gap_nor_another_recording():
    y = np.arange(8.0)
    records = [
        tsi.IOData(u=-y, y=np.where(y == 4, np.nan, y)),
        tsi.IOData(u=[7.0], y=[7.0]),
        tsi.IOData(u=-y[:3] - 10, y=y[:3] + 10),
    ]
    identity = Scaling.identity(2, records[0].y)
    rows = LaggedRows(records, tsi.Lags(y=[2], u=[0]).taps("y", "u"), identity)
    X, Y, _ = Block.join(list(rows.blocks(4)))
    assert Y[:, 0].tolist() == [2, 3, 5, 7, 12]
    assert X.equal(torch.cat([Y - 2, -Y], 1))
    assert rows.take(torch.tensor([1, 2, 6])).Y[:, 0].tolist() == [3, 12]


def test_scaling_equals_numpy_on_an_offset_signal_with_gaps():
    values = 1e8 + np.random.default_rng(0).normal(size=(300_000, 2))
    values[::7, 0] = np.nan
    scaling = Scaling.of(torch.from_numpy(values).split(280_000))
    assert scaling.shift.numpy() - 1e8 == pytest.approx(np.nanmean(values - 1e8, 0), abs=1e-6)
    assert scaling.scale.numpy() == pytest.approx(np.nanstd(values - 1e8, 0), rel=1e-7)


def test_constant_channels_scale_to_zero_and_back():
    values = torch.tensor([[0.0, 0.1, 350.0]], dtype=torch.float64).expand(500, 3)
    scaling = Scaling.of([values])
    assert scaling.apply(values).abs().max() < 1e-12
    assert_close(scaling.undo(scaling.apply(values)), values)


def test_robust_scales_ignore_outliers():
    values = torch.from_numpy(np.random.default_rng(0).normal(size=(5000, 1)))
    values[::100], values[1] = 1e6, 1e9
    assert float(Scaling.robust(values).scale) == pytest.approx(1, abs=0.2)
    values[2::100] = torch.nan
    assert float(robust_std(values)) == pytest.approx(1, abs=0.05)
