"""Free-run training under a user's Trainer."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.mark.parametrize("name", ["rbfn", "lssvm", "own"])
def test_gives_the_model_of_refine(name, fitted_kind, tanh_plant, quiet_trainer):
    start, data = fitted_kind(name), tanh_plant()
    model, expected = copy.deepcopy(start), tsi.refine(start, data, epochs=6, prior=1.0)
    quiet_trainer(-1).fit(tsi.Refinement(model, 6, 1.0), tsi.Recordings(data, tanh_plant(seed=1)))
    assert_close(model.predict(data, 9), expected.predict(data, 9))
    assert model.info.keys() == expected.info.keys()


def test_gives_the_model_of_a_state_space_fit(fitted_kind, tanh_plant, quiet_trainer):
    model, data = tsi.StateSpace(2, 3, projection=2, epochs=5), tanh_plant()
    quiet_trainer(-1).fit(tsi.Refinement(model), tsi.Recordings(data))
    assert_close(model.predict(data, 9), fitted_kind("statespace").predict(data, 9))


@pytest.mark.parametrize("name", ["rbfn", "lssvm", "statespace", "modal"])
def test_resumes_exactly(name, fitted_kind, tanh_plant, quiet_trainer, tmp_path):
    data = [r.with_signals(r.u, 1.2 * r.y) for r in (tanh_plant(), tanh_plant(seed=5))]
    whole, resumed = copy.deepcopy(fitted_kind(name)), copy.deepcopy(fitted_kind(name))
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    quiet_trainer(-1, callbacks=[saver]).fit(tsi.Refinement(whole, 8, 1.0), tsi.Recordings(data))
    path = tmp_path / "epoch=2.ckpt"
    resumed.load_state_dict(tsi.Refinement.start_in(path))
    quiet_trainer(-1).fit(tsi.Refinement(resumed, 8, 1.0), tsi.Recordings(data), ckpt_path=path)
    assert resumed.info == whole.info and whole.info["refined"]
    assert resumed.predict(data[0]).equal(whole.predict(data[0]))


def test_a_kept_checkpoint_holds_a_finished_model(fitted_kind, tanh_plant, quiet_trainer, tmp_path):
    model, data = copy.deepcopy(fitted_kind("rbfn")), tanh_plant()
    saver = ModelCheckpoint(tmp_path, monitor="val_loss")
    recordings = tsi.Recordings(data, tanh_plant(seed=1))
    quiet_trainer(5, callbacks=[saver]).fit(tsi.Refinement(model, prior=1.0), recordings)
    blank = tsi.NARX(tsi.RBFN(), model.lags)
    loaded = tsi.Refinement.load_from_checkpoint(saver.best_model_path, model=blank).model
    assert loaded.predict(data).equal(model.predict(data))
    assert not tsi.validate(loaded, data).unavailable

    other = tsi.Refinement(tsi.NARX(tsi.RBFN(n_centers=4, epochs=2), model.lags), prior=1.0)
    with pytest.raises(DataError, match="other data"):
        quiet_trainer(5).fit(other, tsi.Recordings(data[:200]), ckpt_path=saver.best_model_path)


def test_print_shows_the_structure(tanh_plant):
    model = tsi.NARX(tsi.RBFN(n_centers=0), tsi.Lags(y=1, u=[3, 4]))
    assert str(model) == "NARX (not fitted)"
    assert [" ".join(line.split()) for line in str(model.fit(tanh_plant())).splitlines()] == [
        "NARX (linear, 3 regressors)",
        "inputs: valve",
        "outputs: level",
        "sample time: 0.1",
        "dead times: valve 3 (samples)",
        "disturbance: none",
        "size: 4 parameters, a state of 5, a warmup of 4",
        "regressors: level[k-1], valve[k-3], valve[k-4]",
    ]


def test_fit_leaves_the_settings_and_names_its_simulated_records(tanh_plant):
    model = tsi.StateSpace(2, 6, epochs=3)
    settings = model.settings()
    model.fit(tanh_plant(60, noise=0.2))
    assert model.settings() == settings and model.info["simulated_records"] == 6
    assert torch.isfinite(model.simulate(tanh_plant())).all()
