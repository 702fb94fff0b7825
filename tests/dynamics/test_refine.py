import copy

import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid.data import plants
from torchsysid.data.pieces import cut
from torchsysid.errors import SettingError
from torchsysid.estimation.criterion import FreeRunCriterion
from torchsysid.estimation.shuffled import ShuffledRuns
from torchsysid.kernels import Linear, Polynomial


@pytest.mark.parametrize("name", ["rbfn", "refined", "statespace", "modal", "own"])
def test_the_free_run_jacobian_equals_autograd(name, fitted_kind, tanh_plant):
    model, data, beta = fitted_kind(name), tanh_plant(30, seed=2), 1e-3
    data.y[12] = torch.nan
    objective, n = FreeRunCriterion(model, cut([data], model.lead_in)), model.lead_in
    first = state = torch.tensor(objective.states[0], requires_grad=True)
    outputs = []
    for u in data.u[n:]:
        y, state = model.step(state, u)
        outputs.append(y)
    y = torch.cat(outputs) / model.std[0]
    errors = (data.y[n:] / model.std[0] - y[:, None]).detach()
    assert_close(objective.residuals(), errors, equal_nan=True)

    leaves, identity = [*objective.parameters, first], torch.eye(len(y)).double()
    *slopes, initial = torch.autograd.grad(y, leaves, identity, is_grads_batched=True)
    J = torch.cat([*(p.flatten(1) for p in slopes), initial[:, : model.wiring().live], errors], 1)
    expected = (J * (1 + errors**2 / beta).rsqrt()).nan_to_num(0.0)
    ones = np.ones(len(first))
    rows = model.transition().jacobian(objective.states[0], ones, objective.scale)
    found = rows(data.u[n:].numpy(), data.y[n:].numpy(), np.array([beta]))
    assert_close(torch.from_numpy(found), expected)


@pytest.mark.parametrize("name", ["rbfn", "lssvm", "svr", "iv4", "statespace", "modal", "own"])
def test_returns_a_new_model_that_is_no_worse(name, fitted_kind, tanh_plant, free_run_nrmse):
    start, data = fitted_kind(name), tanh_plant()
    before = copy.deepcopy(start.state_dict())
    model = tsi.refine(start, data, epochs=3)
    assert type(model) is type(start) and model is not start
    assert_close(start.state_dict(), before, rtol=0, atol=0)
    assert free_run_nrmse(model, data) <= 1.02 * free_run_nrmse(start, data)  # it is another loss


def test_keeps_the_start_if_training_makes_it_worse(fitted_kind, tanh_plant):
    start, data = fitted_kind("refined"), tanh_plant()
    model = tsi.refine(start, data, prior=1e12, epochs=3)
    assert not model.info["refined"]
    assert_close(model.predict(data, 5), start.predict(data, 5))


def test_removes_the_bias_that_output_noise_gives_least_squares():
    rng = np.random.default_rng(0)
    u, y = rng.normal(size=2000), np.zeros(2000)
    for k in range(1, 2000):
        y[k] = 0.8 * y[k - 1] + u[k - 1]
    data = tsi.IOData(u=u, y=y + rng.normal(size=2000))
    start = tsi.NARX(tsi.LSSVM(Linear(), 1e4), tsi.Lags(1, 1), scale=False).fit(data)
    assert start.regressor.coefficients()[0] < 0.65
    slopes = tsi.refine(start, data).regressor.coefficients()[:, 0]
    assert slopes.tolist() == pytest.approx([0.8, 1.0], abs=0.04)


@pytest.mark.parametrize("regressor", [tsi.RBFN(n_centers=4), tsi.LSSVM(Linear() + Polynomial())])
def test_recovers_from_a_start_that_diverges(regressor, tanh_plant, free_run_nrmse):
    data = tanh_plant(1000)
    start = tsi.NARX(regressor, tsi.Lags(2, 2)).fit(data)
    with torch.no_grad():
        regressor.linear[0] += 2
    with pytest.raises(OverflowError):
        start.simulate(data, data.y[:2])
    assert free_run_nrmse(tsi.refine(start, data), tanh_plant(seed=1)) < 0.05


def test_several_outputs_and_recordings_with_gaps_and_spikes(free_run_nrmse):
    rng = np.random.default_rng(0)
    records = [plants.coupled(rng.uniform(-0.5, 0.5, (n, 2)), 0.05, n) for n in (400, 250, 90)]
    records[0].y[rng.choice(400, 20), 0] = torch.nan
    records[1].y[[30, 99, 200], 1] += 20
    records[1].u[120] = torch.nan
    start = tsi.NARX(tsi.RBFN(n_centers=6, epochs=20), tsi.Lags(1, 1)).fit(records)
    model = tsi.refine(start, records, epochs=20)
    fresh = plants.coupled(rng.uniform(-0.5, 0.5, (500, 2)))
    assert free_run_nrmse(model, fresh) < min(0.1, free_run_nrmse(start, fresh))
    assert model.info["spikes"] == 3 and model.info["downweighted"] >= 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_module_of_ones_own_loses_its_bias(dtype, tanh_plant, free_run_nrmse, seeded_torch):
    net = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
    data, fresh = tanh_plant(2000, noise=0.3), tanh_plant(seed=1, noise=0)
    start = tsi.NARX(net.to(dtype), tsi.Lags(2, 2)).fit(data)
    model = tsi.refine(start, data)
    assert free_run_nrmse(model, fresh) < min(0.06, free_run_nrmse(start, fresh) / 2)
    assert model.regressor[0].weight.dtype == dtype and model.mean.dtype == start.mean.dtype


@pytest.mark.parametrize("seed", range(4))
def test_a_short_noisy_record_is_not_overfitted(seed, free_run_nrmse):
    def record(samples, noise):
        u = rng.uniform(-2, 2, samples)
        y = lfilter([0, 1], [1, -0.6, 0.1], np.tanh(u))
        return tsi.IOData(u=u, y=y + noise * rng.normal(size=samples))

    rng = np.random.default_rng(seed)
    data, fresh = record(350, 0.3), record(2000, 0)
    start = tsi.NARX(tsi.RBFN(), tsi.Lags(2, 2)).fit(data)
    model = tsi.refine(start, data)
    assert free_run_nrmse(model, fresh) < free_run_nrmse(start, fresh) + 0.03
    assert model.info["prior"] > 1 or not model.info["refined"]


def test_a_model_that_loses_its_way_fails_on_shuffled_stretches(fitted_kind, tanh_plant):
    start = fitted_kind("rbfn")
    check, unstable = ShuffledRuns(start, [tanh_plant()]), copy.deepcopy(start)
    unstable.regressor.linear.data[0] += 0.5
    assert check.passes(start) and not check.passes(unstable)


@pytest.mark.parametrize("name", ["rbfn", "lssvm", "statespace"])
@pytest.mark.parametrize("frozen", ["bias", "linear", "weights"])
def test_frozen_parameters_stay(name, frozen, fitted_kind, tanh_plant):
    start, data = copy.deepcopy(fitted_kind(name)), tanh_plant(seed=3)
    data.y.mul_(1.3)
    start.regressor.get_parameter(frozen).requires_grad_(False)
    model = tsi.refine(start, data, epochs=3, prior=1.0)
    kept = model.regressor.get_parameter(frozen)
    assert model.info["refined"] and not kept.requires_grad
    assert kept.equal(start.regressor.get_parameter(frozen))
    with pytest.raises(SettingError, match="nothing to train"):
        tsi.refine(start.requires_grad_(False), data)
