"""Kernels against their formulas."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from torchsysid.errors import SettingError
from torchsysid.kernels import Additive, Gaussian, Hammerstein, Linear, Polynomial, gaussian_atoms

X, Z = np.split(np.random.default_rng(0).normal(size=(30, 3)), [18])


def gaussian(width, columns=(0, 1, 2)):
    return np.exp(-cdist(X[:, columns], Z[:, columns], "sqeuclidean") / (2 * width**2))


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (Linear(), X @ Z.T),
        (Polynomial(3, 0.5), (X @ Z.T + 0.5) ** 3),
        (Polynomial(2, 0, columns=[2, 0]), (X[:, ::2] @ Z[:, ::2].T) ** 2),
        (Gaussian(1.3), gaussian(1.3)),
        (Gaussian(0.4, columns=-1), gaussian(0.4, [2])),
        (2 * (Linear() + Gaussian(1.0) * 3), 2 * X @ Z.T + 6 * gaussian(1.0)),
        (Additive(0.7), sum(gaussian(0.7, [i]) for i in range(3))),
        (2 * Additive(0.7), sum(2 * gaussian(0.7, [i]) for i in range(3))),
        (3 * (Hammerstein(0.7) * 2), sum(6 * gaussian(0.7, [i]) for i in range(3))),
        (2 * (Additive(0.7) + Linear()), 2 * (Additive(0.7)(X, Z).numpy() + X @ Z.T)),
    ],
)
def test_gram_matrix_follows_the_formula(kernel, expected):
    assert_allclose(kernel(X, Z), expected, atol=1e-13)


@pytest.mark.parametrize("term", [Linear(), Polynomial(4, 2.0), Gaussian(0.5)])
def test_diagonal_is_that_of_the_gram_matrix(term):
    assert_allclose(term.diagonal(torch.tensor(X)), term(X).diagonal(), rtol=1e-12)


def test_hammerstein_is_linear_in_the_past_outputs():
    gram = Hammerstein(0.7).resolve(3, feedback=2).gram(torch.tensor(X), torch.tensor(Z))
    assert_allclose(gram, X[:, :2] @ Z[:, :2].T + gaussian(0.7, [2]), atol=1e-13)


def test_columns_can_be_named():
    (term,) = Linear(columns=["u[k]", 0]).resolve(2, ["y[k-1]", "u[k]"]).terms
    assert term.columns == (1, 0)


def test_gaussians_stay_accurate_in_float32_far_from_the_origin():
    x, z = (torch.tensor(points + 1000).float() for points in (X, Z))
    assert_allclose(gaussian_atoms(x, z, 1.0), gaussian(1.0), atol=2e-4)


@pytest.mark.parametrize("size", [1, 3])
def test_gaussians_have_correct_derivatives(size):
    parts = X[:4, :size], Z[:3, :size], np.array([0.8, 1.0, 1.5])
    leaves = [torch.tensor(part, requires_grad=True) for part in parts]
    assert torch.autograd.gradcheck(gaussian_atoms, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(gaussian_atoms, leaves)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: Gaussian(0), "width"),
        (lambda: Gaussian()(X), "no width"),
        (lambda: Polynomial(1.5), "degree"),
        (lambda: -1 * Linear(), "weight"),
        (lambda: 0 * Additive(), "weight"),
        (lambda: Linear(columns=[3])(X), "0 to 2"),
        (lambda: Linear(columns=[])(X), "0 to 2"),
    ],
)
def test_bad_settings_are_named(use, message):
    with pytest.raises(SettingError, match=message):
        use()
