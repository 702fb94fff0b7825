"""The SVR against libsvm."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import svm

import torchsysid as tsi
from torchsysid.errors import SettingError, SolverError, TooLargeError
from torchsysid.kernels import Gaussian, Linear, Polynomial


def problem(rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 3))
    return X, 2 + np.sin(X[:, 0]) * X[:, 1] + 0.2 * rng.normal(size=rows)


@pytest.mark.parametrize(
    ("kernel", "named", "rows", "C"),
    [
        (Gaussian(1.0), {"gamma": 0.5}, 200, 1),
        (Gaussian(1.0), {"gamma": 0.5}, 200, 100),
        (Gaussian(1.0), {"gamma": 0.5}, 2500, 3),
        (Gaussian(1.0), {"gamma": 0.5}, 200, 1e-3),
        (Linear(), {"kernel": "linear"}, 200, 1),
        (Polynomial(2), {"kernel": "poly", "degree": 2, "gamma": 1, "coef0": 1}, 200, 1),
    ],
)
def test_predictions_and_objective_equal_libsvm(kernel, named, rows, C):
    X, y = problem(rows)
    ours = tsi.SVR(kernel, C=C, epsilon=0.1, tol=1e-6).fit(X, y)
    peer = svm.SVR(C=C, epsilon=0.1, tol=1e-6, **named).fit(X, y)
    beta, K = peer.dual_coef_[0], kernel(peer.support_vectors_).numpy()
    objective = beta @ K @ beta / 2 - y[peer.support_] @ beta + 0.1 * np.abs(beta).sum()
    assert ours.info["objective"] == pytest.approx([objective], rel=1e-7)
    assert_allclose(ours(X + 0.1).detach()[:, 0], peer.predict(X + 0.1), atol=1e-3)


def test_each_output_is_solved_separately():
    X, y = problem(150)
    Y = np.stack([y, 100 * np.tanh(X[:, 2])], 1)
    alone = [tsi.SVR().fit(X, column)(X).detach() for column in Y.T]
    assert_allclose(tsi.SVR().fit(X, Y)(X).detach(), np.hstack(alone), atol=1e-8)


def test_a_constant_output_is_fitted():
    X, y = problem(50)
    assert_allclose(tsi.SVR().fit(X, 0 * y + 7)(X).detach(), 7)


def test_a_tube_wider_than_the_output_is_refused():
    with pytest.raises(SettingError, match="epsilon"):
        tsi.SVR(epsilon=100).fit(*problem(50))


@pytest.mark.parametrize(
    ("kernel", "scale", "offset"),
    [(Linear(), [1000, 1, 0.01], 0), (Linear() + Gaussian(1.0), 100, 300), (Polynomial(2), 1, 30)],
)
def test_unscaled_features_are_named_as_the_cause_of_a_stall(kernel, scale, offset):
    X, y = problem(300)
    with pytest.raises(SolverError, match=r"features as large as.*Scale each"):
        tsi.SVR(kernel).fit(X * scale + offset, y)
    assert tsi.SVR(kernel).fit(X, y)(X).isfinite().all()


def test_too_many_rows_are_refused():
    with pytest.raises(TooLargeError, match="LSSVM"):
        tsi.SVR().fit(*problem(200_001))
