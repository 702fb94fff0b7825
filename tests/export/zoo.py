"""One small fitted model of every kind. Each is fitted once, and must not be changed."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

import torchsysid as tsi
from torchsysid.data import plants
from torchsysid.kernels import Gaussian, Linear, Polynomial

TRAIN, START, STEPS = 300, 40, 1000
LAGS = tsi.Lags(y=2, u=[0, 1])


def siso(rest=0.0):
    data = plants.output_error(TRAIN + START + STEPS, snr_db=40)[0]
    return tsi.IOData(u=data.u + rest, y=data.y + rest, dt=0.1, inputs=["valve"], outputs=["level"])


def mimo():
    u = np.random.default_rng(0).uniform(-1, 1, (TRAIN + START + STEPS, 2))
    data = plants.coupled(u, noise=0.01)
    return tsi.IOData(u=data.u * torch.tensor([1e5, 1e-3]), y=data.y * torch.tensor([1e-3, 1e5]))


def series():
    k = np.arange(TRAIN + START + STEPS)
    return tsi.IOData(y=3 + 0.99**k * np.sin(0.3 * k))


def spring(samples=TRAIN + START + STEPS, seed=0, amplitude=1.0):
    """A mass on a damper and a hardening spring, under a random force."""
    rng = np.random.default_rng(seed)
    u, y = amplitude * rng.uniform(-1, 1, samples), np.zeros(samples)
    for k in range(2, samples):
        y[k] = 1.2 * y[k - 1] - 0.7 * y[k - 2] - 0.15 * y[k - 1] ** 3 + 0.25 * u[k - 1]
    return tsi.IOData(u=u, y=y + 0.002 * rng.normal(size=samples))


def narx(regressor, lags=LAGS):
    return lambda: tsi.NARX(regressor, lags)


SUM = Linear(columns=[0]) + Gaussian(1.5, columns=[1, 2]) + Polynomial(2, columns=[2, 3])
RECIPES = {
    "rbfn": (narx(tsi.RBFN(n_centers=12, epochs=5)), siso),
    "gaussian": (narx(tsi.LSSVM(Gaussian(2.0), 100)), siso),
    "polynomial": (narx(tsi.LSSVM(Polynomial(3), 1), tsi.Lags(y=1, u=[0])), siso),
    "linear": (narx(tsi.LSSVM(Linear(), 100), tsi.Lags(y=[1, 3], u=[2, 5])), siso),
    "sum": (narx(tsi.LSSVM(SUM, 100)), siso),
    "svr": (narx(tsi.SVR()), siso),
    "iv4": (lambda: tsi.IV4LSSVM(SUM, LAGS, 100, 100), siso),
    "cancelling": (
        narx(tsi.LSSVM(Linear(columns=[0, 1]) + Gaussian(2.0, columns=[2]), 1e6, solver="lowrank")),
        siso,
    ),
    "resting": (narx(tsi.RBFN(n_centers=5, epochs=2)), lambda: siso(350.0)),
    "unscaled": (
        lambda: tsi.NARX(tsi.LSSVM(Gaussian(1.0), 100), LAGS, scale=False),
        lambda: siso(350.0),
    ),
    "one centre": (narx(tsi.RBFN(n_centers=1, epochs=0), tsi.Lags(y=1, u=[0])), siso),
    "fir": (narx(tsi.RBFN(n_centers=4, epochs=0), tsi.Lags(u=[0, 1, 2])), siso),
    "static": (narx(tsi.LSSVM(Gaussian(0.5), 100), tsi.Lags(u=[0])), siso),
    "no input": (narx(tsi.RBFN(n_centers=3, epochs=0), tsi.Lags(y=2)), series),
    "mimo": (narx(tsi.RBFN(n_centers=8, epochs=5), tsi.Lags(y=1, u=1)), mimo),
    "state space": (lambda: tsi.StateSpace(2, 5, projection=2, epochs=3), siso),
    "linear state space": (lambda: tsi.StateSpace(3, 0, epochs=2), mimo),
    "free state space": (lambda: tsi.StateSpace(2, 0, epochs=2), series),
    "modal": (
        lambda: tsi.StateSpace(3, 3, projection=2, channels=2, tail=3, delay=[0, 1], epochs=3),
        mimo,
    ),
    "tail alone": (
        lambda: tsi.StateSpace(2, 0, projection=1, channels=1, tail=3, epochs=3),
        spring,
    ),
}
NAMES = list(RECIPES)


class Case(NamedTuple):
    """A model, the samples that start it, and its free run from there."""

    model: torch.nn.Module
    head: tsi.IOData
    state: np.ndarray
    u: np.ndarray
    y: np.ndarray

    def error(self, y):
        """The largest gap to the free run, in output standard deviations."""
        return float((np.abs(np.asarray(y) - self.y) / self.scale).max())

    @property
    def scale(self):
        return self.model.std[: self.model.n_y].numpy()


@cache
def case(name):
    build, record = RECIPES[name]
    data = record()
    model, test = build().fit(data[:TRAIN]), data[TRAIN:] if data.n_u else data[: START + STEPS]
    with torch.no_grad():
        state, y = model.initial_state(test[:START]), model.simulate(test, test.y[:START])
    return Case(model, test[:START], state.numpy(), test.u[START:].numpy(), y.numpy())


def free_run(step, state, u):
    """The outputs of `step(state, u) -> (y, next state)` over a record."""
    outputs = []
    for now in u:
        y, state = step(state, now)
        outputs.append(np.asarray(y))
    return np.array(outputs)
