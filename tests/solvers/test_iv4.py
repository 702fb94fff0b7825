"""Algorithm 1 of the IV paper, on the paper's plant and others."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import torchsysid as tsi
from torchsysid.data.plants import output_error
from torchsysid.errors import SettingError
from torchsysid.kernels import Gaussian, Linear, Polynomial

KERNEL = Linear(columns=0) + Gaussian(3 / 2**0.5, columns=1) + Gaussian(0.5 / 2**0.5, columns=2)
LAGS = tsi.Lags(y=2, u=[0])


def paper_iv4(**settings):
    return tsi.IV4LSSVM(KERNEL, LAGS, 500, 3500, bias=False, scale=False, **settings)


@torch.no_grad()
def bfr(model, clean):
    return float(tsi.bfr(clean.y[2:], model.simulate(clean.u, clean.y[:2])))


def plant(step, samples, noise, seed):
    """A second-order plant, as measured and without its noise."""
    rng = np.random.default_rng(seed)
    u, y = rng.uniform(-1, 1, samples), np.zeros(samples)
    for k in range(2, samples):
        y[k] = step(y[k - 1], y[k - 2], u[k])
    measured = y + noise * y.std() * rng.normal(size=samples)
    return tsi.IOData(u=u, y=measured), tsi.IOData(u=u, y=y)


@pytest.mark.parametrize("solver", ["auto", "dense", "lowrank"])
def test_fit_equals_the_algorithm_written_plainly(solver):
    data, _ = output_error(400)
    u, y = data.u[:, 0].numpy(), data.y[:, 0].numpy()

    def gram(A, B):
        d = A[:, None] - B
        return A[:, :1] * B[:, 0] + np.exp(-(d[..., 1] ** 2) / 9) + np.exp(-(d[..., 2] ** 2) / 0.25)

    X = np.c_[y[1:-1], y[:-2], u[2:]]
    alpha = np.linalg.solve(gram(X, X) + np.eye(398) / 3500, y[2:])
    run = y.copy()
    for k in range(2, 400):
        run[k] = gram(np.array([[run[k - 1], run[k - 2], u[k]]]), X)[0] @ alpha
    Z = np.c_[run[1:-1], run[:-2], u[2:]]
    alpha = np.linalg.solve(gram(X, Z) + np.eye(398) / 500, y[2:])

    model = paper_iv4(solver=solver, despike=False).fit(data)
    assert_allclose(model.predict(data)[:, 0], gram(X, Z) @ alpha, atol=1e-6)


def test_instruments_remove_the_bias_of_table_one():
    results = []
    for seed in range(20):
        data, clean = output_error(seed=seed)[0], output_error(seed=100 + seed)[1]
        ls = tsi.NARX(tsi.LSSVM(KERNEL, 3500, bias=False), LAGS, scale=False)
        models = ls.fit(data), paper_iv4().fit(data)
        results.append([(float(m.regressor.coefficients(0)), bfr(m, clean)) for m in models])
    rho, fit = np.mean(results, 0).T
    assert_allclose(rho, [-0.528, -0.699], atol=0.015)
    assert_allclose(fit, [82.6, 92.0], atol=1.5)


def test_a_diverging_first_model_is_replaced_by_a_linear_one():
    data, clean = plant(lambda a, b, u: 1.8 * np.tanh(a) - 0.9 * b + 3 * u**7, 150, 0.1, 0)
    first = tsi.NARX(tsi.LSSVM(Polynomial(7), 1e8), LAGS).fit(data)
    with pytest.raises(tsi.errors.DivergenceError):
        first.simulate(data.u, data.y[:2])
    model = tsi.IV4LSSVM(Polynomial(7), LAGS, 1e-3, 1e8).fit(data)
    assert model.info["instrument"] == "linear"
    assert model.predict(clean).isfinite().all()


def test_with_no_settings_it_nears_the_papers_tuned_kernel():
    runs = [(output_error(seed=seed)[0], output_error(seed=100 + seed)[1]) for seed in range(4)]
    assert np.mean([bfr(tsi.IV4LSSVM(lags=LAGS).fit(data), clean) for data, clean in runs]) > 89


def test_with_no_settings_it_fits_a_plant_that_is_not_additive():
    def step(a, b, u):
        return 0.9 * a - 0.5 * b + 0.5 * a * u + u

    data, clean = plant(step, 1200, 0.2, 0)[0], plant(step, 1200, 0, 1)[1]
    assert bfr(tsi.IV4LSSVM(lags=LAGS).fit(data), clean) > 85


def test_fitting_leaves_the_open_settings_open():
    model = tsi.IV4LSSVM(lags=LAGS).fit(output_error(200)[0])
    assert (model.kernel, model.gamma, model.regressor.gamma) == (None, None, None)
    assert model.info["gamma"] > 0


def test_bad_settings_are_refused():
    with pytest.raises(SettingError, match="lags"):
        tsi.IV4LSSVM()
    with pytest.raises(SettingError, match="solver"):
        paper_iv4(solver="cg")
