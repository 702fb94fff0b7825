"""Least squares and the smoother, against plain references."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

from torchsysid.linear.smoother import smooth
from torchsysid.regressors.start import robust_ridge
from torchsysid.solvers.lsr import greedy_columns, ridge

A = np.array([[0.8, 0.3, 0], [-0.3, 0.8, 0], [0, 0, -0.5]])
C = np.array([[1.0, 0, 1], [0, 1, -1]])


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def test_ridge_equals_scikit_learn():
    X, Y = normal(60, 5) + 3, normal(60, 2)
    W, b = ridge(torch.tensor(X), torch.tensor(Y), 0.1)
    peer = Ridge(0.1 * 60).fit(X, Y)
    assert_allclose(W.T, peer.coef_)
    assert_allclose(b, peer.intercept_)


def test_robust_ridge_ignores_outliers():
    X = normal(400, 2)
    Y = X @ [[1.0], [-2]] + 5 + 0.01 * normal(400, 1)
    Y[::10] += 100
    W, b = robust_ridge(torch.tensor(X), torch.tensor(Y), 1e-12)
    assert_allclose([*W[:, 0], *b], [1, -2, 5], atol=3e-3)


def test_greedy_columns_equal_forward_selection_by_refitting():
    X, Y, given = normal(80, 12) + normal(80, 1), normal(80, 2), normal(80, 3)

    def error(columns):
        design = np.c_[X[:, columns], given, np.ones(80)]
        return np.linalg.lstsq(design, Y)[1].sum() / 80

    expected = []
    for _ in range(5):
        expected = min(([*expected, j] for j in range(12) if j not in expected), key=error)
    found = greedy_columns(torch.tensor(X), torch.tensor(Y), 5, torch.tensor(given), 1e-12)
    assert found == (expected, pytest.approx(error(expected)))


def test_smoother_equals_dense_least_squares():
    drive, y, trust = normal(12, 3), normal(12, 2), np.array([1.0, 2, 3])
    y[4, 0] = y[7] = np.nan
    now, later, known = np.eye(12, 13), np.eye(12, 13, 1), ~np.isnan(y.ravel())
    moves = np.kron(later, np.diag(trust)) - np.kron(now, trust[:, None] * A)
    design = np.vstack([moves, np.kron(now, C)[known]])
    expected = np.linalg.lstsq(design, np.r_[(trust * drive).ravel(), y.ravel()[known]])[0]
    assert_allclose(smooth(A, C, drive, y, trust).ravel(), expected, atol=1e-5)
