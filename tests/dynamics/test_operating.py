import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from torch import nn

import torchsysid as tsi
from torchsysid.errors import DataError, SolverError
from torchsysid.kernels import Gaussian, Linear

from ..export.zoo import NAMES, case, siso

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def exact(formula):
    """The model `y[k] = formula(y[k-1], u[k])`."""

    class Formula(nn.Module):
        def forward(self, X):
            return formula(X[..., :1], X[..., 1:])

    model = tsi.NARX(Formula(), tsi.Lags(y=1, u=[0]), scale=False)
    model.initial_state([0.0], [0.0])
    return model


def identified(kind, numerator, denominator, noise=0.0):
    rng = np.random.default_rng(0)
    u = rng.normal(size=400)
    y = lfilter(numerator, denominator, u) + noise * rng.normal(size=400)
    order = len(denominator) - 1
    narx = tsi.NARX(tsi.LSSVM(Linear(), 1e10), tsi.Lags(y=order, u=[0, 1]))
    model = narx if kind == "narx" else tsi.StateSpace(order, 0, epochs=10)
    return model.fit(tsi.IOData(u=u + 350, y=y + 350, dt=0.5))


@pytest.mark.parametrize("name", NAMES)
def test_a_free_run_stays_at_the_steady_state(name):
    it = case(name)
    point = it.model.steady_state(it.u[:2])
    y = it.model.simulate(it.u[:2, None].repeat(5, 1))
    assert np.abs((y - point.y[:, None]).numpy() / it.scale).max() < 1e-7


@pytest.mark.parametrize(
    "name", ["rbfn", "sum", "fir", "static", "resting", "mimo", "state space", "modal"]
)
def test_the_gain_is_the_slope_of_the_static_curve(name):
    model, _, _, u, _ = case(name)
    u, nudge = torch.tensor(u[0]), 1e-4 * model.std[model.n_y :].diag()
    slope = (model.steady_state(u + nudge).y - model.steady_state(u - nudge).y).T / nudge.diag() / 2
    assert_allclose(model.linearize(u).gain, slope, rtol=1e-4)
    with torch.enable_grad():
        derivative = torch.autograd.functional.jacobian(lambda u: model.steady_state(u).y, u)
    assert_allclose(derivative, slope, rtol=1e-4)


@pytest.mark.parametrize("kind", ["narx", "state space"])
def test_recovers_the_poles_and_gain_of_a_linear_plant(kind):
    local = identified(kind, [0.5, 1.0], [1, -1.2, 0.52]).linearize(351.0)
    poles = np.sort_complex(local.poles[local.poles.abs() > 1e-6].numpy())
    assert_allclose(poles, [0.6 - 0.4j, 0.6 + 0.4j], atol=1e-4)
    assert_allclose([local.gain.item(), local.point.y.item() - 350], 1.5 / 0.32, rtol=1e-3)
    assert_allclose(local.D, 0.5, rtol=1e-3)
    assert local.dt == 0.5


def test_recovers_the_static_curve_of_a_hammerstein_plant():
    u = np.random.default_rng(0).uniform(-2, 2, 300)
    data = tsi.IOData(u=u, y=lfilter([1], [1, -0.8], np.tanh(u)))
    kernel = Linear(columns=[0]) + Gaussian(0.5, columns=[1])
    model = tsi.NARX(tsi.LSSVM(kernel, 1e6), tsi.Lags(y=1, u=[0])).fit(data)
    levels = np.linspace(-1.5, 1.5, 7)[:, None]
    local = model.linearize(levels)
    assert_allclose(local.point.y, 5 * np.tanh(levels), atol=1e-3)
    assert_allclose(local.gain[..., 0], 5 / np.cosh(levels) ** 2, atol=1e-2)


@pytest.mark.parametrize("noise", [0.0, 0.01])
@pytest.mark.parametrize("kind", ["narx", "state space"])
def test_an_identified_integrator_has_no_steady_state_but_linearises(kind, noise):
    model = identified(kind, [0, 1.0], [1, -1], noise)
    for use in (model.steady_state, model.linearize, lambda u: model.simulate([u] * 9)):
        with pytest.raises(SolverError, match="integrator"):
            use(351.0)
    state = model.initial_state([350.0] * 3, [350.0] * 3)
    assert abs(model.linearize(351.0, state).poles.abs().max() - 1) < 1e-3


@pytest.mark.parametrize("u", [0.0, 1.0])
def test_an_exact_integrator(u):
    model = exact(lambda y, u: y + u)
    with pytest.raises(SolverError, match="integrator"):
        model.steady_state(u)
    local = model.linearize(u, [3.0])
    assert not local.stable and not local.gain.isfinite().any()


def test_an_unstable_equilibrium_is_found_and_called_unstable():
    local = exact(lambda y, u: 1.5 * y + u).linearize(1.0)
    assert_allclose([local.point.y.item(), local.poles.real.item()], [-2, 1.5])
    assert not local.stable


@pytest.mark.parametrize("u", [0.0, 0.01])
def test_a_stable_equilibrium_is_preferred(u):
    local = exact(lambda y, u: torch.tanh(2 * y) + u).linearize(u)
    assert local.stable and local.point.y.abs() > 0.9


def test_a_slow_plant_is_solved_for_rather_than_waited_for():
    assert_allclose(exact(lambda y, u: y + 1e-6 * (u - y)).steady_state(2.0).y, 2.0)


def test_rounding_noise_does_not_hide_the_steady_state():
    kernel, levels = Linear(columns=[0]) + Gaussian(2.0, columns=[1]), np.linspace(-0.4, 0.4, 9)
    noisy = tsi.NARX(tsi.LSSVM(kernel, 1e10, solver="lowrank"), tsi.Lags(y=1, u=[0])).fit(siso())
    single = copy.deepcopy(case("rbfn").model).float()
    for model in (noisy, single):
        settled = model.simulate(levels[:, None, None].repeat(300, 1), [0.0, 0.0])[:, -1]
        assert_allclose(model.steady_state(levels[:, None]).y, settled, atol=1e-4)


def test_a_float32_module_of_ones_own():
    layer = nn.Linear(2, 1, bias=False)
    layer.weight.copy_(torch.tensor([[0.9, 0.3]]))
    model = tsi.NARX(layer, tsi.Lags(y=1, u=[0]), scale=False)
    model.initial_state([0.0], [0.0])
    levels = np.linspace(0.1, 2, 9)[:, None]
    assert_allclose(model.steady_state(levels).y, 3 * levels, rtol=1e-5)


def test_states_and_inputs_broadcast():
    model, _, state, u, _ = case("rbfn")
    states = np.stack([state, 0.5 * state])
    grid = model.linearize(u[:3, None], states)
    assert_allclose(grid.A[2, 1], model.linearize(u[2], states[1]).A)
    assert_allclose(grid.B[0], model.linearize(u[0], states).B)
    assert model.linearize(u[:0]).gain.shape == (0, 1, 1)


def test_works_in_inference_mode():
    model = case("state space").model
    with torch.inference_mode():
        gain = model.linearize(0.1).gain
    assert_allclose(gain, model.linearize(0.1).gain)


def test_mistakes_get_clear_errors():
    model, _, state, u, _ = case("rbfn")
    with pytest.raises(DataError, match="valve"):
        model.steady_state()
    with pytest.raises(DataError, match="nan"):
        model.steady_state(np.nan)
    with pytest.raises(DataError, match="initial_state"):
        model.linearize(0.0, state[1:])
    with pytest.raises(DataError, match="finite"):
        model.linearize(0.0, state * np.nan)
    with pytest.raises(DataError, match="broadcast"):
        model.linearize(u[:3], np.stack([state] * 2))
