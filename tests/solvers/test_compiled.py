"""The compiled Gaussian against torch's."""

import numpy as np
import torch
from numpy.testing import assert_allclose

import torchsysid as tsi
from torchsysid.regressors.rbfn import network


def test_the_compiled_gaussian_is_accurate_over_its_whole_range():
    one = torch.ones(1, 1, dtype=torch.float64)
    net = tsi.RBFN().adopt(network(0 * one, 1.0, one, 0 * one[0]), ["weights"])
    x = np.r_[np.linspace(0, 20, 5000), 1e10, 1e200][:, None]
    found = -net.objective(x, 0 * x).residuals()
    assert_allclose(found, np.exp(-(x.clip(max=100) ** 2) / 2), rtol=1e-13, atol=1e-45)
