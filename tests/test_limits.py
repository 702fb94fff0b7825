"""The size limits of docs/scaling.md are refused, with an alternative."""

import numpy as np
import pytest
import torch

import torchsysid as tsi
from torchsysid.errors import SettingError, TooLargeError
from torchsysid.kernels import Gaussian

X = np.random.default_rng(0).normal(size=(2_000_000, 2))


@pytest.mark.parametrize(
    ("regressor", "message"),
    [
        (tsi.LSSVM(Gaussian(1.0), 1, solver="dense"), r"64,000\.0 GB.*lowrank"),
        (tsi.LSSVM(Gaussian(1.0), 1, solver="cg"), "GB.*lowrank"),
        (tsi.LSSVM(Gaussian(0.01), 1, max_rank=500_000), "GB.*max_rank"),
        (tsi.SVR(), "200,000 rows.*LSSVM"),
    ],
)
def test_too_many_rows(regressor, message):
    with pytest.raises(TooLargeError, match=message):
        regressor.fit(X, X[:, 0])


def test_too_many_parameters(quiet_trainer):
    net, loader = (
        torch.nn.Linear(1000, 1000),
        torch.utils.data.DataLoader([(torch.ones(1000),) * 2]),
    )
    with pytest.raises(TooLargeError, match=r"GB.*adam"):
        quiet_trainer(1).fit(tsi.ARLA(net, "lm"), loader)
    with pytest.raises(SettingError, match="Pass lr="):
        quiet_trainer(1).fit(tsi.ARLA(net), loader)
    with pytest.raises(SettingError, match="at most 64"):
        tsi.StateSpace(65)
