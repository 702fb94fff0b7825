"""Plants under drift and feedback, and unstable ones."""

import copy

import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid.data.pieces import cut
from torchsysid.errors import SettingError
from torchsysid.estimation.disturbances import allow_instability
from torchsysid.estimation.prediction_error import criterion_for
from torchsysid.training.loss import logistic_loss
from torchsysid.training.objective import assign, flatten

MODELS = {
    "statespace": lambda: tsi.StateSpace(1, 0, delay=1),
    "arx": lambda: tsi.NARX(tsi.RBFN(n_centers=0), tsi.Lags(1, 1)),
    "own": lambda: tsi.NARX(torch.nn.Linear(2, 1).double(), tsi.Lags(1, 1)),
}
each_kind_of_plant = pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)


def drifting(seed=0, samples=2000, controller=0.0):
    """A lag of gain 2, under a drift of about its own size and perhaps under PI control."""
    rng = np.random.default_rng(seed)
    u = rng.uniform(-1, 1, samples // 10).repeat(10)
    y = lfilter([0.08], [1, -0.995], rng.normal(size=samples)) + rng.normal(0, 0.03, samples)
    x = integral = 0.0
    for k in range(samples):
        y[k] += x
        integral += 0.1 * y[k]
        u[k] -= controller * (y[k] + integral)
        x = 0.9 * x + 0.2 * u[k]
    return tsi.IOData(u=u, y=y)


def unstable(seed=0, samples=1000):
    rng = np.random.default_rng(seed)
    u, y = rng.normal(0, 0.3, samples), np.zeros(samples + 1)
    for k in range(samples):
        u[k] -= 0.8 * y[k]
        y[k + 1] = 1.1 * y[k] + 0.5 * u[k] + rng.normal(0, 0.01)
    return tsi.IOData(u=u, y=y[:-1])


def gain_of(model):
    return model.linearize([0.0]).gain.item()


def largest_pole(model, data):
    return model.linearize([0.0], model.initial_state(data[:20])).poles.abs().max().item()


@each_kind_of_plant
@pytest.mark.parametrize("controller", [0.0, 0.8])
def test_the_gain_is_right_despite_drift_and_feedback(build, controller, seeded_torch):
    data = drifting(controller=controller)
    model = build().fit(data, noise=1)
    assert gain_of(model) == pytest.approx(2, rel=0.12)
    assert model.disturbance.arma().ar.item() > 0.98 and not model.disturbance.unstable
    test = drifting(1, controller=controller)
    assert tsi.rmse(test.y[50:], model.predict(test)[50 - model.warmup :]) < 0.095


def test_without_a_disturbance_model_feedback_gives_a_wrong_gain():
    model = MODELS["statespace"]().fit(drifting(controller=0.8))
    assert not model.disturbance.order and abs(gain_of(model) - 2) > 1


@pytest.mark.parametrize("name", ["statespace", "arx"])
def test_simulate_is_the_plant_alone_at_the_level_of_the_data(name):
    data = drifting()
    model = MODELS[name]().fit(data, noise=1)
    run = model.simulate(data, data.y[:50]).detach()
    assert (run[-500:] - model.simulate(data)[-500:]).abs().max() < 1e-6
    assert (data.y[50:] - run).mean().abs() < 0.05


def test_a_disturbance_is_not_taken_for_the_first_state():
    model, u = MODELS["statespace"]().fit(drifting(), noise=1), drifting(1).u[:200]
    y = model.simulate(u).detach()
    assert (model.simulate(u, y[:50] + 1.0) - y[50:]).abs().max() < 0.05


@pytest.mark.parametrize("steps", [1, 6])
def test_predict_equals_the_box_jenkins_predictor(steps):
    model, test = MODELS["arx"]().fit(drifting(), noise=1), drifting(1, 400)
    (pole,), (zero,) = np.ravel(model.disturbance.arma()).reshape(2, 1)
    run = model.simulate(test, test.y[:1]).detach().numpy()[:, 0]
    foreseen = lfilter([0, pole - zero], [1, -zero], test.y[1:, 0].numpy() - run)
    expected = run[steps - 1 :] + pole ** (steps - 1) * foreseen[: len(run) - steps + 1]
    np.testing.assert_allclose(model.predict(test, steps)[50:, 0], expected[50:], atol=1e-8)


@pytest.mark.parametrize("name", ["statespace", "arx"])
def test_gaps_spikes_a_slow_output_and_several_records(name):
    records = [drifting(seed, 1000) for seed in range(3)]
    records[0].y[np.arange(1000) % 5 > 0] = torch.nan
    records[1].y[[100, 400, 700]] += 8
    records[1].u[500:510] = torch.nan
    records[2].y[300:380] = torch.nan
    assert gain_of(MODELS[name]().fit(records, noise=1)) == pytest.approx(2, rel=0.12)


@each_kind_of_plant
def test_an_unstable_plant(build, seeded_torch):
    model, test = build().fit(unstable(), noise=1), unstable(1)
    assert model.disturbance.unstable and largest_pole(model, test) == pytest.approx(1.1, abs=0.01)
    assert tsi.rmse(test.y[20:], model.predict(test)[20 - model.warmup :]) < 0.011
    five_steps = 0.01 * np.sqrt(np.sum(1.1 ** (2 * np.arange(5))))
    assert tsi.rmse(test.y[24:], model.predict(test, 5)[20 - model.warmup :]) < 1.15 * five_steps


@pytest.mark.parametrize("feedback", [False, True])
@torch.no_grad()
def test_a_step_promises_what_finite_differences_give(feedback, fitted_kind, tanh_plant):
    data = tanh_plant(noise=0.05)
    data.y[40:45] = torch.nan
    model = tsi.refine(copy.deepcopy(fitted_kind("rbfn")), data, noise=2, epochs=1, prior=1.0)
    model.disturbance.set(reflections=np.array([[[0.9, -0.2], [0.3, 0.1]]]))
    if feedback:
        allow_instability(model)
    criterion, beta = criterion_for(model, cut([data], model.lead_in)), torch.tensor([0.1]).double()
    matrix, spare = criterion.normal_equations(beta)
    origin = flatten(criterion.parameters)

    def loss(step, fraction):
        assign(criterion.parameters, origin + step)
        criterion.follow(step, fraction)
        return float(logistic_loss(criterion.residuals(), beta).sum()) + criterion.penalty(beta)

    step = 1e-7 * torch.from_numpy(np.random.default_rng(0).normal(size=len(origin)))
    promised = 2 * float(matrix[-1, :-1] @ step)
    assert loss(-step, 0) - loss(step, 0) == pytest.approx(promised, rel=1e-3)
    assert loss(0 * step, -1e-6) - loss(0 * step, 1e-6) == pytest.approx(4e-6 * spare, rel=1e-3)


def test_refine_keeps_the_models_order_unless_told(tmp_path):
    data = drifting(samples=600)
    model = MODELS["arx"]().fit(data, noise=2)
    assert tsi.refine(model, data, epochs=2).disturbance.order == 2
    assert tsi.refine(model, data, epochs=2, noise=0).disturbance.order == 0
    assert model.disturbance.order == 2
    tsi.save(model, tmp_path / "model.pt")
    assert tsi.load(tmp_path / "model.pt").predict(data, 3).equal(model.predict(data, 3))
    assert model.fit(data).disturbance.order == 0
    for order in (-1, 1.5, 11):
        with pytest.raises(SettingError, match="noise"):
            model.fit(data, noise=order)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_under_a_trainer_with_a_resume(quiet_trainer, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    data, saver = drifting(samples=600), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    start = MODELS["arx"]().fit(data)
    expected = tsi.refine(start, data, noise=1, validation=data, log_dir=tmp_path / "logs")
    assert list((tmp_path / "logs").rglob("events.*"))
    for callbacks, path in (([saver], None), ([], tmp_path / "epoch=1.ckpt")):
        module = tsi.Refinement(copy.deepcopy(start), noise=1)
        quiet_trainer(-1, callbacks=callbacks).fit(module, tsi.Recordings(data), ckpt_path=path)
        assert_close(module.model.predict(data), expected.predict(data), rtol=0, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("controller", [0.0, 0.8])
def test_identify_finds_the_disturbance_and_not_an_integrator(controller):
    model = tsi.identify(drifting(controller=controller), effort=0.3)
    assert model.info["noise"] == 1 and model.info["feedback"] == ["u"] * (controller > 0)
    assert gain_of(model) == pytest.approx(2, rel=0.12)
    assert not controller or model.dead_times[0] >= 1


@pytest.mark.slow
def test_identify_finds_an_unstable_plant():
    model = tsi.identify(unstable(), effort=0.3)
    assert largest_pole(model, unstable(1)) == pytest.approx(1.1, abs=0.01)


@pytest.mark.slow
def test_identify_takes_no_misfit_for_a_disturbance_and_never_predicts_worse(tanh_plant):
    data, test = tanh_plant(800, noise=0.3), tanh_plant(2000, 1, 0.3)
    model = tsi.identify(data, family="rbfn", effort=0.3)
    assert model.info["noise"] == 0 and not model.disturbance.with_plant
    free_run = tsi.rmse(test.y[50:], model.simulate(test, test.y[:50]).detach())
    assert tsi.rmse(test.y[50:], model.predict(test)[50 - model.warmup :]) < 1.03 * free_run
    assert tsi.identify(drifting(samples=600), noise=0, effort=0.1).disturbance.order == 0
