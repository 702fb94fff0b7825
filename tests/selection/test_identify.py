import _thread
import signal as signals
import threading
from itertools import count

import numpy as np
import pytest
import torch
from scipy import signal

import torchsysid as tsi
from torchsysid.errors import DataError, SettingError
from torchsysid.selection import clock
from torchsysid.selection.trial import Trial

QUICK = {"effort": 0.25}


def linear(samples, seed, noise=0.0, delay=1):
    rng = np.random.default_rng(seed)
    u = rng.normal(size=samples)
    y = signal.lfilter([0] * delay + [0.2, 0.1], [1, -1.5, 0.8], u)
    return tsi.IOData(u=u, y=y + noise * rng.normal(size=samples))


@pytest.fixture(scope="module")
def found(tanh_plant):
    return tsi.identify(tanh_plant(400), effort=0.6)


def test_finds_a_nonlinear_plant_to_its_noise(found, tanh_plant, free_run_nrmse):
    assert free_run_nrmse(found, tanh_plant(seed=1, noise=0)) < 0.01
    assert (found.input_names, found.output_names, found.dt) == (("valve",), ("level",), 0.1)


def test_lists_each_candidate_once_and_marks_its_choice(found):
    rows = found.info["candidates"]
    assert [row["family"] for row in rows if row["chosen"]] == [found.info["family"]]
    assert len({(row["family"], row["structure"], row["prior"]) for row in rows}) == len(rows)
    assert len({row["family"] for row in rows}) >= 3


def test_the_result_is_an_ordinary_model(found, tanh_plant, tmp_path):
    tsi.save(found, tmp_path / "model.pt")
    loaded, test = tsi.load(tmp_path / "model.pt"), tanh_plant(seed=2)
    assert loaded.simulate(test, test.y[:20]).equal(found.simulate(test, test.y[:20]))
    assert loaded.info["candidates"] == found.info["candidates"]


def test_a_linear_plant_gets_a_linear_model(free_run_nrmse):
    model = tsi.identify(linear(600, 0, noise=0.1), effort=0.5)
    assert model.info["family"] == "linear"
    assert free_run_nrmse(model, linear(600, 1)) < 0.03


def test_finds_dead_time(free_run_nrmse):
    model = tsi.identify(linear(800, 0, noise=0.05, delay=14), family="linear", **QUICK)
    assert free_run_nrmse(model, linear(800, 1, delay=14), start=30) < 0.03


def test_same_seed_same_model_on_any_number_of_threads(tanh_plant):
    data, runs, threads = tanh_plant(150), [], torch.get_num_threads()
    try:
        for n in (1, 3):
            torch.set_num_threads(n)
            model = tsi.identify(data, seed=4, family=["linear", "statespace"], effort=0.5)
            runs.append(model.simulate(data, data.y[:10]))
    finally:
        torch.set_num_threads(threads)
    assert runs[0].equal(runs[1])


def test_spikes_and_gaps_are_counted_and_do_no_harm(tanh_plant, free_run_nrmse):
    data, rng = tanh_plant(600), np.random.default_rng(0)
    u, y = data.u.numpy().copy(), data.y.numpy().copy()
    hit = rng.permutation(600)
    y[hit[:20]] += 8
    y[hit[20:40]], u[300] = np.nan, np.nan
    model = tsi.identify(tsi.IOData(u=u, y=y), family="statespace", order=2, **QUICK)
    assert model.info["spikes"] >= 18 and model.info["missing"] in (20, 21)
    assert free_run_nrmse(model, tanh_plant(seed=1, noise=0)) < 0.02


@pytest.mark.parametrize(
    "family", ["linear", "polynomial", "gaussian", "additive", "hammerstein", "iv4", "rbfn"]
)
def test_pinned_family_and_lags(family, tanh_plant, free_run_nrmse):
    model = tsi.identify(tanh_plant(200), family=family, lags=tsi.Lags(y=2, u=1), effort=0.1)
    assert model.info["family"] == family
    assert model.regressor_names == ["level[k-1]", "level[k-2]", "valve[k-1]"]
    assert free_run_nrmse(model, tanh_plant(seed=1, noise=0)) < 0.1


def test_pinned_sizes_survive_the_final_fit(tanh_plant):
    model = tsi.identify(
        tanh_plant(200), family="statespace", order=3, n_centers=4, projection=1, **QUICK
    )
    assert model.order == 3 and model.regressor.centers.shape == (4, 1)


@pytest.mark.parametrize("family", ["rbfn", "statespace"])
def test_no_feedthrough_means_none(family, tanh_plant):
    data = tanh_plant(200)
    model = tsi.identify(data, family=family, feedthrough=False, effort=0.15)
    state = model.initial_state(data[:20])
    assert model.step(state, [0.0])[0].equal(model.step(state, [1.0])[0])


@pytest.mark.parametrize("limit", [1, 2])
def test_max_warmup(limit, tanh_plant):
    assert tsi.identify(tanh_plant(200), max_warmup=limit, **QUICK).warmup <= limit


def test_a_time_series():
    y = signal.lfilter([1], [1, -1.5, 0.8], np.random.default_rng(0).normal(size=1000))
    model, test = tsi.identify(tsi.IOData(y=y[:600]), **QUICK), tsi.IOData(y=y[600:])
    assert tsi.rmse(test.y[model.warmup :], model.predict(test)) < 1.1


def test_several_recordings_and_outputs(tanh_plant, free_run_nrmse):
    def doubled(data):
        return tsi.IOData(u=data.u, y=torch.cat([data.y, 350 + 1e-3 * data.y.roll(1)], 1)[:, :2])[
            1:
        ]

    model = tsi.identify([doubled(tanh_plant(120, seed)) for seed in (0, 1, 2)], **QUICK)
    assert free_run_nrmse(model, doubled(tanh_plant(seed=5, noise=0))) < 0.1


def test_the_clock_ends_the_search(monkeypatch, tanh_plant):
    ticks = count()
    monkeypatch.setattr(clock.time, "monotonic", lambda: next(ticks) / 2)
    model = tsi.identify(tanh_plant(), time_limit=60)
    assert model.info["stopped"] == "time limit"


def test_ctrl_c_keeps_the_best_so_far(request, monkeypatch, tanh_plant, free_run_nrmse):
    # A process that was started in the background ignores SIGINT.
    before = signals.signal(signals.SIGINT, signals.default_int_handler)
    request.addfinalizer(lambda: signals.signal(signals.SIGINT, before))
    run, started, threads = Trial.run, count(), threading.active_count()

    def interrupted_once(trial):
        if next(started) == 6:
            _thread.interrupt_main()
        return run(trial)

    monkeypatch.setattr(Trial, "run", interrupted_once)
    model = tsi.identify(tanh_plant(), progress=False)
    assert model.info["stopped"] == "interrupted" and len(model.info["candidates"]) < 10
    assert free_run_nrmse(model, tanh_plant(seed=1, noise=0)) < 0.5
    assert threading.active_count() <= threads + 1  # the progress bar's monitor may stay


def test_logs_do_not_change_the_model(tanh_plant, tmp_path):
    data, settings = tanh_plant(150), {"family": "statespace", "order": 2, "effort": 0.2}
    plain, logged = tsi.identify(data, **settings), tsi.identify(data, **settings, log_dir=tmp_path)
    assert list(tmp_path.rglob("events.*"))
    torch.testing.assert_close(*(m.simulate(data, data.y[:10]) for m in (plain, logged)))


@pytest.mark.parametrize("level", [0.0, 350.0])
def test_constant_data(level):
    data = tsi.IOData(u=np.ones(100), y=np.full(100, level))
    run = tsi.identify(data, **QUICK).simulate(data, data.y[:20])
    torch.testing.assert_close(run, data.y[20:], atol=1e-6, rtol=1e-8)


@pytest.mark.parametrize(
    "settings",
    [
        {"family": "tree"},
        {"time_limit": 0},
        {"degree": 2, "n_centers": 3},
        {"lags": tsi.Lags(y=3, u=1), "max_warmup": 2},
        {"delay": [1, 2]},
    ],
)
def test_bad_settings(settings, tanh_plant):
    with pytest.raises(SettingError):
        tsi.identify(tanh_plant(), **settings)


def test_too_little_data(tanh_plant):
    with pytest.raises(DataError, match="at least 24"):
        tsi.identify(tanh_plant(10))


def test_a_long_record_is_searched_on_an_excerpt_and_fitted_whole(tanh_plant, free_run_nrmse):
    model = tsi.identify(tanh_plant(28_000), family="statespace", order=2, effort=0.05)
    assert free_run_nrmse(model, tanh_plant(seed=1, noise=0)) < 0.005
