"""Sequential minimal optimisation of the ε-SVR dual on a stored kernel matrix.

The unknowns are `β = α - α*`. With `residual = y - Kβ`, raising `β_i` lowers the objective at
the rate `residual_i + up_i`, and lowering it raises the objective at `residual_i + down_i`.
The solution is optimal when no rate up exceeds a rate down.
"""

import numpy as np

from torchsysid.support.jit import inline, jit

BLOCKED = 1e150
STEP_WORK, ROUND_WORK = 50, 100_000  # the fixed cost of a step and of a round, in entries of K
_INDEX = (1 << 16) - 1


def rates(
    beta: np.ndarray, residual: np.ndarray, C: float, epsilon: float
) -> tuple[np.ndarray, np.ndarray]:
    """The rates up and down; at a bound, a rate that can never be chosen."""
    up = np.where(beta >= C, -BLOCKED, np.where(beta < 0, epsilon, -epsilon))
    down = np.where(beta <= -C, BLOCKED, np.where(beta > 0, -epsilon, epsilon))
    return residual + up, residual + down


def descend(
    K: np.ndarray, beta: np.ndarray, residual: np.ndarray, C: float, epsilon: float, tol: float
) -> tuple[int, int]:
    """Improve `beta` in place until the gap is below `tol`.

    Most variables soon settle at zero or at a bound, so each round works on a compact copy of
    the part of `K` that belongs to the others.

    Returns:
        The number of steps, and their work: the entries of `K` that they read.
    """
    steps = work = 0
    for _ in range(50):
        up, down = rates(beta, residual, C, epsilon)
        top, bottom = up.max(), down.min()
        if top - bottom < tol:
            break
        active = np.flatnonzero((up >= bottom) | (down <= top))
        if 2 * len(active) > len(beta):
            active = np.arange(len(beta))
        budget = 4 * len(active) if len(active) == len(beta) > 64 else 100 * len(active)
        taken = _round(K, beta, residual, up, down, active, C, epsilon, tol, budget)
        steps += taken
        work += taken * (len(active) + STEP_WORK) + ROUND_WORK
    return steps, work


@inline
def _key(value: float, index: int) -> int:
    # Positive floats order like their bit patterns. With the index in the lowest bits, an
    # argmax becomes an integer maximum, which the compiler vectorises.
    return (np.float64(value).view(np.int64) & ~_INDEX) | index  # type: ignore[return-value]


@jit
def _round(
    full: np.ndarray,
    beta: np.ndarray,
    residual: np.ndarray,
    all_up: np.ndarray,
    all_down: np.ndarray,
    active: np.ndarray,
    C: float,
    epsilon: float,
    tol: float,
    budget: int,
) -> int:
    n = len(active)
    K = full
    if n < len(beta):
        K = np.empty((n, n))
        for i in range(n):
            for j in range(n):
                K[i, j] = full[active[i], active[j]]
    b, up, down, diagonal = np.empty(n), np.empty(n), np.empty(n), np.empty(n)
    i = 0
    for t in range(n):
        b[t], up[t], down[t] = beta[active[t]], all_up[active[t]], all_down[active[t]]
        diagonal[t] = K[t, t]
        i = t if up[t] > up[i] else i

    steps = 0
    while steps < budget:
        # Second-order selection: the partner that promises the largest decrease.
        top, own, best, widest = up[i], diagonal[i], 0, 0
        for t in range(n):
            gap = top - down[t]
            curvature = own + diagonal[t] - 2 * K[i, t] + 1e-12
            best = max(best, _key(gap * abs(gap) / curvature, t))
            widest = max(widest, _key(gap, t))
        if widest == 0 or top - down[widest & _INDEX] < tol:
            break
        j = best & _INDEX
        gap = top - down[j]
        room_i = -b[i] if b[i] < 0 else C - b[i]
        room_j = b[j] if b[j] > 0 else C + b[j]
        step = min(gap / max(own + diagonal[j] - 2 * K[i, j], 1e-12), room_i, room_j)
        plain_i = top - (epsilon if b[i] < 0 else -epsilon)
        plain_j = down[j] - (-epsilon if b[j] > 0 else epsilon)
        b[i] = (0.0 if b[i] < 0 else C) if step == room_i else b[i] + step
        b[j] = (0.0 if b[j] > 0 else -C) if step == room_j else b[j] - step
        for t, plain in ((i, plain_i), (j, plain_j)):
            up[t] = -BLOCKED if b[t] >= C else plain + (epsilon if b[t] < 0 else -epsilon)
            down[t] = BLOCKED if b[t] <= -C else plain + (-epsilon if b[t] > 0 else epsilon)

        floor, best = top - 2 * (top - min(down[widest & _INDEX], top - gap)), 0
        for t in range(n):
            change = step * (K[i, t] - K[j, t])
            down[t] -= change
            up[t] -= change
            best = max(best, _key(up[t] - floor, t))
        steps += 1
        if best == 0:
            break
        i = best & _INDEX

    for t in range(n):
        change = b[t] - beta[active[t]]
        if change != 0:
            beta[active[t]] = b[t]
            for j in range(len(beta)):
                residual[j] -= change * full[active[t], j]
    return steps
