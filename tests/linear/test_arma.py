"""The ARMA filter, against the Gaussian likelihood written out in full."""

import numpy as np
import pytest
from scipy.linalg import toeplitz
from scipy.signal import lfilter

from torchsysid.linear.arma import Arma, Whitening
from torchsysid.linear.arma_fit import choose_arma, fit_arma


def covariance(ar, ma, samples):
    response = lfilter(np.r_[1, -ma], np.r_[1, -ar], np.eye(1, 20_000)[0])
    return toeplitz([response[lag:] @ response[: len(response) - lag] for lag in range(samples)])


@pytest.mark.parametrize("order", [1, 2, 4])
def test_whitening_is_the_cholesky_factor_of_the_measured_samples(order):
    rng = np.random.default_rng(order)
    arma = Arma.from_reflections(rng.normal(0, 0.7, (2, 2, order)))
    errors = rng.normal(size=(60, 2))
    errors[rng.random(errors.shape) < 0.3] = np.nan
    whitened, innovations = arma.whitened(errors), arma.innovations(errors)
    for output, measured in enumerate(~np.isnan(errors.T)):
        full = covariance(arma.ar[output], arma.ma[output], 60)
        root = np.linalg.cholesky(full[np.ix_(measured, measured)])
        white = np.linalg.solve(root, errors[measured, output])
        typical = np.exp(np.log(root.diagonal()).mean())
        np.testing.assert_allclose(whitened[measured, output], typical * white, atol=1e-6)
        np.testing.assert_allclose(
            innovations[measured, output], root.diagonal() * white, atol=1e-6
        )
        assert np.isnan(whitened[~measured, output]).all()
        assert arma.variance()[output] == pytest.approx(full[0, 0])


def test_any_reflections_give_a_stable_and_invertible_model():
    arma = Arma.from_reflections(np.random.default_rng(0).normal(0, 1.5, (50, 2, 5)))
    assert all(np.abs(np.roots(np.r_[1, -row])).max() < 1 for side in arma for row in side)


def test_chunks_give_what_the_whole_does():
    rng = np.random.default_rng(0)
    arma, rows = Arma.from_reflections(rng.normal(size=(2, 2, 3))), rng.normal(size=(50, 2, 4))
    whole, chunked = (Whitening(arma, np.ones((50, 2), bool), 4) for _ in range(2))
    parts = [chunked(rows[:17].copy()), chunked(rows[17:].copy())]
    np.testing.assert_array_equal(np.concatenate(parts), whole(rows))


def test_fits_find_the_coefficients_and_each_outputs_order():
    noise = np.random.default_rng(0).normal(size=(6000, 2))
    errors = np.c_[lfilter([1, 0.5], [1, -1.5, 0.7], noise[:, 0]), noise[:, 1]]
    arma = Arma.from_reflections(fit_arma([errors[:3000, :1], errors[3000:, :1]], 2))
    np.testing.assert_allclose(np.ravel(arma), [1.5, -0.7, -0.5, 0], atol=0.05)
    errors[:, 0] = lfilter([1, -0.4], [1, -1.2, 0.7], noise[:, 0])
    chosen = choose_arma([errors], 5)
    assert chosen.shape[2] == 2 and not chosen[1].any()
