"""The modal form and its normal equations, against SciPy and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import dlsim

from torchsysid.linear import modal, normal
from torchsysid.linear.modal import System

from .systems import impulse_error, piece_of, resonance, response, system_of

SECTIONS = {
    "one pole": [[[0.7]]],
    "complex and real pairs": [resonance(0.9, 0.4), [[0.8, 0.3], [0.1, -0.5]]],
    "a double pole": [[[0.8, 1.0], [0.0, 0.8]]],
    "odd order": [resonance(0.95, 1.0), resonance(0.6, 2.0), [[-0.4]]],
}


@pytest.fixture(params=SECTIONS.values(), ids=SECTIONS)
def system(request):
    return system_of(*request.param, n_u=2, n_y=3)


def test_the_state_path_equals_scipys(system):
    u, first = piece_of(system, 50).u, np.arange(1.0, system.order + 1)
    expected = dlsim((*system, 1), u, x0=first)[2]
    assert_allclose(modal.state_path(system, first, u), expected, atol=1e-12)


def test_each_state_has_the_spectral_radius_of_its_section():
    sections = [*SECTIONS["complex and real pairs"], *SECTIONS["odd order"]]
    expected = [np.abs(np.linalg.eigvals(block)).max() for block in sections for _ in block]
    rows = modal.block_rows(system_of(*sections).A)
    assert_allclose(modal.radii(rows), expected)
    assert_allclose(modal.radii(rows * modal.shrinkage(rows, 0.7)), np.minimum(expected, 0.7))


@pytest.mark.parametrize("order", [1, 4, 7])
def test_a_dense_system_keeps_its_response_in_modal_form(order):
    A = np.random.default_rng(order).normal(size=(order, order))
    dense = system_of(0.9 * A / np.abs(np.linalg.eigvals(A)).max(), n_u=2, n_y=2)
    found = modal.in_sections(dense, modal.mode_basis(dense.A)[0])
    section = np.arange(order) // 2
    assert not found.A[section[:, None] != section].any()
    assert impulse_error(found, dense) < 1e-10


def jacobian_by_differences(system, first, u):
    """`(samples * outputs, parameters and first state)`, in the order of `parameters_of`."""
    n, n_u = system.B.shape

    def outputs(values):
        of_states, of_outputs, start = np.split(values, [n * (2 + n_u), -n])
        rows, B = np.hsplit(of_states.reshape(n, -1), [2])
        C, D = np.hsplit(of_outputs.reshape(-1, n + n_u), [n])
        return response(System(modal.block_diagonal(rows), B, C, D), u, start).ravel()

    origin, step = np.r_[normal.parameters_of(system), first], 1e-6
    nudges = step * np.eye(len(origin))
    return np.array([outputs(origin + d) - outputs(origin - d) for d in nudges]).T / (2 * step)


def found_and_expected(system, weights):
    """`normal_matrix`, and `[J e]ᵀ W [J e]` from the whole Jacobian."""
    rng, u = np.random.default_rng(0), piece_of(system, len(weights)).u
    first, errors = rng.normal(size=system.order), rng.normal(size=weights.shape)
    rows = np.c_[jacobian_by_differences(system, first, u), errors.ravel()]
    found = normal.normal_matrix(system, modal.state_path(system, first, u), u, errors, weights)
    expected = rows.T * weights.ravel() @ rows
    return found / np.abs(expected).max(), expected / np.abs(expected).max()


def test_the_normal_matrix_equals_that_of_the_whole_jacobian(system, monkeypatch):
    monkeypatch.setattr(normal, "CHUNK", 1)  # the filters must carry on from chunk to chunk
    of_samples = np.random.default_rng(1).uniform(0, 1, 120)
    of_samples[10:15] = 0
    assert_allclose(*found_and_expected(system, np.outer(of_samples, [1, 0.2, 3])), atol=1e-8)


def test_the_gradient_is_exact_where_single_outputs_are_missing(system):
    measured = np.random.default_rng(1).random((60, 3)) < 0.6
    found, expected = found_and_expected(system, measured.astype(float))
    assert_allclose(found[-1], expected[-1], atol=1e-8)
