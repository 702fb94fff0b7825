"""Kinds of plant, each of which draws its parameters from a random generator.

Time is counted in ordinary samples, and inputs lie between -1 and 1. A plant's `step` takes its
parameters `p`, its state `x`, its delayed inputs `u` and the time step `h`, and returns the present
outputs and the next state. Every value has a last axis along which several runs go side by side.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Plant:
    """A plant's equations, and what an experiment needs to know of it.

    Attributes:
        step: `(p, x, u, h) -> (y, next x)`.
        parameters: The true values, by name.
        start: A state near the operating point.
        signals: What drives each input: "steps", "noise", "pulses" or "switch".
        pace: The time for which a test signal should hold its value.
        delays: The dead time of each input, or of each pair of output and input.
        stabiliser: The P, I and D gains of a loop without which the plant runs away.
        integrator: Whether the first output integrates.
    """

    step: Callable
    parameters: dict
    start: list
    signals: tuple[str, ...]
    pace: float
    delays: np.ndarray | int = 0
    stabiliser: tuple[float, float, float] | None = None
    integrator: bool = False


def lag(x, target, time_constant, h):
    """One step of a first-order lag."""
    return target + (x - target) * np.exp(-h / time_constant)


def signs(rng, shape=None):
    return rng.choice([-1.0, 1.0], shape)


def process(rng):
    """Linear: a gain, a lag and a dead time from each input to each output."""
    shape = rng.integers(1, 4), rng.integers(1, 4)
    gains = signs(rng, shape) * rng.uniform(0.5, 2, shape)
    delays = rng.integers(0, 15, shape[1]) + rng.integers(0, 3, shape)

    def step(p, x, u, h):
        (paths,) = x
        return paths.sum(1), [lag(paths, p.gains * u, p.lags, h)]

    parameters = {"gains": gains, "lags": rng.uniform(4, 25, shape)}
    return Plant(step, parameters, [np.zeros(shape)], ("steps",) * shape[1], 20, delays)


def conveyor(rng):
    """Linear: a trim valve that acts at once, and a feed that arrives much later."""

    def step(p, x, u, h):
        (content,) = x
        return [content], [lag(content, p.trim * u[0] + p.feed * u[1], p.lag, h)]

    parameters = {"trim": 1.0, "feed": rng.uniform(0.7, 2), "lag": rng.uniform(1, 6)}
    delays = np.array([0, rng.integers(30, 260)])
    return Plant(step, parameters, [0], ("steps", "steps"), 6, delays)


def valve(rng):
    """An equal-percentage valve that saturates, ahead of a dead time and two lags."""

    def step(p, x, u, h):
        pipe, vessel = x
        flow = p.gain * np.exp(p.curvature * np.minimum(u[0], p.limit))
        return [vessel], [lag(pipe, flow, p.pipe, h), lag(vessel, pipe, p.vessel, h)]

    parameters = {
        "gain": 1.0,
        "curvature": rng.uniform(0.5, 1.5),
        "limit": rng.uniform(0.4, 0.9),
        "pipe": rng.uniform(1, 4),
        "vessel": rng.uniform(5, 15),
    }
    return Plant(step, parameters, [1, 1], ("steps",), 15, rng.integers(0, 20))


def tanks(rng):
    """Two tanks in series that drain as square roots. The upper one can overflow."""
    measured = slice(rng.integers(1, 3))

    def step(p, x, u, h):
        upper, lower = x
        between, out = p.upper * np.sqrt(upper), p.lower * np.sqrt(lower)
        filled = np.clip(upper + h * (p.feed + p.pump * u[0] - between), 0, p.height)
        return [lower, upper][measured], [filled, np.maximum(lower + h * (between - out), 0)]

    drain = rng.uniform(0.06, 0.14)
    parameters = {
        "upper": drain,
        "lower": drain * rng.uniform(0.8, 1.3),
        "feed": 0.7 * drain,
        "pump": 0.5 * drain,
        "height": rng.uniform(0.8, 1.2),
    }
    return Plant(step, parameters, [0.5, 0.5], ("steps",), 25)


def reactor(rng):
    """A stirred tank whose reaction speeds up with temperature. Inputs: heating and feed flow."""

    def step(p, x, u, h):
        heat, reactant = x
        flow = p.flow * (1 + 0.6 * u[1])
        rate = p.rate * np.exp(p.activation * heat) * reactant
        warming = p.cooling * (u[0] - heat) - flow * heat + p.release * rate
        return [heat, reactant], [heat + h * warming, reactant + h * (flow * (1 - reactant) - rate)]

    parameters = {
        "flow": rng.uniform(0.04, 0.08),
        "rate": rng.uniform(0.03, 0.06),
        "activation": rng.uniform(0.8, 1.5),
        "cooling": rng.uniform(0.08, 0.15),
        "release": rng.uniform(0.3, 1),
    }
    return Plant(step, parameters, [0, 0.5], ("steps", "steps"), 15)


def neutralisation(rng):
    """Mixing, followed by a titration curve: a Wiener plant."""

    def step(p, x, u, h):
        mixed, sensed = x
        acidity = p.span * np.arcsinh(p.steepness * sensed + p.bias)
        return [acidity], [lag(mixed, u[0], p.mixing, h), lag(sensed, mixed, p.sensor, h)]

    parameters = {
        "span": 1.0,
        "steepness": rng.uniform(3, 12),
        "bias": signs(rng) * rng.uniform(0.3, 2),
        "mixing": rng.uniform(4, 12),
        "sensor": rng.uniform(0.5, 3),
    }
    return Plant(step, parameters, [0, 0], ("steps",), 10, rng.integers(0, 6))


def dosing(rng):
    """A dilution valve, and doses that pass the analyser as short pulses after a dead time."""

    def step(p, x, u, h):
        level, pulse = x
        after = [lag(level, p.dilution * u[0], p.mixing, h), lag(pulse, u[1], p.spreading, h)]
        return [level + p.dose * pulse], after

    parameters = {
        "dilution": 1.0,
        "mixing": rng.uniform(3, 10),
        "dose": rng.uniform(2, 5),
        "spreading": rng.uniform(0.15, 0.5),
    }
    delays = np.array([0, rng.integers(6, 30)])
    return Plant(step, parameters, [0, 0], ("steps", "pulses"), 15, delays)


def furnace(rng):
    """Three zones that conduct and radiate, with a burner at each end."""

    def step(p, x, u, h):
        (zones,) = x
        flows = p.conduction * (zones[:-1] - zones[1:])
        burners = p.burners * (1 + 0.8 * u)
        gained = np.stack([burners[0] - flows[0], flows[0] - flows[1], burners[1] + flows[1]])
        return zones, [zones + h * (gained - p.radiation * zones**4)]

    parameters = {
        "conduction": rng.uniform(0.03, 0.1, 2),
        "burners": rng.uniform(0.02, 0.04, 2),
        "radiation": rng.uniform(0.015, 0.03, 3),
    }
    return Plant(step, parameters, [np.ones(3)], ("steps", "steps"), 25, rng.integers(0, 5, 2))


def split_range(rng):
    """One signal switches between a heater and a cooler, which differ in strength and speed."""

    def step(p, x, u, h):
        wall, room = x
        heating = u[0] > 0
        target = np.where(heating, p.heater, p.cooler) * u[0]
        speed = np.where(heating, p.warming, p.chilling)
        return [room], [lag(wall, target, speed, h), lag(room, wall, p.room, h)]

    parameters = {
        "heater": 1.0,
        "cooler": rng.uniform(0.3, 0.7),
        "warming": rng.uniform(3, 8),
        "chilling": rng.uniform(10, 20),
        "room": rng.uniform(2, 6),
    }
    return Plant(step, parameters, [0, 0], ("steps",), 20, rng.integers(0, 5))


def runaway(rng):
    """An exothermic bed at its unstable operating point, which a PI controller holds."""
    growth = rng.uniform(0.02, 0.1)

    def step(p, x, u, h):
        (heat,) = x
        return [heat], [heat + h * (p.growth * np.sinh(heat) + p.jacket * u[0])]

    parameters = {"growth": growth, "jacket": 0.3}
    return Plant(step, parameters, [0], ("steps",), 12, stabiliser=(1.2, 0.04, 0.0))


def _mass(acceleration, x, h):
    """One step of a position and a speed, by two semi-implicit Euler steps."""
    position, speed = x
    for _ in range(2):
        speed = speed + h / 2 * acceleration(position, speed)
        position = position + h / 2 * speed
    return [position, speed]


def spring(rng):
    """A mass on a hardening spring."""

    def step(p, x, u, h):
        def acceleration(position, speed):
            force = p.gain * u[0] - position - p.hardening * position**3
            return p.frequency**2 * force - 2 * p.damping * p.frequency * speed

        return [x[0]], _mass(acceleration, x, h)

    parameters = {
        "gain": 1.0,
        "hardening": rng.uniform(0.2, 1),
        "frequency": rng.uniform(0.2, 0.5),
        "damping": rng.uniform(0.1, 0.3),
    }
    return Plant(step, parameters, [0, 0], ("noise",), 3)


def contact(rng):
    """A mass on a soft spring that hits a stiff stop."""

    def step(p, x, u, h):
        def acceleration(position, speed):
            force = p.gain * u[0] - position - p.stop * np.maximum(position - p.gap, 0)
            return p.frequency**2 * force - 2 * p.damping * p.frequency * speed

        return [x[0]], _mass(acceleration, x, h)

    parameters = {
        "gain": 1.0,
        "stop": rng.uniform(5, 20),
        "gap": rng.uniform(0.15, 0.5),
        "frequency": rng.uniform(0.15, 0.3),
        "damping": rng.uniform(0.25, 0.5),
    }
    return Plant(step, parameters, [0, 0], ("noise",), 5)


def backlash(rng):
    """Hysteresis: a motor turns a load through a gear with play."""

    def step(p, x, u, h):
        motor, gear, load = x
        gear = np.clip(gear, motor - p.play, motor + p.play)
        return [load], [lag(motor, u[0], p.motor, h), gear, lag(load, p.ratio * gear, p.load, h)]

    parameters = {
        "ratio": 1.0,
        "play": rng.uniform(0.05, 0.2),
        "motor": rng.uniform(1, 4),
        "load": rng.uniform(1, 5),
    }
    return Plant(step, parameters, [0, 0, 0], ("noise",), 12)


def slide(rng):
    """An integrator: the position of a driven mass with viscous and Coulomb friction."""

    def step(p, x, u, h):
        position, speed = x
        force = p.gain * u[0] - p.friction * np.tanh(8 * speed)
        return [position], [position + 0.05 * h * speed, lag(speed, force, p.inertia, h)]

    parameters = {"gain": 1.0, "friction": rng.uniform(0.05, 0.25), "inertia": rng.uniform(4, 12)}
    return Plant(step, parameters, [0, 0], ("noise",), 15, integrator=True)


def pendulum(rng):
    """An inverted pendulum, which a PD controller holds upright."""

    def step(p, x, u, h):
        def acceleration(angle, speed):
            return p.gravity * np.sin(angle) + p.torque * u[0] - p.friction * speed

        return [x[0]], _mass(acceleration, x, h)

    parameters = {"gravity": rng.uniform(0.004, 0.012), "torque": 0.04, "friction": 0.05}
    return Plant(step, parameters, [0, 0], ("steps",), 15, stabiliser=(1.0, 0.0, 5.0))


def structure(rng):
    """Linear: many lightly damped modes between shakers and displacement sensors."""
    modes, n_u, n_y = rng.integers(4, 9), rng.integers(1, 3), rng.integers(1, 4)

    def step(p, x, u, h):
        (amplitudes,) = x
        pole = np.exp(h * p.frequencies * (1j - p.damping))
        force = (p.shakers * u).sum(1)
        return (p.sensors * amplitudes.real).sum(1), [force + pole * (amplitudes - force)]

    parameters = {
        "frequencies": np.geomspace(0.25, 2, modes) * rng.uniform(0.92, 1.08, modes),
        "damping": rng.uniform(0.015, 0.05, modes),
        "shakers": rng.normal(size=(modes, n_u)),
        "sensors": rng.normal(size=(n_y, modes)),
    }
    return Plant(step, parameters, [np.zeros(modes)], ("noise",) * n_u, 1)


def motor(rng):
    """Linear: a DC motor's speed and current, under a voltage and a load torque."""

    def step(p, x, u, h):
        speed, current = x
        torque = p.torque * current - p.load * u[1]
        driven = p.conductance * (u[0] - p.back_emf * speed)
        return x, [lag(speed, torque, p.inertia, h), lag(current, driven, p.inductance, h)]

    parameters = {
        "torque": rng.uniform(2, 5),
        "load": rng.uniform(0.5, 2),
        "conductance": 1.0,
        "back_emf": rng.uniform(0.6, 1),
        "inertia": rng.uniform(20, 50),
        "inductance": rng.uniform(1, 4),
    }
    return Plant(step, parameters, [0, 0], ("steps", "steps"), 10)


def rectifier(rng):
    """Switching: a diode charges a capacitor quickly, and a load drains it slowly."""

    def step(p, x, u, h):
        (voltage,) = x
        source = p.gain * (1 + u[0]) - p.drop
        charged = np.maximum(lag(voltage, source, p.charging, h), voltage)
        return [voltage], [lag(charged, 0, p.draining, h)]

    parameters = {
        "gain": 1.0,
        "drop": rng.uniform(0.1, 0.5),
        "charging": rng.uniform(1, 3),
        "draining": rng.uniform(10, 30),
    }
    return Plant(step, parameters, [0.5], ("noise",), 5)


def inrush(rng):
    """Pulses: a load whose current has a short peak each time that it is switched on."""

    def step(p, x, u, h):
        charge, current = x
        peak = p.peak * u[0] * (1 - charge)
        after = [lag(charge, u[0], p.charging, h), lag(current, p.load * u[0], p.winding, h)]
        return [current + peak], after

    parameters = {
        "peak": rng.uniform(3, 6),
        "load": 1.0,
        "charging": rng.uniform(0.1, 0.4),
        "winding": rng.uniform(0.3, 3),
    }
    return Plant(step, parameters, [0, 0], ("switch",), 25, rng.integers(1, 10))


SMOOTH = spring, furnace, reactor, neutralisation  # nonlinear, stable, and with no limit or switch
KINDS = (
    process,
    spring,
    valve,
    motor,
    dosing,
    slide,
    furnace,
    rectifier,
    conveyor,
    runaway,
    tanks,
    structure,
    inrush,
    reactor,
    backlash,
    split_range,
    pendulum,
    neutralisation,
    contact,
)
