"""What a regressor keeps of its fit, besides tensors."""

import copy
import json

import numpy as np
import pytest
import torch

import torchsysid as tsi
from torchsysid.kernels import Gaussian, Polynomial
from torchsysid.regressors.flat import AtomKind

X = torch.from_numpy(np.random.default_rng(0).normal(size=(60, 2)))
Y = X.sin()
SETTINGS = ["gamma", "max_rank"]


@pytest.mark.parametrize(
    ("blank", "keys"),
    [
        (tsi.RBFN(epochs=3), ["epochs", "beta", "downweighted"]),
        (tsi.RBFN(n_centers=0, epochs=0), ["downweighted"]),
        (tsi.SVR(), ["objective", "iterations"]),
        (tsi.LSSVM(Gaussian(1.0), 10, solver="dense"), ["solver", "exact", *SETTINGS]),
        (tsi.LSSVM(Gaussian(), max_rank=9), ["solver", "rank", "exact", *SETTINGS]),
        (
            tsi.LSSVM(Gaussian(1.0), 10, solver="cg"),
            ["solver", "exact", "iterations", "residual", *SETTINGS],
        ),
    ],
)
def test_a_fit_keeps_its_settings_and_its_info_survives_loading(blank, keys):
    fitted, loaded = copy.deepcopy(blank).fit(X, Y), copy.deepcopy(blank)
    assert fitted.settings() == blank.settings()
    assert list(fitted.info) == keys
    loaded.load_state_dict(fitted.state_dict())
    assert (loaded.fit_info, loaded.groups) == (fitted.fit_info, fitted.groups)
    assert loaded(X).equal(fitted.flat()(X))


def test_groups_are_saved_as_six_numbers_and_get_their_kind_back():
    kernel = Gaussian(1.0) + Polynomial(2, offset=0.5, columns=[1])
    state = tsi.LSSVM(kernel, 10, solver="dense").fit(X, Y).state_dict()
    facts = json.loads(state["_extra_state"].numpy().tobytes())["facts"]
    assert facts["groups"] == [[0, 60, 0, 2, 0, 0.0], [60, 60, 2, 1, 2, 0.5]]
    loaded = tsi.LSSVM()
    loaded.load_state_dict(state)
    assert [group.kind for group in loaded.groups] == [AtomKind.GAUSSIAN, AtomKind.POLYNOMIAL]
