"""The Kalman filter of a linear model."""

import numpy as np

LEAK = 1e-7  # pulls an integrator's pole inside the circle, where the Riccati equation is solvable


def steady_gain(
    A: np.ndarray, C: np.ndarray, process: np.ndarray, noise: np.ndarray
) -> np.ndarray | None:
    """The predictor's gain, `(outputs, states)`; `None` if the Riccati equation has no solution.

    Args:
        A: The transition matrix, and `C` the output matrix.
        process: The process noise on each state, in units at which it shows like the `noise`.
        noise: The standard deviation of each output's measurement noise.
    """
    from scipy.linalg import solve_discrete_are

    H, A = C / noise[:, None], A * (1 - LEAK)
    Q = np.diag((process / (np.linalg.norm(H) or 1)) ** 2)
    try:
        P = solve_discrete_are(A.T, H.T, Q, np.eye(len(H)))
    except np.linalg.LinAlgError, ValueError:
        return None
    return np.linalg.solve(H @ P @ H.T + np.eye(len(H)), H @ P @ A.T) / noise[:, None]
