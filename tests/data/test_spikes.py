import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import torchsysid as tsi
from torchsysid.data import plants
from torchsysid.data.screening import screen
from torchsysid.kernels import Linear


def despike(*records):
    screened = screen(records)
    return screened.clean[0], len(screened.spikes)


def test_spikes_become_gaps_in_a_copy(tanh_plant):
    data, rng = tanh_plant(2000), np.random.default_rng(0)
    times = rng.choice(np.arange(10, 1990), 60, replace=False)
    data.y[times, 0] += torch.from_numpy(rng.choice([-1, 1], 60) * rng.uniform(2, 50, 60))
    cleaned, count = despike(data)
    assert cleaned.y[times].isnan().all() and not data.y.isnan().any()
    assert count == cleaned.y.isnan().sum() <= 63


def steps_and_pulses():
    u = np.zeros(600)
    u[100:300], u[[400, 470]] = 1, 5
    return tsi.IOData(u=u, y=lfilter([0, 1], [1, -0.2], u))


def test_an_unmeasured_step_costs_no_sample():
    y = np.random.default_rng(0).normal(0, 0.01, 600) + (np.arange(600) > 300)
    assert despike(tsi.IOData(y=y))[1] == 0


def cubic():
    u = np.random.default_rng(0).normal(size=2000)
    return tsi.IOData(u=u, y=u**3)


@pytest.mark.parametrize(
    "plant",
    [
        steps_and_pulses,
        cubic,
        plants.coupled,
        lambda: plants.output_error()[0],
        lambda: plants.bouc_wen(1024),
    ],
)
def test_real_events_are_spared(plant):
    assert despike(plant())[1] == 0


def noise(samples, seed=0):
    return np.random.default_rng([seed, 1]).normal(0, 0.01, samples)


def inrush(samples=2000, seed=0, delay=1):
    """A one-sample peak after every switch-on."""
    durations = np.random.default_rng(seed).integers(10, 60, samples)
    u = np.repeat(np.arange(samples) % 2.0, durations)[:samples]
    peaks = lfilter([0] * delay + [5.0], [1], np.diff(u, prepend=0) > 0)
    return tsi.IOData(u=u, y=lfilter([0, 0.4], [1, -0.6], u) + peaks + noise(samples, seed))


def doses(delay, jitter=0, samples=2000):
    rng = np.random.default_rng(delay)
    valve, dose, y = rng.uniform(-1, 1, samples // 10).repeat(10), *np.zeros((2, samples))
    times = rng.choice(samples - delay - 10, 30, replace=False)
    dose[times] = 1
    y[times + delay + rng.integers(jitter + 1, size=30)] = 3
    y += lfilter([0, 0.2], [1, -0.8], valve) + noise(samples)
    return tsi.IOData(u=np.c_[dose, valve], y=y)


def impacts():
    """A force sensor on a stop, beside the position of the mass that hits it."""
    force = lfilter([0.1], [1, -0.9], np.random.default_rng(0).normal(size=3000))
    position, speed, rows = 0.0, 0.0, []
    for push in force:
        speed += 0.1 * (3 * push - position - 0.3 * speed)
        hit = 2 * speed * (position > 0.5 and speed > 0)
        speed -= hit
        position += 0.1 * speed
        rows.append((position, 10 * hit + push))
    return tsi.IOData(u=force, y=rows + noise((3000, 2)) / 5)


def counter():
    """A flow meter that ticks once for each unit of volume."""
    flow = np.random.default_rng(0).uniform(0.03, 0.1, 50).repeat(40)
    return tsi.IOData(u=flow, y=np.diff(np.floor(flow.cumsum()), prepend=0))


def late_steps():
    u = np.repeat([0, 1, -1, 0.5, 0], 120)
    return tsi.IOData(u=u, y=lfilter([0] * 12 + [0.9], [1, -0.1], u) + noise(600))


@pytest.mark.parametrize(
    "plant",
    [
        inrush,
        lambda: inrush(delay=40),
        lambda: doses(10),
        lambda: doses(400),
        lambda: doses(20, jitter=4),
        impacts,
        counter,
        late_steps,
    ],
)
def test_a_plants_own_pulses_are_spared(plant):
    assert despike(plant())[1] <= 1


def test_short_records_pool_their_evidence():
    assert despike(*(inrush(130, seed, delay=9) for seed in range(8)))[1] == 0


def test_spikes_are_found_among_real_pulses():
    data, rng = inrush(), np.random.default_rng(1)
    times = rng.choice(np.flatnonzero(data.y[:, 0] < 2), 20, replace=False)
    data.y[times, 0] += torch.from_numpy(rng.choice([-4.0, 4.0], 20))
    cleaned, count = despike(data)
    assert cleaned.y[times].isnan().sum() >= 18 and count <= 22


def test_a_spike_in_a_slow_output():
    u = np.random.default_rng(0).uniform(-1, 1, 100).repeat(30)
    y = lfilter([0, 0.05], [1, -0.95], u) + noise(3000)
    y[1500] += 3
    y[np.arange(3000) % 10 > 0] = np.nan
    cleaned, count = despike(tsi.IOData(u=u, y=y))
    assert count == 1 and cleaned.y[1500].isnan()


def test_what_the_model_predicts_is_no_spike():
    model = tsi.NARX(tsi.LSSVM(Linear(), 1e6), tsi.Lags(y=1, u=[1, 2, 40, 41])).fit(doses(40))
    dose = np.zeros(400)
    dose[100] = 1
    valve = np.random.default_rng(1).uniform(-1, 1, 40).repeat(10)
    y = 3 * np.roll(dose, 40) + lfilter([0, 0.2], [1, -0.8], valve) + noise(400)
    y[300] += 3
    suspected = screen([tsi.IOData(u=np.c_[dose, valve], y=y)])
    assert suspected.spikes["row"].tolist() == [140, 300]
    assert suspected.reviewed(model.predict).spikes["row"].tolist() == [300]


@pytest.mark.parametrize("mark", [-9999, -999.25, 32767, 1e30, -8888])
def test_a_loggers_marks_are_missing_and_named(mark, tanh_plant):
    data = tanh_plant()
    data.u[40], data.y[100:110] = mark, mark
    with pytest.warns(UserWarning) as caught:
        (cleaned,) = screen([data]).clean
    assert cleaned.u.isnan().sum() == 1 and cleaned.y.isnan().sum() == 10
    assert "'valve'" in str(caught[0].message) and "sample 40" in str(caught[0].message)
    assert "'level'" in str(caught[1].message) and "sample 100" in str(caught[1].message)
    assert screen([data], despike=False).clean[0] is data


def test_an_output_stuck_far_away_is_missing(tanh_plant):
    data = tanh_plant()
    data.y.add_(350)
    data.y[100:110] = 0
    with pytest.warns(UserWarning, match="sample 100"):
        assert screen([data]).clean[0].y.isnan().sum() == 10


@pytest.mark.filterwarnings("error")
def test_large_real_values_are_no_marks():
    step = np.repeat([0.0, 999.0, 0.0], 100)
    wide = np.random.default_rng(0).uniform(-9999, 9999, 300)
    wide[0] = -9999
    data = tsi.IOData(u=np.c_[step, wide], y=lfilter([0, 0.1], [1, -0.9], step))
    assert screen([data]).measured[0] is data


def test_identify_keeps_the_pulses_and_follows_them():
    model = tsi.identify(inrush(1200), effort=0.3)
    report = tsi.validate(model, inrush(600, seed=1))
    assert model.info["spikes"] == 0 and not report.outliers
    assert report.scores[0].bfr > 95 and report.findings[0].grade == "good"


def test_despike_false_reaches_every_call(tanh_plant):
    data = tanh_plant()
    data.y[150] += 9
    models = [
        tsi.identify(data, family="linear", effort=0.1, despike=False),
        tsi.StateSpace(2, 0, epochs=2, despike=False).fit(data),
        tsi.refine(tsi.StateSpace(2, 0, epochs=2).fit(data), data, epochs=2, despike=False),
    ]
    for model in models:
        assert model.info["spikes"] == 0 and not tsi.validate(model, data).outliers
    assert tsi.validate(models[0], data, despike=True).outliers == [(0, 150, "level")]
