"""The LS-SVM solvers against the papers' equations, scikit-learn and each other."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.kernel_ridge import KernelRidge

import torchsysid as tsi
from torchsysid.errors import SettingError, TooLargeError
from torchsysid.kernels import Additive, Gaussian, Linear, Polynomial

PAPER = Linear(columns=[0]) + Gaussian(2.0, columns=[1]) + 0.5 * Gaussian(0.4, columns=[2])


def problem(rows, features=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, features))
    Y = np.stack([X[:, 0] + np.sin(2 * X[:, -1]), 3 + np.tanh(X.sum(1))], 1)
    return X, Y + 0.1 * rng.normal(size=Y.shape)


def dual(kernel, X, Y, Z, gamma, bias):
    """The IV paper's eq. 24 (eq. 16 if Z is X), bordered for a bias: the function, alpha and b."""
    n = len(X)
    system = np.ones((n + 1, n + 1))
    system[:n, :n], system[n, n] = kernel(X, Z).numpy() + np.eye(n) / gamma, 0
    solved = np.zeros((n + 1, Y.shape[1]))
    size = n + bias
    solved[:size] = np.linalg.solve(system[:size, :size], np.vstack([Y, 0 * Y[:1]])[:size])
    return lambda points: kernel(points, Z).numpy() @ solved[:n] + solved[n], solved[:n], solved[n]


def outputs(model, X):
    return model(X).detach().numpy()


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("solver", ["auto", "dense", "lowrank", "cg"])
@pytest.mark.parametrize("kernel", [PAPER, Gaussian(1.0), Polynomial(3), Additive(0.8)])
def test_every_solver_gives_the_dual_solution(kernel, solver, bias):
    X, Y = problem(400)
    model = tsi.LSSVM(kernel, 100, bias=bias, solver=solver).fit(X, Y)
    points = np.vstack([X, 0.7 * problem(50, seed=1)[0]])
    assert_allclose(outputs(model, points), dual(kernel, X, Y, X, 100, bias)[0](points), atol=1e-6)
    assert model.info["exact"]
    assert solver in ("auto", model.info["solver"])


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("solver", ["auto", "dense", "lowrank"])
@pytest.mark.parametrize("kernel", [PAPER, Linear() + Gaussian(2.0)])
def test_instruments_give_the_iv_solution(kernel, solver, bias):
    X, Y = problem(400)
    Z = X + [0.1, 0.2, 0] * problem(400, seed=2)[0]
    model = tsi.LSSVM(kernel, 10, bias=bias, solver=solver).fit(X, Y, instruments=Z)
    assert_allclose(outputs(model, X), dual(kernel, X, Y, Z, 10, bias)[0](X), atol=1e-6)


def test_without_bias_it_is_kernel_ridge_regression():
    X, Y = problem(2600, 6)
    model = tsi.LSSVM(Gaussian(1.5), 100, bias=False).fit(X, Y)
    peer = KernelRidge(alpha=1 / 100, kernel="rbf", gamma=1 / (2 * 1.5**2)).fit(X, Y)
    assert model.info["solver"] == "cg"
    assert_allclose(outputs(model, X[:300] + 0.1), peer.predict(X[:300] + 0.1), atol=1e-6)


@pytest.mark.parametrize("instrumented", [False, True])
def test_many_rows_give_the_primal_solution(instrumented):
    X, Y = problem(150_000, 2)
    Z = X + 0.3 * problem(len(X), 2, seed=2)[0] if instrumented else X

    def monomials(points):
        a, b = points.T
        return np.stack([a * 0 + 1, 2**0.5 * a, 2**0.5 * b, a * a, 2**0.5 * a * b, b * b], 1)

    rho = np.linalg.solve(monomials(Z).T @ monomials(X) + np.eye(6) / 0.01, monomials(Z).T @ Y)
    model = tsi.LSSVM(Polynomial(2), 0.01, bias=False).fit(X, Y, Z if instrumented else None)
    assert_allclose(outputs(model, X), monomials(X) @ rho, atol=1e-6)


def test_rows_that_the_first_basis_misses_are_covered():
    X, Y = problem(1500, 2)
    X[700:706] = [[4, 4], [-4, 4], [4, -4], [-4, -4], [30, 0], [0, -30]]
    for kernel in (Gaussian(2.0), Additive(0.5)):
        model = tsi.LSSVM(kernel, 100, solver="lowrank").fit(X, Y)
        assert model.info["exact"] and model.info["rank"] < 300
        assert_allclose(outputs(model, X), dual(kernel, X, Y, X, 100, True)[0](X), atol=1e-6)


def test_outputs_fitted_together_equal_outputs_fitted_alone():
    X, Y = problem(300)
    alone = [outputs(tsi.LSSVM(PAPER, 50).fit(X, y), X) for y in Y.T]
    assert_allclose(outputs(tsi.LSSVM(PAPER, 50).fit(X, Y), X), np.hstack(alone), atol=1e-8)


@pytest.mark.parametrize("solver", ["dense", "lowrank"])
def test_terms_and_coefficients_follow_from_alpha(solver):
    X, Y = problem(300)
    _, alpha, b = dual(PAPER, X, Y, X, 50, True)
    model = tsi.LSSVM(PAPER, 50, solver=solver).fit(X, Y)
    for i, term in enumerate(PAPER.terms):
        assert_allclose(outputs(model.term(i), X), term(X).numpy() @ alpha, atol=1e-6)
    assert_allclose(model.coefficients(0), X[:, :1].T @ alpha, atol=1e-6)
    assert_allclose(model.intercept.detach(), b, atol=1e-6)


def test_centred_terms_have_zero_mean_and_sum_to_the_model():
    X, Y = problem(300)
    model = tsi.LSSVM(Additive(1.0), 50).fit(X, Y)
    terms = torch.stack([model.term(i)(X) for i in range(3)]).detach()
    assert terms.mean(1).abs().max() < 1e-9
    assert_allclose((terms.sum(0) + model.intercept).detach(), outputs(model, X), atol=1e-8)


@pytest.mark.parametrize(("rows", "width"), [(600, 1.5), (600, 30.0), (30_000, 1.5)])
def test_a_capped_fit_says_so_and_is_the_best_on_its_centres(rows, width):
    X, Y = problem(rows, 5)
    kernel = Gaussian(width)
    model = tsi.LSSVM(kernel, 100, bias=False, max_rank=40).fit(X, Y)
    assert (model.info["rank"], model.info["exact"], len(model.centers)) == (40, False, 40)
    root = np.linalg.cholesky(kernel(model.centers).numpy())
    phi = np.linalg.solve(root, kernel(model.centers, X).numpy()).T
    rho = np.linalg.solve(phi.T @ phi + np.eye(40) / 100, phi.T @ Y)
    assert_allclose(outputs(model, X), phi @ rho, atol=1e-6)


@pytest.mark.parametrize(("kernel", "monomials"), [(Polynomial(3), 120), (Polynomial(3, 0), 84)])
def test_a_polynomial_kernel_keeps_one_centre_for_each_monomial(kernel, monomials):
    X, Y = problem(1500, 7)
    model = tsi.LSSVM(kernel, 100).fit(X, Y)
    assert (model.info["rank"], model.info["exact"]) == (monomials, True)
    assert_allclose(outputs(model, X), dual(kernel, X, Y, X, 100, True)[0](X), atol=1e-6)


@pytest.mark.parametrize("solver", ["auto", "dense", "lowrank", "cg"])
def test_repeated_rows_and_constant_columns_are_fitted(solver):
    X, Y = np.tile([[1.0, 0, 5], [1, 1, 5]], (250, 1)), np.tile([2.0, 3], 250)
    model = tsi.LSSVM(PAPER, 1e4, solver=solver).fit(X, Y)
    assert_allclose(outputs(model, X[:2])[:, 0], [2, 3], atol=1e-4)


@pytest.mark.parametrize("solver", ["dense", "cg"])
def test_a_solve_too_large_for_memory_is_refused(solver):
    with pytest.raises(TooLargeError, match="lowrank"):
        tsi.LSSVM(Gaussian(1.0), 1, solver=solver).fit(*problem(1_000_000, 1))


def test_conjugate_gradients_refuse_instruments():
    X, Y = problem(50)
    with pytest.raises(SettingError, match="not symmetric"):
        tsi.LSSVM(PAPER, 1, solver="cg").fit(X, Y, X + 1)


@pytest.mark.parametrize(("rows", "solver"), [(3300, "cg"), (20_000, "lowrank")])
def test_fits_that_use_the_workers_run_in_inference_mode(rows, solver):
    X, Y = problem(rows, 2)
    model = tsi.LSSVM(Gaussian(1.0), 10, solver=solver)
    expected = outputs(model.fit(X, Y), X[:50])
    with torch.inference_mode():
        model.fit(X, Y)
    assert_allclose(outputs(model, X[:50]), expected, atol=1e-9)


def test_conjugate_gradients_take_many_outputs():
    X, Y = problem(700)[0], problem(700, 6, seed=1)[0]
    model = tsi.LSSVM(Gaussian(0.7), 10, solver="cg").fit(X, Y)
    assert_allclose(outputs(model, X), dual(Gaussian(0.7), X, Y, X, 10, True)[0](X), atol=1e-6)
