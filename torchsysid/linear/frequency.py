"""The frequency response and the oscillating poles of a discrete-time state-space model."""

import numpy as np
from scipy.linalg import eig, lapack, matrix_balance, schur, svdvals

SOLVED_AT_ONCE = 1 << 16  # states × frequencies × inputs, which then stay in the processor's cache
ROUNDING = 4 * np.finfo(float).eps  # of a matrix's norm: what a few operations on it can lose
DOUBTFUL = 1e3  # times a pole's first-order rounding error, within which it may be a real one


def frequency_response(
    A: np.ndarray, B: np.ndarray, C: np.ndarray, D: np.ndarray, cycles: np.ndarray
) -> np.ndarray:
    """`C (zI - A)⁻¹ B + D` at `z = exp(2πj cycles)`, as `(frequencies, outputs, inputs)`.

    One Schur decomposition leaves a triangular solve for each frequency. Unlike eigenvectors, it
    stays accurate for repeated poles, such as those of a dead time.
    """
    response = np.tile(D.astype(complex), (len(cycles), 1, 1))
    if not B.size:
        return response
    if not np.isfinite(A).all():
        return response * np.nan
    balanced, (scales, _) = matrix_balance(A, permute=False, separate=True)
    triangle, basis = schur(balanced, output="complex")
    B, C = basis.conj().T @ (B / scales[:, None]), (C * scales) @ basis
    z = np.exp(2j * np.pi * cycles)
    count = max(SOLVED_AT_ONCE // B.size, 1)
    with np.errstate(all="ignore"):  # a pole on the unit circle has no finite response
        for start in range(0, len(z), count):
            part = slice(start, start + count)
            states = _back_substitute(triangle, B, z[part])
            response[part] += np.tensordot(C, states, 1).transpose(1, 0, 2)
    return response


def _back_substitute(triangle: np.ndarray, B: np.ndarray, z: np.ndarray) -> np.ndarray:
    """`(zI - triangle)⁻¹ B`, as `(states, frequencies, inputs)`."""
    order, inputs = B.shape
    states = np.empty((order, len(z) * inputs), complex)
    for i in reversed(range(order)):
        coupled = (triangle[i, i + 1 :] @ states[i + 1 :]).reshape(len(z), inputs)
        states[i] = ((B[i] + coupled) / (z - triangle[i, i])[:, None]).ravel()
    return states.reshape(order, len(z), inputs)


def oscillating_poles(A: np.ndarray) -> np.ndarray:
    """Of each complex pair of eigenvalues, the one above the real axis.

    Rounding splits a repeated real pole into a small ring of complex ones. Those are left out:
    within rounding, the point halfway from one of them to the real axis is an eigenvalue too.
    """
    if not A.size:
        return np.zeros(0, complex)
    balanced, first, last, _, _ = lapack.dgebal(A, scale=True, permute=True)
    core = balanced[first : last + 1, first : last + 1]  # the rest is triangular, with real poles
    poles, left, right = eig(core, left=True)
    rounding = ROUNDING * np.linalg.norm(core)
    alignments = np.abs((left.conj() * right).sum(0))  # each is 1 / its pole's condition number
    oscillates = poles.imag > 0
    for i in np.flatnonzero(oscillates & (poles.imag * alignments < DOUBTFUL * rounding)):
        halfway = poles[i].real + 0.5j * poles[i].imag
        oscillates[i] = svdvals(core - halfway * np.eye(len(core)))[-1] > rounding
    return poles[oscillates]
