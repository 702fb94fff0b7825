"""The state path that best reconciles a linear model with the measurements."""

import numpy as np


def smooth(
    A: np.ndarray, C: np.ndarray, drive: np.ndarray, y: np.ndarray, trust: np.ndarray
) -> np.ndarray:
    """Minimise `Σ |trust (x[k+1] - A x[k] - drive[k])|² + |y[k] - C x[k]|²` over T + 1 states.

    Missing outputs (NaN) are left out. The normal equations are block tridiagonal.
    """
    from scipy.linalg import solveh_banded

    steps, n = drive.shape
    known, weight = ~np.isnan(y), trust**2
    blocks = np.zeros((steps + 1, 3 * n, n))  # each diagonal block, above the one below it
    blocks[:-1, :n] = np.einsum("ko,oi,oj->kij", known, C, C) + A.T * weight @ A
    blocks[1:, :n] += np.diag(weight)
    blocks[:-1, n : 2 * n] = -weight[:, None] * A
    right = np.zeros((steps + 1, n))
    right[:-1] = np.where(known, y, 0) @ C - drive * weight @ A
    right[1:] += drive * weight

    band = np.stack([blocks[:, j : j + 2 * n, j] for j in range(n)], 1).reshape(-1, 2 * n).T
    band[0] = band[0] * (1 + 1e-13) + 1e-8
    return solveh_banded(band, right.ravel(), lower=True).reshape(-1, n)
