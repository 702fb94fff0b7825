"""The three Lightning modules under Trainers that are reused, spawned, frozen or restored."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torchsysid as tsi
from torchsysid.errors import SettingError
from torchsysid.lightning_modules import base

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
X = torch.linspace(-2, 2, 40, dtype=torch.float64)[:, None]
ROWS = DataLoader(TensorDataset(X, X.sin()), 40)


def narx(**settings):
    return tsi.NARX(tsi.RBFN(**{"n_centers": 3, "epochs": 6} | settings), tsi.Lags(2, 2))


def with_dropout():
    return tsi.NARX(nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 1)), tsi.Lags(2, 2))


def modal():
    return tsi.StateSpace(2, 2, projection=1, channels=1, tail=2, epochs=1)


SETUPS = {
    "regression": (narx, tsi.Regression, tsi.Recordings, "model"),
    "free run": (narx, tsi.FreeRun, tsi.Windows, "net"),
    "own module": (with_dropout, tsi.FreeRun, tsi.Windows, "net"),
    "state space": (lambda: tsi.StateSpace(2, 0, epochs=1), tsi.FreeRun, tsi.Windows, "net"),
    "modal": (modal, tsi.FreeRun, tsi.Windows, "net"),
}


def assert_same_model(found, expected, data):
    assert found.summary.problems == {}
    assert_close(tsi.validation.bands(found, data), tsi.validation.bands(expected, data))
    assert_close(found.state_dict(), expected.state_dict())


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_a_loaded_checkpoint_is_the_finished_model(setup, quiet_trainer, tanh_plant, tmp_path):
    build, module, data, argument = setup
    model, train, saver = build(), tanh_plant(150), ModelCheckpoint(tmp_path)
    trainer = quiet_trainer(3, callbacks=[saver])
    trainer.fit(module(model), data(train))
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    for path in (saver.best_model_path, tmp_path / "after.ckpt"):
        module.load_from_checkpoint(path, **{argument: (loaded := build())}, weights_only=True)
        assert_same_model(loaded, model, tanh_plant(30, 1))
        with open(path, "rb") as file:
            assert train.y[70].numpy().tobytes() not in file.read()


def test_only_kept_checkpoints_are_summarised(quiet_trainer, tanh_plant, tmp_path, monkeypatch):
    made, summarize = [], base.summarize
    monkeypatch.setattr(base, "summarize", lambda model: made.append(summarize(model)))
    best = ModelCheckpoint(tmp_path / "best", monitor="val_rmse", save_top_k=2)
    every = ModelCheckpoint(tmp_path / "every", save_top_k=-1)
    model, data = narx(epochs=12), tsi.Recordings(tanh_plant(60, noise=0.1), tanh_plant(seed=1))
    quiet_trainer(-1, callbacks=[best, every]).fit(tsi.Regression(model), data)
    assert len(made) == 3 < len(list((tmp_path / "every").iterdir()))
    loaded = tsi.Regression.load_from_checkpoint(best.best_model_path, model=narx()).model
    assert_same_model(loaded, model, tanh_plant(30, 1))


def test_no_checkpoint_holds_the_summary_of_earlier_weights(quiet_trainer, tanh_plant, tmp_path):
    model, saver = narx().fit(tanh_plant(100)), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    tsi.save(model, tmp_path / "model.pt")
    quiet_trainer(2, callbacks=[saver]).fit(tsi.FreeRun(model), tsi.Windows(tanh_plant(100)))
    loaded = tsi.FreeRun.load_from_checkpoint(tmp_path / "epoch=0.ckpt", net=narx()).net
    assert loaded.summary.problems is None and not loaded.recordings


SPAWN = """
import lightning, torchsysid as tsi
from torch.testing import assert_close
from torchsysid.data import plants

if __name__ == "__main__":
    data, models = plants.output_error(200)[0], []
    for flags in ({"devices": 2, "strategy": "ddp_spawn"}, {"devices": 1}):
        models.append(tsi.NARX(tsi.RBFN(n_centers=3, epochs=5), tsi.Lags(2, [0])))
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=-1, logger=False, **flags)
        trainer.fit(tsi.Regression(models[-1]), tsi.Recordings(data))
    assert_close(*(tsi.validation.bands(model, data) for model in models), rtol=0, atol=1e-5)
    assert not tsi.validate(models[0], data).unavailable
"""


def test_ddp_spawn_returns_the_model_of_one_process(run_python, loopback, tmp_path):
    (tmp_path / "spawn.py").write_text(SPAWN)
    run_python("spawn.py", cwd=tmp_path)


@pytest.mark.parametrize("epochs", [3, -1])
def test_regression_refuses_a_used_trainer_and_keeps_the_model(epochs, quiet_trainer, tanh_plant):
    model, trainer = narx(), quiet_trainer(epochs)
    trainer.fit(tsi.Regression(model), tsi.Recordings(tanh_plant(100)))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(SettingError, match="new Trainer"):
        trainer.fit(tsi.Regression(model), tsi.Recordings(tanh_plant(100, 1)))
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(SettingError, match="new Trainer"):
        trainer.fit(tsi.FreeRun(model), tsi.Windows(tanh_plant(100)))


def test_a_used_trainer_can_resume_a_checkpoint(quiet_trainer, tanh_plant, tmp_path):
    trainer = quiet_trainer(-1, callbacks=[ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)])
    whole, resumed, data = narx(), narx(), tanh_plant(100)
    trainer.fit(tsi.Regression(whole), tsi.Recordings(data))
    trainer.fit(tsi.Regression(resumed), tsi.Recordings(data), ckpt_path=tmp_path / "epoch=1.ckpt")
    assert resumed.predict(data).equal(whole.predict(data))


@pytest.mark.parametrize("limit", [{"epochs": 2}, {"epochs": -1, "max_steps": 2}])
def test_a_used_trainer_goes_on_only_below_its_limit(limit, quiet_trainer):
    module, trainer = tsi.ARLA(tsi.RBFN(n_centers=3)), quiet_trainer(**limit)
    trainer.fit(module, ROWS)
    rate = trainer.optimizers[0].param_groups[0]["lr"]
    with pytest.raises(SettingError, match="already run 2 epochs"):
        trainer.fit(module, ROWS)
    trainer.fit_loop.max_epochs, trainer.fit_loop.epoch_loop.max_steps = 4, -1
    trainer.fit(module, ROWS)
    assert trainer.current_epoch == 4
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(rate, rel=0.2)


@pytest.mark.parametrize("optimizer", ["lm", "gd", "adam", "free run"])
def test_frozen_parameters_stay(optimizer, fitted_kind, quiet_trainer, tanh_plant):
    model, data = copy.deepcopy(fitted_kind("rbfn")), tanh_plant(100, 1)
    net, before = model.regressor, fitted_kind("rbfn").regressor

    def fit():
        if optimizer == "free run":
            return quiet_trainer(2).fit(tsi.FreeRun(model), tsi.Windows(data))
        rows = DataLoader(TensorDataset(*model.rows(data).preview[:2]), 100)
        return quiet_trainer(2).fit(tsi.ARLA(net, optimizer), rows)

    net.centers.requires_grad_(False)
    fit()
    assert net.centers.equal(before.centers) and not net.weights.equal(before.weights)
    model.requires_grad_(False)
    with pytest.raises(SettingError, match="nothing to train"):
        fit()


def test_what_cannot_respect_frozen_parameters_refuses(fitted_kind, quiet_trainer, tanh_plant):
    model = copy.deepcopy(fitted_kind("rbfn")).requires_grad_(False)
    with pytest.raises(SettingError, match="frozen"):
        quiet_trainer(1).fit(tsi.Regression(model), tsi.Recordings(tanh_plant()))
    with pytest.raises(SettingError, match="nothing to train"):
        tsi.LevenbergMarquardt(model.parameters())


def test_numpy_settings_give_checkpoints_of_weights_only(quiet_trainer, tanh_plant, tmp_path):
    rate, count, data = np.float64(0.01), np.int64(2), tanh_plant(100)
    windows = tsi.Windows(data, None, np.int64(9), count, np.int64(50), count)
    runs = [
        (tsi.ARLA(nn.Linear(1, 1), np.str_("adam"), np.float32(0.01), np.True_), ROWS),
        (tsi.ARLA(nn.Linear(1, 1), partial(torch.optim.Adam, betas=(rate, rate))), ROWS),
        (tsi.Regression(narx(optimizer="gd", lr=rate, epochs=count)), tsi.Recordings(data)),
        (tsi.FreeRun(narx(epochs=count, robust=np.True_), lr=rate, warmup=count), windows),
    ]
    for module, batches in runs:
        trainer = quiet_trainer(3)
        trainer.fit(module, batches)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        assert torch.load(tmp_path / "last.ckpt", weights_only=True)["global_step"] > 0


def test_mps_is_refused_with_the_remedy(quiet_trainer, tanh_plant, monkeypatch):
    data = tanh_plant(100)
    runs = [
        (tsi.ARLA(nn.Linear(1, 1)), ROWS),
        (tsi.Regression(narx()), tsi.Recordings(data)),
        (tsi.FreeRun(narx()), tsi.Windows(data)),
    ]
    monkeypatch.setattr(SingleDeviceStrategy, "root_device", torch.device("mps"))
    monkeypatch.setattr(SingleDeviceStrategy, "setup_environment", lambda self: None)
    for module, batches in runs:
        with pytest.raises(SettingError, match=r'MPS.*accelerator="cpu"'):
            quiet_trainer(1).fit(module, batches)
