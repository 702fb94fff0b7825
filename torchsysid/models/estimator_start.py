"""How the estimator finds the plant's state in its first samples, when nothing is known of it.

The steady gain may be small or zero, so hidden states start under Kalman's time-varying gain. For
a linear plant that is recursive least squares.
"""

import numpy as np

from torchsysid.dynamics.plant import HiddenStatePlant, Plant
from torchsysid.dynamics.transition import Correction, Transition
from torchsysid.support.checks import as_array

AVERAGED = 32  # samples beyond the warmup, over which the noise in a hidden state averages out
# With less of either, rounding would spoil the covariance or the slopes in float32.
LEAST_NOISE = 0.01  # of an output's spread
LEAST_NUDGE = 0.01  # of a hidden state


def starting_samples(plant: Plant) -> int:
    """How many samples serve to find the plant's state, before the disturbances are estimated."""
    return plant.warmup + (AVERAGED if isinstance(plant, HiddenStatePlant) else 0)


def sensor_variances(plant: HiddenStatePlant) -> np.ndarray:
    """Of each output's errors. They keep a nonlinear plant's first corrections small."""
    noise = LEAST_NOISE * plant.output_spread
    if not plant.transition().is_linear:
        noise = np.maximum(noise, as_array(plant.noise))
    return noise**2


def first_state(plant: Plant, u: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The plant's state after some samples, starting from its typical one."""
    transition, typical = plant.transition(), as_array(plant.state_scaling().shift)
    if not isinstance(plant, HiddenStatePlant):  # the state holds past samples
        correction = Correction(y[None], plant.usual_gain())
        return transition.run(typical[None], u[None], False, correction).state[0]

    # The first samples only show which inputs are in their dead time.
    state = transition.run(typical[None], u[None, : plant.lead_in]).state[0]
    state[: plant.order] = typical[: plant.order]
    covariance = np.eye(plant.order)  # hidden states are of unit size
    noise = sensor_variances(plant)
    for k in range(plant.lead_in, len(y)):
        state, covariance = _kalman_step(transition, noise, state, covariance, u[k], y[k])
    return state


@np.errstate(over="ignore", invalid="ignore")  # the caller refuses a state that overflows
def _kalman_step(
    transition: Transition,
    noise: np.ndarray,
    state: np.ndarray,
    covariance: np.ndarray,
    u: np.ndarray,
    y: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The next state, and the covariance of its hidden part, by an extended Kalman filter.

    Slopes are central differences across each state's uncertainty. The curvature across it counts
    as further noise, so that slopes are trusted only as far as they hold.
    """
    n = len(covariance)
    nudges = np.sqrt(np.maximum(covariance.diagonal(), LEAST_NUDGE**2))[:, None]
    moves = nudges * np.eye(n, len(state))
    points = np.vstack([state + moves, state - moves, state])
    run = transition.run(points, np.tile(u, (len(points), 1, 1)))
    above, below, middle = np.split(np.c_[run.state[:, :n], run.y[:, 0]], [n, 2 * n])
    A, C = np.split(((above - below) / (2 * nudges)).T, [n])
    process, sensor = np.split(np.square(above + below - 2 * middle).sum(0) / 2, [n])

    correction, errors = np.zeros(n), y - run.y[-1, 0]
    for o in np.flatnonzero(~np.isnan(y)):
        cross = covariance @ C[o]
        total = C[o] @ cross + noise[o] + sensor[o]
        correction += cross * (errors[o] - C[o] @ correction) / total
        covariance = covariance - np.outer(cross, cross) / total

    after = run.state[-1]
    after[:n] += A @ correction
    covariance = A @ covariance @ A.T + np.diag(process)
    return after, (covariance + covariance.T) / 2  # despite rounding
