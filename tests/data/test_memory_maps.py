"""Records on disk are fitted a block at a time."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid.kernels import Gaussian, Linear

SAMPLES = 1_000_000
KERNEL, LAGS = Linear() + Gaussian(1.0, columns=[2]), tsi.Lags(y=2, u=2)


class LargestNewTensor(TorchFunctionMode):
    """Notes the most numbers in any tensor that is not a view of an argument."""

    numbers = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.numel() > self.numbers:
            given = [a.untyped_storage().data_ptr() for a in args if isinstance(a, torch.Tensor)]
            if result.untyped_storage().data_ptr() not in given:
                self.numbers = result.numel()
        return result


@pytest.fixture(scope="module", params=["f8", "f4"])
def table(request, tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("maps") / "record.npy"
    u = rng.uniform(-1, 1, 2 * SAMPLES if request.param == "f8" else 3000)
    y = lfilter([0, 1], [1, -0.9, 0.3], np.tanh(u)) + 0.01 * rng.normal(size=len(u))
    y[[700, 1500]] = np.nan, 40
    np.save(path, np.c_[u, y].astype(request.param))
    return np.load(path, mmap_mode="r")


def test_the_record_stays_on_disk(table):
    data = tsi.IOData(u=table[:, 0], y=table[:, 1])[10:]
    assert np.shares_memory(data.u.numpy(), table) and np.shares_memory(data.y.numpy(), table)


def test_equals_the_fit_in_memory(each_kind, table):
    part = table[600:900]
    mapped, held = (tsi.IOData(u=a[:, 0], y=a[:, 1]) for a in (part, np.array(part)))
    assert_close(each_kind.fit(mapped).predict(mapped, 3), each_kind.fit(held).predict(held, 3))


@pytest.mark.parametrize("table", ["f8"], indirect=True)
@pytest.mark.parametrize(
    "model", [tsi.NARX(tsi.LSSVM(KERNEL, 10), LAGS), tsi.IV4LSSVM(KERNEL, LAGS, 10, 10)]
)
def test_no_tensor_is_as_long_as_the_record(model, table, free_run_nrmse):
    data = tsi.IOData(u=table[:, 0], y=table[:, 1])
    with LargestNewTensor() as largest:
        model.fit(data)
    assert largest.numbers < len(data)
    assert (model.info["missing"], model.info["spikes"]) == (1, 1)
    assert free_run_nrmse(model, data[2000:3000]) < 0.03
