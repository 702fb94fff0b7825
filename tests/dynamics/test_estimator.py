"""`model.estimator()` follows a running plant."""

import math
from functools import cache

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import torchsysid as tsi
from torchsysid.data.plants import coupled
from torchsysid.errors import DataError, NotFittedError, SettingError

from ..fixtures import format1

NOISE, TRAIN, START, STEP = 0.02, 1200, 50, 250
RNG = np.random.default_rng(0)
U, E = RNG.uniform(-1, 1, 425).repeat(4), NOISE * RNG.normal(size=1700)
LOAD = 1.0 * (np.arange(len(U) - TRAIN) >= STEP)
PLANTS = {  # the numerator and the denominator
    "lag": ([0, 0.2], [1, -0.8]),
    "double lag": ([0, 0.02], [1, -1.8, 0.81]),
    "integrator": ([0, 0.1], [1, -1]),
    "dead time": ([0, 0, 0, 0, 0.2], [1, -0.8]),
}


def linear(lags):
    return tsi.NARX(tsi.RBFN(n_centers=0), lags)


@cache
def fitted(plant, kind):
    """A model, and the inputs and measurements that follow its training data."""
    b, a = PLANTS[plant]
    y, order, delay = lfilter(b, a, U) + E, len(a) - 1, len(b) - 2
    data, narx = tsi.IOData(u=U[:TRAIN], y=y[:TRAIN]), linear(tsi.Lags(order, [delay + 1]))
    if kind == "state space":
        model = tsi.StateSpace(order, 0, delay=delay).fit(data)
    else:
        model = narx.fit(data, noise=int(kind == "disturbance"))
    return tsi.refine(model, data) if kind == "refined" else model, U[TRAIN:], y[TRAIN:]


@torch.no_grad()
def predictions(estimator, u, y, start=START):
    """One step ahead, for every sample; NaN for those that start the estimator."""
    state, found = estimator.initial_state(u[:start], y[:start]), np.full(np.shape(y), np.nan)
    for k in range(start, len(y)):
        found[k] = estimator.step(state, u[k])[0].squeeze().numpy()
        state = estimator.update(state, u[k], y[k])
    return found


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.mark.parametrize("kind", ["refined", "disturbance", "state space"])
@pytest.mark.parametrize("plant", PLANTS)
def test_a_load_leaves_no_offset_and_costs_little_without_one(plant, kind):
    model, u, y = fitted(plant, kind)
    plain = y[model.warmup :] - model.predict(tsi.IOData(u=u, y=y))[:, 0].numpy()
    loaded = y + lfilter(*PLANTS[plant], LOAD)  # at the input, so an integrator's output ramps
    errors = loaded - predictions(model.estimator(), u, loaded)
    assert rms(errors[100:STEP]) < 1.07 * rms(plain[100 - model.warmup : STEP - model.warmup])
    assert abs(errors[-60:].mean()) < NOISE / 2


def test_it_equals_the_filter_written_plainly():
    model, u, y = fitted("lag", "disturbance")
    ar, ma = (np.r_[1, -side[0]] for side in model.disturbance.arma())
    free_run_errors = y[1:] - model.simulate(u, y[:1])[:, 0].detach().numpy()
    expected = lfilter([1, -1], [1, -np.exp(-1 / 15)], lfilter(ar, ma, free_run_errors))
    estimator = model.estimator(15)
    estimator.least_limit.fill_(np.inf)
    assert_allclose((y - predictions(estimator, u, y, 1))[1:], expected, atol=1e-12)


def test_the_time_constant_is_in_the_unit_of_dt():
    model = linear(tsi.Lags(u=[1])).fit(tsi.IOData(u=U[:-1], y=np.r_[0, U[:-2]], dt=0.5))
    y = np.r_[0, U[:99]] + 0.001 * (np.arange(100) >= 60)  # too small to be taken for a spike
    for seconds, left in ((5, math.exp(-2)), (10, math.exp(-1)), (math.inf, 1)):
        errors = y - predictions(model.estimator(seconds), U[:100], y)
        assert errors[80] == pytest.approx(0.001 * left, rel=0.02)


@pytest.mark.parametrize("kind", ["one step", "disturbance", "state space"])
def test_spikes_are_ignored_but_a_large_step_is_followed(kind):
    model, u, y = fitted("lag", kind)
    measured = y + LOAD
    measured[[100, 150]] += [50, -np.inf]
    errors = y + LOAD - predictions(model.estimator(), u, measured)
    assert np.abs(errors[START:STEP]).max() < 12 * NOISE
    assert rms(errors[STEP + 40 : STEP + 60]) < 2 * NOISE


@pytest.mark.parametrize("every", [2, 10, 40])
def test_a_slowly_measured_output_is_followed(every):
    model, u, y = fitted("double lag", "refined")
    loaded = y + 0.2 * (np.arange(len(y)) >= START)
    measured = np.where((np.arange(len(y)) % every > 0) & (np.arange(len(y)) > 20), np.nan, loaded)
    assert rms((loaded - predictions(model.estimator(), u, measured))[-150:]) < 3 * NOISE


def test_an_unstable_plant_is_followed_through_a_load_and_gaps():
    y, u, load = np.zeros(1700), np.zeros(1700), np.r_[np.zeros(TRAIN), LOAD]
    for k in range(1, len(y)):
        y[k] = 1.1 * y[k - 1] + 0.5 * (u[k - 1] + load[k]) + E[k]
        u[k] = U[k] - 0.8 * y[k]
    model = linear(tsi.Lags(1, 1)).fit(tsi.IOData(u=u[:TRAIN], y=y[:TRAIN]), noise=1)
    measured = np.where(np.arange(len(y)) % 7 == 0, np.nan, y)
    errors = (y - predictions(model.estimator(), u, measured, TRAIN + 1))[-100:]
    assert abs(errors.mean()) < NOISE / 2 and rms(errors) < 1.3 * NOISE


def test_every_kind_of_model_loses_its_offset(each_model, tanh_plant):
    data = tanh_plant(seed=1)
    u, y = data.u.numpy(), data.y.numpy() + 0.5 * (np.arange(len(data)) >= 80)[:, None]
    assert abs((y - predictions(each_model.estimator(), u, y))[-100:].mean()) < 0.02


@pytest.mark.parametrize("name", format1.NAMES)
def test_a_file_of_format_1_has_one(name):
    model = tsi.load(format1.path_of(name))
    rest = model.steady_state(model.mean[model.n_y :])
    u = np.tile(rest.u.detach(), (400, 1))
    y = np.tile(rest.y.detach(), (400, 1)) + np.outer(LOAD[-400:], 0.2 * model.output_spread)
    assert (
        np.abs(y - predictions(model.estimator(), u, y))[-1] < 0.002 * model.output_spread
    ).all()


def test_a_model_without_inputs_follows_a_new_level():
    y = lfilter([1], [1, -0.7], E)
    model, moved = linear(tsi.Lags(y=1)).fit(tsi.IOData(y=y[:TRAIN])), y[TRAIN:] + LOAD
    estimator = model.estimator()
    with torch.no_grad():
        state = estimator.update(estimator.initial_state(None, moved[:-1]), None, moved[-1])
        for _ in range(50):
            far_ahead, state = estimator.step(state)
    assert float(far_ahead) == pytest.approx(1, abs=3 * NOISE)


@pytest.fixture(scope="module")
def two_outputs():
    data = coupled(np.random.default_rng(0).uniform(-1, 1, (400, 2)), noise=0.05)
    return tsi.NARX(tsi.RBFN(n_centers=4, epochs=3), tsi.Lags(1, 1)).fit(data, noise=1), data


def test_step_is_update_without_a_measurement(two_outputs):
    model, data = two_outputs
    estimator = model.estimator()
    state = estimator.initial_state(data[:50])
    y, after = estimator.step(state, data.u[50])
    assert torch.equal(estimator.update(state, data.u[50], [np.nan, np.nan]), after)
    one, both = (
        estimator.update(state, data.u[50], [y[0].item() + 0.01, v]) for v in (np.nan, y[1].item())
    )
    assert torch.allclose(one[:-4], both[:-4]) and not torch.allclose(one[:-4], after[:-4])
    updated = estimator.update(state, data.u[50], data.y[50])
    assert torch.allclose(updated, estimator.initial_state(data[:51]))


def test_it_is_batched_and_differentiable(two_outputs):
    model, data = two_outputs
    estimator, u, y = model.estimator(), data.u.view(2, 4, 50, 2), data.y.view(2, 4, 50, 2)
    states = estimator.initial_state(u[..., :-1, :], y[..., :-1, :])
    state, now, measured = states[1, 2], u[1, 2, -1], y[1, 2, -1]
    assert torch.allclose(state, estimator.initial_state(u[1, 2, :-1], y[1, 2, :-1]))
    after = estimator.update(states, now, y[..., -1, :])
    assert torch.allclose(after[1, 2], estimator.update(state, now, measured))
    assert estimator.update(state, now, y[..., -1, :]).shape == states.shape

    point = [part.clone().requires_grad_() for part in (state, now, measured)]
    assert torch.autograd.gradcheck(estimator.update, point)
    gap = measured * torch.tensor([np.nan, 1])
    loss = estimator.step(estimator.update(state, now, gap), now)[0].sum()
    slopes = torch.autograd.grad(loss, list(model.parameters()))
    assert all(slope.isfinite().all() for slope in slopes) and any(slope.any() for slope in slopes)
    traced = torch.export.export(estimator, (state, now)).module()
    assert torch.allclose(traced(state, now)[0], estimator.step(state, now)[0])


def test_bad_arguments_are_refused(two_outputs):
    model, data = two_outputs
    for time_constant in (0, -1, 0.5, math.nan, "fast"):
        with pytest.raises(SettingError, match="time_constant"):
            model.estimator(time_constant)
    with pytest.raises(NotFittedError):
        tsi.StateSpace(2).estimator()
    estimator = model.estimator()
    with pytest.raises(DataError, match="initial_state"):
        estimator.update(model.initial_state(data), data.u[0], data.y[0])
    with pytest.raises(DataError, match="NaN"):
        estimator.update(estimator.initial_state(data[:5]), data.u[0], 1.0)
