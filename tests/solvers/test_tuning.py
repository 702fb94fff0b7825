"""Leave-one-out errors, and LS-SVMs that choose their own settings."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

import torchsysid as tsi
from torchsysid.kernels import Gaussian, Linear
from torchsysid.solvers.tuning import leave_one_out

FUNCTIONS = {
    "linear": lambda X: X @ [1, -2, 0.5],
    "additive": lambda X: X[:, 0] + np.cos(6 * X[:, 1]) + X[:, 2] ** 2,
    "coupled": lambda X: np.sin(2 * X[:, 0] * X[:, 1]) + X[:, 1] * X[:, 2],
}


def sample(name, rows=600):
    rng = np.random.default_rng(0)
    X, points = rng.uniform(-1, 1, (2, rows, 3))
    return X, FUNCTIONS[name](X) + 0.1 * rng.normal(size=rows), points


@pytest.mark.parametrize("bias", [False, True])
def test_leave_one_out_equals_refitting_without_each_row(bias):
    phi, Y = np.split(np.random.default_rng(0).normal(size=(25, 8)) + 1, [6], 1)
    gammas = [0.1, 100.0]
    ridges = [Ridge(1 / gamma, fit_intercept=bias) for gamma in gammas]
    errors = [cross_val_predict(ridge, phi, Y, cv=LeaveOneOut()) - Y for ridge in ridges]
    found = leave_one_out(torch.tensor(phi), torch.tensor(Y), gammas, bias)
    assert_allclose(found, np.square(errors).mean(1), rtol=1e-9)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_with_no_settings_the_error_is_far_below_the_noise(name):
    X, y, points = sample(name)
    error = tsi.LSSVM().fit(X, y)(points).detach().numpy()[:, 0] - FUNCTIONS[name](points)
    assert np.sqrt(np.mean(error**2)) < 0.05


def test_the_default_does_not_depend_on_units():
    X, y, points = sample("coupled", 300)
    units = np.array([1e5, 1e-3, 1])
    rescaled = tsi.LSSVM().fit(X * units + 350, 1e3 * y)(points * units + 350)
    assert_allclose(rescaled.detach() / 1e3, tsi.LSSVM().fit(X, y)(points).detach(), atol=1e-5)


def test_given_settings_are_kept():
    X, y, _ = sample("additive", 200)
    model = tsi.LSSVM(Linear() + Gaussian(0.3, columns=1) + Gaussian(columns=2), 7).fit(X, y)
    _, given, chosen = model.fitted_kernel.terms
    assert (model.info["gamma"], given.width) == (7, 0.3)
    assert chosen.width > 0
    assert np.std(y - model(X).detach().numpy()[:, 0]) < 0.11
