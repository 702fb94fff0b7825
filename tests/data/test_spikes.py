import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import torchsysid as tsi
from torchsysid.data import plants
from torchsysid.data.spikes import despike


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


def test_an_unmeasured_step_costs_at_most_the_samples_at_its_edge():
    y = np.random.default_rng(0).normal(0, 0.01, 600) + (np.arange(600) > 300)
    cleaned, count = despike(tsi.IOData(y=y))
    assert count == cleaned.y[299:303].isnan().sum() <= 2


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
