"""Another sample time for a record, and another choice of its channels."""

import numpy as np
import pytest
from scipy.signal import lfilter

import torchsysid as tsi
from torchsysid.errors import DataError, SettingError, TooLargeError

K = np.arange(4000)


def missing(signal):
    return np.flatnonzero(signal.isnan()).tolist()


@pytest.mark.parametrize("ratio", [0.25, 0.7, 1, 1.3, 2, 10, np.pi])
def test_a_slow_wave_is_neither_shifted_nor_scaled(ratio):
    wave = 5 + np.sin(0.05 * K + 1)
    data = tsi.IOData(u=wave, y=wave, dt=0.1, inputs=["valve"]).resample(0.1 * ratio)
    assert (data.dt, data.input_names) == (0.1 * ratio, ("valve",))
    assert len(data) == int(3999 / ratio) + 1 and data.u.equal(data.y)
    errors = abs(data.y[:, 0].numpy() - 5 - np.sin(0.05 * ratio * np.arange(len(data)) + 1))
    assert errors[20:-20].max() < 0.002 and errors.max() < 0.02


@pytest.mark.parametrize("ratio", [1.5, 4, 7.3])
@pytest.mark.parametrize(("frequency", "gain"), [(0.78, 1), (1.02, 0), (1.4, 0)])
def test_what_would_alias_is_removed(ratio, frequency, gain):
    """The frequency is a share of the new Nyquist frequency."""
    data = tsi.IOData(y=np.sin(np.pi * frequency / ratio * K), dt=1).resample(ratio)
    assert data.y[40:-40].abs().max().item() == pytest.approx(gain, abs=0.004)


def test_a_plants_frequency_response_is_kept():
    u = np.random.default_rng(0).normal(size=40_000)
    data = tsi.IOData(u=u, y=lfilter([0, 0, 0, 0, 0.1], [1, -0.9], u), dt=1).resample(4)
    window, bins = np.hanning(len(data)), [100, 1000, 3000]
    u, y = (np.fft.rfft(window * side[:, 0].numpy())[bins] for side in (data.u, data.y))
    z = np.exp(2j * np.pi * np.array(bins) / 40_000)
    np.testing.assert_allclose(y / u, 0.1 * z**-4 / (1 - 0.9 / z), rtol=0.02)


def test_a_higher_rate_does_not_overshoot_a_step_and_a_constant_stays():
    data = tsi.IOData(u=K > 2000, y=np.full(len(K), 0.1), dt=1)
    assert (data.resample(0.3).u.min(), data.resample(0.3).u.max()) == (0, 1)
    assert (data.resample(3.3).y == 0.1).all()


def test_gaps_stay_missing_and_do_not_spread():
    y = np.sin(0.01 * K)
    y[[500, *range(1001, 1100)]] = np.nan
    data = tsi.IOData(u=y, y=y, dt=1)
    assert missing(data.resample(10).u) == list(range(101, 110))
    assert missing(data.resample(0.5).y) == [999, 1000, 1001, *range(2001, 2200)]
    assert np.nanmax(abs(data.resample(10).y[:, 0].numpy() - np.sin(0.1 * K[:400]))) < 0.005


def test_a_slow_output_keeps_its_measurements():
    data = tsi.IOData(y=np.where(K % 10 == 3, np.sin(0.01 * K), np.nan), dt=1).resample(3)
    assert int((~data.y.isnan()).sum()) == 400


@pytest.mark.parametrize(
    ("own", "dt", "error", "message"),
    [
        (None, 2, SettingError, "its own"),
        (1, 0, SettingError, "positive"),
        (1, 1e6, SettingError, "longer than the record"),
        (1, 1e-9, TooLargeError, "limit"),
    ],
)
def test_sample_times_that_cannot_be_used(own, dt, error, message):
    with pytest.raises(error, match=message):
        tsi.IOData(y=K, dt=own).resample(dt)


@pytest.mark.parametrize(
    ("chosen", "inputs", "outputs"),
    [
        ({"inputs": ["b", "a"]}, "ba", "cd"),
        ({"outputs": "d"}, "ab", "d"),
        ({"inputs": []}, "", "cd"),
        ({"inputs": ["a", "c"]}, "ac", "d"),
        ({"outputs": ["b", "c"]}, "a", "bc"),
    ],
)
def test_channels_are_picked_by_name(chosen, inputs, outputs):
    values = K[:, None] + np.arange(4)
    data = tsi.IOData(u=values[:, :2], y=values[:, 2:], inputs=[*"ab"], outputs=[*"cd"], dt=2)
    part = data.select(**chosen)
    assert (part.input_names, part.output_names, part.dt) == ((*inputs,), (*outputs,), 2)
    assert np.c_[part.u, part.y][0].tolist() == ["abcd".index(name) for name in inputs + outputs]


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"inputs": "x"}, r"no channel 'x'. The channels are \['u', 'y'\]"),
        ({"inputs": "y"}, "at least one output"),
        ({"inputs": "y", "outputs": "y"}, "must differ"),
    ],
)
def test_channels_that_cannot_be_picked(chosen, message):
    with pytest.raises(DataError, match=message):
        tsi.IOData(u=K, y=K).select(**chosen)
