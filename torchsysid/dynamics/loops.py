"""The sequential loops, compiled: a run, its sensitivities and its adjoint.

Each works on a pool `[state, u, f]`, as `Wiring` describes. The flat form is evaluated inside the
loop. Any other equations are evaluated beforehand, and enter through their linearisation.
"""

from typing import NamedTuple

import numpy as np

from torchsysid.dynamics.wiring import Wiring
from torchsysid.linear.modal import DECAYED
from torchsysid.regressors.compiled import (
    DX,
    F,
    Packed,
    V,
    X,
    apply_logistic_weight,
    differentiate,
    evaluate,
)
from torchsysid.support.jit import inline, jit

LOST = 1e6  # an error, in standard deviations, from which a run is taken not to come back


class Core(NamedTuple):
    """A `ModalNetwork`'s matrices in physical units, and where `CORE` starts in a Jacobian row."""

    rows: np.ndarray  # of A's sections
    C: np.ndarray
    channels: np.ndarray
    starts: np.ndarray


@inline
def _shift(wiring: Wiring, pool: np.ndarray) -> None:
    """Move the state on."""
    shifts = wiring.shifts
    for i in range(len(shifts) - 1, -1, -1):
        pool[i] = pool[shifts[i]]


@inline
def _advance(net: Packed, work: np.ndarray, wiring: Wiring, pool: np.ndarray) -> None:
    """With `pool` holding the state and the input, fill in `f` and move the state on."""
    features = wiring.features
    for j in range(len(features)):
        work[X, j] = pool[features[j]]
    evaluate(net, work)
    for o in range(len(net.linear)):
        pool[len(wiring.shifts) + wiring.n_u + o] = work[F, o]
    _shift(wiring, pool)


@inline
def _correct(pool: np.ndarray, gain: np.ndarray, output: int, error: float) -> None:
    """Feed one measurement's error back to the state, as in `Correction`."""
    n = gain.shape[1] - 1
    clipped = min(max(error, -gain[output, n]), gain[output, n])
    for i in range(n):
        pool[i] += gain[output, i] * clipped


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

    With a non-empty `gain`, `y` comes in holding the measurements to feed back.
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
                    _correct(pool, gain, o, y[b, k, o] - value)
                y[b, k, o] = value


@jit
def linearized_rollout(
    wiring: Wiring,
    pools: np.ndarray,
    u: np.ndarray,
    points: np.ndarray,
    results: np.ndarray,
    slopes: np.ndarray,
    y: np.ndarray,
    path: np.ndarray,
    gain: np.ndarray,
) -> None:
    """`rollout` of `f = results + slopes @ (features - points)`, with time as the first axis.

    `points` leaves holding the features of this run.
    """
    features, n, n_u, n_y = wiring.features, len(wiring.shifts), wiring.n_u, wiring.n_y
    for b in range(len(pools)):
        pool = pools[b]
        for k in range(len(u)):
            for i in range(n):
                path[k, b, i] = pool[i]
            for j in range(n_u):
                pool[n + j] = u[k, b, j]
            for o in range(wiring.n_results):
                value = results[k, b, o]
                for j in range(slopes.shape[3]):
                    value += slopes[k, b, o, j] * (pool[features[j]] - points[k, b, j])
                pool[n + n_u + o] = value
            for j in range(len(features)):
                points[k, b, j] = pool[features[j]]
            _shift(wiring, pool)
            for o in range(n_y):
                value = pool[len(pool) - n_y + o]
                if len(gain) and not np.isnan(y[k, b, o]):
                    _correct(pool, gain, o, y[k, b, o] - value)
                y[k, b, o] = value


@inline
def _fed_back(wiring: Wiring) -> int:
    """How many of the leading features are live states."""
    count = 0
    while count < len(wiring.features) and wiring.features[count] < wiring.live:
        count += 1
    return count


@inline
def _chain(
    S: np.ndarray, row: int, slopes: np.ndarray, at: int, features: np.ndarray, fed: int
) -> None:
    """Add `∂f/∂features S_features` to a result's row of `S`, two features at a time."""
    for j in range(0, fed - 1, 2):
        a, b, first, second = slopes[at, j], slopes[at, j + 1], features[j], features[j + 1]
        for p in range(S.shape[1]):
            S[row, p] += a * S[first, p] + b * S[second, p]
    if fed % 2:
        a, first = slopes[at, fed - 1], features[fed - 1]
        for p in range(S.shape[1]):
            S[row, p] += a * S[first, p]


@inline
def _shift_sensitivities(wiring: Wiring, S: np.ndarray) -> None:
    for i in range(wiring.live - 1, -1, -1):
        source = wiring.shifts[i]
        for p in range(S.shape[1]):
            S[i, p] = S[source, p] if abs(S[source, p]) > DECAYED else 0.0


@inline
def _correct_sensitivities(
    S: np.ndarray, source: int, gain: np.ndarray, output: int, error: float, live: int, first: int
) -> None:
    """The derivative of `_correct`. A clipped error, like a missing one, has none.

    The gain's own columns, if `S` has any, lie between the `first` and the initial states'.
    """
    if abs(error) < gain[output, -1]:
        for i in range(live):
            for p in range(S.shape[1]):
                S[i, p] -= gain[output, i] * S[source, p]
            if first + live + 1 < S.shape[1]:
                S[i, first + output * live + i] += error


@inline
def _fill_row(
    J: np.ndarray, row: int, S: np.ndarray, source: int, error: float, scale: float, beta: float
) -> None:
    standardised, per_unit = error / scale, 1 / scale
    for p in range(S.shape[1]):
        J[row, p] = per_unit * S[source, p]
    apply_logistic_weight(J, row, standardised if abs(standardised) < LOST else np.nan, beta)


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
    gain: np.ndarray,
    J: np.ndarray,
) -> None:
    """Continue a run, and fill `J` as `Transition.jacobian` describes.

    `S` holds the derivative of each entry of the pool, and follows the recursion
    `S_f = ∂f/∂θ + ∂f/∂features S_features`.
    """
    n, n_u, n_y, fed = len(wiring.shifts), wiring.n_u, wiring.n_y, _fed_back(wiring)
    for k in range(len(u)):
        for j in range(n_u):
            pool[n + j] = u[k, j]
        _advance(net, work, wiring, pool)
        for o in range(wiring.n_results):
            row = n + n_u + o
            for p in range(S.shape[1]):
                S[row, p] = 0.0
            differentiate(net, work, o, starts, S, row)
            _chain(S, row, work, DX, wiring.features, fed)
        _shift_sensitivities(wiring, S)
        for o in range(n_y):
            source = len(pool) - n_y + o
            error = y[k, o] - pool[source]
            _fill_row(J, k * n_y + o, S, source, error, scale[o], beta[o])
            if len(gain) and not np.isnan(error):
                _correct(pool, gain, o, error)
                _correct_sensitivities(S, source, gain, o, error, wiring.live, starts[-1])


@inline
def _combine(target: np.ndarray, factors: np.ndarray, rows: np.ndarray) -> None:
    """`target += factors @ rows`, four rows at a time."""
    whole = len(factors) // 4 * 4
    for j in range(0, whole, 4):
        a, b, c, d = factors[j], factors[j + 1], factors[j + 2], factors[j + 3]
        for p in range(len(target)):
            target[p] += (
                a * rows[j, p] + b * rows[j + 1, p] + c * rows[j + 2, p] + d * rows[j + 3, p]
            )
    for j in range(whole, len(factors)):
        a = factors[j]
        for p in range(len(target)):
            target[p] += a * rows[j, p]


@inline
def _advance_sections(rows: np.ndarray, S: np.ndarray) -> None:
    """`S = A S` on the live states, for an `A` in modal form."""
    for i in range(0, len(rows) - 1, 2):
        a, b, c, d = rows[i, 0], rows[i, 1], rows[i + 1, 0], rows[i + 1, 1]
        for p in range(S.shape[1]):
            first, second = S[i, p], S[i + 1, p]
            if abs(first) + abs(second) < DECAYED:
                first = second = 0.0
            S[i, p], S[i + 1, p] = a * first + b * second, c * first + d * second
    if len(rows) % 2:
        i, a = len(rows) - 1, rows[-1, 0]
        for p in range(S.shape[1]):
            S[i, p] = a * S[i, p] if abs(S[i, p]) > DECAYED else 0.0


@inline
def _add_core_slopes(
    core: Core, scale: np.ndarray, v: np.ndarray, w: np.ndarray, result: int, row: np.ndarray
) -> None:
    """Add one result's derivatives in the core's parameters, at features `v` and feedback `w`."""
    n, gain = len(core.rows), scale[result]
    if result < n and core.starts[0] >= 0:
        at, mate = core.starts[0] + result * (len(v) - n + 3), result // 2 * 2 + 1
        row[at] += gain * v[mate - 1]
        row[at + 1] += gain * v[mate] if mate < n else 0.0
        for j in range(n, len(v)):
            row[at + 2 + j - n] += gain * v[j]
        row[at + 2 + len(v) - n] += gain
    if result >= n and core.starts[1] >= 0:
        at = core.starts[1] + (result - n) * (len(v) + 1)
        for j in range(len(v)):
            row[at + j] += gain * v[j]
        row[at + len(v)] += gain
    if core.starts[2] >= 0:
        for c in range(len(core.channels)):
            row[core.starts[2] + c * len(scale) + result] += gain * w[c]


@jit
def modal_sensitivity_pass(
    net: Packed,
    work: np.ndarray,
    core: Core,
    feedback: Packed,
    feedback_work: np.ndarray,
    starts: np.ndarray,
    wiring: Wiring,
    pool: np.ndarray,
    S: np.ndarray,
    W: np.ndarray,
    u: np.ndarray,
    y: np.ndarray,
    scale: np.ndarray,
    beta: np.ndarray,
    gain: np.ndarray,
    J: np.ndarray,
) -> None:
    """`sensitivity_pass` for a modal core, at a cost that grows with the order and not its square.

    `net` is the whole flat form. `starts` lays out the parameters of the `feedback`, and `W` takes
    the derivatives of its channels.
    """
    n, live, n_u, n_y = len(wiring.shifts), wiring.live, wiring.n_u, wiring.n_y
    v, w, result_scale = work[V, : len(wiring.features)], feedback_work[F], net.outputs[1]
    into, first_output = core.channels.T.copy(), len(pool) - n_y
    for k in range(len(u)):
        for j in range(n_u):
            pool[n + j] = u[k, j]
        _advance(net, work, wiring, pool)
        for j in range(len(v)):
            feedback_work[X, j] = v[j]
        evaluate(feedback, feedback_work)
        for c in range(len(W)):
            W[c] = 0.0
            differentiate(feedback, feedback_work, c, starts, W, c)
            _combine(W[c], feedback_work[DX, :live], S)
        for o in range(n_y):
            row = S[first_output + o]
            row[:] = 0.0
            _combine(row, core.C[o], S)
            _combine(row, into[live + o], W)
            _add_core_slopes(core, result_scale, v, w, live + o, row)
        _advance_sections(core.rows, S)
        for i in range(live):
            _combine(S[i], into[i], W)
            _add_core_slopes(core, result_scale, v, w, i, S[i])
        for o in range(n_y):
            source = first_output + o
            error = y[k, o] - pool[source]
            _fill_row(J, k * n_y + o, S, source, error, scale[o], beta[o])
            if len(gain) and not np.isnan(error):
                _correct(pool, gain, o, error)
                _correct_sensitivities(S, source, gain, o, error, live, starts[-1])


@jit
def linearized_sensitivity_pass(
    wiring: Wiring,
    S: np.ndarray,
    in_parameters: np.ndarray,
    slopes: np.ndarray,
    errors: np.ndarray,
    scale: np.ndarray,
    beta: np.ndarray,
    gain: np.ndarray,
    J: np.ndarray,
) -> None:
    """`sensitivity_pass` along a known run, given `∂f/∂θ` and `∂f/∂features` at each sample."""
    n_y, fed = wiring.n_y, _fed_back(wiring)
    for k in range(len(errors)):
        now = slopes[k]
        for o in range(wiring.n_results):
            row = len(wiring.shifts) + wiring.n_u + o
            for p in range(S.shape[1]):
                S[row, p] = in_parameters[k, o, p] if p < in_parameters.shape[2] else 0.0
            _chain(S, row, now, o, wiring.features, fed)
        _shift_sensitivities(wiring, S)
        for o in range(n_y):
            source = len(S) - n_y + o
            _fill_row(J, k * n_y + o, S, source, errors[k, o], scale[o], beta[o])
            if len(gain):
                _correct_sensitivities(
                    S, source, gain, o, errors[k, o], wiring.live, in_parameters.shape[2]
                )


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
