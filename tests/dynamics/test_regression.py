import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid import Recordings, Regression
from torchsysid.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def blank(**settings):
    return tsi.NARX(tsi.RBFN(**{"n_centers": 4, "epochs": 12} | settings), tsi.Lags(2, 2))


@pytest.mark.parametrize(
    "settings", [{}, {"epochs": None, "n_centers": 1}, {"epochs": 0}, {"optimizer": "gd"}]
)
def test_equals_fit(settings, quiet_trainer, tanh_plant):
    records, model = [tanh_plant(200), tanh_plant(90, 1)], blank(**settings)
    quiet_trainer(-1).fit(Regression(model), Recordings(records))
    expected = blank(**settings).fit(records)
    assert_close(model.predict(records[0]), expected.predict(records[0]))
    assert model.info["downweighted"] == expected.info["downweighted"]


@pytest.mark.parametrize("optimizer", ["lm", "adam"])
@pytest.mark.parametrize("validate", [False, True])
def test_resumes_exactly_from_any_epoch(optimizer, validate, quiet_trainer, tanh_plant, tmp_path):
    data, whole = tanh_plant(), blank(optimizer=optimizer)
    recordings = Recordings(data, tanh_plant(seed=1) if validate else None)
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    quiet_trainer(-1, callbacks=[saver]).fit(Regression(whole), recordings)
    for path in (tmp_path / "epoch=4.ckpt", saver.best_model_path):
        model = blank(optimizer=optimizer)
        quiet_trainer(-1).fit(Regression(model), recordings, ckpt_path=path)
        assert model.predict(data).equal(whole.predict(data))
    loaded = Regression.load_from_checkpoint(path, model=blank()).model
    assert_close(loaded.predict(data), whole.predict(data))
    with pytest.raises(DataError, match="other data"):
        quiet_trainer(-1).fit(Regression(blank()), Recordings(data[50:]), ckpt_path=path)


def test_early_stopping_ends_at_the_best_checkpoint(quiet_trainer, tanh_plant, tmp_path):
    model, held = blank(n_centers=15, epochs=300, prior=0), tanh_plant(seed=1)
    saver = ModelCheckpoint(tmp_path, monitor="val_rmse")
    trainer = quiet_trainer(-1, callbacks=[saver, EarlyStopping("val_rmse", patience=3)])
    trainer.fit(Regression(model), Recordings(tanh_plant(80, noise=0.1), held))
    assert trainer.current_epoch < 50
    assert tsi.rmse(held.y[2:], model.predict(held)).item() == pytest.approx(
        saver.best_model_score.item()
    )
