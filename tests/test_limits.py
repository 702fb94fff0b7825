"""The size limits of docs/scaling.md are refused, with an alternative."""

import math
import sys

import numpy as np
import pytest
import torch

import torchsysid as tsi
from torchsysid.errors import SettingError, TooLargeError
from torchsysid.kernels import Gaussian
from torchsysid.support.memory import cgroup_limit

X = np.random.default_rng(0).normal(size=(2_000_000, 2))


@pytest.mark.parametrize(
    ("regressor", "message"),
    [
        (tsi.LSSVM(Gaussian(1.0), 1, solver="dense"), r"64,000\.0 GB.*lowrank"),
        (tsi.LSSVM(Gaussian(1.0), 1, solver="cg"), "GB.*lowrank"),
        (tsi.LSSVM(Gaussian(0.01), 1, max_rank=500_000), "GB.*max_rank"),
        (tsi.LSSVM(solver="lowrank", max_rank=500_000), r"GB.*max_rank to [\d,]+ or less"),
        (tsi.LSSVM(solver="dense"), "GB.*lowrank"),
        (tsi.LSSVM(solver="cg"), "GB.*lowrank"),
        (tsi.RBFN(n_centers=5000), "at most 600 centres.*LSSVM"),
        (tsi.RBFN(n_centers=5000, optimizer="adam"), "at most 600 centres"),
        (tsi.SVR(), "200,000 rows.*LSSVM"),
    ],
)
def test_too_many_rows(regressor, message, monkeypatch):
    monkeypatch.delattr("torchsysid.regressors.lssvm.tune_default")  # no tuning comes first
    with pytest.raises(TooLargeError, match=message):
        regressor.fit(X, X[:, 0])


def test_a_ceiling_that_the_rows_cannot_reach_is_no_error():
    assert len(tsi.RBFN(n_centers=5000, epochs=0).fit(X[:40], X[:40, 0] ** 2).centers) <= 40
    assert tsi.LSSVM(Gaussian(), max_rank=500_000).fit(X[:40], X[:40, 0]).info["rank"] <= 40


def test_a_state_space_model_has_the_same_limit_on_centres(tanh_plant):
    with pytest.raises(TooLargeError, match="at most 600 centres"):
        tsi.StateSpace(1, n_centers=5000).fit(tanh_plant(700))


@pytest.mark.parametrize(
    ("groups", "limits", "expected"),
    [
        ("0::/", {"memory.max": "2000"}, 2000),
        ("0::/", {"memory.max": "max"}, math.inf),
        ("0::/job/step", {"job/memory.max": "3000", "job/step/memory.max": "max"}, 3000),
        ("5:cpu:/\n4:memory:/docker/1\n0::/", {"memory/memory.limit_in_bytes": "4000"}, 4000),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": "5000"}, 5000),
        (None, {}, math.inf),
    ],
)
def test_a_control_groups_limit_is_found(groups, limits, expected, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_limit(tmp_path) == expected


UNDER_ULIMIT = """
import resource, numpy as np, psutil, torchsysid as tsi
from torchsysid.errors import TooLargeError

net, X = tsi.LSSVM(tsi.kernels.Gaussian(1.0), 1, solver="dense"), np.linspace(0, 1, 12_000)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9, -1))
try:
    net.fit(X, X)
except TooLargeError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_the_address_space_limit_counts(run_python):
    assert "the limit on this device is 0.5 GB" in run_python("-c", UNDER_ULIMIT).stdout


def test_too_many_parameters(quiet_trainer):
    net, loader = (
        torch.nn.Linear(1000, 1000),
        torch.utils.data.DataLoader([(torch.ones(1000),) * 2]),
    )
    with pytest.raises(TooLargeError, match=r"GB.*adam"):
        quiet_trainer(1).fit(tsi.ARLA(net, "lm"), loader)
    with pytest.raises(SettingError, match="Pass lr="):
        quiet_trainer(1).fit(tsi.ARLA(net), loader)
    with pytest.raises(SettingError, match="at most 100"):
        tsi.StateSpace(101)
