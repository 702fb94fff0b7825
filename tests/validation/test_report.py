import json

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import torchsysid as tsi
from torchsysid.data.plants import output_error_g
from torchsysid.errors import DataError, NotFittedError, SettingError
from torchsysid.kernels import Gaussian, Linear
from torchsysid.validation.correlation import Signal, autocorrelation, cross_correlation


def score(report, kind="free-run"):
    return next(s for s in report.scores if s.kind == kind)


def changed(data, u=(), y=()):
    signals = {"u": data.u.clone(), "y": data.y.clone()}
    for side, edits in {"u": u, "y": y}.items():
        for where, value in edits:
            signals[side][where] = value
    return tsi.IOData(**signals)


def complete(model, data, **options):
    """A report that has been through every way of showing it."""
    report = tsi.validate(model, data, **options)
    json.dumps(report.to_dict(), allow_nan=False)
    assert report.findings[0].text in str(report)
    assert "<svg" in report._repr_html_()
    return report


def test_scores_equal_simulate_and_predict(make, additive):
    test = make.output_error(400, 1)
    report = tsi.validate(additive, test)
    with torch.no_grad():
        run = additive.simulate(test.u, test.y[:50])
    assert (report.warmup, report.scored) == (50, 350)
    assert score(report).rmse == pytest.approx(float(tsi.rmse(test.y[50:], run)))
    for steps in (1, 7):
        count = 351 - steps
        error = tsi.rmse(test.y[-count:], additive.predict(test, steps)[-count:])
        assert report.horizon.rmse[steps - 1, 0] == pytest.approx(float(error))
    assert score(report, "1-step").rmse == pytest.approx(report.horizon.rmse[0, 0])


def test_verdicts(make, additive, linear):
    test = make.output_error(2000, 1)
    good = tsi.validate(additive, test)
    assert good.findings[0].grade == "good" and "beats a linear model" in good.verdict
    assert tsi.validate(make.arx(make.output_error(900, 0)), test).findings[0].grade == "bad"
    assert "linear model" not in tsi.validate(linear, make.first_order(900, 1)).verdict
    curved = tsi.NARX(tsi.LSSVM(Linear() + Gaussian(5.0), 10), tsi.Lags(y=1, u=1))
    curved = tsi.refine(curved.fit(data := make.first_order(900, 0)), data)
    assert "about as well" in tsi.validate(curved, make.first_order(900, 1)).verdict
    drifted = tsi.validate(linear, make.first_order(900, 1, pole=0.7))
    assert drifted.findings[0].grade == "caution"
    assert "correlated with the input" in drifted.verdict and "understates" in drifted.verdict


def test_correlations_match_numpy():
    e, u = np.random.default_rng(0).normal(size=(2, 512))
    e[3:] += 0.5 * u[:-3]
    a, b = ((x - x.mean()) / x.std() for x in (e, u))
    own, cross = autocorrelation(Signal(e)), cross_correlation(Signal(e), Signal(u))
    np.testing.assert_allclose(own.values, np.correlate(a, a, "full")[512:537] / 512, atol=1e-12)
    np.testing.assert_allclose(cross.values, np.correlate(a, b, "full")[511:537] / 512, atol=1e-12)
    assert own.bound == pytest.approx(2.576 / 512**0.5, rel=1e-3)
    assert cross.significant and cross.values.argmax() == 3 and not own.significant


def test_independent_coloured_signals_rarely_look_correlated():
    pairs = lfilter([1], [1, -0.9], np.random.default_rng(0).normal(size=(200, 2, 1000)))
    assert sum(cross_correlation(*map(Signal, pair)).significant for pair in pairs) <= 4


def test_gaps_and_several_records(make, linear):
    one, two = make.first_order(400, 1), make.first_order(300, 2)
    gappy = changed(one, u=[(200, np.nan)], y=[(slice(100, 120), np.nan), (slice(3), np.nan)])
    report = complete(linear, [gappy, two, two[:5]], warmup=10)
    with torch.no_grad():
        parts = gappy[3:200], gappy[201:], two
        errors = torch.cat([p.y[10:] - linear.simulate(p.u, p.y[:10]) for p in parts])
    assert report.scored == int(errors.isfinite().sum())
    assert score(report).rmse == pytest.approx(float(errors.square().nanmean().sqrt()))


def test_an_output_that_was_never_measured(make):
    test = changed(make.coupled(200, 1), y=[((slice(None), 1), np.nan)])
    report = tsi.validate(make.arx(make.coupled(400, 0)), test)
    assert "Nothing was measured of y2" in report.verdict and np.isfinite(score(report).rmse)


def test_outliers_and_excursions(make, linear):
    u = make.first_order(600, 1).u[:, 0].numpy().copy()
    u[400:420] = 1.6
    y = lfilter([0, 0.5], [1, -0.8], u) + np.random.default_rng(5).normal(0, 0.05, 600)
    y[150] += 5
    report = complete(linear, [make.first_order(100, 2), tsi.IOData(u=u, y=y)])
    assert report.outliers == [(1, 150, "y")]
    assert [e[:4] for e in report.excursions] == [(1, 400, 420, ["u"])]
    assert score(report, "free-run without outliers").rmse < 0.06 < 0.15 < score(report).rmse


def test_a_new_combination_of_inputs_is_an_excursion(make):
    u, wobble = np.random.default_rng(0).uniform(-1, 1, (2, 500))
    together = tsi.IOData(u=np.c_[u, u + 0.01 * wobble], y=lfilter([0, 1], [1, -0.5], u))
    apart = changed(together, u=[(slice(300, 310), torch.tensor([0.5, -0.5]).double())])
    assert [e[:4] for e in tsi.validate(make.arx(together), apart).excursions] == [
        (0, 300, 310, [])
    ]


def test_steps_static_curve_and_poles_of_a_known_plant(make):
    exact = make.first_order(500, 0, noise=0)
    probed = tsi.validate(make.arx(exact), exact).behaviour
    [step], [curve] = probed.steps, probed.static
    response = step.size * 2.5 * (1 - 0.8 ** np.arange(len(step.up)))
    np.testing.assert_allclose(np.c_[step.up, -step.down], np.c_[response, response], atol=1e-5)
    np.testing.assert_allclose(curve.y[:, 0], 2.5 * curve.u, atol=1e-5)
    np.testing.assert_allclose([probed.radius, *curve.radius], 0.8, atol=1e-5)


def test_additive_terms_are_in_physical_units(make, additive):
    curve = tsi.validate(additive, make.output_error(100, 1)).behaviour.terms[2]
    assert curve.regressor == "u[k]"
    assert np.std(curve.y[:, 0] - output_error_g(curve.x)) < 0.02


def test_a_term_curve_includes_the_linear_part(make):
    kernel = Linear() + Gaussian(10.0, columns=[0]) + Gaussian(3.0, columns=[1])
    data = make.first_order(500, 0, noise=0)
    model = tsi.NARX(tsi.LSSVM(kernel, 1e6), tsi.Lags(y=1, u=1)).fit(data)
    for curve, slope in zip(tsi.validate(model, data).behaviour.terms, [0.8, 0.5], strict=True):
        assert np.ptp(curve.y[:, 0] - slope * curve.x) < 0.01


def test_integrator(make):
    model = make.arx(make.first_order(500, 0, pole=1, noise=1e-6))
    report = complete(model, make.first_order(300, 1, pole=1, noise=1e-6))
    assert "no steady state" in report.verdict and not report.behaviour.static
    assert np.ptp(np.diff(report.behaviour.steps[0].up[:, 0])) < 1e-3


@pytest.mark.parametrize("lags", [[0], range(12)])
def test_fir_model(make, lags):
    model = make.arx(make.first_order(500, 0), tsi.Lags(u=lags))
    report = complete(model, make.first_order(300, 1), warmup=model.warmup)
    assert not report.unavailable and np.isfinite(score(report).linear_rmse)


def test_model_without_inputs(make):
    y = lfilter([1], [1, -1.6, 0.8], np.random.default_rng(0).normal(size=3000))
    model = make.arx(tsi.IOData(y=y[:2000]), tsi.Lags(y=2))
    report = complete(model, tsi.IOData(y=y[2000:]))
    assert "One step ahead" in report.verdict and report.findings[0].grade == "good"
    assert score(report, "1-step").linear_rmse == pytest.approx(1, abs=0.1)
    assert tsi.validation.bands(model, y0=y[:2], steps=5).upper.shape == (5, 1)


def test_state_space_and_float32(make):
    model = tsi.StateSpace(1, 0, epochs=5).fit(make.first_order(500, 0)).float()
    report = tsi.validate(model, make.first_order(300, 1))
    assert not report.unavailable and score(report).rmse == pytest.approx(0.05, rel=0.15)


def test_a_module_of_the_users_own(make):
    train, test = make.first_order(500, 0), make.first_order(200, 1)
    net = torch.nn.Linear(2, 1)
    net.weight.data, net.bias.data = torch.tensor([[0.8, 0.5]]), torch.zeros(1)
    model = tsi.NARX(net, tsi.Lags(y=1, u=1), scale=False)
    model.prepare(train)
    bare = complete(model, test)
    assert "no summary" in bare.verdict and np.isnan(score(bare).linear_rmse)
    report = tsi.validate(model.trained_on([train]), test)
    assert not report.unavailable and 0.8 < report.coverage[0] < 0.97


def test_divergence_is_reported(make):
    model = make.arx(make.first_order(400, 0))
    model.regressor.linear.data[0] *= 3
    report = complete(model, make.first_order(2000, 1))
    assert report.findings[0].grade == "bad" and "diverges at sample" in report.verdict
    assert 50 < report.diverged[1] < 80 and report.to_dict()["scores"][0]["rmse"] is None


def test_short_and_constant_records(make, linear):
    assert "too few" in complete(linear, make.first_order(2, 1)).verdict
    assert "constant" in complete(linear, tsi.IOData(u=np.ones(200), y=np.full(200, 2.5))).verdict


def test_refuses_bad_arguments(make, linear, tmp_path):
    test = make.first_order(60, 1)
    with pytest.raises(SettingError, match="at least 1"):
        tsi.validate(linear, test, warmup=0)
    with pytest.raises(DataError, match="shorter warmup"):
        tsi.validate(linear, test, warmup=60)
    with pytest.raises(NotFittedError):
        tsi.validate(tsi.StateSpace(2), test)
    with pytest.raises(SettingError, match="suffix"):
        tsi.validate(linear, test).save(tmp_path / "report.pdf")
