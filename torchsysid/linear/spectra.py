"""Averaged spectra, and the band that an experiment has excited."""

from collections.abc import Sequence

import numpy as np

SEGMENT = 1024  # samples of each periodogram
NEIGHBOURS = 3  # frequencies whose mean power is that at a pole
FLATNESS_SEGMENTS = 32  # that are averaged; the scatter then takes under 2% off a flat spectrum
BAND_POWER = 0.99  # the share of the outputs' power, above the noise, that lies in the band
FLOOR_MARGIN = 2  # times the spectrum's median, under which it counts as noise


def power_spectrum(
    signals: Sequence[np.ndarray], segment: int = SEGMENT
) -> tuple[np.ndarray, np.ndarray]:
    """Frequencies in radians per sample, and each column's power; white noise has its variance."""
    length = min(segment, max(map(len, signals)))
    parts = [s[: len(s) // length * length].reshape(-1, length, s.shape[1]) for s in signals]
    segments, window = np.concatenate(parts), np.hanning(length + 2)[1:-1]
    tapered = (segments - segments.mean(1, keepdims=True)) * window[:, None]
    power = np.square(np.abs(np.fft.rfft(tapered, axis=1))).mean(0) / (window @ window)
    return 2 * np.pi * np.fft.rfftfreq(length), power


def power_at(poles: np.ndarray, signals: Sequence[np.ndarray]) -> np.ndarray:
    """Each column's power at the frequency of each pole, `(poles, columns)`."""
    frequencies, power = power_spectrum(signals)
    nearest = np.abs(frequencies - np.abs(np.angle(poles))[:, None]).argmin(1)
    around = nearest[:, None] + np.arange(NEIGHBOURS) - NEIGHBOURS // 2
    return power[around.clip(0, len(power) - 1)].mean(1)


def flatness(signal: np.ndarray) -> np.ndarray:
    """For each column, the share of its variance that its own past cannot predict."""
    segment = int(np.clip(len(signal) // FLATNESS_SEGMENTS, 4, SEGMENT))
    power = power_spectrum([np.nan_to_num(signal)], segment)[1][1:] + 1e-300
    return np.exp(np.log(power).mean(0)) / power.mean(0)


def band_edge(signals: Sequence[np.ndarray], n_y: int) -> float:
    """The frequency up to which the outputs of stretches of `[y, u]` show dynamics."""
    y, u = np.hsplit(np.concatenate(signals), [n_y])
    feedthrough = np.linalg.lstsq(u.T @ u, u.T @ y, rcond=1e-12)[0]  # it would fill any band
    frequencies, power = power_spectrum([s[:, :n_y] - s[:, n_y:] @ feedthrough for s in signals])
    total = power.sum(1)
    above_noise = np.cumsum((total - FLOOR_MARGIN * np.median(total)).clip(0))
    if not above_noise[-1] > 0:
        return np.pi
    last = np.searchsorted(above_noise, BAND_POWER * above_noise[-1])
    return float(frequencies[min(last + 1, len(frequencies) - 1)])
