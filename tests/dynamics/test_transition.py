"""Both implementations of `Transition`, against each other and against finite differences."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import torchsysid as tsi
from torchsysid.dynamics.compiled import CompiledTransition
from torchsysid.dynamics.module import ModuleTransition
from torchsysid.dynamics.runs import guarded_run
from torchsysid.dynamics.transition import NO_GAIN, Correction
from torchsysid.training.objective import assign, flatten
from torchsysid.validation import bands


def hooked(model):
    """A copy that only torch may evaluate."""
    twin = copy.deepcopy(model)
    twin.regressor.register_forward_hook(lambda *_: None)
    return twin


@pytest.fixture(params=["rbfn", "statespace", "modal"])
def model(request, fitted_kind):
    return copy.deepcopy(fitted_kind(request.param))


@pytest.fixture
def case(model, tanh_plant):
    """A state, inputs, measurements with a gap, and a gain on the live states."""
    data, n = tanh_plant(120, seed=4), model.wiring()
    y = data.y[20:].numpy().copy()
    y[30:33] = np.nan
    gain = np.zeros((1, len(n.shifts) + 1))
    gain[0, : n.live], gain[0, -1] = 0.1, np.inf
    return model.initial_state(data[:20]).numpy(), data.u[20:].numpy(), y, gain


@pytest.mark.parametrize("feedback", [False, True])
def test_newtons_method_gives_the_compiled_run(model, case, feedback):
    (state, u, y, gain), transitions = case, (model.transition(), hooked(model).transition())
    assert all(map(isinstance, transitions, [CompiledTransition, ModuleTransition], strict=True))
    correction = Correction(y[None], gain) if feedback else None
    runs = [each.run(state[None], u[None], True, correction) for each in transitions]
    for compiled, module in zip(*runs, strict=True):
        np.testing.assert_allclose(module, compiled, atol=1e-11)


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("feedback", [False, True])
def test_the_jacobian_equals_finite_differences(model, case, compiled, feedback):
    state, u, y, gain = case
    transition, gain = (
        (model if compiled else hooked(model)).transition(),
        gain if feedback else NO_GAIN,
    )
    rows = transition.jacobian(state, np.ones(len(state)), np.ones(1), gain=gain)
    J = np.vstack(
        [rows(u[part], y[part], np.array([1e12])) for part in (slice(45), slice(45, None))]
    )

    origin, live = flatten(transition.parameters), transition.live
    direction = np.random.default_rng(0).normal(size=len(origin) + live)

    def run(size):
        assign(transition.parameters, origin + size * torch.from_numpy(direction[: len(origin)]))
        first = state + size * np.pad(direction[len(origin) :], (0, len(state) - live))
        return (
            transition.refreshed()
            .run(first[None], u[None], False, Correction(y[None], gain))
            .y[0, :, 0]
        )

    slope, measured = (run(1e-6) - run(-1e-6)) / 2e-6, ~np.isnan(y[:, 0])
    np.testing.assert_allclose(J[measured, :-1] @ direction, slope[measured], rtol=1e-5, atol=1e-6)
    assert not J[~measured].any()


def test_a_chaotic_run_falls_back_on_the_plain_loop():
    class Logistic(nn.Module):
        def forward(self, x):
            return 3.9 * x * (1 - x)

    model = tsi.NARX(Logistic(), tsi.Lags(y=1, u=0), scale=False)
    expected = model.simulate(y0=[0.3], steps=300).numpy()
    found = model.transition().run(np.array([[0.3]]), np.zeros((1, 300, 0))).y[0]
    np.testing.assert_allclose(found[:20], expected[:20], atol=1e-8)
    np.testing.assert_allclose(found[1:], 3.9 * found[:-1] * (1 - found[:-1]), atol=1e-9)


@pytest.mark.parametrize("compiled", [True, False])
def test_a_guarded_run_is_infinite_from_where_it_is_lost(compiled, fitted_kind):
    model = copy.deepcopy(fitted_kind("rbfn"))
    model.regressor.linear.data[0] += 3
    transition = (model if compiled else hooked(model)).transition()
    y = guarded_run(transition, np.ones((1, 4)), np.zeros((1, 2000, 1)), 0.0, 1e3).y[0, :, 0]
    lost = np.isinf(y).argmax()
    assert 0 < lost < 20 and np.isinf(y[lost:]).all() and np.abs(y[:lost]).max() < 1e3


def test_an_own_module_gets_the_bands_of_a_built_in_one(tanh_plant, tmp_path):
    data, lags = tanh_plant(60, noise=0.2), tsi.Lags(2, 2)
    own = tsi.NARX(nn.Linear(4, 1).double(), lags).fit(data)
    built_in = tsi.NARX(tsi.RBFN(n_centers=0), lags).fit(data)
    tsi.save(own, tmp_path / "own.pt")
    loaded, u = tsi.load(tmp_path / "own.pt", nn.Linear(4, 1)), np.repeat([0.0, 1.0], 20)
    widths = [(band.upper - band.lower)[:, 0] for band in (bands(m, u) for m in (loaded, built_in))]
    assert widths[0][-1] > 1.1 * widths[0][15]  # the gain is less certain than the level
    torch.testing.assert_close(*widths, rtol=0.1, atol=0)
