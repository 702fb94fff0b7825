"""Generated problems, and the errors of solutions to them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.signal import lfilter

import torchsysid as tsi
from torchsysid.support.jit import jit

WINDOW = 20  # the measured samples that a test run starts from


class Surface(NamedTuple):
    """Standard normal rows, a smooth function of them with 10% noise, and noise-free test rows."""

    X: np.ndarray
    y: np.ndarray
    points: np.ndarray
    truth: np.ndarray

    @classmethod
    def draw(cls, rows: int, features: int) -> Surface:
        rng = np.random.default_rng(features)
        directions = rng.normal(size=(features, 3)) / features**0.5
        X = rng.normal(size=(1000 + rows, features))
        a, b, c = (X @ directions).T
        y = np.sin(2 * a) + b * np.tanh(c) + np.exp(-(c**2))
        return cls(X[1000:], y[1000:] + 0.1 * y.std() * rng.normal(size=rows), X[:1000], y[:1000])

    def error(self, model: Any) -> float:
        """The NRMSE on the test rows."""
        return nrmse(self.truth, getattr(model, "predict", model)(self.points))

    def distance(self, ours: Any, theirs: Any) -> float:
        """The largest difference on the test rows from a scikit-learn estimator."""
        return abs(array(ours(self.points))[:, 0] - theirs.predict(self.points)).max()


class Plant(NamedTuple):
    """Coupled nonlinear second-order loops with output noise, and a noise-free test record."""

    train: tsi.IOData
    test: tsi.IOData
    window: int = WINDOW

    @classmethod
    def draw(
        cls, samples: int, n_u: int = 1, n_y: int = 1, device: Any = None, noise: float = 0.02
    ) -> Plant:
        rng = np.random.default_rng([n_u, n_y])
        first, second = rng.normal(size=(2, n_u, n_y)) / n_u**0.5
        radius, angle = rng.uniform(0.5, 0.7, n_y), rng.uniform(0.5, 1.2, n_y)
        u = rng.uniform(-1.5, 1.5, (2000 + samples, n_u))
        a, b = np.roll(u, 1, 0) @ (first + np.sign(first) / n_u**0.5), np.roll(u, 2, 0) @ second
        y = np.tanh(a) + 0.3 * a * np.tanh(b)
        _close_loops(y, 2 * radius * np.cos(angle), -(radius**2))
        measured = y[2000:] + noise * y.std(0) * rng.normal(size=(samples, n_y))
        train, test = tsi.IOData(u=u[2000:], y=measured), tsi.IOData(u=u[:2000], y=y[:2000])
        return cls(train.to(device), test)

    def __str__(self) -> str:
        data = self.train
        return f"{len(data):,} samples" + f", {data.n_u} in, {data.n_y} out" * (data.n_u > 1)

    def error(self, model: Any) -> float:
        """The NRMSE of the free run on the test record."""
        try:
            u, y, n = self.test.u, self.test.y, self.window
            return nrmse(y[n:], model.simulate(u, y[:n]))
        except tsi.errors.DivergenceError:
            return np.inf


def linear_plant(samples: int, order: int, channels: int, device: Any = None) -> Plant:
    """Modes with 2 to 20% damping under white inputs, with 5% output noise."""
    rng = np.random.default_rng(order)
    count, length = order // 2, 2000 + samples
    frequencies = np.linspace(0.1, 1.5, count) * rng.uniform(0.97, 1.03, count)
    poles = np.exp(frequencies * (1j - 10 ** rng.uniform(-1.7, -0.7, count)))
    u = rng.normal(size=(length, channels))
    modes = [lfilter([0, 1], [1, -pole], u @ rng.normal(size=channels)).imag for pole in poles]
    y = (np.transpose(modes) / np.std(modes, 1)) @ rng.normal(size=(count, channels))
    measured = y[2000:] + 0.05 * y.std(0) * rng.normal(size=(samples, channels))
    train, test = tsi.IOData(u=u[2000:], y=measured), tsi.IOData(u=u[:2000], y=y[:2000])
    return Plant(train.to(device), test, window=500)


@jit
def _close_loops(y: np.ndarray, a1: np.ndarray, a2: np.ndarray) -> None:
    for k in range(2, len(y)):
        for o in range(y.shape[1]):
            y[k, o] += a1[o] * y[k - 1, o] + a2[o] * y[k - 2, o] - 0.2 * np.sin(y[k - 1, o - 1])


@np.errstate(all="ignore")  # a run may diverge
def nrmse(truth: Any, estimate: Any) -> float:
    """The RMSE over the standard deviation, averaged over outputs."""
    truth, estimate = (array(values).reshape(len(truth), -1) for values in (truth, estimate))
    return float(np.mean(np.sqrt(np.mean((truth - estimate) ** 2, 0)) / truth.std(0)))


def array(values: Any) -> np.ndarray:
    """As NumPy, from any device."""
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)
