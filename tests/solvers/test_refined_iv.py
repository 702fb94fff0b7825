"""The refined form of IV4-LS-SVM, for coloured noise."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import torchsysid as tsi
from torchsysid.data.plants import output_error
from torchsysid.kernels import Linear
from torchsysid.models import iv4_refined
from torchsysid.solvers import filtered
from torchsysid.solvers.lowrank import accumulate

from .test_iv4 import LAGS, bfr, paper_iv4


def coloured(samples=1200, seed=0, pole=0.9):
    """The paper's plant, with its noise filtered by one pole and kept at its size."""
    measured, clean = output_error(samples, seed=seed)
    noise = lfilter([(1 - pole**2) ** 0.5], [1, -pole], (measured.y - clean.y).numpy(), 0)
    return tsi.IOData(u=clean.u, y=clean.y.numpy() + noise), clean


def test_the_filtered_solve_equals_its_formula(monkeypatch):
    monkeypatch.setattr(filtered, "BLOCK_ROWS", 50)
    rng, poles = np.random.default_rng(0), (0.8, -0.5)
    data, other = (tsi.IOData(u=rng.normal(size=120), y=rng.normal(size=(120, 2))) for _ in "yz")
    model = tsi.NARX(tsi.LSSVM(Linear(), 2), tsi.Lags(1, 1), scale=False).fit(data)
    rows = model.rows(data, [other])

    def filters(pole, complete, columns):
        state = np.zeros((1, columns))

        def whiten(block):
            result, state[:] = lfilter([1, -pole], [1], block, 0, state)
            return result

        return whiten

    plain = accumulate(model.regressor.fitted_kernel, rows, 2, 10)
    solution = filtered.solve_filtered(plain, rows, [partial(filters, p) for p in poles], 2, True)
    X, Y, Z = (np.c_[part, np.ones(119)] for part in rows.preview)
    for output, pole in enumerate(poles):
        Xf, Yf, Zf = (lfilter([1, -pole], [1], part, 0) for part in (X, Y[:, output], Z))
        rho = np.linalg.solve(Zf.T @ Xf + np.diag([0.5, 0.5, 0.5, 0]), Zf.T @ Yf)
        assert_allclose(np.r_[solution.weights[0][:, output], solution.bias[output]], rho)


def test_it_lowers_the_error_on_the_papers_plant_with_coloured_noise():
    errors = []
    for seed in range(6):
        data, clean = coloured(seed=seed)[0], output_error(seed=100 + seed)[1]
        errors.append([100 - bfr(paper_iv4().fit(data, noise=n), clean) for n in (0, 1)])
    plain, refined = np.transpose(errors)
    assert (refined < plain).all() and refined.mean() < 0.6 * plain.mean()


def test_it_leaves_a_disturbance_model_that_is_saved(tmp_path):
    data = coloured()[0]
    tsi.save(paper_iv4().fit(data, noise=1), tmp_path / "model.pt")
    model = tsi.load(tmp_path / "model.pt")
    assert model.disturbance.with_plant and model.info["solver"] == "lowrank"
    assert model.disturbance.arma().ar[0, 0] == pytest.approx(0.9, abs=0.04)
    fresh, clean = coloured(seed=1)
    noise = (fresh.y - clean.y).std() * (1 - 0.9**2) ** 0.5
    assert tsi.rmse(fresh.y[2:], model.predict(fresh)) < 1.15 * noise


def test_gaps_and_several_recordings():
    records = []
    for seed in range(3):
        data = coloured(500, seed=seed)[0]
        u, y = data.u.clone(), data.y.clone()
        y[np.random.default_rng(seed).choice(500, 25)] = y[200:230] = u[300:303] = torch.nan
        records.append(tsi.IOData(u=u, y=y))
    records.append(records[0][:2])  # too short for a row
    clean = output_error(seed=100)[1]
    plain, refined = (100 - bfr(paper_iv4().fit(records, noise=n), clean) for n in (0, 1))
    assert refined < min(0.7 * plain, 10)


def test_each_output_has_its_own_filter():
    (one, first), (_, second) = coloured(), output_error()
    noise = coloured(seed=1, pole=-0.7)
    data = tsi.IOData(u=one.u, y=torch.cat([one.y, second.y + noise[0].y - noise[1].y], 1))
    model = tsi.IV4LSSVM(lags=LAGS).fit(data, noise=1)
    assert_allclose(model.disturbance.arma().ar[:, 0], [0.9, -0.7], atol=0.1)
    run = model.simulate(data.u, first.y[:2].expand(-1, 2)).detach()
    assert (tsi.bfr(first.y[2:].expand(-1, 2), run) > 85).all()


def test_white_equation_errors_need_no_filter():
    rng = np.random.default_rng(0)
    u = rng.normal(size=1000)
    data = tsi.IOData(u=u, y=lfilter([1], [1, -0.6], u + 0.3 * rng.normal(size=1000)))
    model = tsi.IV4LSSVM(Linear(), tsi.Lags(1, [0]), 1e4, 1e4, scale=False).fit(data, noise=1)
    assert_allclose(model.regressor.coefficients(0).detach().ravel(), [0.6, 1], atol=0.03)


def test_an_unstable_plant_is_trained_on_its_predictions():
    rng = np.random.default_rng(0)
    u, y = np.zeros(1000), np.zeros(1000)
    for k in range(1, 1000):
        y[k] = 1.1 * y[k - 1] + 0.5 * u[k - 1] + 0.05 * rng.normal()
        u[k] = rng.normal() - 0.8 * y[k]
    model = tsi.IV4LSSVM(Linear(), tsi.Lags(1, 1), 1e4, 1e4).fit(tsi.IOData(u=u, y=y), noise=1)
    assert model.disturbance.unstable
    assert float(model.linearize([0.0]).poles.abs().max()) == pytest.approx(1.1, abs=0.01)


def test_a_solve_whose_run_diverges_is_not_kept(monkeypatch):
    def too_much_feedback(*problem):
        solution = filtered.solve_filtered(*problem)
        return replace(solution, weights=(3 * solution.weights[0], *solution.weights[1:]))

    monkeypatch.setattr(iv4_refined, "solve_filtered", too_much_feedback)
    data, clean = coloured()
    assert bfr(paper_iv4().fit(data, noise=1), clean) == bfr(paper_iv4().fit(data), clean)
