"""Models behave as any `nn.Module` does: hooks, autocast, devices and `load_state_dict`."""

import copy
import io

import numpy as np
import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid.errors import PrecisionError, SettingError, SolverError
from torchsysid.export.formula import Formula
from torchsysid.kernels import Gaussian
from torchsysid.validation import bands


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
        assert_close(model.predict(data[:6])[3], y[0])
        rest = model.steady_state([0.5])
        assert_close(model.step(rest.state, [0.5])[1], rest.state)
    assert model.simulate(data, data.y[:5]).equal(plain)


def test_a_missing_output_is_filled_in_through_the_hooks(fitted_kind, data):
    model, y0 = copy.deepcopy(fitted_kind("rbfn")), data.y[:6].clone()
    y0[5] = torch.nan
    with HOOKS["forward"](model.regressor):
        assert_close(model.simulate(data, y0), model.simulate(data, y0[:5])[1:])


def test_a_fit_on_mps_is_refused(each_kind, data):
    with pytest.raises(SettingError, match=r'MPS.*device="cpu"'):
        each_kind.blank(data).fit(data, device="mps")
    with pytest.raises(SettingError, match=r'MPS.*device="cpu"'):
        tsi.LSSVM().fit(data.u, data.y, device="mps")


def test_an_export_does_not_drop_a_hook(fitted_kind):
    model = copy.deepcopy(fitted_kind("rbfn"))
    with HOOKS["forward"](model.regressor), pytest.raises(SettingError, match="hooks"):
        Formula.of(model)


def test_second_order_training_calls_hooks(data):
    X, Y = data.u, data.u.tanh()
    net = tsi.RBFN(n_centers=4, epochs=30)
    net.register_forward_hook(lambda net, X, Y: Y + 0.5)
    assert tsi.rmse(Y, net.fit(X, Y)(X)) < 0.05


@pytest.mark.parametrize("name", ["rbfn", "svr", "statespace", "modal", "own"])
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


def test_a_regression_module_moves_and_keeps_the_models_precision_guard(fitted_kind, data):
    module = tsi.Regression(copy.deepcopy(fitted_kind("rbfn"))).to("meta")
    assert all(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))
    model = arx().fit(tsi.IOData(u=data.u, y=data.y + 1e6))
    with pytest.raises(PrecisionError):
        tsi.Regression(model).float()
    assert model.regressor.bias.dtype == torch.float64


def arx(lags=None, **settings):
    return tsi.NARX(tsi.RBFN(n_centers=0, epochs=0), lags or tsi.Lags(2, 2), **settings)


def linear(order=2, **settings):
    return tsi.StateSpace(order, 0, epochs=1, **settings)


def own(*layers):
    return tsi.NARX(torch.nn.Sequential(*layers).requires_grad_(False), tsi.Lags(2, 2))


@pytest.mark.parametrize("summarized", [False, True])
@pytest.mark.parametrize("build", [arx, linear])
def test_the_loaded_models_summary_replaces_the_old_one(build, summarized, tanh_plant, data):
    target, source = build().fit(tanh_plant(100)), build().fit(tanh_plant(100, 2, noise=0.5))
    if summarized:
        bands(target, data), bands(source, data)
    target.load_state_dict(copy.deepcopy(source.state_dict()))
    assert_close(bands(target, data), bands(source, data))


def test_a_state_dict_in_a_file_holds_no_recordings(tanh_plant, data):
    target, file = arx().fit(tanh_plant(100)), io.BytesIO()
    torch.save(arx().fit(tanh_plant(5000)).state_dict(), file)
    assert file.tell() < 5000 * 8
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    with pytest.raises(SolverError, match="no summary"):
        bands(target, data)


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        (arx(), arx(tsi.Lags(3, 2)), "lags"),
        (arx(), arx(tsi.Lags(2, [0, 2])), "lags"),
        (arx(), arx(scale=False), "scale"),
        (arx(), linear(), "class"),
        (arx(), tsi.NARX(tsi.LSSVM(Gaussian(1.0), 1), tsi.Lags(2, 2)), "regressor"),
        (arx(), own(torch.nn.Linear(4, 1)), "regressor"),
        (linear(), arx(), "class"),
        (linear(), linear(3), "order"),
        (linear(), linear(delay=1), "delays"),
        (own(torch.nn.Linear(4, 1)), own(torch.nn.Linear(4, 2), torch.nn.Linear(2, 1)), "size"),
    ],
)
def test_a_mismatch_is_refused_and_changes_nothing(source, target, cause, tanh_plant):
    source.fit(tanh_plant(100, 2)), target.fit(tanh_plant(100))
    before, recordings = copy.deepcopy(target.state_dict()), target.recordings
    with pytest.raises((SettingError, RuntimeError), match=cause):
        target.load_state_dict(source.state_dict())
    assert_close(target.state_dict(), before, rtol=0, atol=0)
    assert target.recordings is recordings


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (arx(), arx(tsi.Lags({"level": [1, 2]}, 2))),
        (linear(np.int64(2), delay=np.int64(1)), linear(delay=[1])),
    ],
)
def test_equivalent_settings_load(source, target, tanh_plant, data):
    target.load_state_dict(source.fit(tanh_plant(100)).state_dict())
    assert target.predict(data).equal(source.predict(data))


def test_loading_other_sizes_keeps_parameters_frozen(fitted_kind):
    net = tsi.RBFN(4, 1, 9).requires_grad_(False)
    net.load_state_dict(fitted_kind("rbfn").regressor.state_dict())
    assert not net.weights.requires_grad
