import numpy as np
import pytest
import torch

import torchsysid as tsi
from torchsysid.errors import PrecisionError, SettingError
from torchsysid.export.precision import TOLERANCE, float32_error
from torchsysid.kernels import Linear

from .zoo import case

EXPORTS = [tsi.export.to_c, tsi.export.to_onnx]


@pytest.mark.parametrize("export", EXPORTS)
def test_cancelling_weights_are_refused_without_data_or_compiler(export, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    tsi.save(case("cancelling").model, tmp_path / "model.pt")
    model = tsi.load(tmp_path / "model.pt")
    assert model.regressor.weights.abs().max() > 1e4
    with pytest.raises(PrecisionError, match="float64"):
        export(model, tmp_path / "out" / "model", dtype="float32")
    assert not (tmp_path / "out").exists()


def test_errors_that_only_build_up_in_a_free_run_are_seen():
    u = np.random.default_rng(0).normal(size=300).repeat(10)
    y = np.zeros_like(u)
    for k in range(2, len(u)):
        y[k] = 1.99 * y[k - 1] - 0.9902 * y[k - 2] + u[k]
    data = tsi.IOData(u=u, y=y + 100 * y.std())
    model = tsi.NARX(tsi.LSSVM(Linear(), 1e9), tsi.Lags(y=2, u=[0])).fit(data)
    assert model.flat().rounding_error(torch.float32) < TOLERANCE < float32_error(model)


@pytest.mark.parametrize("export", EXPORTS)
def test_dtype_is_a_name_or_a_type(export, tmp_path):
    for index, dtype in enumerate([torch.float32, np.float64, np.dtype("float32")]):
        export(case("linear").model, tmp_path / str(index), dtype=dtype)
    with pytest.raises(SettingError, match="float64, float32"):
        export(case("linear").model, tmp_path / "half", dtype="float16")
