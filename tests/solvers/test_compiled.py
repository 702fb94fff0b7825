"""The compiled code: its Gaussian, its threads and its cache."""

import subprocess
import sys
from functools import partial

import numpy as np
import torch
from numpy.testing import assert_allclose

import torchsysid as tsi
from torchsysid.data.plants import output_error
from torchsysid.kernels import Gaussian
from torchsysid.regressors.rbfn import network


def test_the_compiled_gaussian_is_accurate_over_its_whole_range():
    one = torch.ones(1, 1, dtype=torch.float64)
    net = tsi.RBFN().adopt(network(0 * one, 1.0, one, 0 * one[0]), ["weights"])
    x = np.r_[np.linspace(0, 20, 5000), 1e10, 1e200][:, None]
    found = -net.objective(x, 0 * x).residuals()
    assert_allclose(found, np.exp(-(x.clip(max=100) ** 2) / 2), rtol=1e-13, atol=1e-45)


def test_a_batch_shared_among_threads_equals_the_torch_loop():
    u = np.random.default_rng(0).uniform(-0.5, 0.5, (2000, 50, 1))
    model = tsi.NARX(tsi.LSSVM(Gaussian(2.0), 10, max_rank=20), tsi.Lags(y=2, u=[0]))
    run = partial(model.fit(output_error(300)[0]).simulate, u, u[:, :2])
    with torch.no_grad():
        assert_allclose(run(), run(compiled=False), atol=1e-10)


def test_a_change_to_a_helper_in_another_file_is_not_hidden_by_the_cache(tmp_path):
    start = "from torchsysid.support.jit import inline, jit\n"
    main = "from helper import value\n@jit\ndef outer(): return value()\nprint(outer())"
    (tmp_path / "main.py").write_text(start + main)
    for value in (1, 22):
        (tmp_path / "helper.py").write_text(f"{start}@inline\ndef value(): return {value}")
        assert int(subprocess.check_output([sys.executable, tmp_path / "main.py"])) == value
