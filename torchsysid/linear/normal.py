"""The normal equations of a modal system's output error, without its Jacobian.

Write a section as `σI + N`, with `σ` its poles' mean, so that `N² = δI`. Its response to a scalar
signal `v` is then the matrix `aI + bN`, where

    a[k+1] = σ a[k] + δ b[k] + v[k],    b[k+1] = σ b[k] + a[k]

A change in one of the section's entries of `A` or `B` feeds it one such signal: a state of its own
or an input. A change in its first state feeds it an impulse. So every column of the Jacobian is a
combination of a few filtered signals, which all outputs share. Only their products are summed over
the samples, and the number of outputs adds nothing to that cost.
"""

import numpy as np

from torchsysid.linear.modal import DECAYED, System, block_rows, sections
from torchsysid.support.jit import jit

CHUNK = 1 << 17  # values that are filtered at once, which a CPU's cache holds


def parameters_of(system: System) -> np.ndarray:
    """Each state's row of its section and of `B`; then each output's row of `C` and `D`."""
    of_states, of_outputs = np.c_[block_rows(system.A), system.B], np.c_[system.C, system.D]
    return np.r_[of_states.ravel(), of_outputs.ravel()]


def normal_matrix(
    system: System, path: np.ndarray, u: np.ndarray, errors: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """`[J e]ᵀ W [J e]`, with `J` the outputs' derivatives in `parameters_of` and the first state.

    `Jᵀ W e` is exact. In `Jᵀ W J`, each weight is taken as its sample's mean times its output's,
    which changes how fast Gauss-Newton converges, but not where to.

    Args:
        system: In modal form.
        path: Its states in one run under the inputs `u`.
        errors: Of that run, all finite; `weights` has their shape.
    """
    n, (n_y, n_u) = system.order, system.D.shape
    blocks = sections(block_rows(system.A))
    N = blocks - np.trace(blocks, axis1=1, axis2=2)[:, None, None] / 2 * np.eye(2)
    of_sample, weighted = weights.mean(1), weights * errors
    share = weights.mean(0) / (of_sample.mean() or 1)
    products, with_errors = _products(blocks, N, path, u, of_sample, weighted)

    # `mix[o, s, i]` holds the amounts of `a` and `b` by which output o sees state i of section s.
    C = np.c_[system.C, np.zeros((n_y, n % 2))].reshape(n_y, -1, 2)
    mix = np.stack([C, np.einsum("osj,sji->osi", C, N)], 3)
    shape = (len(blocks), 2, n_u + 3)  # the section, `a` or `b`, and the signal
    filtered, plain = slice(np.prod(shape)), slice(np.prod(shape), None)
    size = (n + n % 2) * (n_u + 3)

    across = np.einsum("osik,skvz->sivoz", mix, products[filtered, plain].reshape(*shape, -1))
    across = (across * share[:, None]).reshape(size, -1)
    pull = np.einsum("osik,skvo->siv", mix, with_errors[filtered].reshape(*shape, -1))
    descent = np.r_[pull.ravel(), with_errors[plain].T.ravel()]
    matrix = np.empty((len(descent) + 1, len(descent) + 1))
    matrix[:size, :size] = _among_states(products[filtered, filtered], mix, share)
    matrix[:size, size:-1], matrix[size:-1, :size] = across, across.T
    matrix[size:-1, size:-1] = np.kron(np.diag(share), products[plain, plain])
    matrix[-1, :-1] = matrix[:-1, -1] = descent
    matrix[-1, -1] = np.vdot(weighted, errors)

    of_states = np.arange(n * (n_u + 3)).reshape(n, -1)  # each row ends in the impulse
    order = np.r_[of_states[:, :-1].ravel(), size : len(descent), of_states[:, -1], len(descent)]
    return matrix[order][:, order]


def _among_states(products: np.ndarray, mix: np.ndarray, share: np.ndarray) -> np.ndarray:
    """The part of `Jᵀ W J` that belongs to `A`, `B` and the first state."""
    count = mix.shape[1]
    signals = len(products) // (2 * count)
    pairs = np.tensordot(mix * share[:, None, None, None], mix, (0, 0))
    pairs = pairs.transpose(0, 3, 1, 4, 2, 5).reshape(count, count, 4, 4)
    products = products.reshape(count, 2, signals, count, 2, signals).transpose(0, 3, 1, 4, 2, 5)
    result = pairs @ products.reshape(count, count, 4, -1)
    result = result.reshape(count, count, 2, 2, signals, signals).transpose(0, 2, 4, 1, 3, 5)
    return result.reshape(2 * count * signals, -1)


def _products(
    blocks: np.ndarray,
    N: np.ndarray,
    path: np.ndarray,
    u: np.ndarray,
    weights: np.ndarray,
    weighted_errors: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Of the filtered signals, the states and the inputs: with each other, and with the errors."""
    sigma, delta = np.trace(blocks, axis1=1, axis2=2) / 2, -np.linalg.det(N)
    responses = np.zeros((len(blocks), 2, u.shape[1] + 3))
    responses[:, 0, -1] = 1  # to the impulse
    width = responses.size + path.shape[1] + u.shape[1]
    length = max(CHUNK // width, 2 * width)
    products, with_errors = np.zeros((width, width)), np.zeros((width, weighted_errors.shape[1]))
    roots, buffer = np.sqrt(weights), np.empty((min(length, len(u)), width))
    for start in range(0, len(u), length):
        span = slice(start, start + length)
        signals = buffer[: len(roots[span])]
        _filter(sigma, delta, responses, path[span], u[span], roots[span], signals)
        products += signals.T @ signals
        with_errors += signals.T @ (weighted_errors[span] / (roots[span, None] + DECAYED))
    return products, with_errors


@jit
def _filter(
    sigma: np.ndarray,
    delta: np.ndarray,
    responses: np.ndarray,
    path: np.ndarray,
    u: np.ndarray,
    factors: np.ndarray,
    signals: np.ndarray,
) -> None:
    """Continue the `responses`. Each row of `signals` gets them, `x` and `u`, times a factor."""
    n, n_u, count = path.shape[1], u.shape[1], responses.shape[2]
    v = np.zeros(count)
    for k in range(len(u)):
        row, factor = signals[k], factors[k]
        for j in range(n_u):
            v[2 + j] = u[k, j]
            row[responses.size + n + j] = factor * u[k, j]
        for i in range(n):
            row[responses.size + i] = factor * path[k, i]
        for s in range(len(sigma)):
            v[0], v[1] = path[k, 2 * s], path[k, 2 * s + 1] if 2 * s + 1 < n else 0.0
            for j in range(count):
                a, b = responses[s, 0, j], responses[s, 1, j]
                if abs(a) + abs(b) < DECAYED:
                    a = b = 0.0
                row[np.uint64(2 * s * count + j)] = factor * a
                row[np.uint64((2 * s + 1) * count + j)] = factor * b
                responses[s, 0, j] = sigma[s] * a + delta[s] * b + v[j]
                responses[s, 1, j] = sigma[s] * b + a
