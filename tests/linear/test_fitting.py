"""The subspace start, pruning and `fit_linear`, on plants that are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import butter, lfilter, tf2ss

from torchsysid.errors import DataError
from torchsysid.linear.fitting import LOW_ORDER, fit_linear
from torchsysid.linear.modal import System
from torchsysid.linear.output_error import Fit, Piece
from torchsysid.linear.pruning import pruned
from torchsysid.linear.spectra import band_edge, flatness, power_spectrum
from torchsysid.linear.subspace import Past, Subspace

from .systems import impulse_error, piece_of, resonance, system_of

THIRD_ORDER = system_of(resonance(0.85, 0.4), [[-0.5]], n_y=2)


def structure(modes, *others):
    """Lightly damped modes all over the band, seen from two inputs and two outputs."""
    angles = np.linspace(0.3, 2.6, modes)
    return system_of(*(resonance(0.96, angle) for angle in angles), *others, n_u=2, n_y=2)


def signals_of(*pieces):
    return [np.c_[y, u[:, :-1]] for u, y in pieces]


def poles(system):
    return np.sort_complex(np.linalg.eigvals(system.A))


@pytest.mark.parametrize("stretch", [1.0, 3.0])
def test_the_subspace_start_is_exact_without_noise(stretch):
    signals = signals_of(piece_of(THIRD_ORDER, 600), piece_of(THIRD_ORDER, 400, seed=1))
    found = Subspace(Past(signals, 2, 8, stretch), 8).system(3)
    assert impulse_error(found, THIRD_ORDER) < 1e-4


def test_the_subspace_start_counts_the_states_above_the_noise():
    signals = signals_of(piece_of(THIRD_ORDER, 3000, noise=0.05))
    assert Subspace(Past(signals, 2, 12, 1.0), 12).order == 3


def test_the_subspace_start_is_not_biased_by_feedback():
    """`y[k] = 0.9 y[k-1] + u[k-1] + e[k]` under the controller `u[k] = r[k] - 0.4 y[k-1]`."""
    r, e = np.random.default_rng(0).normal(size=(2, 6000))
    y = lfilter([0, 1], [1, -0.9, 0.4], r) + lfilter([1], [1, -0.9, 0.4], e)
    u = r - lfilter([0, 0.4], [1], y)
    found = Subspace(Past([np.c_[y, u]], 1, 4, 1.0), 4).system(1)
    assert found.A.item() == pytest.approx(0.9, abs=0.03)


@pytest.fixture
def with_idle_mode():
    """An exact fit of two resonances, beside a third that the outputs all but lack."""
    true = structure(2)
    idle = system_of(resonance(0.9, 1.5), n_u=2, n_y=2)
    both = true.plus(idle._replace(C=1e-5 * idle.C, D=0 * idle.D))
    fit = Fit(both, np.zeros((1, 6)), [piece_of(true, 2000, noise=0.05)])
    return true, fit.with_fitted_gains()


def test_pruning_drops_the_mode_that_is_not_significant(with_idle_mode):
    true, fit = with_idle_mode
    assert_allclose(poles(pruned(fit, most=6).system), poles(true))
    assert pruned(fit, most=6, least=5).system.order == 6


def test_pruning_to_an_order_keeps_the_strongest_mode():
    true = structure(3)
    true = true._replace(C=true.C * [0.2, 0.2, 1, 1, 0.2, 0.2])
    fit = Fit(true, np.zeros((1, 6)), [piece_of(true, 2000, noise=0.01)]).with_fitted_gains()
    assert_allclose(poles(pruned(fit, most=2).system), poles(true.of_states([2, 3])))


@pytest.mark.parametrize(
    "true",
    [system_of([[0.9]]), THIRD_ORDER, structure(6), structure(6, [[0.9]])],
    ids=lambda system: f"order {system.order}",
)
def test_a_fit_of_the_true_order_finds_the_plant_and_leaves_the_noise(true):
    pieces = [piece_of(true, 1500, 0.02), piece_of(true, 900, 0.02, seed=1)]
    fit = fit_linear(pieces, true.order)
    assert_allclose(poles(fit.system), poles(true), atol=0.01)
    assert impulse_error(fit.system, true) < 0.01
    noise = 0.02 * pieces[0].y.std(0)
    assert_allclose(fit.errors[0].std(0), noise, rtol=0.06)


@pytest.mark.parametrize("or_less", [False, True])
@pytest.mark.parametrize(
    "roots",
    [[0.8] * 2, [0.7] * 3, [0.6] * 4, [0.6 + 0.6j, 0.6 - 0.6j] * 2, [0.0] * 4],
    ids=["double", "triple", "fourfold", "double resonance", "dead time"],
)
def test_repeated_poles_are_fitted(roots, or_less):
    A, B, C, D = tf2ss([1.0], np.poly(roots).real)
    true = System(A, np.c_[B, 0 * B], C, np.c_[D, 0])
    fit = fit_linear([piece_of(true, 2000, 0.01)], len(roots) + 4 * or_less, or_less)
    assert impulse_error(fit.system, true) < 0.005


@pytest.mark.parametrize("true", [THIRD_ORDER, structure(6, [[0.9]])], ids=["few", "many"])
def test_or_less_finds_the_order(true):
    fit = fit_linear([piece_of(true, 4000, 0.05)], 30, or_less=True)
    assert fit.system.order == true.order
    assert impulse_error(fit.system, true) < 0.02


@pytest.mark.parametrize("order", [3, LOW_ORDER + 1, LOW_ORDER + 7])
def test_an_order_that_is_asked_for_is_kept(order):
    fit = fit_linear([piece_of(structure(6), 1500, 0.02)], order)
    assert fit.system.order == order and np.abs(poles(fit.system)).max() < 1


def test_missing_outputs_and_a_level_do_not_bias_it():
    u, y = piece_of(THIRD_ORDER, 2000, 0.01)
    y[500:560] = y[::3, 1] = np.nan
    fit = fit_linear([Piece(u, y + np.array([3, -2]))], 3)
    A, B, C, D = fit.system
    assert impulse_error(fit.system, THIRD_ORDER) < 0.005
    assert_allclose((C @ np.linalg.solve(np.eye(3) - A, B) + D)[:, -1], [3, -2], atol=0.01)


def test_an_integrator_gets_a_pole_just_inside_the_unit_circle():
    fit = fit_linear([piece_of(system_of([[1.0]]), 1000, 0.001)], 1)
    assert 0.999 < fit.system.A.item() < 1


def test_too_short_a_record_names_the_samples_needed():
    with pytest.raises(DataError, match=r"order 12 needs \d+ consecutive samples, got 20"):
        fit_linear([piece_of(THIRD_ORDER, 20)], 12)


def test_the_spectrum_and_flatness_of_first_order_noise():
    noise = lfilter([1], [1, -0.6], np.random.default_rng(0).normal(size=(40_000, 1)), axis=0)
    frequencies, power = power_spectrum([noise], 64)
    expected = 1 / np.abs(1 - 0.6 * np.exp(-1j * frequencies)) ** 2
    assert_allclose(power[2:, 0], expected[2:], rtol=0.15)  # the first two lose the mean
    assert flatness(noise).item() == pytest.approx(1 - 0.6**2, rel=0.05)


def test_the_band_ends_where_the_excitation_does():
    white, noise = np.random.default_rng(0).normal(size=(2, 20_000))
    u = lfilter(*butter(10, 0.1), white)
    y = np.roll(u, 20) + 1e-3 * noise
    assert band_edge([np.c_[y, u]], 1) == pytest.approx(0.1 * np.pi, rel=0.2)
