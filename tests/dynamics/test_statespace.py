import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import torchsysid as tsi
from torchsysid.errors import SettingError


def linear_plant(numerator, denominator, seed, samples=600):
    rng = np.random.default_rng(seed)
    u = rng.normal(size=samples)
    y = lfilter(numerator, denominator, u)
    return tsi.IOData(u=u, y=y + 0.01 * rng.normal(size=samples))


def test_without_centres_it_recovers_the_poles_and_gain():
    denominator = np.poly([0.9, 0.5 + 0.5j, 0.5 - 0.5j])
    model = tsi.StateSpace(3, 0).fit(linear_plant([0, 1, 0.5], denominator, 0))
    local = model.linearize([0.0])
    assert np.poly(local.poles.numpy()).real == pytest.approx(denominator, abs=2e-3)
    assert float(local.gain) == pytest.approx(1.5 / denominator.sum(), rel=2e-3)


@pytest.mark.parametrize(
    ("numerator", "denominator", "delay"),
    [([0, 0.1], [1, -1.5, 0.5], 0), ([0] * 9 + [1], [1, -1.2, 0.5], 8)],
    ids=["integrator", "dead time"],
)
def test_starts_from_a_state_far_from_zero(numerator, denominator, delay, free_run_nrmse):
    model = tsi.StateSpace(2, 0, delay=delay).fit(linear_plant(numerator, denominator, 0))
    assert model.warmup == 2 + delay
    assert free_run_nrmse(model, linear_plant(numerator, denominator, 1)[300:], 30) < 0.05


def test_a_nonlinearity_between_two_filters(free_run_nrmse):
    u = np.random.default_rng(0).normal(size=1600)
    data = tsi.IOData(u=u, y=lfilter([0, 0.3], [1, -0.7], np.tanh(lfilter([0, 1], [1, -0.6], u))))
    linear, nonlinear = (tsi.StateSpace(2, n, epochs=30).fit(data[:1200]) for n in (0, 6))
    assert free_run_nrmse(nonlinear, data[1200:]) < 0.1 * free_run_nrmse(linear, data[1200:])


def test_a_spike_in_y0_does_not_move_the_state(fitted_kind, tanh_plant):
    model, data = fitted_kind("statespace"), tanh_plant(seed=3)
    y0 = data.y[:20].clone()
    y0[18] += 50
    assert (model.simulate(data, y0) - model.simulate(data, data.y[:20])).abs().max() < 0.02


def test_a_huge_input_does_not_make_it_diverge(fitted_kind):
    u = 100 * torch.from_numpy(np.random.default_rng(0).normal(size=5000))
    assert fitted_kind("statespace").simulate(u, [0.0, 0.0]).abs().max() < 1e4


def test_one_delay_for_each_input(tanh_plant):
    with pytest.raises(SettingError, match="2 entries for 1 inputs"):
        tsi.StateSpace(2, delay=[1, 2]).fit(tanh_plant())
