"""A new type of plant takes one class, and one entry in the table of families."""

import numpy as np
import pytest
import torch
from torch import nn

import torchsysid as tsi
from torchsysid.models.hidden import HiddenStateModel
from torchsysid.selection.families import FAMILIES
from torchsysid.selection.recipe import Family, Form, Start


class ValveAndTank(HiddenStateModel):
    """`x[k+1] = pole x[k] + gain tanh(slope u[k])` and `y[k] = x[k]`."""

    def __init__(self):
        super().__init__(order=1)
        self.constants = nn.Parameter(torch.tensor([0.5, 0.5, 1.0], dtype=torch.float64))

    def equations(self):
        def step(features):
            (x, u), (pole, gain, slope) = features.unbind(-1), self.constants
            return torch.stack([pole * x + gain * torch.tanh(slope * u), x], -1)

        return step


ENTRY = Family("tank", Form.FIXED, lambda setup: Start(ValveAndTank().bind(setup.everything)))


def record(seed):
    rng = np.random.default_rng(seed)
    u, y = rng.uniform(-1, 1, 100).repeat(3), np.zeros(300)
    for k in range(1, 300):
        y[k] = 0.8 * y[k - 1] + 0.3 * np.tanh(2.5 * u[k - 1])
    return tsi.IOData(u=u, y=y + rng.normal(0, 0.03, 300))


def test_it_fits_and_validates():
    model = ValveAndTank().fit(record(0))
    assert model.constants.tolist() == pytest.approx([0.8, 0.3, 2.5], rel=0.04)
    report = tsi.validate(model, record(1))
    assert report.findings[0].grade == "good" and not report.unavailable
    assert 0.8 < report.coverage[0] < 0.97
    assert str(model).startswith("ValveAndTank (order 1)")


def test_it_competes_in_identify():
    FAMILIES.append(ENTRY)
    try:
        model = tsi.identify(record(0), effort=0.5)
    finally:
        FAMILIES.remove(ENTRY)
    assert model.info["family"] == "tank" and isinstance(model, ValveAndTank)
    assert {"linear", "statespace"} < {row["family"] for row in model.info["candidates"]}
