"""Reports and bands of plants that were trained with a disturbance model."""

import copy
import csv
import json

import numpy as np
import pytest
from scipy.signal import lfilter

import torchsysid as tsi
from torchsysid.cli import main
from torchsysid.errors import SolverError
from torchsysid.estimation.disturbances import train_with_disturbances
from torchsysid.linear.arma import Arma
from torchsysid.validation.drift import disturbance_quantiles


def drift(rng, samples, pole=0.997):
    """Of unit variance."""
    return lfilter([(1 - pole**2) ** 0.5], [1, -pole], rng.normal(size=samples + 2000))[2000:]


def drifting(samples, seed, curve=np.positive):
    """A first-order plant under a drift of half of its response's size."""
    rng = np.random.default_rng(seed)
    u = rng.uniform(-1, 1, samples // 8).repeat(8)
    y = lfilter([0, 0.2], [1, -0.8], curve(u))
    errors = 0.5 * drift(rng, samples) + 0.03 * rng.normal(size=samples)
    return tsi.IOData(u=u, y=y + y.std() * errors)


def in_loop(samples, seed, pole, test_signal=1.0, load=0.0):
    """`y[k] = pole y[k-1] + 0.5 u[k-1] + e` and a drifting load, under `u = r - 0.8 y`."""
    rng = np.random.default_rng(seed)
    r = test_signal * rng.uniform(-1, 1, samples // 4).repeat(4)
    v = load * drift(rng, samples, 0.98)
    drive = 0.5 * np.r_[0, (r - 0.8 * v)[:-1]] + 0.01 * rng.normal(size=samples)
    y = lfilter([1], [1, 0.4 - pole], drive) + v
    return tsi.IOData(u=r - 0.8 * y, y=y)


def linear(data, u=1, noise=1):
    return tsi.NARX(tsi.RBFN(n_centers=0), tsi.Lags(y=1, u=u)).fit(data, noise=noise)


@pytest.fixture(scope="module")
def unstable():
    return linear(in_loop(1000, 0, 1.1))


def test_a_right_plant_holds_up_under_drift(tmp_path):
    report = tsi.validate(linear(drifting(2000, 0)), drifting(1000, 1))
    assert report.scores[0].bfr < 75
    assert report.findings[0].grade == "good" and report.changes == []
    [size] = report.disturbances
    assert 0.1 < size.training < 0.3 and size.time_constant > 50
    assert size.innovation == pytest.approx(0.42 * 0.055, rel=0.25)
    report.save(tmp_path / "report.html")
    assert "<h2>Disturbance</h2>" in (tmp_path / "report.html").read_text()
    assert json.dumps(report.to_dict()["plant_errors"], allow_nan=False)


@pytest.mark.parametrize("curve", [lambda u: u + 0.8 * u**2, lambda u: np.roll(u, 4)])
def test_a_disturbance_model_does_not_hide_a_wrong_plant(curve):
    model, test = linear(drifting(2000, 0, curve)), drifting(1000, 1, curve)
    true = lfilter([0, 0.2], [1, -0.8], curve(test.u[:, 0].numpy()))
    modelled = model.simulate(test.u).detach().numpy()[:, 0]
    error = (true - modelled).std() / true.std()
    report = tsi.validate(model, test)
    assert error > 0.25 and report.scores[-1].bfr > 80
    assert report.findings[0].grade != "good" and report.changes == []
    assert report.plant_errors[0].total > 0.7 * error


def test_bands_hold_nine_in_ten_under_drift():
    inside = []
    for seed in range(40):
        model, test = linear(drifting(2000, seed)), drifting(4000, 100 + seed)
        _, lower, upper = tsi.validation.bands(model, test.u, test.y[:50])
        inside.append(((lower <= test.y[50:]) & (test.y[50:] <= upper)).double().mean())
    assert 0.85 <= np.mean(inside) <= 0.95


def test_the_band_widens_for_a_disturbance_that_was_seen_few_times():
    levels = np.array([0.5, 0.9])
    white, slow = (Arma(np.array([[pole]]), np.zeros((1, 1))) for pole in (0.0, 0.997))
    np.testing.assert_allclose(disturbance_quantiles(white, 9000, levels).T, [[0.674, 1.645]], 2e-3)
    assert disturbance_quantiles(slow, 2000, levels)[1] > 2
    assert disturbance_quantiles(slow, 10**6, levels)[1] == pytest.approx(1.645, rel=0.01)


def test_feedback_with_a_test_signal_is_no_fault_under_a_disturbance_model():
    train, test = (in_loop(1600, seed, 0.8, load=0.2) for seed in (0, 1))
    report = tsi.validate(linear(train), test)
    assert report.findings[0].grade == "good" and "feedback" in report.verdict
    assert tsi.validate(linear(train, noise=0), test).findings[0].grade != "good"


@pytest.mark.parametrize("lags", [1, [0, 1]])
def test_feedback_alone_is_not_relied_on(lags):
    train, test = (in_loop(1600, seed, 0.8, test_signal=0, load=0.2) for seed in (0, 1))
    report = tsi.validate(linear(train, lags), test)
    assert report.findings[0].grade == "bad" and "test signal" in report.verdict


def test_an_unstable_plant_is_judged_by_prediction(unstable, tmp_path):
    tsi.save(unstable, tmp_path / "model.pt")
    report = tsi.validate(tsi.load(tmp_path / "model.pt"), in_loop(600, 1, 1.1))
    assert report.findings[0].grade == "good" and "no free run" in report.verdict
    one, seven = report.scores
    assert (one.kind, seven.kind) == ("1-step", "7-step")
    assert one.rmse == pytest.approx(0.01, rel=0.1)
    assert seven.rmse == pytest.approx(0.01 * np.sqrt((1.21**7 - 1) / 0.21), rel=0.2)
    assert seven.linear_rmse == pytest.approx(seven.rmse, rel=0.2)
    for name in ("report.html", "report.json"):
        report.save(tmp_path / name)
        assert "unstable" in (tmp_path / name).read_text()
    with pytest.raises(SolverError, match="unstable"):
        tsi.validation.bands(unstable, np.zeros(9), np.zeros(1))


def test_an_unstable_plant_under_white_noise_needs_no_arma_model(unstable):
    model = copy.deepcopy(unstable)
    model.disturbance.set(reflections=np.zeros((1, 2, 0)), gain=np.array([[1.0, np.inf]]))
    model.trained_on([in_loop(1000, 0, 1.1)])
    report = tsi.validate(model, in_loop(600, 1, 1.1))
    assert report.findings[0].grade == "good"
    assert report.disturbances[0].innovation == pytest.approx(0.01, rel=0.1)


def test_a_stable_model_of_an_unstable_plant_does_not_hold_up():
    train = in_loop(1000, 0, 1.1)
    start = linear(train, noise=0)
    start.stabilize(0.9)
    train_with_disturbances(start, 2)
    model = tsi.refine(start, train)
    assert model.disturbance.with_plant and not model.disturbance.unstable
    assert tsi.validate(model, in_loop(600, 1, 1.1)).findings[0].grade != "good"


def test_simulate_says_that_an_unstable_plant_has_no_free_run(unstable, tmp_path, capsys):
    data = in_loop(80, 1, 1.1)
    with open(tmp_path / "log.csv", "w", newline="") as file:
        csv.writer(file).writerows([["u", "y"], *np.c_[data.u, data.y].tolist()])
    tsi.save(unstable, tmp_path / "model.pt")
    command = ["simulate", str(tmp_path / "model.pt"), str(tmp_path / "log.csv")]
    assert main(command) == 0 and "unstable" in capsys.readouterr().err
    assert main([*command, "--band", "0.9"]) == 1 and "unstable" in capsys.readouterr().err


def test_gaps_and_several_records_are_judged_too():
    model, records = linear(drifting(2000, 0)), [drifting(800, seed) for seed in (1, 2)]
    records[0].u[300:310] = np.nan
    records[1].y[np.arange(800) % 3 > 0] = np.nan
    assert tsi.validate(model, records).plant_errors[0].total < 0.15
    assert "too little" in tsi.validate(model, records[0][:48]).verdict
