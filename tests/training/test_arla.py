"""ARLA under a Trainer of the user's own."""

import copy
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torchsysid as tsi
from torchsysid.data import plants
from torchsysid.errors import DataError, DivergenceError
from torchsysid.training.objective import Plan, Stage
from torchsysid.training.runner import train

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
DATA = plants.coupled()[:101]
X, Y = torch.cat([DATA.y[:-1], DATA.u[:-1]], 1), DATA.y[1:]


def loader(size=100, X=X, Y=Y):
    return DataLoader(TensorDataset(X, Y), size)


def start():
    return tsi.RBFN.from_svr(X, Y, C=1, epsilon=0.2, width=1.25)


def test_gradient_descent_follows_the_papers_equations_13_to_16(quiet_trainer):
    net = start()
    m, s, w, b = (
        getattr(net, n).detach().clone() for n in ("centers", "widths", "weights", "bias")
    )
    betas = []
    note = LambdaCallback(on_before_backward=lambda _, module, loss: betas.append(module.beta))
    quiet_trainer(3, callbacks=[note]).fit(tsi.ARLA(net, lr=0.05), loader())
    for beta in betas:
        d = X[:, None] - m
        G = torch.exp(-d.square().sum(2) / (2 * s**2))
        e = Y - G @ w - b
        influence = 0.05 * e / (1 + e**2 / beta) / len(X)
        pull = influence @ w.T * G
        m, s = (
            m + (pull[..., None] * d).sum(0) / s[:, None] ** 2,
            s + (pull * d.square().sum(2)).sum(0) / s**3,
        )
        w, b = w + G.T @ influence, b + influence.sum(0)
    assert_close([net.centers, net.widths, net.weights, net.bias], [m, s, w, b])
    assert_close(betas[0], 2 * (Y - start()(X)).abs().amax(0))
    assert_close(betas[2][0], (betas[0] / 3)[0].maximum(betas[2][0]))


@pytest.mark.parametrize(
    ("optimizer", "epochs", "gain"),
    [
        ("gd", 100, 2),
        ("adam", 50, 2),
        ("lm", 30, 30),
        (tsi.LevenbergMarquardt, 30, 30),
        (partial(torch.optim.LBFGS, line_search_fn="strong_wolfe"), 5, 5),
    ],
)
def test_every_optimiser_lowers_the_error(optimizer, epochs, gain, quiet_trainer):
    module = tsi.ARLA(start(), optimizer)
    trainer = quiet_trainer(epochs)
    trainer.fit(module, loader())
    assert tsi.rmse(Y, module(X)).mean() < tsi.rmse(Y, start()(X)).mean() / gain
    assert trainer.current_epoch == epochs


def test_levenberg_marquardt_does_not_depend_on_the_batches(quiet_trainer):
    nets = start(), start()
    for net, size in zip(nets, (100, 7), strict=True):
        quiet_trainer(5).fit(tsi.ARLA(net, "lm"), loader(size))
    assert_close(nets[0](X), nets[1](X))


@pytest.mark.parametrize("optimizer", ["gd", "adam", "lm"])
@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("build", [start, partial(tsi.RBFN, n_centers=4)])
def test_resuming_is_exact(optimizer, validate, build, quiet_trainer, tmp_path):
    loaders = [loader(40), loader()][: 1 + validate]
    whole, resumed = (tsi.ARLA(build(), optimizer) for _ in range(2))
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    quiet_trainer(6, callbacks=[saver]).fit(whole, *loaders)
    quiet_trainer(6).fit(resumed, *loaders, ckpt_path=tmp_path / "epoch=2.ckpt", weights_only=True)
    assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("validate", [False, True])
def test_resuming_is_exact_with_a_shuffling_loader(validate, quiet_trainer, tmp_path):
    loaders = [DataLoader(TensorDataset(X, Y), 40, shuffle=True), loader()][: 1 + validate]
    whole, resumed = (tsi.ARLA(start(), "adam") for _ in range(2))
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    quiet_trainer(6, callbacks=[saver]).fit(whole, *loaders)
    quiet_trainer(6).fit(resumed, *loaders, ckpt_path=tmp_path / "epoch=2.ckpt")
    assert torch.cat(quiet_trainer(1).predict(resumed, loader())).equal(whole(X))


@pytest.mark.parametrize("optimizer", ["gd", "lm"])
def test_load_from_checkpoint_keeps_sizes_precision_and_beta(optimizer, quiet_trainer, tmp_path):
    module, saver = tsi.ARLA(start(), optimizer), ModelCheckpoint(tmp_path, monitor="train_loss")
    quiet_trainer(4, callbacks=[saver]).fit(module, loader())
    loaded = tsi.ARLA.load_from_checkpoint(saver.best_model_path, net=tsi.RBFN(), weights_only=True)
    assert loaded.optimizer == optimizer and loaded.beta.equal(module.beta)
    assert_close(loaded(X), module(X), rtol=0, atol=0)


def test_a_second_trainer_finds_the_rate_again(quiet_trainer):
    module, trainers = tsi.ARLA(start()), [quiet_trainer(2), quiet_trainer(2)]
    for trainer in trainers:
        trainer.fit(module, loader())
    first, second = (trainer.optimizers[0].param_groups[0]["lr"] for trainer in trainers)
    assert second == pytest.approx(first, rel=0.2)


@pytest.mark.parametrize("optimizer", ["adam", "lm"])
def test_early_stopping(optimizer, quiet_trainer):
    net = start()
    held = loader(Y=net(X).detach())  # all progress on the training data leads away from these
    trainer = quiet_trainer(200, callbacks=[EarlyStopping("val_loss", patience=2)])
    trainer.fit(module := tsi.ARLA(net, optimizer), loader(), held)
    assert trainer.current_epoch < 10
    (scores,) = trainer.validate(module, loader(30), verbose=False)
    assert [scores["val_rmse/y1"], scores["val_rmse/y2"]] == pytest.approx(
        tsi.rmse(Y, net(X)).tolist()
    )


@pytest.mark.parametrize("optimizer", ["gd", "lm"])
def test_a_float32_module_with_missing_targets(optimizer, quiet_trainer):
    net, target = nn.Linear(4, 1), X @ X.new_tensor([1, -2, 0.5, 0])
    gappy, before = torch.where(torch.arange(100) % 9 == 0, torch.nan, target), copy.deepcopy(net)
    quiet_trainer(30).fit(tsi.ARLA(net, optimizer), loader(Y=gappy))
    assert tsi.rmse(target, net(X.float())) < 0.5 * tsi.rmse(target, before(X.float()))


@pytest.mark.parametrize("optimizer", ["gd", "lm"])
def test_bad_batches_are_refused(optimizer, quiet_trainer):
    for batches, cause in [
        (loader(X=X.sqrt()), "nan in column"),
        (DataLoader([(X, Y.T)], None), "A batch must be"),
        (DataLoader(X, 50), "pairs"),
        (loader(Y=Y[:, 0]), "returns"),
    ]:
        with pytest.raises(DataError, match=cause):
            quiet_trainer(1).fit(tsi.ARLA(start(), optimizer), batches)


def test_divergence_is_an_error(quiet_trainer):
    with pytest.raises(DivergenceError, match="Lower lr"):
        quiet_trainer(200).fit(tsi.ARLA(nn.Linear(4, 2), lr=3e38, robust=False), loader())


def test_each_stage_of_a_plan_is_built_once():
    net, built = start(), []

    def build():
        built.append(net.objective(X, Y))
        return built[-1]

    train(net, Plan([Stage(build, 3)] * 2), 20, optimizer="lm")
    assert len(built) == 2


def events(folder):
    (file,) = folder.rglob("events.*")
    return EventAccumulator(str(file), {"histograms": 0}).Reload()


@pytest.mark.parametrize("optimizer", ["gd", "lm"])
def test_tensorboard_contents(optimizer, quiet_trainer, tmp_path):
    module, wrong = tsi.ARLA(start(), optimizer), Y.clone()
    wrong[::10] += 5
    trainer = quiet_trainer(8, logger=TensorBoardLogger(tmp_path))
    trainer.fit(module, loader(Y=wrong), loader())
    logs = events(tmp_path)
    for tag in ("train_loss", "val_loss", "beta", "beta/y2", "train_rmse/y1", "train_rmse/y2"):
        assert [event.step for event in logs.Scalars(tag)] == list(range(8))
    assert logs.Scalars("beta")[0].value > logs.Scalars("beta")[-1].value
    assert logs.Scalars("train_downweighted")[-1].value == pytest.approx(0.1, abs=0.05)
    assert logs.Scalars("val_rmse/y2")[-1].value == pytest.approx(tsi.rmse(Y, module(X))[1].item())
    assert {"centers", "widths", "weights"} <= set(logs.Tags()["histograms"])
    assert logs.Tags()["images"] == ["val_fit"]


def test_fit_and_refine_log_named_outputs_in_physical_units(tanh_plant, tmp_path):
    data, held = (
        tsi.IOData(u=d.u, y=50 * d.y, outputs=["level"]) for d in map(tanh_plant, (200, 99))
    )
    model = tsi.NARX(tsi.RBFN(n_centers=3, epochs=5), tsi.Lags(2, 2))
    model.fit(data, validation=held, log_dir=tmp_path / "fit")
    logged = events(tmp_path / "fit").Scalars("val_rmse/level")[-1].value
    assert logged == pytest.approx(float(tsi.rmse(held.y[2:], model.predict(held))))
    model = tsi.refine(model, data, epochs=5, validation=held, log_dir=tmp_path / "refine")
    logged = events(tmp_path / "refine").Scalars("val_rmse/level")[-1].value
    assert logged == pytest.approx(tsi.rmse(held.y[2:], model.simulate(held, held.y[:2])).item())
