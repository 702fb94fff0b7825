"""The sequential loops, compiled: the free run, its sensitivities and its adjoint."""

import numpy as np

from torchsysid.dynamics.wiring import Wiring
from torchsysid.regressors.compiled import DX, F, Packed, X, differentiate, evaluate, weigh
from torchsysid.support.jit import inline, jit

LOST = 1e6  # an error, in standard deviations, from which a run is taken not to come back


@inline
def _advance(net: Packed, work: np.ndarray, wiring: Wiring, pool: np.ndarray) -> None:
    """With `pool` holding the state and the input, fill in `f` and move the state on."""
    features, shifts = wiring.features, wiring.shifts
    for j in range(len(features)):
        work[X, j] = pool[features[j]]
    evaluate(net, work)
    for o in range(len(net.linear)):
        pool[len(shifts) + wiring.n_u + o] = work[F, o]
    for i in range(len(shifts) - 1, -1, -1):
        pool[i] = pool[shifts[i]]


@jit
def rollout(
    net: Packed,
    work: np.ndarray,
    wiring: Wiring,
    pools: np.ndarray,
    u: np.ndarray,
    y: np.ndarray,
    path: np.ndarray,
    gain: np.ndarray,
) -> None:
    """Run each of `pools` through its `u`, into `y`; record the states unless `path` is empty.

    A non-empty `gain` makes this an observer: `y` comes in holding measurements, and each known
    one corrects the state by `gain[output, :-1]` times the error, clipped to `gain[output, -1]`.
    """
    n, n_u, n_y = len(wiring.shifts), wiring.n_u, wiring.n_y
    for b in range(len(pools)):
        pool = pools[b]
        for k in range(u.shape[1]):
            for i in range(path.shape[2]):
                path[b, k, i] = pool[i]
            for j in range(n_u):
                pool[n + j] = u[b, k, j]
            _advance(net, work, wiring, pool)
            for o in range(n_y):
                value = pool[len(pool) - n_y + o]
                if len(gain) and not np.isnan(y[b, k, o]):
                    error = min(max(y[b, k, o] - value, -gain[o, n]), gain[o, n])
                    for i in range(n):
                        pool[i] += gain[o, i] * error
                y[b, k, o] = value


@jit
def sensitivity_pass(
    net: Packed,
    work: np.ndarray,
    wiring: Wiring,
    pool: np.ndarray,
    S: np.ndarray,
    u: np.ndarray,
    y: np.ndarray,
    starts: np.ndarray,
    scale: np.ndarray,
    beta: np.ndarray,
    J: np.ndarray,
) -> None:
    """Continue a free run, and fill `J` by `weigh` with the Jacobian of `y / scale`.

    `S` holds the derivative of each entry of the pool, and follows the recursion
    `S_f = ∂f/∂θ + ∂f/∂features S_features`.
    """
    features, shifts, live, n_u, n_y = wiring
    n, n_f, width = len(shifts), len(net.linear), S.shape[1]
    fed = 0
    while fed < len(features) and features[fed] < live:
        fed += 1
    for k in range(len(u)):
        for j in range(n_u):
            pool[n + j] = u[k, j]
        _advance(net, work, wiring, pool)
        for o in range(n_f):
            row = n + n_u + o
            for p in range(width):
                S[row, p] = 0.0
            differentiate(net, work, o, starts, S, row)
            for j in range(0, fed - 1, 2):
                a, b, first, second = work[DX, j], work[DX, j + 1], features[j], features[j + 1]
                for p in range(width):
                    S[row, p] += a * S[first, p] + b * S[second, p]
            if fed % 2:
                a, first = work[DX, fed - 1], features[fed - 1]
                for p in range(width):
                    S[row, p] += a * S[first, p]
        for i in range(live - 1, -1, -1):
            source = shifts[i]
            for p in range(width):  # decayed entries are dropped before they turn denormal
                S[i, p] = S[source, p] if abs(S[source, p]) > 1e-100 else 0.0
        for o in range(n_y):
            row, source = k * n_y + o, len(pool) - n_y + o
            error, gain = (y[k, o] - pool[source]) / scale[o], 1 / scale[o]
            for p in range(width):
                J[row, p] = gain * S[source, p]
            weigh(J, row, error if abs(error) < LOST else np.nan, beta[o])


@jit
def adjoint_pass(
    net: Packed,
    work: np.ndarray,
    wiring: Wiring,
    points: np.ndarray,
    pull: np.ndarray,
    starts: np.ndarray,
    unused: np.ndarray,
) -> None:
    """Backpropagate through time.

    `pull[b, k]` is the gradient in the pool at step k. It comes in holding the outputs' direct
    share, and leaves complete. `points` holds each step's features.
    """
    features, shifts = wiring.features, wiring.shifts
    for b in range(len(points)):
        for k in range(points.shape[1] - 1, -1, -1):
            for i in range(len(shifts) if k + 1 < points.shape[1] else 0):
                pull[b, k, shifts[i]] += pull[b, k + 1, i]
            for j in range(len(features)):
                work[X, j] = points[b, k, j]
            evaluate(net, work)
            for o in range(len(net.linear)):
                differentiate(net, work, o, starts, unused, 0)
                for j in range(len(features)):
                    pull[b, k, features[j]] += (
                        pull[b, k, len(shifts) + wiring.n_u + o] * work[DX, j]
                    )
