"""Simulated plants of many kinds, each with a noisy training record and a noise-free test one."""

import numpy as np
from datasets import Benchmark
from scipy import signal

import torchsysid as tsi
from torchsysid.data import plants


def steps(rng, n, hold):
    """Random levels between -1 and 1, each held for about `hold` samples."""
    return np.repeat(rng.uniform(-1, 1, n), rng.integers(1, 2 * hold, n))[:n]


def smooth(rng, n, band):
    """Low-pass noise of unit variance."""
    x = signal.lfilter(*signal.butter(3, band), rng.normal(size=n + 200))[200:]
    return x / x.std()


def simulated(plant, excite, samples, noise, colour=0.0):
    """A maker of benchmarks; the noise is relative to the output's standard deviation."""

    def noisy(rng, u):
        y = plant(u)
        white = rng.normal(size=y.shape) * np.sqrt(1 - colour**2)
        disturbance = signal.lfilter([1], [1, -colour], white, axis=0)
        return tsi.IOData(u=u, y=y + noise * y.std(0) * disturbance)

    def make(seed):
        rng = np.random.default_rng(seed)
        u, u_test = excite(rng, samples), excite(rng, max(samples, 1000))
        train, test, measured = noisy(rng, u), plant(u_test), noisy(rng, u_test)
        return Benchmark([train], [tsi.IOData(u=u_test, y=test)], 50, None, [measured])

    return make


def resonant(u):
    return signal.lfilter([0, 0.2, 0.1], [1, -1.5, 0.8], u)


def dead_time(u):
    return signal.lfilter([0] * 17 + [0.15], [1, -0.85], np.clip(1.5 * u, -0.7, 1))


def wiener(u):
    return np.tanh(1.5 * resonant(u) + 0.3)


def two_inputs(u):
    slow = signal.lfilter([0] * 6 + [0.1], [1, -0.9], u[:, 0])
    fast = resonant(u[:, 1])
    return np.c_[slow + 0.5 * slow * fast, fast - 0.6 * slow**2]


def friction(u):
    """A mass with Coulomb friction, measured by its position: an integrator."""
    speed, position = 0.0, [0.0]
    for force in u[:-1]:
        speed += 0.05 * (force - speed - 0.3 * np.tanh(20 * speed))
        position.append(position[-1] + 0.05 * speed)
    return np.array(position)


def tanks(u):
    """Two tanks in series that drain as square roots and overflow."""
    upper, lower, levels = 0.4, 0.4, []
    for pump in u:
        levels.append(lower)
        flow = 0.04 * np.sqrt(upper)
        upper = np.clip(upper + 0.028 + 0.022 * pump - flow, 0, 0.9)
        lower = np.clip(lower + flow - 0.04 * np.sqrt(lower), 0, 0.8)
    return np.array(levels)


def pendulum(u):
    angle, speed, path = 0.0, 0.0, []
    for torque in u:
        path.append(angle)
        speed += 0.2 * (0.45 * torque - 0.5 * speed - np.sin(angle))
        angle += 0.2 * speed
    return np.array(path)


def closed_loop(seed):
    """A PI controller feeds the measurement noise back into the input; the test is open loop."""
    rng = np.random.default_rng(seed)
    level, integral, inputs, outputs = 0.0, 0.0, [], []
    for target in steps(rng, 2000, 30):
        outputs.append(level + 0.03 * rng.normal())
        integral += 0.08 * (target - outputs[-1])
        inputs.append(0.8 * (target - outputs[-1]) + integral)
        level = 0.9 * level + 0.15 * np.tanh(inputs[-1])
    u = steps(rng, 2000, 15)
    test = tsi.IOData(u=u, y=signal.lfilter([0, 0.15], [1, -0.9], np.tanh(u)))
    return Benchmark([tsi.IOData(u=inputs, y=outputs)], [test], 50, None)


def servo(seed):
    """A slide with friction repeats one motion under tight control; the test adds disturbances."""
    rng = np.random.default_rng(seed)
    levels = np.repeat(rng.uniform(0.03, 0.13, 4), 2) * np.tile([1, 0], 4)
    forth = np.repeat(levels, np.tile([500, 100], 4))
    cycle = np.convolve(np.r_[forth, -forth], np.ones(80) / 80, "same")
    targets = 1e-3 * np.tile(cycle, 4).cumsum()

    def record(pushes):
        position, speed, inputs, outputs = 0.0, 0.0, [], []
        for target, push in zip(targets.tolist(), pushes.tolist(), strict=True):
            outputs.append(round(position, 7))
            inputs.append(200 * (100 * (target - outputs[-1]) - speed) + push)
            speed += 1e-3 * (0.4 * inputs[-1] - 2 * speed - 0.2 * np.tanh(500 * speed) + 0.03)
            position += 1e-3 * speed
        return tsi.IOData(u=inputs, y=outputs)

    pushes = 4.0 * (np.arange(len(targets)) % 1000 >= 500)
    return Benchmark([record(0 * pushes)], [record(pushes)], 20, None)


def duffing(seed):
    """A hardening spring, tested at a larger amplitude than it was recorded at."""
    rng = np.random.default_rng(seed)

    def record(gain, noise):
        force, position, speed, path = gain * smooth(rng, 8 * len(gain), 0.05)[::8], 0.0, 0.0, []
        for push in signal.resample_poly(force, 8, 1).tolist():
            path.append(position)
            speed += 0.08 * (push - 0.12 * speed - position - 0.03 * position**3)
            position += 0.08 * speed
        return tsi.IOData(u=force, y=path[::8] + noise * rng.normal(size=len(gain)))

    train = record(np.full(30_000, 0.5), 0.003)
    return Benchmark([train], [record(np.linspace(0.05, 0.9, 20_000), 0)], 50, None)


def output_error(seed):
    measured, test = plants.output_error(seed=10_000 + seed)
    return Benchmark([plants.output_error(seed=seed)[0]], [test], 50, None, [measured])


def bouc_wen(seed):
    train, test = (plants.bouc_wen(seed=seed + offset) for offset in (0, 10_000))
    return Benchmark([train], [test], 50, None)


def order_20(seed):
    """A random stable plant with 3 inputs and outputs at 40 dB; the test record is noisy too."""
    rng = np.random.default_rng(seed)
    poles = rng.uniform(0.5, 0.97, 10) * np.exp(1j * rng.uniform(0.05, 3, 10))
    B, C = (rng.normal(size=(10, 3, 2)) @ [1, 1j] for _ in range(2))
    u = rng.normal(size=(10_000, 3))
    modes = [signal.lfilter([0, 1], [1, -pole], u @ b) for pole, b in zip(poles, B, strict=True)]
    y = (np.array(modes).T @ C).real
    data = tsi.IOData(u=u, y=y + 0.01 * y.std(0) * rng.normal(size=y.shape))
    return Benchmark([data[:5000]], [data[5000:]], 50, None)


def _white(rng, n):
    return rng.normal(size=n)


def _held(hold):
    return lambda rng, n: steps(rng, n, hold)


def _pair(rng, n):
    return np.c_[steps(rng, n, 12), 0.5 * smooth(rng, n, 0.3)]


PLANTS = {
    "linear": simulated(resonant, _white, 1000, 0.1),
    "linear-coloured": simulated(resonant, _held(8), 1000, 0.3, colour=0.95),
    "linear-80": simulated(resonant, _white, 80, 0.1),
    "wiener-150": simulated(wiener, _held(4), 150, 0.05),
    "wiener-coloured": simulated(wiener, _held(5), 2000, 0.15, colour=0.9),
    "dead-time": simulated(dead_time, _held(10), 1500, 0.05),
    "two-inputs": simulated(two_inputs, _pair, 2000, 0.05),
    "friction": simulated(friction, lambda rng, n: 0.7 * smooth(rng, n, 0.03), 3000, 0.002),
    "tanks": simulated(tanks, lambda rng, n: 0.5 * smooth(rng, n, 0.02).clip(-2, 2), 1000, 0.02),
    "pendulum": simulated(pendulum, lambda rng, n: smooth(rng, n, 0.1).clip(-1.5, 1.5), 1500, 0.05),
    "servo": servo,
    "duffing": duffing,
    "closed-loop": closed_loop,
    "output-error": output_error,
    "bouc-wen": bouc_wen,
    "order-20": order_20,
}
