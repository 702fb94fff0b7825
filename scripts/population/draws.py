"""From a seed to a plant, an experiment on it, and the records that a user would have."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from plants import KINDS
from simulation import Controller, coloured, excitation, simulate

import torchsysid as tsi

NOISE = 0.03  # white, on every output, like all sizes here relative to its open-loop deviation
TEST_SIGNAL = 0.5  # of the input's range, where it is added to a controller's action
MOST_INPUTS = 6
FRESH_SAMPLES = 1500  # ordinary ones, on which the true error is measured


@dataclass(frozen=True)
class Experiment:
    """How the records are made.

    Attributes:
        samples: Of the training record. The test record has half as many, and at least 300.
        disturbance: The size of a first-order disturbance on each output, and `pole` its pole.
        loop: Whether a controller is on, and `test_signal` whether its action is added to.
        few_steps: Whether each input only takes a few steps.
        h: The time step, in ordinary samples.
        faults: Whether the outputs have spikes and gaps, and an input has a gap.
        slow: Whether the first output is measured at every tenth sample only.
    """

    name: str
    samples: int = 2000
    disturbance: float = 0.0
    pole: float = 0.0
    loop: bool = False
    test_signal: bool = True
    few_steps: bool = False
    h: float = 1.0
    faults: bool = False
    slow: bool = False


EXPERIMENTS = (
    Experiment("clean"),
    Experiment("coloured noise", disturbance=0.1, pole=0.9),
    Experiment("drift", disturbance=0.5, pole=0.997),
    Experiment("feedback, test signal", disturbance=0.25, pole=0.98, loop=True),
    Experiment("feedback alone", disturbance=0.25, pole=0.98, loop=True, test_signal=False),
    Experiment("a few steps", samples=300, few_steps=True),
    Experiment("oversampled", samples=4000, h=0.2),
    Experiment("spikes and gaps", faults=True),
    Experiment("slow output", slow=True),
)


class Recording(NamedTuple):
    """What drove the plant, its inputs and its measured outputs, in the plant's own units."""

    drive: np.ndarray
    u: np.ndarray
    y: np.ndarray


class Draw:
    """Consecutive seeds go through all experiments, and through all kinds of plant."""

    def __init__(self, seed):
        self.seed, self.experiment = seed, EXPERIMENTS[seed % len(EXPERIMENTS)]
        self.rng = rng = np.random.default_rng([seed, 0])
        self.kind = KINDS[seed % len(KINDS)]
        self.plant = self.kind(rng)
        if self.experiment.loop and self.plant.signals[0] == "switch":  # no PI controller does that
            self.kind = KINDS[0]
            self.plant = self.kind(rng)
        self.used = len(self.plant.signals)
        unused = min(rng.choice([0, 0, 0, 1, 2, 3]), MOST_INPUTS - self.used)
        self.signals = self.plant.signals + ("steps",) * unused
        self.adjustable = np.isin(self.signals, ["steps", "noise"])

        self.stabiliser = self.plant.stabiliser and Controller(*self.plant.stabiliser)
        _, usual = self.response(self._drive(rng, self.experiment.samples))
        self.size = usual.std(0)
        self.controller = self.stabiliser or (self._tuned() if self.experiment.loop else None)
        self.training = self._record(self.experiment.samples)
        self.testing = self._record(max(self.experiment.samples // 2, 300), self.training)

        # Plants have units and operating points of their own.
        self.u_unit = np.where(self.adjustable, 10 ** rng.uniform(-1, 2, len(self.signals)), 1)
        self.u_level = self.adjustable * self.u_unit * rng.uniform(0, 5, len(self.signals))
        self.y_unit = 10 ** rng.uniform(-2, 2, len(self.size))
        self.y_level = self.y_unit * rng.uniform(-10, 10, len(self.size))

    def data(self, u, y):
        """Signals as the user sees them."""
        return tsi.IOData(u=u * self.u_unit + self.u_level, y=y * self.y_unit + self.y_level)

    @property
    def train(self):
        return self.data(self.training.u, self.training.y)

    @property
    def test(self):
        return self.data(self.testing.u, self.testing.y)

    @property
    def test_in_range(self):
        """Whether 99% of the test's samples lie in the training record's range of inputs."""
        low, high = np.nanmin(self.training.u, 0), np.nanmax(self.training.u, 0)
        return bool(((self.testing.u < low) | (self.testing.u > high)).any(1).mean() <= 0.01)

    @cached_property
    def fresh_drive(self):
        """A new test signal within the training range, which the true error is measured on."""
        rng = np.random.default_rng([self.seed, 1])
        drive = self._drive(rng, round(FRESH_SAMPLES / self.experiment.h))
        low, high = np.nanmin(self.training.u, 0), np.nanmax(self.training.u, 0)
        within = np.where(self.adjustable, (low + high) / 2 + (high - low) / 2 * drive, drive)
        if self.stabiliser:  # the loop adds to it, and overshoots
            within[:, 0] = drive[:, 0] * (high[0] - low[0]) / 2
        return within

    def response(self, drive, factors=None):
        """The inputs and the undisturbed outputs in open loop, or in the stabilising loop."""
        return self._run(drive, self.stabiliser, factors=factors)

    def _run(self, drive, controller, **options):
        u, y = simulate(self.plant, drive[:, : self.used], self.experiment.h, controller, **options)
        return np.c_[u[..., 0], drive[:, self.used :]], y[..., 0]

    def _drive(self, rng, samples):
        pace, h = self.plant.pace, self.experiment.h
        drive = np.stack([excitation(rng, kind, samples, pace, h) for kind in self.signals], 1)
        if self.stabiliser:
            drive[:, 0] *= TEST_SIGNAL
        return drive

    def _few_steps(self, samples, earlier):
        """Each input takes one to four steps; in a test, between the levels of the training."""
        drive = self._drive(self.rng, samples)
        for i in np.flatnonzero(self.adjustable):
            count = self.rng.integers(1, 5)
            times = np.sort(self.rng.choice(np.arange(10, samples - 40), count, replace=False))
            if earlier is None:
                levels = self.rng.permutation(np.linspace(-0.8, 0.8, count + 1))
                levels *= TEST_SIGNAL if self.stabiliser and i == 0 else 1
            else:
                levels = np.resize(self.rng.permutation(np.unique(earlier.drive[:, i])), count + 1)
            drive[:, i] = levels[np.searchsorted(times, np.arange(samples), "right")]
        return drive

    def _record(self, samples, earlier=None):
        """A recording, whose test signals stay within those of an `earlier` one."""
        rng, experiment = self.rng, self.experiment
        if experiment.few_steps:
            drive = self._few_steps(samples, earlier)
        else:
            drive = self._drive(rng, samples)
        if not experiment.test_signal:
            drive[:, 0] = 0
        elif experiment.loop and not self.stabiliser:
            drive[:, 0] *= TEST_SIGNAL
        if earlier is not None:
            drive = drive.clip(earlier.drive.min(0), earlier.drive.max(0))

        shape = samples, len(self.size)
        errors = NOISE * rng.normal(size=shape)
        errors += experiment.disturbance * coloured(rng, shape, experiment.pole)
        errors *= self.size
        u, y = self._run(drive, self.controller, disturbance=errors[:, 0])
        y = y + errors
        if experiment.faults:
            self._add_faults(u, y)
        if experiment.slow:
            y[np.arange(samples) % 10 > 0, 0] = np.nan
        return Recording(drive, u, y)

    def _add_faults(self, u, y):
        """Spikes of 2 to 6 deviations in 0.3 to 3% of the samples, 3% missing, and two outages."""
        rng = self.rng
        spikes = rng.random(y.shape) < 10 ** rng.uniform(-2.5, -1.5)
        y += spikes * rng.choice([-1, 1], y.shape) * rng.uniform(2, 6, y.shape) * self.size
        y[rng.random(y.shape) < 0.03] = np.nan
        for channels in (u, y):
            start = rng.integers(len(y) // 4, 3 * len(y) // 4)
            channels[start : start + rng.integers(5, 40)] = np.nan

    def _tuned(self):
        """A PI controller with half the gains of the one that rejects the disturbance best."""
        experiment, samples = self.experiment, 800
        drive = np.zeros((samples, len(self.signals)))
        set_point = self.response(drive)[1][-1, 0]
        disturbance = experiment.disturbance * coloured(self.rng, samples, experiment.pole)
        disturbance = self.size[0] * (disturbance + NOISE * self.rng.normal(size=samples))

        gains = np.outer([-1, 1], np.geomspace(0.02, 3, 12)).ravel() / self.size[0]
        gain, reset_time = (grid.ravel() for grid in np.meshgrid(gains, [3, 6, 12, 25, 50, 100]))
        trials = Controller(gain, gain / reset_time, 0.0, set_point)
        u, y = simulate(self.plant, drive[:, : self.used], experiment.h, trials, disturbance)
        error = (y[:, 0] + disturbance[:, None] - set_point) / self.size[0]
        best = np.argmin(np.mean(error**2 + 0.01 * u[:, 0] ** 2, 0))
        return Controller(gain[best] / 2, gain[best] / reset_time[best] / 2, 0.0, set_point)
