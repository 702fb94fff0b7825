"""`update`, on plants whose noise-free response is known."""

import copy
import json
from functools import cache

import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from torch import nn

import torchsysid as tsi
from torchsysid.errors import DataError, SettingError, SolverError
from torchsysid.kernels import Additive
from torchsysid.models.stored_summary import StoredSummary
from torchsysid.validation.summary import summary_of

from .fixtures import format1
from .validation.test_disturbed import drifting, in_loop, linear

LAGS = tsi.Lags(y=1, u=1)
KINDS = {
    "rbfn": lambda data: tsi.NARX(tsi.RBFN(n_centers=6, epochs=20), LAGS).fit(data),
    "with disturbance": lambda data: tsi.NARX(tsi.RBFN(n_centers=5), LAGS).fit(data, noise=1),
    "svr": lambda data: tsi.NARX(tsi.SVR(), LAGS).fit(data),
    "iv4": lambda data: tsi.IV4LSSVM(Additive(1.0), LAGS, 1e3, 1e3).fit(data),
    "state space": lambda data: tsi.StateSpace(1, 5, projection=1, epochs=15).fit(data),
    "modal": lambda data: tsi.StateSpace(1, 5, projection=1, channels=1, tail=2, epochs=15).fit(
        data
    ),
}


def record(samples, seed, low=-2.0, high=2.0, curve=np.tanh, noise=0.006):
    """A saturating actuator and a lag, at 40 dB."""
    rng = np.random.default_rng(seed)
    u = rng.uniform(low, high, samples // 4 + 10).repeat(4)
    y = lfilter([0, 0.3], [1, -0.7], curve(u)) + noise * rng.normal(size=len(u))
    return tsi.IOData(u=u[-samples:], y=y[-samples:])


def weaker(u):
    return 0.75 * np.tanh(u)


@torch.no_grad()
def fit(model, **plant):
    test = record(1000, 99, noise=0, **plant)
    return float(tsi.bfr(test.y[50:], model.simulate(test.u, test.y[:50])))


@cache
def fitted(kind):
    return KINDS[kind](record(1200, 0))


@pytest.mark.parametrize("kind", KINDS)
def test_narrow_data_of_an_unchanged_plant_costs_nothing(kind):
    updated = tsi.update(fitted(kind), record(300, 1, 0.5, 1.0))
    assert not updated.info["changed"] and fit(updated) > fit(fitted(kind)) - 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_loss_of_gain_is_followed_by_a_loaded_model(kind, tmp_path):
    tsi.save(fitted(kind), tmp_path / "model.pt")
    model = tsi.load(tmp_path / "model.pt")
    before = copy.deepcopy(model.state_dict())
    updated = tsi.update(model, record(300, 1, curve=weaker))
    assert updated.info["changed"] and fit(model, curve=weaker) < 70 < 95 < fit(
        updated, curve=weaker
    )
    assert all(map(torch.equal, before.values(), model.state_dict().values(), strict=True))

    tsi.save(updated, tmp_path / "new.pt")
    report = tsi.validate(tsi.load(tmp_path / "new.pt"), record(1000, 2, curve=weaker))
    assert report.findings[0].grade == "good" and report.changes == []
    assert report.coverage[0] > 0.8 and report.scores[0].linear_bfr > 70


def test_a_local_change_leaves_the_other_regions_alone():
    def steeper(u):
        return np.tanh(u) + 0.2 * np.clip(u - 0.7, 0, None)

    updated = tsi.update(fitted("rbfn"), record(300, 1, 0.7, 2.0, steeper))
    above = {"low": 0.7, "curve": steeper}
    assert fit(fitted("rbfn"), **above) < 30 and fit(updated, **above) > 85
    assert fit(updated, high=0.0) > 90


def test_updates_follow_one_another():
    model = fitted("rbfn")
    for seed, curve in enumerate([weaker, weaker, np.tanh], 1):
        model = tsi.update(model, record(300, seed, curve=curve))
        assert fit(model, curve=curve) > 97 and model.info["changed"] == (seed != 2)
        model = tsi.update(model, record(300, 10 + seed, -1.0, -0.5, curve))
        assert fit(model, curve=curve) > 97
    assert model.info["updates"] == 6


def test_it_adds_information_as_least_squares_does():
    rng = np.random.default_rng(0)
    u = rng.normal(size=800)
    y = 2 * u + 1 + 0.1 * rng.normal(size=800)
    data = tsi.IOData(u=u, y=y)
    model = tsi.NARX(tsi.RBFN(n_centers=0), tsi.Lags(u=[0])).fit(data[:200])
    updated = tsi.update(model, data[200:])
    ends = np.array([-1.0, 1.0])
    np.testing.assert_allclose(
        updated.simulate(ends).detach()[:, 0], np.polyval(np.polyfit(u, y, 1), ends), atol=0.006
    )
    old, new = (np.linalg.norm(summary_of(m).calibration.root) for m in (model, updated))
    assert new / old == pytest.approx(0.5, rel=0.25)


def test_the_range_grows_with_the_new_data():
    model, wide = KINDS["rbfn"](record(800, 0, -1.0, 1.0)), record(600, 2)
    assert tsi.validate(model, wide).excursions
    updated = tsi.update(model, record(600, 1))
    assert not tsi.validate(updated, wide).excursions and fit(updated) > max(fit(model), 95)


def test_drift_is_not_taken_for_a_change():
    model = linear(drifting(2000, 0))
    updated = tsi.update(model, drifting(400, 1))
    assert not updated.info["changed"]
    assert torch.equal(updated.disturbance.reflections, model.disturbance.reflections)
    assert updated.linearize([0.0]).A[0, 0].item() == pytest.approx(0.8, abs=0.02)


def test_an_unstable_plant_is_followed():
    updated = tsi.update(linear(in_loop(1000, 0, 1.1)), in_loop(300, 1, 1.2))
    assert updated.linearize([0.0]).A[0, 0].item() == pytest.approx(1.2, abs=0.01)
    assert tsi.validate(updated, in_loop(600, 2, 1.2)).findings[0].grade == "good"


def test_a_module_of_ones_own_keeps_its_dtype_and_its_frozen_parameters():
    torch.manual_seed(0)
    model = tsi.NARX(nn.Linear(2, 1), LAGS).fit(record(400, 0, curve=np.positive))
    model.regressor.bias.requires_grad_(False)
    updated = tsi.update(model, record(300, 1, curve=lambda u: 0.75 * u))
    assert fit(updated, curve=lambda u: 0.75 * u) > 90  # the offset cannot follow
    assert torch.equal(updated.regressor.bias, model.regressor.bias)
    assert updated.regressor.weight.dtype == model.regressor.weight.dtype
    assert not updated.regressor.bias.requires_grad


@pytest.mark.parametrize("name", format1.NAMES)
def test_a_file_of_format_1_is_updated_or_says_why_not(name):
    model = tsi.load(format1.path_of(name))
    data = format1.data_for(model, json.loads(format1.FIGURES.read_text()))
    rows, columns = summary_of(model).calibration.root.shape
    if columns == 64 < rows:
        with pytest.raises(SolverError, match="sketch"):
            tsi.update(model, data)
    else:
        old, new = (tsi.validate(m, data).scores[0].rmse for m in (model, tsi.update(model, data)))
        assert new < 1.05 * old


def test_bad_input_is_refused():
    model = fitted("rbfn")
    with pytest.raises(DataError, match="at least 10 samples"):
        tsi.update(model, record(8, 1))
    with pytest.raises(SettingError, match="NARX or StateSpace"):
        tsi.update(model.regressor, record(100, 1))
    forgetful = copy.deepcopy(model)
    forgetful.summary, forgetful.recordings = StoredSummary(), []
    with pytest.raises(SolverError, match="no summary"):
        tsi.update(forgetful, record(100, 1))
