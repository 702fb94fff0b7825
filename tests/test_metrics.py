import numpy as np
import pytest
import torch

import torchsysid as tsi
from torchsysid.errors import DataError


def test_scores_follow_their_formulas_per_output_and_batch():
    y, noise = np.random.default_rng(0).normal(size=(2, 3, 50, 2))
    fit = y + 0.3 * noise
    error, spread = np.linalg.norm(y - fit, axis=1), y.std(1) * 50**0.5
    assert tsi.rmse(y, fit).numpy() == pytest.approx(error / 50**0.5)
    assert tsi.nrmse(y, fit).numpy() == pytest.approx(error / spread)
    assert tsi.bfr(y, fit).numpy() == pytest.approx(100 * (1 - error / spread))


def test_limits():
    assert tsi.bfr([1, 2, 3], [30, 20, 10]) == 0
    assert tsi.bfr([5, 5], [[5], [5]]) == 100


def test_missing_measurements_are_left_out_but_a_missing_model_output_is_not():
    fit = torch.tensor([2.0, 100.0, 4.0], requires_grad=True)
    score = tsi.nrmse([1, np.nan, 5], fit)
    assert score == 0.5
    assert torch.autograd.grad(score, fit)[0].tolist() == [0.25, 0, -0.25]
    assert tsi.rmse([1, 2], [1, np.nan]).isnan()


@pytest.mark.parametrize("shape", [(8, 1), (10, 2), (1, 10)])
def test_shapes_never_broadcast(shape):
    with pytest.raises(DataError, match="y0"):
        tsi.rmse(np.zeros(10), np.zeros(shape))
