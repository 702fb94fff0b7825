"""Estimating a hidden state from measurements."""

from typing import NamedTuple

import numpy as np

from torchsysid.dynamics.rollout import Loop

WINDOW = 64  # samples that a state is fitted to; an observer takes over after them


class Belief(NamedTuple):
    """What the training data says about the state and the errors.

    Attributes:
        examples: Typical states, of which the first is their mean.
        precision: The inverse of the states' covariance.
        noise: The free-run error's standard deviation, per output.
    """

    examples: np.ndarray
    precision: np.ndarray
    noise: np.ndarray


def fit_state(loop: Loop, belief: Belief, u: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The most probable first state of a short run, by Gauss-Newton on the logistic loss."""
    examples, precision, noise = belief
    if not len(y):
        return examples[0]

    def errors(states: np.ndarray) -> np.ndarray:
        modelled = loop.run(states, np.repeat(u[None], len(states), 0)).y
        return np.nan_to_num((y - np.nan_to_num(modelled, nan=np.inf)) / noise).clip(-1e50, 1e50)

    def cost(states: np.ndarray, e: np.ndarray, beta: np.ndarray) -> np.ndarray:
        offset = states - examples[0]
        return (beta * np.log1p(e**2 / beta)).sum((1, 2)) + (offset @ precision * offset).sum(1)

    states, beta, last = examples, np.full(len(noise), 9.0), np.inf
    for _ in range(20):
        e = errors(states)
        costs = cost(states, e, beta)
        best = int(costs.argmin())
        if states is not examples and costs[-1] - costs[best] < 1e-3 and last <= 9:
            break
        # The cut-off follows the errors down, so that a poor first guess abandons nothing.
        state, beta = states[best], 9 * np.maximum(np.median(e[best] ** 2, 0), 1)
        last = beta.max() if last > beta.max() * 1.01 else 0
        J = loop.jacobian(state, np.ones(len(state)), loop.fixed, noise)(u, y, beta)
        normal = np.nan_to_num(J.T @ J)
        descent = normal[-1, :-1] - precision @ (state - examples[0])
        step = np.linalg.lstsq(normal[:-1, :-1] + precision, descent, rcond=1e-14)[0]
        states = state + np.array([1, 0.4, 0.1, 0])[:, None] * step
    return states[best]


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
        Q = np.diag((size * spread / np.linalg.norm(H)) ** 2)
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
