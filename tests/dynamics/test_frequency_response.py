import control
import numpy as np
import pytest
import torch
from scipy import signal
from scipy.linalg import block_diag

import torchsysid as tsi
from torchsysid.dynamics.operating import Linearization
from torchsysid.errors import DataError
from torchsysid.kernels import Linear


def linearization(A, B=None, C=None, D=None, dt=None):
    B, C = (np.ones((len(A), 1)), np.ones((1, len(A)))) if B is None else (B, C)
    D = np.zeros((len(C), B.shape[1])) if D is None else D
    return Linearization(*map(torch.tensor, (A, B, C, D)), None, dt, (), ())


def structure(frequencies, dampings, dt, seed=0):
    """A dense `A` with these modes."""
    s = 2 * np.pi * frequencies * (-dampings + 1j * np.sqrt(1 - dampings**2))
    A = block_diag(*([[p.real, p.imag], [-p.imag, p.real]] for p in np.exp(s * dt)))
    basis = np.random.default_rng(seed).normal(size=A.shape)
    return basis @ A @ np.linalg.inv(basis)


def test_fifty_modes_and_twelve_channels_match_python_control():
    rng, dt = np.random.default_rng(0), 0.01
    frequencies, dampings = np.linspace(0.5, 45, 50), rng.uniform(0.002, 0.02, 50)
    B, C, D = (rng.normal(size=shape) for shape in ((100, 12), (12, 100), (12, 12)))
    A = structure(frequencies, dampings, dt)
    local = linearization(A, B, C, D, dt)

    hz = np.r_[0, frequencies, 50]
    expected = control.ss(A, B, C, D, dt)(np.exp(2j * np.pi * hz * dt)).transpose(2, 0, 1)
    np.testing.assert_allclose(local.frequency_response(hz), expected, rtol=1e-6)
    np.testing.assert_allclose(local.modes(), np.c_[frequencies, dampings], rtol=1e-7)


def test_every_model_answers_a_small_sine_as_its_response_says(each_model):
    hz, size, level = 0.5, 1e-4, 0.2
    phasor = np.exp(2j * np.pi * hz * each_model.dt * np.arange(400))
    y = each_model.simulate(level + size * phasor.real[:, None]).detach().numpy()[-100:, 0]
    shown = 2 * np.mean(y * phasor[-100:].conj()) / size

    response = each_model.linearize([level]).frequency_response(hz)
    assert response.shape == (1, 1, 1)
    assert response.item() == pytest.approx(shown, rel=1e-3)


@pytest.mark.parametrize(
    "blank",
    [
        lambda: tsi.NARX(tsi.LSSVM(Linear(), 1e9), tsi.Lags(y=2, u=[13])),
        lambda: tsi.StateSpace(2, 0, delay=12),
    ],
    ids=["narx", "statespace"],
)
def test_a_dead_time_turns_the_phase_and_adds_no_mode(blank):
    b, a = [0] * 13 + [1], [1, -1.6, 0.89]
    u = np.random.default_rng(0).normal(size=1000)
    local = blank().fit(tsi.IOData(u=u, y=signal.lfilter(b, a, u))).linearize([0.0])

    cycles = np.linspace(0, 0.5, 30)
    expected = signal.freqz(b, a, cycles, fs=1)[1]
    np.testing.assert_allclose(local.frequency_response(cycles)[:, 0, 0], expected, rtol=1e-2)
    natural, damping, _ = control.damp(control.tf(1, a, 1), doprint=False)
    np.testing.assert_allclose(local.modes(), [[natural[0] / (2 * np.pi), damping[0]]], rtol=1e-2)


@pytest.mark.parametrize("poles", [[0.9] * 2, [0.9] * 5, [1, 1, 0.5], [-0.5, 0.3]])
def test_real_poles_are_no_modes_even_if_rounding_splits_them(poles):
    assert linearization(signal.tf2ss(1, np.poly(poles))[0]).modes() == []


def test_repeated_and_growing_modes_are_listed():
    pole = 1.01 * np.exp(0.3j)
    modes = linearization(signal.tf2ss(1, np.poly([pole, pole.conj()] * 2))[0]).modes()
    assert [mode.damping for mode in modes] == pytest.approx([-0.03315] * 2, rel=1e-3)


def test_a_batch_of_operating_points_has_a_response_for_each(fitted_kind):
    model, levels = fitted_kind("rbfn"), torch.tensor([[-0.5], [0.1]], dtype=torch.float64)
    batch = model.linearize(levels)
    expected = torch.stack([model.linearize(u).frequency_response([0, 1]) for u in levels])
    torch.testing.assert_close(batch.frequency_response([0, 1]), expected)
    torch.testing.assert_close(expected[:, 0].real, batch.gain)
    with pytest.raises(DataError, match="each input in turn"):
        batch.modes()


def test_an_integrator_has_no_finite_response_at_zero():
    response = linearization(np.eye(1)).frequency_response([0, 0.5])[:, 0, 0]
    assert not response[0].isfinite()
    assert response[1].item() == pytest.approx(-0.5)


@pytest.mark.parametrize("hz", [[[1.0, 2.0]], [np.nan], "low"])
def test_bad_frequencies_are_refused(hz):
    with pytest.raises(DataError, match="hz"):
        linearization(np.eye(1) / 2).frequency_response(hz)
