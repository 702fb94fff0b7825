import ctypes
import re
import subprocess

import numpy as np
import pytest
import torch

import torchsysid as tsi
from torchsysid.errors import NotFittedError, PrecisionError, SettingError
from torchsysid.kernels import Linear

from .zoo import LAGS, NAMES, case, siso

STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]
STRICTER = ["-Wconversion", "-Wdouble-promotion", "-Wshadow", "-Wvla"]


class Compiled:
    """An exported model, built by gcc and called through ctypes."""

    def __init__(self, model, folder, dtype="float64", optimise="-O2"):
        header, source = tsi.export.to_c(model, folder, dtype=dtype)
        self.path = folder / "model.so"
        flags = [*STRICT, *STRICTER, optimise, "-shared", "-fPIC"]
        subprocess.run(["gcc", *flags, source, "-o", self.path, "-lm"], check=True)
        self.library, self.dtype = ctypes.CDLL(self.path), dtype
        self.library.model_settle.restype = np.ctypeslib.as_ctypes_type(dtype)
        sizes = dict(re.findall(r"MODEL_N_(\w) (\d+)", header.read_text()))
        self.state, self.y = np.zeros(int(sizes["X"]), dtype), np.zeros(int(sizes["Y"]), dtype)

    def _array(self, values):
        return np.ascontiguousarray(np.asarray(values), self.dtype).ctypes

    def init(self, u, y):
        return self.library.model_init(self.state.ctypes, self._array(u), self._array(y), len(y))

    def settle(self, u, n):
        return self.library.model_settle(self.state.ctypes, self._array(u), ctypes.c_long(n))

    def step(self, u):
        return self.library.model_step(self.state.ctypes, self._array(u), self.y.ctypes)

    def update(self, u, y):
        return self.library.model_update(self.state.ctypes, self._array(u), self._array(y))

    def run(self, u):
        return np.array([self.y.copy() for now in u if self.step(now) == 0])


@pytest.mark.parametrize("name", NAMES)
def test_reproduces_simulate(name, tmp_path):
    it = case(name)
    c = Compiled(it.model, tmp_path)
    c.state[:] = it.state
    assert it.error(c.run(it.u)) < 1e-8

    assert c.init(it.head.u, it.head.y) == 0
    if isinstance(it.model, tsi.NARX):
        assert np.array_equal(c.state, it.state)


@pytest.mark.parametrize("name", ["sum", "static", "no input", "linear state space"])
def test_settle_reaches_the_steady_state(name, tmp_path):
    it = case(name)
    c = Compiled(it.model, tmp_path, optimise="-O0")
    assert c.settle(it.u[0], 5000) < 1e-8
    rest = it.model.steady_state(it.u[0]).y.detach().numpy()
    assert np.abs((c.run(it.u[:1]) - rest) / it.scale).max() < 1e-7


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    "name", ["state space", "linear state space", "free state space", "tail alone", "rbfn"]
)
def test_init_recovers_the_state_behind_samples_with_gaps(name, dtype, tmp_path):
    it = case(name)
    c, y = Compiled(it.model, tmp_path, dtype, "-O0"), it.y[:10].copy()
    y[[2, -1]] = np.nan
    assert c.init(it.u[:10], y) == 0
    assert np.abs((c.run(it.u[10:]) - it.y[10:]) / it.scale).max() < 1e-3


@pytest.mark.parametrize("name", NAMES)
def test_float32_is_accurate_or_refused(name, tmp_path):
    it = case(name)
    try:
        c = Compiled(it.model, tmp_path, "float32", "-O0")
    except PrecisionError:
        assert name not in ("rbfn", "linear", "fir", "mimo", "state space", "modal")
        assert not list(tmp_path.iterdir())
    else:
        c.state[:] = it.state
        assert it.error(c.run(it.u)) < 1e-3


@pytest.mark.parametrize("name", ["rbfn", "state space"])
def test_bad_samples_are_reported_and_leave_the_state_alone(name, tmp_path):
    it = case(name)
    c = Compiled(it.model, tmp_path, optimise="-O0")
    c.state[:] = it.state
    assert c.step([np.nan]) == c.step([np.inf]) == -1
    assert c.init(it.u[:1], it.y[:1]) == -1
    assert c.init(it.u[:9] * np.nan, it.y[:9]) == c.init(it.u[:9], it.y[:9] * np.inf) == -1
    assert np.array_equal(c.state, it.state)
    assert c.settle([np.nan], 5) == np.inf


def test_needs_only_libm_and_has_no_writable_data(tmp_path):
    _, source = tsi.export.to_c(case("state space").model, tmp_path)
    flags = [*STRICT, "-O2", "-fno-stack-protector", "-c"]
    subprocess.run(["gcc", *flags, source, "-o", tmp_path / "model.o"], check=True)
    symbols = subprocess.check_output(["nm", tmp_path / "model.o"], text=True)
    assert set(re.findall(r" U (\w+)", symbols)) <= {"exp", "fmax", "sqrt", "memcpy", "memset"}
    assert not re.findall(r" [BbDd] ", symbols)


def test_two_models_link_into_one_program(tmp_path):
    _, tank = tsi.export.to_c(case("rbfn").model, tmp_path, "tank")
    _, wave = tsi.export.to_c(case("no input").model, tmp_path, "Wave_2")
    (tmp_path / "main.c").write_text(
        '#include "tank.h"\n#include "Wave_2.h"\n'
        "int main(void) {\n"
        "    tank_state a; Wave_2_state b; tank_real u[TANK_N_U] = {TANK_DT}, y[WAVE_2_N_Y];\n"
        "    tank_settle(&a, u, 9); Wave_2_settle(&b, 0, 9);\n"
        "    return tank_step(&a, u, y) || Wave_2_step(&b, 0, y);\n"
        "}\n"
    )
    subprocess.run(["gcc", *STRICT, "main.c", tank, wave, "-lm"], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "a.out"], check=True)


def test_channel_names_cannot_alter_the_code(tmp_path):
    awkward = [
        "*/ int x; /*",
        "a??/",
        "ends in \\",
        "two\nlines\r\0",
        "°C \u202e \udc80",
        "{{ 1 }}",
    ]
    signals = np.random.default_rng(0).normal(size=(50, len(awkward)))

    def preprocessed(names, folder):
        data = tsi.IOData(u=signals[:, 1:], y=signals[:, 0], inputs=names[1:], outputs=names[:1])
        model = tsi.NARX(tsi.LSSVM(Linear(), 1), tsi.Lags(y=1, u=1)).fit(data)
        header, source = tsi.export.to_c(model, tmp_path / folder)
        assert header.read_bytes().isascii()
        return subprocess.check_output(["gcc", *STRICT, "-E", "-P", source])

    assert preprocessed(awkward, "awkward") == preprocessed(list("abcdef"), "plain")


@pytest.mark.parametrize("name", ["", "2nd", "a-b", "../up", "tank\n", "é", "_x", "math", None])
def test_refuses_a_name_that_c_cannot_use(name, tmp_path):
    with pytest.raises(SettingError, match="name"):
        tsi.export.to_c(case("linear").model, tmp_path / "out", name)
    assert not list(tmp_path.iterdir())


def test_overwrites_only_when_asked(tmp_path):
    (tmp_path / "model.c").write_text("mine")
    with pytest.raises(SettingError, match="overwrite=True"):
        tsi.export.to_c(case("linear").model, tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"model.c": "mine"}
    header, source = tsi.export.to_c(case("linear").model, tmp_path, overwrite=True)
    assert "model_step" in header.read_text() and "model_step" in source.read_text()


def test_refuses_what_has_no_formula(tmp_path):
    with pytest.raises(NotFittedError):
        tsi.export.to_c(tsi.NARX(tsi.RBFN(), LAGS), tmp_path)
    with pytest.raises(SettingError, match="got RBFN"):
        tsi.export.to_c(case("rbfn").model.regressor, tmp_path)
    own = tsi.NARX(torch.nn.Linear(4, 1), LAGS, scale=False)
    own.initial_state(siso())
    with pytest.raises(SettingError, match="not Linear"):
        tsi.export.to_c(own, tmp_path)
