"""Whether `validate` says that the plant has changed."""

import numpy as np
import pytest
from scipy.signal import lfilter

import torchsysid as tsi

NOISE = 10 ** (-30 / 20)


def record(samples, seed, gain=1.0, onset=0, curve=np.positive, drift=0.0):
    rng = np.random.default_rng(seed)
    u = rng.uniform(-1, 1, samples // 5).repeat(5)
    y = lfilter([0, 0.2], [1, -0.8], np.where(np.arange(samples) < onset, 1, gain) * curve(u))
    slow = lfilter([(1 - 0.997**2) ** 0.5], [1, -0.997], rng.normal(size=2 * samples))[samples:]
    return tsi.IOData(u=u, y=y + y.std() * (NOISE * rng.normal(size=samples) + drift * slow))


@pytest.fixture(scope="module")
def model():
    return tsi.StateSpace(1, 0).fit(record(2000, 0))


@pytest.mark.parametrize("onset", [0, 300, 700])
@pytest.mark.parametrize("gain", [0.9, 1.1])
def test_a_change_of_gain_is_found_with_its_start(model, gain, onset):
    report = tsi.validate(model, record(1000, 1, gain, onset))
    [change] = report.changes
    assert abs(change.sample - onset) <= 25 and change.gain == pytest.approx(gain, abs=0.02)
    assert report.findings[0].grade == "caution" and "has changed" in report.verdict


def test_the_record_is_named(model):
    report = tsi.validate(model, [record(500, 1), record(500, 2, 0.8, 200)])
    assert report.changes[0].record == 1 and abs(report.changes[0].sample - 200) <= 25
    assert "of record 1" in report.verdict


@pytest.mark.parametrize("drift", [0.0, 0.5])
def test_an_unchanged_plant_raises_no_alarm(model, drift):
    reports = [tsi.validate(model, record(1000, seed, drift=drift)) for seed in range(1, 11)]
    assert [report.changes for report in reports] == [[]] * 10


def test_a_model_that_was_never_exact_raises_no_alarm():
    def curved(u):
        return u + 0.4 * u**2

    model = tsi.StateSpace(1, 0).fit(record(2000, 0, curve=curved))
    assert [tsi.validate(model, record(1000, s, curve=curved)).changes for s in (1, 2)] == [[], []]


def test_extrapolation_is_no_change(model):
    test = record(1000, 1, curve=lambda u: np.clip(2 * u, -1.1, 1.1))
    report = tsi.validate(model, tsi.IOData(u=2 * test.u, y=test.y))
    assert report.scores[0].bfr < 80 and report.changes == []
