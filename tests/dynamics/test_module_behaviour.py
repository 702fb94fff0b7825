"""Models behave as any `nn.Module` does: hooks, autocast, devices and `load_state_dict`."""

import copy

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid.errors import SettingError
from torchsysid.export.formula import Formula


@pytest.fixture
def data(tanh_plant):
    return tanh_plant(40, seed=1)


def stepped(model, data, start):
    state, outputs = model.initial_state(data[:start]), []
    for u in data.u[start:]:
        y, state = model.step(state, u)
        outputs.append(y)
    return torch.stack(outputs)


HOOKS = {
    "forward": lambda net: net.register_forward_hook(lambda net, X, Y: 0.5 * Y),
    "pre": lambda net: net.register_forward_pre_hook(lambda net, X: (0.5 * X[0],)),
    "global": lambda net: register_module_forward_hook(lambda m, X, Y: 0.5 * Y if m is net else Y),
}


@pytest.mark.parametrize("register", HOOKS.values(), ids=HOOKS)
def test_runs_call_the_regressors_hooks(register, each_model, data):
    model = copy.deepcopy(each_model)
    plain = model.simulate(data, data.y[:5])
    with register(model.regressor):
        y = model.simulate(data, data.y[:5])
        assert (y - plain).abs().max() > 0.1
        assert_close(y, stepped(model, data, 5))
        assert_close(model.predict(data)[3], y[0])
        rest = model.steady_state([0.5])
        assert_close(model.step(rest.state, [0.5])[1], rest.state)
    assert model.simulate(data, data.y[:5]).equal(plain)


def test_an_export_does_not_drop_a_hook(fitted_kind):
    model = copy.deepcopy(fitted_kind("rbfn"))
    with HOOKS["forward"](model.regressor), pytest.raises(SettingError, match="hooks"):
        Formula.of(model)


def test_second_order_training_calls_hooks(data):
    X, Y = data.u, data.u.tanh()
    net = tsi.RBFN(n_centers=4, epochs=30)
    net.register_forward_hook(lambda net, X, Y: Y + 0.5)
    assert tsi.rmse(Y, net.fit(X, Y)(X)) < 0.05


@pytest.mark.parametrize("name", ["rbfn", "svr", "statespace", "own"])
def test_autocast_does_not_change_a_float32_model(name, fitted_kind, data):
    model = copy.deepcopy(fitted_kind(name)).float()

    def results():
        runs = [model.simulate(data, data.y[:5], compiled=flag) for flag in (True, False)]
        return *runs, stepped(model, data, 5), model.predict(data), model.linearize([0.3]).gain

    with torch.autocast("cpu", torch.bfloat16):
        found = results()
    assert_close(found, results(), rtol=0, atol=0)


def test_autocast_does_not_change_a_float32_regressor(fitted_kind, data):
    net, X = copy.deepcopy(fitted_kind("svr").regressor).float(), data.u.expand(-1, 4)
    with torch.autocast("cpu", torch.bfloat16):
        found = net(X), net.term(1)(X)
    assert_close(found, (net(X), net.term(1)(X)), rtol=0, atol=0)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: tsi.FreeRun(model),
        lambda model: tsi.ARLA(model.regressor),
        lambda model: torch.nn.ModuleList([model.regressor, model]),
    ],
)
def test_moves_to_another_device(wrap, each_model):
    module = wrap(copy.deepcopy(each_model)).to("meta").float()
    assert all(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))
