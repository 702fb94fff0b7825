"""The compiled code: its Gaussian, its threads and its cache."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import torchsysid as tsi
from torchsysid.data.plants import output_error
from torchsysid.kernels import Gaussian, Linear, Polynomial
from torchsysid.regressors.flat import PARAMETERS
from torchsysid.regressors.onestep import OneStep
from torchsysid.regressors.rbfn import gaussian_network
from torchsysid.training.objective import ModuleObjective


def test_the_compiled_gaussian_is_accurate_over_its_whole_range():
    one = torch.ones(1, 1, dtype=torch.float64)
    net = tsi.RBFN().set_flat(gaussian_network(0 * one, 1.0, one, 0 * one[0]), ["weights"])
    x = np.r_[np.linspace(0, 20, 5000), 1e10, 1e200][:, None]
    found = -net.objective(x, 0 * x).residuals()
    assert_allclose(found, np.exp(-(x.clip(max=100) ** 2) / 2), rtol=1e-13, atol=1e-45)


@pytest.mark.parametrize(
    "kernel",
    [
        Gaussian(1.5),
        Polynomial(1, offset=0.0),
        Polynomial(3),
        Linear() + Polynomial(2, columns=[0, 2]) + Gaussian(1.5),
    ],
)
def test_the_compiled_jacobian_in_every_parameter_equals_autograd(kernel):
    X = torch.from_numpy(np.random.default_rng(0).normal(size=(40, 3)))
    Y = X[:, :2].sin()
    net = tsi.LSSVM(kernel, 10, max_rank=12).fit(X, Y)
    net.set_flat(net.flat(), PARAMETERS)
    beta = torch.tensor([0.1, 2.0], dtype=torch.float64)
    with torch.no_grad():
        found, _ = OneStep(net, X, Y).normal_equations(beta)
        expected, _ = ModuleObjective(net, X, Y, net.y_scale).normal_equations(beta)
    assert_allclose(found, expected, rtol=1e-8, atol=1e-9)


def test_a_batch_shared_among_threads_equals_the_torch_loop():
    u = np.random.default_rng(0).uniform(-0.5, 0.5, (2000, 50, 1))
    model = tsi.NARX(tsi.LSSVM(Gaussian(2.0), 10, max_rank=20), tsi.Lags(y=2, u=[0]))
    run = partial(model.fit(output_error(300)[0]).simulate, u, u[:, :2])
    with torch.no_grad():
        assert_allclose(run(), run(compiled=False), atol=1e-10)


def test_a_change_to_a_helper_two_files_away_is_not_hidden_by_the_cache(tmp_path):
    start = "from torchsysid.support.jit import inline, jit\n"
    main = "from middle import middle\n@jit\ndef outer(): return middle()\nprint(outer())"
    (tmp_path / "main.py").write_text(start + main)
    middle = "from helper import value\n@inline\ndef middle(): return value()"
    (tmp_path / "middle.py").write_text(start + middle)
    for value in (1, 22):
        (tmp_path / "helper.py").write_text(f"{start}@inline\ndef value(): return {value}")
        assert int(subprocess.check_output([sys.executable, tmp_path / "main.py"])) == value
