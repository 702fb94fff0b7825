"""The same results on a GPU. These skip where there is none."""

import copy

import lightning
import pytest
import torch
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid import Recordings, Regression

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_a_fit_runs_on_the_datas_device(each_kind, tanh_plant, free_run_nrmse, tmp_path):
    model = each_kind.fit(tanh_plant().to("cuda"))
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
    assert free_run_nrmse(model, tanh_plant(seed=1)) < 0.05
    tsi.save(model, tmp_path / "model.pt")
    loaded, data = each_kind.load(tmp_path / "model.pt"), tanh_plant(50)
    assert_close(loaded.predict(data, 3), model.predict(data, 3).cpu())


@pytest.mark.parametrize("batch", [2, 300])
def test_runs_and_gradients_equal_the_cpus(each_model, batch):
    u = torch.rand(batch, 12, 1, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    results = []
    for model in (each_model, copy.deepcopy(each_model).cuda()):
        y = model.simulate(u, u[:, :3])
        assert y.device == model.mean.device
        results.append((y, torch.autograd.grad(y.sum(), list(model.parameters()))))
    assert_close(*results, check_device=False)


def test_the_lightning_accelerator(tanh_plant, free_run_nrmse):
    model, data = tsi.NARX(tsi.RBFN(n_centers=4, epochs=15), tsi.Lags(2, 2)), tanh_plant()
    flags = {"accelerator": "cuda", "devices": 1, "logger": False, "enable_checkpointing": False}
    lightning.Trainer(max_epochs=15, **flags).fit(Regression(model), Recordings(data, data))
    lightning.Trainer(max_epochs=1, **flags).fit(tsi.FreeRun(model, lr=1e-5), tsi.Windows(data))
    assert free_run_nrmse(model, tanh_plant(seed=1)) < 0.05
