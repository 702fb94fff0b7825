"""Records as plants give them, on which the search must still find the plant."""

import numpy as np
import pytest
from scipy.signal import lfilter

import torchsysid as tsi
from torchsysid.errors import DataError, SettingError
from torchsysid.metrics import rms
from torchsysid.selection.candidate import Candidate
from torchsysid.selection.choice import contenders
from torchsysid.selection.delays import dead_times
from torchsysid.selection.families import FAMILIES
from torchsysid.selection.recipe import Recipe

BY_NAME = {family.name: family for family in FAMILIES}


def late(samples, seed, delay=150, hold=1, pole=0.0):
    rng = np.random.default_rng(seed)
    u = rng.uniform(-1, 1, (samples // hold, 2)).repeat(hold, 0)
    drive = lfilter([0, 1], [1], u[:, 0]) + lfilter([0] * delay + [1.5], [1], u[:, 1])
    return tsi.IOData(u=u, y=lfilter([1 - pole], [1, -pole], drive) + rng.normal(0, 0.01, samples))


def test_a_dead_time_of_a_sixth_of_the_record(free_run_nrmse):
    model = tsi.identify(late(900, 0), family="linear", effort=0.2)
    assert free_run_nrmse(model, late(900, 1), start=160) < 0.02


def test_a_long_dead_time_behind_a_lag():
    assert dead_times([late(3000, 0, delay=640, hold=20, pole=0.9)]) == (1, 640)
    assert dead_times([late(3000, 0, delay=640, hold=20, pole=0.9)], limit=100)[1] <= 100


def test_a_single_step_gives_a_linear_model():
    heater = np.repeat([0.0, 50.0], [20, 480])
    rise = lfilter([0, 0.6 * 0.008 * 0.05], np.convolve([1, -0.992], [1, -0.95]), heater)
    data = tsi.IOData(u=heater, y=21 + rise + np.random.default_rng(0).normal(0, 0.15, 500))
    model = tsi.identify(data, effort=0.5)
    assert model.info["family"] == "linear"
    assert model.steady_state([25.0]).y.item() == pytest.approx(36, abs=1)


def test_a_step_at_the_second_sample_starts_from_rest():
    u = np.r_[0.0, np.full(59, 40.0)]
    y = 22 + lfilter([0, 0.6 * 0.05], [1, -0.95], u)
    model = tsi.identify(tsi.IOData(u=u, y=y.round(2)), effort=0.2)
    assert model.linearize([20.0]).gain.item() == pytest.approx(0.6, abs=0.02)


def slow(seed, every=10, beside_fast=False):
    rng = np.random.default_rng(seed)
    u = rng.uniform(-1, 1, 150).repeat(12)
    y = np.c_[lfilter([0, 0.1], [1, -0.9], u), lfilter([0, 0.5], [1, -0.5], u)]
    y = (y + rng.normal(0, 0.005, y.shape))[:, : 2 if beside_fast else 1]
    y[np.arange(len(y)) % every > 0, 0] = np.nan
    return tsi.IOData(u=u, y=y)


@pytest.mark.parametrize("beside_fast", [False, True])
@pytest.mark.parametrize(
    "fit",
    [
        lambda data: tsi.identify(data, effort=0.1),
        lambda data: tsi.StateSpace(2, 0).fit(data),
        lambda data: tsi.NARX(tsi.RBFN(n_centers=2), tsi.Lags(y=1, u=2)).fit(data),
        lambda data: tsi.NARX(tsi.LSSVM(max_rank=20), tsi.Lags(y=1, u=2)).fit(data),
    ],
    ids=["identify", "statespace", "rbfn", "lssvm"],
)
def test_a_slow_output(fit, beside_fast, free_run_nrmse):
    model = fit(slow(0, beside_fast=beside_fast))
    assert free_run_nrmse(model, slow(1, 1, beside_fast), start=50) < 0.05
    report = tsi.validate(model, slow(1, 10, beside_fast))
    assert report.findings[0].grade == "good" and not report.unavailable


def test_a_nonlinear_model_must_beat_the_linear_one_beyond_chance():
    def candidate(family, errors):
        size = rms(errors)
        return Candidate(
            Recipe(BY_NAME[family], 1, (0,)), 0, rmse=size, score=np.log(size[0]), errors=errors
        )

    errors = np.random.default_rng(0).normal(size=(1200, 1))
    lucky = errors * np.repeat([0.3] + [1.02] * 11, 100)[:, None]
    linear, by_luck = candidate("linear", errors), candidate("rbfn", lucky)
    better = candidate("rbfn", 0.9 * errors)
    assert by_luck.score < linear.score and contenders([by_luck, linear]) == [linear]
    assert contenders([better, linear]) == [better, linear]
    assert contenders([by_luck, linear], many_levels=True) == [linear]  # its errors are noise
    linear.redundancy = 10
    assert contenders([by_luck, linear], many_levels=True) == [by_luck, linear]
    assert contenders([by_luck, linear], many_levels=False) == [linear]


def test_the_table_explains_the_choice_and_the_report_compares_with_its_best_linear_row():
    def drifting(seed):
        rng = np.random.default_rng(seed)
        u = rng.uniform(-1, 1, (40, 2)).repeat(20, 0)
        drift = lfilter([0.05], [1, -0.997], rng.normal(size=800))
        return tsi.IOData(u=u, y=lfilter([0, 0.1], [1, -0.9], u @ [2, -1]) + drift)

    model = tsi.identify(drifting(0), effort=0.4)
    rows = model.info["candidates"]
    place = [row["chosen"] for row in rows].index(True)
    assert all(row["passed_over"] for row in rows[:place]) and not rows[place]["passed_over"]
    score = tsi.validate(model, drifting(1)).scores[0]
    assert score.rmse <= score.linear_rmse * (1 + 1e-9)


def test_pins_past_a_limit_are_refused(tanh_plant):
    with pytest.raises(SettingError, match="at most 100"):
        tsi.identify(tanh_plant(), order=1000)
    with pytest.raises(DataError, match="reach 400 samples back"):
        tsi.identify(tanh_plant(), delay=400)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_candidates_that_overflow_make_no_noise():
    reference, y = np.random.default_rng(0).uniform(-1, 1, 30).repeat(30), np.zeros(900)
    for k in range(1, 900):
        y[k] = 1.1 * y[k - 1] + 0.5 * (reference[k - 1] - 0.8 * y[k - 1])
    data = tsi.IOData(u=reference - 0.8 * y, y=y)
    families = ["polynomial", "gaussian", "linear"]
    model = tsi.identify(data, family=families, noise=0, feedthrough=True, effort=0.3)
    assert any(row["held_out_nrmse"] is None for row in model.info["candidates"])


def test_an_output_that_lacks_every_fourth_sample():
    u = np.random.default_rng(0).uniform(0, 80, 20).repeat(20)
    y = 22 + lfilter([0, 0.6 * 0.05], [1, -0.95], u)
    y[2::4] = np.nan
    model = tsi.identify(tsi.IOData(u=u, y=y), effort=0.1, progress=False)
    assert model.simulate(np.full(5, 50.0))[-1].item() == pytest.approx(52, abs=0.2)
