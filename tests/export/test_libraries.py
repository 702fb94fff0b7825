import json
import subprocess
import sys

import casadi
import control
import numpy as np
import onnx
import onnxruntime
import pytest

import torchsysid as tsi
from torchsysid.errors import MissingExtraError, SettingError
from torchsysid.kernels import Linear

from .zoo import NAMES, STEPS, case, free_run


def onnx_step(path):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runtime = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda state, u: runtime.run(["y", "next_state"], {"state": state, "u": u})


@pytest.mark.parametrize("name", NAMES)
def test_onnx_reproduces_simulate_in_a_batch(name, tmp_path):
    it = case(name)
    step = onnx_step(tsi.export.to_onnx(it.model, tmp_path / "model.onnx"))
    y = free_run(step, np.stack([it.state] * 2), np.stack([it.u[::-1], it.u], 1))
    assert it.error(y[:, 1]) < 1e-8


@pytest.mark.parametrize("name", ["rbfn", "polynomial", "mimo", "state space", "modal"])
def test_an_accepted_float32_onnx_is_accurate(name, tmp_path):
    it = case(name)
    step = onnx_step(tsi.export.to_onnx(it.model, tmp_path / "model.onnx", "float32"))
    assert it.error(free_run(step, np.float32([it.state]), np.float32(it.u[:, None]))[:, 0]) < 1e-3


def test_onnx_names_its_channels_and_overwrites_only_when_asked(tmp_path):
    (path := tmp_path / "model.onnx").write_text("mine")
    with pytest.raises(SettingError, match="overwrite=True"):
        tsi.export.to_onnx(case("rbfn").model, path)
    assert path.read_text() == "mine"
    tsi.export.to_onnx(case("rbfn").model, path, overwrite=True)
    facts = {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}
    assert facts == {"inputs": ["valve"], "outputs": ["level"], "dt": 0.1}


@pytest.mark.parametrize("name", NAMES)
def test_control_reproduces_simulate(name):
    it = case(name)
    system, time = tsi.export.to_control(it.model), np.arange(STEPS) * (it.model.dt or 1)
    assert system.isdtime(strict=True)
    response = control.input_output_response(system, time, it.u.T, it.state, squeeze=False)
    assert it.error(response.outputs.T) < 1e-8


@pytest.mark.parametrize("name", ["rbfn", "static", "mimo", "state space", "modal"])
def test_control_linearisation_has_the_same_gain_and_names(name):
    model, _, _, u, _ = case(name)
    local = model.linearize(u[0])
    system = tsi.export.to_control(local)
    assert isinstance(system, control.StateSpace)
    assert (system.dt, system.input_labels) == (model.dt or True, list(model.input_names))
    np.testing.assert_allclose(system.dcgain(), local.gain.squeeze(), rtol=1e-7)
    with pytest.raises(SettingError, match="batch"):
        tsi.export.to_control(model.linearize(u[:2]))


def test_control_takes_names_with_dots():
    data = tsi.IOData(u=case("rbfn").u, y=case("rbfn").y, inputs=["FIC.OP"], outputs=["FIC.PV"])
    system = tsi.export.to_control(tsi.NARX(tsi.LSSVM(Linear(), 1), tsi.Lags(1, 1)).fit(data))
    assert system.input_labels + system.output_labels == ["FIC_OP", "FIC_PV"]


@pytest.mark.parametrize("name", NAMES)
def test_casadi_reproduces_simulate_and_the_linearisation(name):
    it = case(name)
    step = tsi.export.to_casadi(it.model)
    assert step.is_a("SXFunction")
    assert it.error(free_run(step, it.state, it.u)[..., 0]) < 1e-8

    state, u = casadi.MX.sym("state", len(it.state)), casadi.MX.sym("u", it.model.n_u)
    A = casadi.Function("A", [state, u], [casadi.jacobian(step(state, u)[1], state)])
    expected = it.model.linearize(it.u[0], it.state).A
    np.testing.assert_allclose(A(it.state, it.u[0]).full(), expected, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(
    ("library", "use"),
    [
        ("onnx", lambda model, folder: tsi.export.to_onnx(model, folder / "model.onnx")),
        ("control", lambda model, folder: tsi.export.to_control(model)),
        ("casadi", lambda model, folder: tsi.export.to_casadi(model)),
        ("sklearn", lambda model, folder: tsi.export.SVRRegressor),
    ],
)
def test_a_missing_library_is_named_with_its_install_command(library, use, monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "torchsysid.export.sklearn", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.setitem(sys.modules, f"{library}.base", None)
    with pytest.raises(MissingExtraError, match=rf'pip install ".\[{library}\]"'):
        use(case("linear").model, tmp_path)


def test_importing_loads_no_optional_library():
    code = "import sys, torchsysid.export; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"onnx", "onnxruntime", "control", "casadi", "sklearn"} & set(loaded)
