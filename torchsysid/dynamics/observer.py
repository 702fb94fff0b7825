"""Estimating a hidden state from measurements."""

from typing import NamedTuple

import numpy as np

from torchsysid.data.gaps import bridged
from torchsysid.dynamics.rollout import Loop
from torchsysid.dynamics.scenarios import rms
from torchsysid.training.loss import RUN

WINDOW = 64  # samples that a state is fitted to; an observer takes over after them
CUTOFF = 9.0  # β, in noise variances
STARTS = 4


class Belief(NamedTuple):
    """What the training data says about the state and the errors.

    Attributes:
        examples: Typical states, of which the first is their mean.
        precision: The inverse of the states' covariance, times the errors' `redundancy`.
        noise: The size of the errors that no choice of state can remove, per output.
    """

    examples: np.ndarray
    precision: np.ndarray
    noise: np.ndarray


def error_sizes(errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The root mean square of a free run's errors, and of what a fresh state would leave of them.

    Over a short stretch, the state of a slow plant can absorb an offset and a trend.
    """
    whole = rms(errors)
    if len(errors) < RUN:
        return whole, whole
    filled = np.nan_to_num(bridged(errors).T)
    runs = filled[:, : len(errors) // RUN * RUN].reshape(len(filled), -1, RUN)
    lines = np.linalg.qr(np.vander(np.arange(RUN), 2))[0]
    sizes = (runs - runs @ lines @ lines.T).std(2)
    return whole, np.quantile(sizes, 0.75, axis=1)  # a few runs span the end of a piece


def fit_state(loop: Loop, belief: Belief, u: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The most probable first state of a short run, by Gauss-Newton on the logistic loss."""
    (examples, precision, noise), ones = belief, np.ones(belief.examples.shape[1])
    if not len(y):
        return examples[0]

    def errors(states: np.ndarray) -> np.ndarray:
        modelled = loop.run(states, np.repeat(u[None], len(states), 0)).y
        return np.where(y == y, np.fmax(np.fmin((y - modelled) / noise, 1e50), -1e50), 0)

    def cost(states: np.ndarray, e: np.ndarray, beta: np.ndarray) -> np.ndarray:
        offset = states - examples[0]
        return (beta * np.log1p(e**2 / beta)).sum((1, 2)) + (offset @ precision * offset).sum(1)

    def descend(state: np.ndarray, e: np.ndarray) -> tuple[float, np.ndarray]:
        for _ in range(20):
            # The cut-off follows the errors down, so that a poor first guess abandons nothing.
            size = np.maximum(np.sort(np.abs(e), 0)[len(e) // 2], 1)
            beta, rows = CUTOFF * size**2, loop.jacobian(state, ones, loop.fixed, noise * size)
            J = rows(u, y, CUTOFF + 0 * size) * np.tile(size, len(y))[:, None]
            normal = J.T @ J
            if not np.abs(normal).max() < 1e100:
                break
            descent = normal[-1, :-1] - precision @ (state - examples[0])
            step = np.linalg.solve(normal[:-1, :-1] * steadier + precision, descent)
            trials = state + np.array([0, 1, 0.4, 0.1])[:, None] * step
            costs = cost(trials, found := errors(trials), beta)
            state, e = trials[costs.argmin()], found[costs.argmin()]
            if costs[0] - costs.min() < 0.01:
                break
        return float(cost(state[None], e[None], np.array(CUTOFF))[0]), state

    # A nonlinear plant's cost has several valleys: try on until one fits as well as it should.
    first, results, steadier = errors(examples), [], 1 + 1e-13 * np.eye(len(precision))
    for i in cost(examples, first, np.array(100 * CUTOFF)).argsort()[:STARTS]:
        results.append(descend(examples[i], first[i]))
        if results[-1][0] < 1.5 * y.size + len(precision) or not loop.net.weights.size:
            break
    return min(results, key=lambda result: result[0])[1]


def observer_gain(
    loop: Loop,
    A: np.ndarray,
    C: np.ndarray,
    spread: np.ndarray,
    noise: np.ndarray,
    run: tuple[np.ndarray, ...],
) -> np.ndarray:
    """The steady Kalman gain, in `rollout`'s layout, that predicts a training run best.

    Args:
        loop: The model.
        A: Its typical linearisation, with `C`.
        spread: The shape of the process noise; its size is searched for.
        noise: The free-run error's standard deviation.
        run: A first state, and the inputs and outputs after it.
    """
    from scipy.linalg import solve_discrete_are

    (state, u, y), H, A = run, C / noise[:, None], A * (1 - 1e-7)
    gains = [np.zeros((len(C), len(A)))]
    for size in 10.0 ** np.arange(-3, 4):
        Q = np.diag((size * spread / (np.linalg.norm(H) or 1)) ** 2)
        try:
            P = solve_discrete_are(A.T, H.T, Q, np.eye(len(H)))
        except (np.linalg.LinAlgError, ValueError):
            continue
        gains.append(np.linalg.solve(H @ P @ H.T + np.eye(len(H)), H @ P @ A.T) / noise[:, None])
    candidates = [np.c_[gain, 5 * noise] for gain in gains]
    ahead = min(10, len(u))
    windows = np.arange(0, len(u) - ahead + 1, 7)[:, None] + np.arange(ahead)

    def error(gain: np.ndarray) -> float:
        path = loop.run(state[None], u[None], True, y[None], gain).path[0]
        modelled = np.nan_to_num(loop.run(path[windows[:, 0]], u[windows]).y, nan=np.inf)
        size = np.nan_to_num(np.abs(y[windows] - modelled) / noise).clip(max=100)
        return float(np.log((size**2).mean((0, 2)) + 1e-20).mean())

    return min(candidates, key=error)
