"""Data on which a good fit does not make a good model."""

import numpy as np
import pytest
from scipy.signal import lfilter

import torchsysid as tsi
from torchsysid.data.feedback import find_feedback
from torchsysid.validation.experiment import Experiment


def loop(law, seed=0, samples=1500):
    """A first-order plant with dead time and a drifting load, under `law(k, y, last u, rng)`."""
    rng, level, load, u, y = np.random.default_rng(seed), 0.0, 0.0, [0.0] * 4, []
    for k in range(samples):
        load = 0.98 * load + 0.02 * rng.normal()
        y.append(level + load + 0.01 * rng.normal())
        u.append(law(k, y, u[-1], rng))
        level = 0.95 * level + 0.1 * u[-4]
    return tsi.IOData(u=u[4:], y=y)


def pi(k, y, last, rng):
    return last - 0.7 * (y[-1] - (y[-2] if k else 0)) - 0.03 * y[-1]


def set_point_steps(k, y, last, rng):
    target, before = np.sin(k // 60), np.sin((k - 1) // 60)
    return pi(k, y, last, rng) + 0.7 * (target - before) + 0.03 * target


@pytest.mark.parametrize(
    ("law", "test_signal"),
    [
        (pi, False),
        (lambda k, y, last, rng: -0.8 * y[-1], False),
        (lambda k, y, last, rng: pi(k - 1, y[:-1], last, rng) if k else 0.0, False),
        (set_point_steps, True),
        (lambda k, y, last, rng: -0.8 * y[-1] + 0.03 * rng.normal(), True),
        (lambda k, y, last, rng: last if k % 8 else -0.5 * y[-1], True),
        (lambda k, y, last, rng: 1.0 if y[-1] < 0.8 else 0.0 if y[-1] > 1.2 else last, True),
    ],
    ids=["PI", "P", "delayed PI", "set point", "dither", "slow controller", "thermostat"],
)
def test_feedback_is_found(law, test_signal):
    assert find_feedback([loop(law)]) == [("u", test_signal, True)]


def test_a_rounded_log_of_a_loop_is_still_suspected():
    data = loop(pi)
    rounded = tsi.IOData(u=data.u.round(decimals=2), y=data.y.round(decimals=2))
    assert [found.test_signal for found in find_feedback([rounded])] == [False]


@pytest.mark.parametrize("numerator", [[0.2], [0, 0, 0, 0, 0.2], [1, -1]])
@pytest.mark.parametrize("kind", ["white", "levels", "binary", "square wave", "sines"])
def test_open_loop_is_not_taken_for_feedback(kind, numerator):
    rng, time = np.random.default_rng(0), np.arange(2400)
    u = {
        "white": rng.normal(size=2400),
        "levels": rng.uniform(-1, 1, 200).repeat(12),
        "binary": rng.choice([-1.0, 1.0], 200).repeat(12),
        "square wave": time // 15 % 2,
        "sines": np.sin(0.1 * time) + np.sin(0.23 * time),
    }[kind]
    y = lfilter(numerator, [1, -0.8], np.tanh(u))
    assert not find_feedback([tsi.IOData(u=u, y=y + 0.02 * y.std() * rng.normal(size=2400))])


def test_a_controllers_inverse_is_not_approved(make, tmp_path):
    tsi.save(make.arx(loop(pi), tsi.Lags(y=1, u=[0, 1])), tmp_path / "model.pt")
    model = tsi.load(tmp_path / "model.pt")
    report = tsi.validate(model, loop(pi, seed=1))
    assert report.scores[0].bfr > 95
    assert [finding.grade for finding in report.findings[:2]] == ["bad", "bad"]
    assert "feedback" in report.verdict and "test signal" in report.verdict
    assert "closely" not in report.verdict
    assert "feedback" in tsi.validate(model, make.first_order(500, 1)).verdict


@pytest.mark.parametrize(("lag", "shape"), [(150, np.positive), (1, np.square), (90, np.square)])
def test_a_missed_input_is_named_at_any_lag(lag, shape, make):
    def record(seed):
        a, b = np.random.default_rng(seed).uniform(-1, 1, (2, 1500))
        return tsi.IOData(u=np.c_[a, b], y=np.roll(a, 1) + 0.5 * shape(np.roll(b, lag)))

    report = tsi.validate(make.arx(record(0)), record(1))
    assert report.findings[0].grade != "good" and "random noise" not in report.verdict
    assert report.residuals[0].inputs["u2"].strongest == lag
    assert ("with u2" if lag == 1 else f"u2 {lag} samples earlier") in report.verdict


def test_inputs_that_show_little_are_named(make):
    def record(u):
        return tsi.IOData(u=u, y=lfilter([0, 0.2], [1, -0.8], u.sum(1)), inputs=["a", "b", "c"])

    varied = np.random.default_rng(0).uniform(-1, 1, (600, 3))
    poor = np.c_[varied[:, 0], np.repeat([-1.0, 1.0], 300), np.zeros(600)]
    report = tsi.validate(make.arx(record(poor)), record(poor))
    assert report.findings[0].grade == "caution"
    assert "Only two levels of b" in report.verdict and "c never moved in" in report.verdict
    assert "c never moves in this" in tsi.validate(make.arx(record(varied)), record(poor)).verdict


def test_levels_are_counted_through_noise_and_a_switch_is_known():
    rng = np.random.default_rng(0)
    three = np.repeat([20.0, 50.0, 30.0], 200) + rng.normal(0, 0.2, 600)
    u = np.c_[three, np.arange(600) // 30 % 2, rng.normal(size=600)]
    found = Experiment.of([tsi.IOData(u=u, y=rng.normal(size=600))]).excitation
    assert [each[1:] for each in found[:2]] == [(3, False), (2, True)] and found[2].levels > 6


def test_the_fit_is_judged_within_each_record(make):
    def record(level, seed):
        u = level + np.random.default_rng(seed).uniform(-1, 1, 400)
        return tsi.IOData(u=u, y=level + lfilter([0, 0.5], [1, -0.8], u - level))

    static = make.arx([record(0, 0), record(100, 1)], tsi.Lags(u=[0]))
    report = tsi.validate(static, [record(0, 2), record(100, 3)])
    assert report.scores[0].bfr < 10 and report.findings[0].grade == "bad"


def test_a_quiet_record_cannot_fail_unseen(make, linear):
    quiet = make.first_order(400, 2, pole=0.95, noise=0)
    quiet = tsi.IOData(u=0.02 * quiet.u, y=-0.02 * quiet.y)
    report = tsi.validate(linear, [make.first_order(900, 1), quiet])
    assert report.scores[0].bfr > 85 and "In record 1" in report.verdict


def test_screening_does_not_turn_a_failed_test_into_a_pass(make, linear):
    test = make.first_order(900, 1)
    test.y[np.random.default_rng(0).choice(900, 25, replace=False)] += 4
    report = tsi.validate(linear, test)
    assert report.scores[0].bfr < 50 < 85 < report.scores[1].bfr
    assert report.findings[0].grade == "caution" and "despike=False" in report.verdict


def test_a_close_fit_has_no_idle_findings(make):
    model = make.arx(make.first_order(900, 0, noise=0))
    test = make.first_order(900, 1, pole=0.801, noise=0)
    report = tsi.validate(model, test)
    assert report.findings[0].grade == "good"
    assert not any(words in report.verdict for words in ("pattern", "correlat", "linear model"))
