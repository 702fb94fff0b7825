"""Every exporter gives the estimator's `update` and `step`."""

from functools import cache

import casadi
import control
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose

import torchsysid as tsi
from torchsysid.errors import SettingError

from . import zoo
from .test_c import Compiled

WITH_DISTURBANCES = {
    "drift": lambda: tsi.NARX(tsi.RBFN(n_centers=0), tsi.Lags(2, 2)).fit(zoo.mimo()[:300], noise=2),
    "dead time": lambda: tsi.StateSpace(2, 3, projection=1, delay=2, epochs=2).fit(
        zoo.siso()[:300], noise=1
    ),
}
NAMES = ["rbfn", "static", "no input", "mimo", "linear state space", "modal", *WITH_DISTURBANCES]
START, SAMPLES = 60, 200


class Followed:
    """A record with a load step, gaps and a spike, and what the Python estimator makes of it."""

    def __init__(self, name):
        if name in WITH_DISTURBANCES:
            model, data = WITH_DISTURBANCES[name](), zoo.mimo() if name == "drift" else zoo.siso()
        else:
            model, data = zoo.case(name).model, zoo.RECIPES[name][1]()
        self.estimator, self.scale = model.estimator(), model.output_spread
        u, y = data.u[:SAMPLES].numpy(), data.y[:SAMPLES].numpy().copy()
        y[100:] += 0.3 * self.scale
        y[80] += 50 * self.scale
        y[[5, 50, 70, 71], 0] = y[120:140] = np.nan
        self.head, self.u, self.y = (u[:START], y[:START]), u[START:], y[START:]
        with torch.no_grad():
            states = [self.estimator.initial_state(*self.head)]
            for sample in zip(self.u, self.y, strict=True):
                states.append(self.estimator.update(states[-1], *sample))
            self.states = torch.stack(states).numpy()
            self.steps = [part.numpy() for part in self.estimator.step(self.states[:-1], self.u)]

    def assert_states(self, found, expected, tolerance=1e-8):
        assert (np.abs(found - expected) <= tolerance * np.abs(self.states).max(0)).all()

    def assert_steps(self, y, after):
        assert_allclose(y / self.scale, self.steps[0] / self.scale, rtol=0, atol=1e-8)
        self.assert_states(after, self.steps[1])


followed = cache(Followed)
each_estimator = pytest.mark.parametrize("name", NAMES)


@each_estimator
def test_c_equals_python(name, tmp_path):
    it = followed(name)
    c = Compiled(it.estimator, tmp_path)
    assert c.init(*it.head) == 0
    states, predictions, steps = [c.state.copy()], [], []
    for u, y in zip(it.u, it.y, strict=True):
        assert c.step(u) == 0
        predictions.append(c.y.copy())
        steps.append(c.state.copy())
        c.state[:] = states[-1]
        assert c.update(u, y) == 0
        states.append(c.state.copy())
    it.assert_states(np.array(states), it.states)
    it.assert_steps(np.array(predictions), np.array(steps))


@pytest.mark.parametrize("name", ["mimo", "dead time"])
def test_c_in_float32_stays_near(name, tmp_path):
    it = followed(name)
    c = Compiled(it.estimator, tmp_path, "float32", "-O0")
    assert c.init(*it.head) == 0
    assert not any(c.update(u, y) for u, y in zip(it.u, it.y, strict=True))
    it.assert_states(c.state, it.states[-1], 1e-3)


def test_c_refuses_a_bad_input_and_clips_an_infinite_measurement(tmp_path):
    it = followed("rbfn")
    c = Compiled(it.estimator, tmp_path, optimise="-O0")
    c.state[:] = it.states[0]
    assert c.update([np.nan], it.y[0]) == -1
    assert np.array_equal(c.state, it.states[0])
    assert c.update(it.u[0], [np.inf]) == 0
    it.assert_states(c.state, it.estimator.update(it.states[0], it.u[0], 1e9).detach().numpy())


@each_estimator
def test_onnx_equals_python(name, tmp_path):
    it = followed(name)

    def run(method, **arguments):
        path = tsi.export.to_onnx(it.estimator, tmp_path / f"{method}.onnx", method=method)
        onnx.checker.check_model(path, full_check=True)
        return onnxruntime.InferenceSession(path).run(None, arguments)

    it.assert_steps(*run("step", state=it.states[:-1], u=it.u))
    it.assert_states(*run("update", state=it.states[:-1], u=it.u, y=it.y), it.states[1:])


def test_onnx_in_float32_stays_near(tmp_path):
    it = followed("mimo")
    path = tsi.export.to_onnx(it.estimator, tmp_path / "update.onnx", "float32", method="update")
    arguments = {"state": it.states[:-1], "u": it.u, "y": it.y}
    single = {name: np.float32(values) for name, values in arguments.items()}
    it.assert_states(*onnxruntime.InferenceSession(path).run(None, single), it.states[1:], 1e-3)


@each_estimator
def test_casadi_equals_python(name):
    it = followed(name)
    step, update = (tsi.export.to_casadi(it.estimator, method) for method in ("step", "update"))
    states, u = it.states[:-1].T, it.u.T
    it.assert_steps(*(part.full().T for part in step.map(len(it.u))(states, u)))
    it.assert_states(update.map(len(it.u))(states, u, it.y.T).full().T, it.states[1:])


def test_casadi_has_finite_derivatives_at_a_missing_sample():
    it = followed("mimo")
    update, state = tsi.export.to_casadi(it.estimator, "update"), casadi.SX.sym("state", 10)
    y = [np.nan, it.y[0, 1]]
    slopes = casadi.Function("slopes", [state], [casadi.jacobian(update(state, it.u[0], y), state)])
    expected = torch.func.jacrev(it.estimator.update)(torch.tensor(it.states[0]), it.u[0], y)
    assert_allclose(slopes(it.states[0]).full(), expected.detach(), rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("name", ["rbfn", "drift"])
def test_control_equals_python(name):
    it = followed(name)
    step, update = (tsi.export.to_control(it.estimator, method) for method in ("step", "update"))
    pairs = list(zip(it.states[:-1], it.u, strict=True))
    it.assert_steps(*(np.array([f(0, *p) for p in pairs]) for f in (step.output, step.dynamics)))

    time = np.arange(10) * (it.estimator.model.dt or 1)  # before the first gap
    inputs = np.c_[it.u, it.y][:10].T
    response = control.input_output_response(update, time, inputs, it.states[0])
    it.assert_states(response.outputs.T, it.states[:10])


def test_only_an_estimator_has_an_update():
    model = zoo.case("rbfn").model
    with pytest.raises(SettingError, match=r"model\.estimator\(\)"):
        tsi.export.to_casadi(model, "update")
    with pytest.raises(SettingError, match="step, update"):
        tsi.export.to_control(model.estimator(), "predict")
