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


@pytest.mark.parametrize(
    "settings",
    [{"n_centers": 0}, {"n_centers": 3, "projection": 1, "channels": 2, "tail": 3}],
    ids=["linear", "fed back"],
)
def test_a_modal_model_is_trained_further_on_the_gpu(settings, tanh_plant, free_run_nrmse):
    data, fresh = tanh_plant(), tanh_plant(seed=1)
    model = tsi.StateSpace(3, **settings, epochs=3).fit(data)
    expected = free_run_nrmse(model, fresh)
    model.cuda()
    results = [tsi.refine(model, data.to("cuda"), epochs=2), tsi.update(model, tanh_plant(seed=2))]
    flags = {"accelerator": "cuda", "devices": 1, "logger": False, "enable_checkpointing": False}
    lightning.Trainer(max_epochs=1, **flags).fit(tsi.FreeRun(model, lr=1e-6), tsi.Windows(data))
    for result in results:
        assert all(tensor.is_cuda for tensor in (*result.parameters(), *result.buffers()))
    for result in (*results, model):
        assert free_run_nrmse(result, fresh) < 1.5 * expected
        assert not tsi.validate(result, fresh).unavailable


def test_an_rbfn_fits_its_tail_on_the_gpu():
    X = torch.linspace(-1, 1, 100, dtype=torch.float64, device="cuda")[:, None]
    net = tsi.RBFN(n_centers=0, tail=3, epochs=20).fit(X, X**3)
    assert_close(net(2 * X), (2 * X) ** 3, rtol=0, atol=0.05)


def test_the_lightning_accelerator(tanh_plant, free_run_nrmse):
    model, data = tsi.NARX(tsi.RBFN(n_centers=4, epochs=15), tsi.Lags(2, 2)), tanh_plant()
    flags = {"accelerator": "cuda", "devices": 1, "logger": False, "enable_checkpointing": False}
    lightning.Trainer(max_epochs=15, **flags).fit(Regression(model), Recordings(data, data))
    lightning.Trainer(max_epochs=1, **flags).fit(tsi.FreeRun(model, lr=1e-5), tsi.Windows(data))
    assert free_run_nrmse(model, tanh_plant(seed=1)) < 0.05
