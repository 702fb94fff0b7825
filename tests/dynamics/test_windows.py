import copy

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid.data import plants
from torchsysid.errors import DataError, SettingError

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def blank():
    net = nn.Linear(4, 1)
    nn.init.zeros_(net.weight), nn.init.zeros_(net.bias)
    return tsi.NARX(net, tsi.Lags(2, 2))


def test_no_window_spans_recordings_or_a_missing_input():
    time = torch.arange(30.0)
    records = [tsi.IOData(u=torch.where(time == 11, torch.nan, time), y=time)] * 2
    ((u, y),) = tsi.Windows(records, length=8, stride=4).train_dataloader()
    assert sorted(u[:, 0, 0].tolist()) == [0, 0, 12, 12, 16, 16, 20, 20]
    assert u.equal(y) and (u.diff(dim=1) == 1).all()
    with pytest.raises(DataError, match="Lower length"):
        tsi.Windows(records, length=19).train_dataloader()


def test_trains_a_network_from_nothing(quiet_trainer, tanh_plant, free_run_nrmse, tmp_path):
    model, data = blank(), tanh_plant(600)
    data.y[100:103], data.y[300] = torch.nan, 80
    trainer = quiet_trainer(15)
    trainer.fit(
        tsi.FreeRun(model, lr=0.02), tsi.Windows(data, tanh_plant(seed=2), 12, batch_size=32)
    )
    assert free_run_nrmse(model, tanh_plant(seed=1)) < 0.15
    assert trainer.callback_metrics["val_rmse/level"] < 0.15
    tsi.save(model, tmp_path / "model.pt")
    assert tsi.load(tmp_path / "model.pt", nn.Linear(4, 1)).predict(data).equal(model.predict(data))


def test_every_fitted_model_takes_steps(each_model, quiet_trainer, tanh_plant, free_run_nrmse):
    model, data = copy.deepcopy(each_model), tanh_plant(80)
    quiet_trainer(2).fit(tsi.FreeRun(model, lr=1e-6, warmup=4), tsi.Windows(data, length=20))
    assert not model.predict(data).equal(each_model.predict(data))
    assert free_run_nrmse(model, data) < 0.06


def test_an_unfitted_built_in_model_is_fitted_first(quiet_trainer, tanh_plant, free_run_nrmse):
    model = tsi.NARX(tsi.RBFN(n_centers=4, epochs=10), tsi.Lags(2, 2))
    quiet_trainer(1).fit(tsi.FreeRun(model, lr=1e-5), tsi.Windows(tanh_plant()))
    assert free_run_nrmse(model, tanh_plant(seed=1)) < 0.05


def test_channels_are_matched_to_the_model_by_name(quiet_trainer):
    data = plants.coupled()
    swapped = tsi.IOData(u=data.u, y=data.y.flip(1), outputs=["y2", "y1"])
    models = [tsi.NARX(tsi.RBFN(n_centers=4, epochs=5), tsi.Lags(1, 1)).fit(data) for _ in range(2)]
    for model, record in zip(models, (data, swapped), strict=True):
        quiet_trainer(1).fit(tsi.FreeRun(model), tsi.Windows(record, length=8))
    assert_close(models[0].predict(data), models[1].predict(data))


def test_resuming_is_exact_although_windows_are_shuffled(quiet_trainer, tanh_plant, tmp_path):
    whole, resumed, state = blank(), blank(), torch.get_rng_state()
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    windows = tsi.Windows(tanh_plant(100), length=8, batch_size=16)
    quiet_trainer(4, callbacks=[saver]).fit(tsi.FreeRun(whole), windows)
    quiet_trainer(4).fit(tsi.FreeRun(resumed), windows, ckpt_path=tmp_path / "epoch=1.ckpt")
    assert resumed.regressor.weight.equal(whole.regressor.weight)
    assert torch.get_rng_state().equal(state)


def test_settings_that_cannot_work(quiet_trainer, tanh_plant):
    with pytest.raises(SettingError, match="refine"):
        tsi.FreeRun(blank(), "lm")
    with pytest.raises(SettingError, match="at least 2"):
        tsi.FreeRun(blank(), warmup=1)
    with pytest.raises(SettingError, match="longer than the warm-up"):
        quiet_trainer(1).fit(tsi.FreeRun(blank()), tsi.Windows(tanh_plant(), length=2))
