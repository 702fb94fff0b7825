"""Data that breaks identification tools, for every kind of model."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid.errors import DataError, SettingError
from torchsysid.kernels import Gaussian, Linear


def coupled(seed):
    u = np.random.default_rng(seed).uniform(-1, 1, (300, 5))
    y = np.zeros((300, 2))
    for k in range(1, 300):
        y[k, 0] = 0.3 * y[k - 1, 0] + 0.5 * y[k - 1, 1] + u[k - 1, :3].sum()
        y[k, 1] = -0.6 * y[k - 1, 0] + u[k - 1, 3] - u[k, 4]
    return pd.DataFrame(np.c_[u, y], columns=[*"abcde", "p", "q"])


def test_coupled_outputs_with_uneven_lags_are_matched_by_name(each_kind, free_run_nrmse):
    lags = tsi.Lags(y=1, u={"a": 1, "b": [1, 3], "c": 2, "d": [1], "e": [0]})
    train, test = coupled(0), coupled(1)
    model = each_kind.fit(tsi.IOData(u=train[[*"abcde"]], y=train[["p", "q"]]), lags)
    ordered = tsi.IOData(u=test[[*"abcde"]], y=test[["p", "q"]])
    assert free_run_nrmse(model, ordered) < 0.05
    u, y = test[[*"edcab"]], test[["q", "p"]]
    assert model.simulate(u, y[:5]).equal(model.simulate(ordered.u, ordered.y[:5]))
    assert model.predict(tsi.IOData(u=u, y=y)[:40]).equal(model.predict(ordered[:40]))


def test_no_row_spans_two_recordings(each_kind, tanh_plant, free_run_nrmse):
    records = [tanh_plant(60, seed)[20:] for seed in range(8)]
    model = each_kind.fit(records)
    assert free_run_nrmse(model, tanh_plant(seed=9)) < 0.05
    if isinstance(model, tsi.NARX):
        assert len(model.rows(records)) == 8 * 38


def test_a_plant_without_feedback(each_kind, free_run_nrmse):
    u = np.random.default_rng(0).normal(size=300)
    data = tsi.IOData(u=u, y=lfilter([1, 0.5, -0.25], 1, u))
    model = each_kind.fit(data[:200], tsi.Lags(y=0, u=[0, 1, 2]))
    assert free_run_nrmse(model, data[200:]) < 0.05
    assert model.simulate(u).shape == (300, 1) and model.predict(data, 3).shape == (296, 1)


def test_a_static_map_needs_no_warmup():
    u = np.linspace(-1, 1, 50)
    data = tsi.IOData(u=u, y=u**2)
    model = tsi.NARX(tsi.LSSVM(Gaussian(2.0), 1e8), tsi.Lags(u=[0])).fit(data)
    assert model.warmup == 0
    for y in (model.simulate(u), model.simulate(u, data.y[:0]), model.predict(data)):
        assert_close(y, data.y, rtol=0, atol=1e-3)


def test_a_time_series(each_kind):
    data = tsi.IOData(y=0.99 ** np.arange(200) * np.sin(0.3 * np.arange(200)))
    model = each_kind.fit(data, tsi.Lags(y=2))
    assert_close(model.simulate(y0=data.y[:5], steps=3), data.y[5:8], rtol=0, atol=0.1)
    assert model.predict(data, 2).shape == (197, 1)
    with pytest.raises(DataError, match="steps="):
        model.simulate(y0=data.y[:5])


def test_integers_views_and_frames_give_the_same_model(each_kind, tanh_plant):
    table = (1000 * torch.cat([tanh_plant().u, tanh_plant().y], 1)[:120]).numpy().astype(np.int16)
    view = np.repeat(table, 2, 0)[::-1].astype(float)[::-2]
    view.flags.writeable = False
    kept, runs = table.copy(), []
    for u, y in (table.T.astype(float).copy(), table.T, view.T, pd.DataFrame(table).T.values):
        model = each_kind.fit(tsi.IOData(u=pd.DataFrame(u) if len(runs) == 3 else u, y=y))
        runs.append(model.simulate(u, y[:5]))
    assert all(run.equal(runs[0]) for run in runs) and (table == kept).all()


def test_units_do_not_matter(each_kind, each_model, tanh_plant):
    train, test = tanh_plant(), tanh_plant(seed=1)
    model = each_kind.fit(tsi.IOData(u=1e5 * train.u + 3e5, y=1e-3 * train.y + 350))
    y = (model.simulate(1e5 * test.u + 3e5, 1e-3 * test.y[:5] + 350) - 350) / 1e-3
    # The SVR stops at a tolerance, and so at a point that depends on rounding.
    assert_close(y, each_model.simulate(test, test.y[:5]), rtol=0, atol=1e-3)


def test_constant_and_repeated_channels(each_kind, tanh_plant, free_run_nrmse):
    u, y = tanh_plant().u, tanh_plant().y
    data = tsi.IOData(u=torch.cat([u, u, 0 * u + 7], 1), y=torch.cat([y, 0 * y + 350], 1))
    run = each_kind.fit(data).simulate(data, data.y[:5]).detach()
    assert tsi.nrmse(y[5:], run[:, :1]) < 0.05
    assert_close(run[:, 1], data.y[5:, 1], rtol=1e-3, atol=0)


@pytest.mark.parametrize("level", [0.0, 3.0])
def test_identical_rows(each_kind, level):
    data = tsi.IOData(u=np.full(500, level / 2), y=np.full(500, level))
    assert_close(each_kind.fit(data).simulate(data, data.y[:5]), data.y[5:], rtol=0, atol=1e-3)


def test_gaps_and_spikes_are_left_out_and_counted(each_kind, tanh_plant, free_run_nrmse):
    clean = tanh_plant(400)
    u, y = clean.u.clone(), clean.y.clone()
    u[200:203], y[[0, 50, 51, 330]] = torch.nan, torch.nan
    y[[80, 140, 260], 0] += torch.tensor([30.0, -5.0, 1000.0])
    model = each_kind.fit(tsi.IOData(u=u, y=y))
    assert free_run_nrmse(model, tanh_plant(seed=1)) < 0.05
    assert (model.info["missing"], model.info["spikes"]) == (7, 3)


def test_too_little_data_names_the_cause(each_kind, tanh_plant):
    data = tanh_plant()
    with pytest.raises(DataError, match=r"shorter than the lags|consecutive samples"):
        each_kind.fit(data[:2])
    with pytest.raises(DataError, match="'y' is missing"):
        each_kind.fit(tsi.IOData(u=data.u, y=data.y * torch.nan))
    with pytest.raises(DataError, match="missing"):
        each_kind.fit(tsi.IOData(u=data.u * torch.nan, y=data.y))
    with pytest.raises(DataError, match="IOData"):
        each_kind.blank(data).fit((data.u, data.y))


@pytest.mark.parametrize(
    "build",
    [
        lambda: tsi.LSSVM(Linear(), gamma=0),
        lambda: tsi.SVR(Linear(), C=-1),
        lambda: tsi.SVR(Linear(), epsilon=-0.1),
        lambda: Gaussian(width=0),
        lambda: tsi.RBFN(width=float("nan")),
        lambda: tsi.RBFN(n_centers=2.5),
        lambda: tsi.RBFN.from_svr(np.eye(3), np.arange(3), C=0, epsilon=0.1, width=1),
        lambda: tsi.IV4LSSVM(Linear(), tsi.Lags(1, 1), gamma_ls=-1),
        lambda: tsi.StateSpace(order=0),
        lambda: tsi.NARX(tsi.Lags(1, 1), tsi.RBFN()),
    ],
)
def test_settings_out_of_range(build):
    with pytest.raises(SettingError):
        build()


def test_misspelt_keywords_are_not_swallowed(each_kind, tanh_plant):
    model = each_kind.blank(tanh_plant())
    with pytest.raises(TypeError, match="logdir"):
        model.fit(tanh_plant(), logdir="logs")
    with pytest.raises(TypeError, match="n_centres"):
        type(model)(**model.settings(), n_centres=3)
