"""A linear state-space model by subspace identification."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

MAX_ROWS = 6000


def subspace(
    signals: Sequence[np.ndarray], n_y: int, order: int, offsets: np.ndarray, radius: float
) -> np.ndarray:
    """Take as state the `order` functions of the past that best predict the future outputs.

    Args:
        signals: Standardised stretches of `[y, u]`, each longer than `2 * offsets[-1] + 2`.
        n_y: The number of outputs.
        order: The number of states.
        offsets: The samples that make up the future, from 0; the past is their mirror image.
        radius: Poles beyond it are moved onto it.

    Returns:
        `M` such that `[x[k+1], y[k]] = [x[k], u[k], 1] @ M`, for states of unit covariance.
    """
    reach = int(offsets[-1]) + 1
    joined, edges = np.concatenate(signals), np.cumsum([0, *map(len, signals)])
    times = np.concatenate([np.arange(a + reach, b - reach) for a, b in pairwise(edges)])
    times = times[:: -(-len(times) // MAX_ROWS) | 1]

    def around(at: np.ndarray, channels: slice) -> np.ndarray:
        return joined[at, channels].reshape(len(times), -1)

    past, next_past = (around(times[:, None] - lag - offsets, slice(None)) for lag in (1, 0))
    centre, ones = past.mean(0), np.ones((len(times), 1))
    past, next_past = past - centre, next_past - centre

    if reach == len(offsets):  # iterating an ARX model stays unbiased under feedback
        present = np.hstack([past, joined[times, n_y:], ones])
        predictor = _iterated(_regress(present, joined[times, :n_y])[: past.shape[1]], reach)
    else:
        future_y, future_u = (
            around(times[:, None] + offsets, s) for s in (slice(n_y), slice(n_y, None))
        )
        predictor = _regress(np.hstack([past, future_u, ones]), future_y)[: past.shape[1]]
    leading = np.linalg.svd(past @ predictor, full_matrices=False)[2][:order]
    to_state = np.zeros((past.shape[1], order))
    to_state[:, : len(leading)] = predictor @ leading.T
    to_state /= (spread := (past @ to_state).std(0)) + 1e-9 * spread.max() + 1e-100

    now = np.hstack([past @ to_state, joined[times, n_y:], ones])
    M = _regress(now, np.hstack([next_past @ to_state, joined[times, :n_y]]))
    poles, modes = np.linalg.eig(M[:order, :order])
    if np.abs(poles).max() > radius:
        poles *= radius / np.maximum(np.abs(poles), radius)
        M[:order, :order] = (modes * poles @ np.linalg.pinv(modes)).real
    return M


def _iterated(arx: np.ndarray, lags: int) -> np.ndarray:
    """The map from the past to the next `lags` outputs of an ARX model, with no further input."""
    past, channels, outputs = np.eye(len(arx)), len(arx) // lags, []
    for _ in range(lags):
        outputs.append(past @ arx)
        newest = np.pad(outputs[-1], ((0, 0), (0, channels - arx.shape[1])))
        past = np.hstack([newest, past[:, :-channels]])
    return np.hstack(outputs)


def _regress(A: np.ndarray, Y: np.ndarray) -> np.ndarray:
    return np.linalg.solve(A.T @ A + 1e-12 * len(A) * np.eye(A.shape[1]), A.T @ Y)
