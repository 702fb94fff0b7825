"""The report's Bode plot, error spectrum and modes."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import signal

import torchsysid as tsi
from torchsysid.validation import plots

B, A = [0, 1], np.poly(0.97 * np.exp([0.5j, -0.5j])).real  # 7.97 Hz with 6.08% damping


def resonant(seed, samples=2000, noise=0.05):
    rng = np.random.default_rng(seed)
    u = rng.normal(size=samples)
    return tsi.IOData(u=u, y=signal.lfilter(B, A, u) + rng.normal(0, noise, samples), dt=0.01)


@pytest.fixture(scope="module")
def model(make):
    return make.arx(resonant(0, noise=1e-4), tsi.Lags(y=2, u=1))


def curves(plot, report, *channels):
    plot(ax := Figure().add_subplot(), report, *channels)
    return {line.get_label(): line.get_xydata().T for line in ax.lines}


def test_the_bode_plot_draws_the_plant(model):
    report = tsi.validate(model, resonant(1))
    gains, phases = curves(plots.bode_gain, report), curves(plots.bode_phase, report, "y", "u")
    for label, tolerance in (("measured", 0.15), ("model", 1e-3)):
        hz, decibels = gains[label]
        truth = np.abs(signal.freqz(B, A, hz, fs=100)[1])
        np.testing.assert_allclose(10 ** (decibels / 20), truth, rtol=tolerance)
        hz, degrees = phases[label]
        truth = np.degrees(np.unwrap(np.angle(signal.freqz(B, A, hz, fs=100)[1])))
        np.testing.assert_allclose(degrees, truth, atol=np.degrees(tolerance))


def test_the_axes_frame_the_measured_resonance_beside_an_undamped_model(make):
    u = resonant(0).u.numpy()[:, 0]
    undamped = tsi.IOData(u=u, y=signal.lfilter(B, [1, -2 * np.cos(0.5), 1], u), dt=0.01)
    report = tsi.validate(make.arx(undamped, tsi.Lags(y=2, u=1)), resonant(1))
    plots.bode_gain(ax := Figure().add_subplot(), report)
    gains = 20 * np.log10(np.abs(signal.freqz(B, A)[1]))
    assert ax.get_ylim()[0] < gains.min() < gains.max() < ax.get_ylim()[1] < gains.max() + 30
    assert 0.2 < ax.get_xlim()[0] < 2  # the first line is at 0.05 Hz, and the mode at 8


def test_the_error_spectrum_of_a_right_model_is_the_noise(model):
    report = tsi.validate(model, [resonant(1), resonant(2)])
    white = 2 * 0.05**2 * 0.01
    assert report.error_spectrum.error.mean() == pytest.approx(white, rel=0.1)
    decibels = curves(plots.error_spectrum, report)["error"][1]
    assert np.median(decibels) == pytest.approx(10 * np.log10(white), abs=1.5)


def test_modes_are_printed_and_saved_where_there_are_any(make, model, linear):
    report = tsi.validate(model, resonant(1))
    (mode,) = report.to_dict()["behaviour"]["modes"]
    assert mode == pytest.approx({"frequency": 7.9725, "damping": 0.0608}, rel=1e-3)
    assert "6.08%" in str(report)
    assert "<td>6.08%</td>" in report._repr_html_()

    lag = tsi.validate(linear, make.first_order(200, 1))
    assert "Damping" not in str(lag) + lag._repr_html_()


def test_only_a_page_measures_the_response(model, monkeypatch):
    calls = []
    monkeypatch.setattr("torchsysid.validation.bode.measure_response", calls.append)
    report = tsi.validate(model, resonant(1))
    assert str(report) and report.to_dict() and not calls
    assert report._repr_html_() and len(calls) == 1


def test_a_nonlinear_models_free_run_matches_where_its_linearisation_does_not(
    fitted_kind, tanh_plant
):
    model = fitted_kind("lssvm")
    report = tsi.validate(model, tanh_plant(2000, 1))
    measured, simulated = report.bode.measured, report.model_response.simulated
    hz, shown = measured.frequencies, measured.response[:, 0, 0].numpy()
    free_run = np.interp(hz, simulated.frequencies, simulated.response[:, 0, 0].numpy())
    linearized = report.behaviour.linearization.frequency_response(hz)[:, 0, 0].numpy()
    assert np.median(np.abs(free_run / shown - 1)) < 0.03
    assert np.median(np.abs(linearized / shown - 1)) > 0.1


def test_many_channels_show_each_output_with_its_main_input(make):
    rng = np.random.default_rng(0)
    u, main = rng.normal(size=(1200, 4)), [2, 0, 3, 3]
    y = signal.lfilter([0, 1], [1, -0.5], u[:, main] + 0.1 * u, axis=0)
    data = tsi.IOData(u=u * [1, 1e-3, 1, 1e3], y=y + rng.normal(0, 0.01, y.shape))
    assert tsi.validate(make.arx(data[:600]), data[600:]).bode.pairs == list(enumerate(main))


def test_data_without_a_measurement_says_why_and_shows_the_model(model):
    report = tsi.validate(model, resonant(1, samples=30))
    assert "needs at least" in report._repr_html_()
    assert list(curves(plots.bode_gain, report)) == ["model"]
