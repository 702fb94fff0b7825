"""Judge `identify` on simulated structures: linear ones of many modes, and stiff chains."""

import argparse
import time

import numba
import numpy as np
import torch
from scipy import linalg, signal

import torchsysid as tsi

WINDOW = 50  # measured samples that start a chain's test run
SUBSTEPS = 10  # of Runge-Kutta in each of a chain's samples


class Modes:
    """A linear structure sampled at 1 Hz, with modes in the decade below its top mode."""

    def __init__(self, seed, order, oversampling, n_u=3, n_y=3):
        self.rng = rng = np.random.default_rng(seed)
        count, self.top = order // 2, 1 / oversampling
        self.frequencies = self.top * (
            np.linspace(0.1, 1, count) - rng.uniform(0, 0.6 / count, count)
        )
        self.dampings = np.exp(rng.uniform(np.log(0.002), np.log(0.02), count))
        direction = -self.dampings + 1j * np.sqrt(1 - self.dampings**2)
        self.poles = np.exp(2 * np.pi * self.frequencies * direction)
        self.inputs = rng.normal(size=(count, n_u)) * np.sqrt(1 - abs(self.poles[:, None]) ** 2)
        self.shapes = rng.normal(size=(count, n_y))

    def record(self, samples, noise=0.01, band_limited=True):
        """From rest, under random inputs. `noise` is relative to each output's spread."""
        u = self.rng.normal(size=(samples, self.inputs.shape[1]))
        if band_limited:
            u = signal.sosfilt(signal.butter(8, 2.4 * self.top, output="sos"), u, axis=0)
        pairs = zip(self.poles, self.inputs, strict=True)
        coordinates = [signal.lfilter([0, 1], [1, -pole], u @ gains).imag for pole, gains in pairs]
        y = np.transpose(coordinates) @ self.shapes
        return tsi.IOData(u=u, y=y + noise * y.std(0) * self.rng.normal(size=y.shape), dt=1.0)

    def mode_errors(self, model):
        """The largest relative errors of the nearest mode's frequency and damping."""
        found = model.linearize(np.zeros(model.n_u)).modes()
        frequencies, dampings = np.transpose([(mode.frequency, mode.damping) for mode in found])
        nearest = abs(frequencies - self.frequencies[:, None]).argmin(1)
        ratios = frequencies[nearest] / self.frequencies, dampings[nearest] / self.dampings
        return [abs(ratio - 1).max() for ratio in ratios]


class Chain:
    """Unit masses in a row, sampled at 500 Hz. One spring is so hard that a linear model fails.

    The force, the sensor and that spring each sit at a random mass.
    """

    DT = 0.002

    def __init__(self, seed, masses=3):
        self.rng = rng = np.random.default_rng(seed)
        stretch = np.eye(masses) - np.eye(masses, k=-1)  # of each spring; the first is grounded
        springs = 5000 * rng.uniform(0.7, 1.4, masses)
        self.stiffness = stretch.T * springs @ stretch
        squares, shapes = linalg.eigh(self.stiffness)
        self.damping = shapes * (2 * rng.uniform(0.01, 0.02, masses) * squares**0.5) @ shapes.T
        hard, self.driven, self.measured = rng.integers(masses, size=3)
        self.hard, self.cubic = stretch[hard], 0.0
        usual = (self._positions(self._force(4000)) @ self.hard).std()
        self.cubic = (
            0.3 * springs[hard] / usual**2
        )  # it doubles the force at twice the usual stretch

    def _force(self, samples):
        band = signal.butter(6, 30, fs=1 / self.DT, output="sos")
        return signal.sosfilt(band, self.rng.normal(size=samples))

    def _positions(self, force):
        place = np.eye(len(self.hard))[self.driven]
        spring = self.hard, self.cubic
        return _integrate(self.stiffness, self.damping, *spring, place, force, self.DT / SUBSTEPS)

    def record(self, samples=4000, amplitude=1.0, noise=0.002):
        """Already in motion at its first sample."""
        force = amplitude * self._force(samples + 500)
        y = self._positions(force)[500:, self.measured]
        y = y + noise * y.std() * self.rng.normal(size=samples)
        return tsi.IOData(u=force[500:], y=y, dt=self.DT)


@numba.njit
def _integrate(stiffness, damping, hard, cubic, place, force, h):
    def slope(state, f):
        x, v = state[0], state[1]
        pull = stiffness @ x + damping @ v + cubic * (hard @ x) ** 3 * hard
        return np.stack((v, place * f - pull))

    state, positions = np.zeros((2, len(hard))), np.empty((len(force), len(hard)))
    for k, f in enumerate(force):
        positions[k] = state[0]
        for _ in range(SUBSTEPS):
            a = slope(state, f)
            b = slope(state + h / 2 * a, f)
            c = slope(state + h / 2 * b, f)
            state = state + h / 6 * (a + 2 * b + 2 * c + slope(state + h * c, f))
    return positions


@torch.no_grad()
def run_error(model, test, window):
    """The free run's NRMSE; 1 if it diverges."""
    try:
        return float(tsi.nrmse(test.y[window:], model.simulate(test.u, test.y[:window])).mean())
    except tsi.SysIdError:
        return 1.0


def timed(record, seed):
    began = time.perf_counter()
    return tsi.identify(record, seed=seed, progress=False), time.perf_counter() - began


def modes_row(seed, order, oversampling):
    """The error over the noise floor, the modes' errors in %, the order and the seconds."""
    plant = Modes(seed, order, oversampling)
    model, seconds = timed(plant.record(100_000), seed)
    test = plant.record(50_000)
    floor = run_error(model, test, 5000) / 0.01
    return floor, *100 * np.array(plant.mode_errors(model)), model.order, seconds


def chain_row(seed):
    """The fit in % at the training amplitude and at 1.5 times that, and the seconds."""
    plant = Chain(seed)
    model, seconds = timed(plant.record(), seed)
    fits = [100 - 100 * run_error(model, plant.record(amplitude=a), WINDOW) for a in (1, 1.5)]
    return *fits, seconds


def show(label, rows):
    ranges = np.transpose([np.median(rows, 0), np.min(rows, 0), np.max(rows, 0)])
    cells = ["{:.3g} ({:.3g} to {:.3g})".format(*values) for values in ranges]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["modes", "chains"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    if arguments.kind == "chains":
        print("| | Fit, % | At 1.5 times the amplitude | Seconds |\n" + "| --- " * 4 + "|")
        show("chains", [chain_row(seed) for seed in seeds])
        return
    print("| Order, rate | Error / floor | Frequency, % | Damping, % | Order found | Seconds |")
    print("| --- " * 6 + "|")
    for order, oversampling in [(30, 3), (30, 30), (60, 3), (60, 30)]:
        show(f"{order}, {oversampling}×", [modes_row(seed, order, oversampling) for seed in seeds])


if __name__ == "__main__":
    main()
