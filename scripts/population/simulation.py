"""Running a plant, in open loop or under a controller, and the signals that drive it."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from scipy import signal

SETTLING = 300  # ordinary samples at the first input, which precede every record


class Controller(NamedTuple):
    """A PID controller from the first output to the first input, which it keeps within ±1.

    What would have driven that input in open loop is added to it, as a test signal. Each gain may
    be an array, with an entry for each run.
    """

    proportional: float | np.ndarray
    integral: float | np.ndarray
    derivative: float | np.ndarray
    set_point: float = 0.0

    def start(self, h):
        """A function from the measurement and the test signal to the input, sample by sample."""
        accumulated = smoothed = 0.0

        def act(measured, test_signal):
            nonlocal accumulated, smoothed
            error = self.set_point - measured
            accumulated = np.clip(accumulated + h * self.integral * error, -1, 1)
            slope = error - smoothed  # the derivative, filtered over one ordinary sample
            smoothed = smoothed + h * slope
            action = self.proportional * error + accumulated + self.derivative * slope
            return np.clip(action + test_signal, -1, 1)

        return act


def simulate(plant, drive, h, controller=None, disturbance=None, factors=None):
    """The inputs and the undisturbed outputs, each `(samples, channels, runs)`.

    Args:
        plant: A `Plant`.
        drive: The open-loop inputs, `(samples, inputs)`.
        h: The time step.
        controller: If given, it closes the loop. The plant must not have direct feedthrough.
        disturbance: What is added to the first output before the controller sees it.
        factors: On the parameters, `(their number, runs)`; by default the true values are used.
    """
    if factors is None:
        runs = 1 if controller is None else np.size(controller.proportional)
        factors = np.ones((parameter_count(plant), runs))
    p, runs = _parameters(plant, factors), factors.shape[1]
    x = [np.asarray(part, float)[..., None] * np.ones(runs) for part in plant.start]
    delays = np.rint((plant.delays + np.zeros(drive.shape[1])) / h).astype(int)
    channels = np.arange(drive.shape[1])

    first, settling = delays.max(), round(SETTLING / h)
    u = np.pad(drive, ((first + settling, 0), (0, 0)), "edge")[..., None] * np.ones(runs)
    disturbance = np.zeros(len(drive)) if disturbance is None else disturbance
    disturbance = np.pad(disturbance, (first + settling, 0))
    act, outputs = controller and controller.start(h), []
    for k in range(first, len(u)):
        if act:
            present, _ = plant.step(p, x, u[k - delays, channels], h)
            u[k, 0] = act(present[0] + disturbance[k], u[k, 0])
        y, x = plant.step(p, x, u[k - delays, channels], h)
        outputs.append(y)
    return u[first + settling :], np.array(outputs[settling:])


def parameter_count(plant):
    return sum(np.size(value) for value in plant.parameters.values())


def _parameters(plant, factors):
    values, at = {}, 0
    for name, true in plant.parameters.items():
        own = factors[at : at + np.size(true)].reshape(*np.shape(true), -1)
        values[name] = np.asarray(true)[..., None] * own
        at += np.size(true)
    return SimpleNamespace(**values)


def excitation(rng, kind, samples, pace, h):
    """A test signal of one kind. Pulses and switches go from 0 to 1, the others from -1 to 1."""
    hold = pace / h
    if kind == "noise":
        if hold <= 1:
            return rng.uniform(-1, 1, samples)
        lead = round(10 * hold)  # samples in which the filter settles
        noise = signal.lfilter(*signal.butter(2, 0.8 / hold), rng.normal(size=lead + samples))
        return np.tanh(0.7 * noise[lead:] / noise[lead:].std())
    durations = np.rint(hold * rng.uniform(0.3, 2, samples)).astype(int).clip(min=1)
    if kind == "steps":
        return np.repeat(rng.uniform(-1, 1, samples), durations)[:samples]
    if kind == "switch":
        return np.repeat(np.arange(samples) % 2.0, durations)[:samples]
    since_pulse = np.concatenate([np.arange(3 * duration)[::-1] for duration in durations])
    return (since_pulse[:samples] < round(1 / h)).astype(float)


def coloured(rng, shape, pole):
    """First-order noise with a standard deviation of 1 in each column."""
    noise = signal.lfilter([1], [1, -pole], rng.normal(size=shape), axis=0)
    return noise / noise.std(0)
