"""`frf` on plants whose response scipy gives."""

import numpy as np
import pytest
from scipy import signal

import torchsysid as tsi
from torchsysid.errors import DataError, SettingError

pytestmark = pytest.mark.filterwarnings("error")


class Structure:
    """A sum of modes, at frequencies in cycles per sample."""

    def __init__(self, frequencies=(0.05, 0.13), damping=0.02, channels=1):
        rng, self.modes = np.random.default_rng(0), []
        for frequency in frequencies:
            pole = np.exp(2 * np.pi * frequency * (-damping + 1j * np.sqrt(1 - damping**2)))
            a = np.poly([pole, pole.conj()]).real
            self.modes.append((a, a.sum() * rng.uniform(0.5, 1.5, (channels, channels))))

    def response(self, cycles):
        return sum(
            signal.freqz([0, 1], a, np.asarray(cycles), fs=1)[1][:, None, None] * gains
            for a, gains in self.modes
        )

    def output(self, u):
        return sum(signal.lfilter([0, 1], a, u @ gains.T, axis=0) for a, gains in self.modes)

    def record(self, u, rng, noise=0.1):
        y = self.output(u)
        return tsi.IOData(u=u, y=y + rng.normal(0, noise, y.shape))

    def scores(self, measured):
        """The errors in standard errors."""
        errors = measured.response.numpy() - self.response(measured.frequencies)
        return np.abs(errors) / measured.standard_error.numpy()


PLANT, COUPLED = Structure(), Structure(channels=2)


def multisine(rng, lines=range(1, 120), period=512, periods=6, inputs=1):
    spectrum = np.zeros((period // 2 + 1, inputs), complex)
    spectrum[lines] = np.exp(2j * np.pi * rng.random((len(lines), inputs)))
    u = np.fft.irfft(spectrum, period, axis=0)
    return np.tile(u / u.std(), (periods, 1))


def white(rng, samples=3000, inputs=1):
    return rng.normal(size=(samples, inputs))


def without(record, rows):
    y = record.y.clone()
    y[rows] = np.nan
    return tsi.IOData(u=record.u, y=y)


def disturbed(rng):
    u = white(rng)
    return tsi.IOData(u=u, y=PLANT.output(u + 0.2 * white(rng)))


def low_pass(u):
    return signal.sosfilt(signal.butter(8, 0.1, fs=1, output="sos"), u, axis=0)


EXPERIMENTS = {
    "white": (PLANT, lambda rng: PLANT.record(white(rng), rng)[500:]),
    "disturbing force": (PLANT, disturbed),
    "band-limited": (PLANT, lambda rng: PLANT.record(low_pass(white(rng)), rng)),
    "records": (PLANT, lambda rng: [PLANT.record(white(rng, n), rng)[99:] for n in (900, 1500)]),
    "long gap": (PLANT, lambda rng: without(PLANT.record(white(rng), rng), slice(900, 1400))),
    "dropouts": (PLANT, lambda rng: without(PLANT.record(white(rng), rng), slice(5, None, 97))),
    "correlated inputs": (
        COUPLED,
        lambda rng: COUPLED.record(white(rng, inputs=2) @ [[1, 0.8], [0, 0.6]], rng),
    ),
    "periodic": (PLANT, lambda rng: PLANT.record(multisine(rng), rng)),
    "periodic with dropouts": (
        PLANT,
        lambda rng: without(PLANT.record(multisine(rng), rng), slice(5, None, 97)),
    ),
    "periodic, two inputs": (COUPLED, lambda rng: COUPLED.record(multisine(rng, inputs=2), rng)),
    "periodic, two records": (
        COUPLED,
        lambda rng: [COUPLED.record(multisine(rng, inputs=2), rng) for _ in range(2)],
    ),
}


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_the_standard_error_is_the_size_of_the_error(name):
    plant, experiment = EXPERIMENTS[name]
    scores, shares = [], []
    for seed in range(5):
        measured = tsi.frf(experiment(np.random.default_rng(seed)))
        assert measured.period == (512 if "periodic" in name else None)
        scores.append(plant.scores(measured))
        shares.append((measured.standard_error / measured.response.abs())[:100].median())
    scores = np.concatenate(scores)
    assert np.mean(scores < 2) > 0.93  # 0.98 for a known variance
    assert 0.5 < np.sqrt(np.mean(scores**2)) < 1.3
    assert max(shares) < 0.25


def test_a_sharp_mode_keeps_its_peak_where_welchs_method_flattens_it():
    plant, rng = Structure([0.1], damping=0.002), np.random.default_rng(0)
    record = plant.record(white(rng, 12_000), rng)[2000:]
    measured, u, y = tsi.frf(record), record.u[:, 0].numpy(), record.y[:, 0].numpy()
    truth = plant.response([0.1]).item()
    assert measured.frequencies[999] == pytest.approx(0.1)
    assert measured.response[999].item() == pytest.approx(truth, rel=0.02)
    welch = signal.csd(u, y, nperseg=2000)[1] / signal.welch(u, nperseg=2000)[1]
    assert abs(welch[200]) < 0.8 * abs(truth)


def test_units_and_coherence():
    rng = np.random.default_rng(0)
    u = white(rng, 8000)[:, 0]
    y = signal.lfilter([0, 0.5], [1, -0.5], u) + rng.normal(0, 0.5, 8000)
    data = tsi.IOData(u=1e6 * u + 3e6, y=1e-6 * y + 1, dt=0.01, inputs=["v"], outputs=["x"])
    measured = tsi.frf(data)

    truth = signal.freqz([0, 0.5], [1, -0.5], measured.frequencies.numpy(), fs=100)[1]
    assert np.median(np.abs(measured.response[:, 0, 0].numpy() * 1e12 / truth - 1)) < 0.05
    coherence = np.abs(truth) ** 2 / (np.abs(truth) ** 2 + 0.25)
    assert np.abs(measured.coherence[:, 0].numpy() - coherence).mean() < 0.06
    assert (measured.noise, measured.distortion, measured.samples) == (None, None, 8000)
    assert "Hz, inputs=['v'], outputs=['x']" in repr(measured)


@pytest.mark.parametrize("cubic", [0, 0.1])
def test_a_periodic_input_tells_noise_from_distortion(cubic):
    rng, noise = np.random.default_rng(0), 0.01
    u = multisine(rng, periods=8)
    drive = u + cubic * u**3
    measured = tsi.frf(tsi.IOData(u=u, y=PLANT.record(drive, rng, noise).y))
    np.testing.assert_allclose(measured.frequencies, np.arange(1, 120) / 512)

    U, D = (np.fft.rfft(x[:512, 0])[1:120] for x in (u, drive))
    expected_noise = noise * 512 / np.sqrt(measured.samples) / np.abs(U)
    assert np.median(measured.noise[:, 0, 0].numpy() / expected_noise) == pytest.approx(1, abs=0.15)
    distortion = measured.distortion[:, 0, 0].numpy()
    if cubic:
        expected = np.std(D / U) * np.abs(PLANT.response(measured.frequencies)[:, 0, 0])
        assert np.median(distortion / expected) == pytest.approx(1, abs=0.3)
    else:
        assert np.median(distortion / expected_noise) < 0.7
    np.testing.assert_allclose(measured.noise.hypot(measured.distortion), measured.standard_error)


def test_each_input_is_measured_at_its_own_lines():
    rng = np.random.default_rng(0)
    u = np.c_[multisine(rng, [10, 30]), multisine(rng, [20]), np.ones(6 * 512)]
    measured = tsi.frf(tsi.IOData(u=u, y=COUPLED.record(u[:, :2], rng, 1e-3).y), period=512)
    known = measured.response[:, 0].isfinite()
    assert known.tolist() == [[True, False, False], [False, True, False], [True, False, False]]
    truth = COUPLED.response(measured.frequencies)[:, 0]
    np.testing.assert_allclose(measured.response[:, 0][known], truth[known[:, :2]], rtol=1e-3)
    assert measured.distortion.isnan().all()


def test_the_period_is_found_under_noise_and_in_a_record_that_ends_midway():
    rng = np.random.default_rng(0)
    record = PLANT.record(multisine(rng, period=501), rng)[:-123]
    noisy = tsi.IOData(u=record.u.numpy() + 0.02 * white(rng, len(record)), y=record.y)
    assert tsi.frf(noisy).period == 501
    assert tsi.frf(noisy, period=0).period is None


def test_a_transient_that_outlasts_the_record_is_reported():
    plant, rng = Structure(damping=0.002), np.random.default_rng(0)
    with pytest.warns(UserWarning, match="Record more periods"):
        measured = tsi.frf(plant.record(multisine(rng, periods=3), rng, 0.01))
    assert not measured.settled
    assert np.mean(plant.scores(measured) < 2) > 0.9


def test_feedback_is_reported():
    rng = np.random.default_rng(0)
    reference, disturbance = rng.normal(size=(2, 2000))
    y = signal.lfilter([0, 1], [1, -0.9 + 0.5], reference + disturbance)
    with pytest.warns(UserWarning, match="act back on"):
        tsi.frf(tsi.IOData(u=reference - 0.5 * y, y=y))


def test_bad_input_names_the_remedy():
    rng = np.random.default_rng(0)
    record = PLANT.record(white(rng, 1000), rng)
    same_lines = COUPLED.record(multisine(rng, [10, 31], inputs=2), rng)
    for data, period, error, remedy in [
        (record.y, None, DataError, "Wrap arrays"),
        (tsi.IOData(y=record.y), None, DataError, "an input that moves"),
        (record[:20], None, DataError, "a longer record"),
        (without(record, slice(None)), None, DataError, "Leave it out"),
        (without(record, slice(1, None, 2)), None, DataError, "keep only its samples"),
        (same_lines, None, DataError, "2 records with different phases"),
        (record, 100, DataError, "period=0"),
        (record, 600, SettingError, "fit twice"),
        (record, 2.5, SettingError, "an integer"),
    ]:
        with pytest.raises(error, match=remedy):
            tsi.frf(data, period=period)
