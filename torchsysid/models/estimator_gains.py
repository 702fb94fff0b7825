"""The estimator's constants, from a model's plant and its disturbance model.

Three stages are in series. The plant's own error corrects its state, as in `Disturbance`. An ARMA
model foretells part of that error. What is left has a bias, which integrates the innovation: so
in a steady state the innovation is zero, whatever the load and the model's errors.
"""

from typing import NamedTuple

import numpy as np

from torchsysid.dynamics.plant import Plant
from torchsysid.linear.kalman import steady_gain
from torchsysid.models.recursion import WIDENING, Recursion
from torchsysid.support.checks import as_array

# The range of the default time constant, in samples. Following a load with one of T samples adds
# about 1 / 4T to the one-step error: 2.5% at the shortest.
SHORTEST, LONGEST = 10.0, 30.0
HORIZON = 30  # samples of a long prediction, such as an MPC's
LEAST_NOISE = 1e-3  # of an output's spread; the spike limit assumes it if no more is known
NEAR_ONE = 1 / 60  # an error's pole this near to 1 is too slow to be left as it is
VISIBLE = 0.01  # of the outputs' spread; a mode that moves them less cannot be corrected by them

GAPS = (0, *(2**power for power in range(13)))  # missing samples for which a gain is designed
RICCATI_STEPS = 40  # measurements, within which the gain for a gap has settled
LARGEST_VARIANCE = 1e12  # after a gap, in the innovation's; beyond it rounding spoils the gain


class Innovations(NamedTuple):
    """The linear system `s ← A s + K e`, `y = C s + e`, in standardised states and outputs."""

    A: np.ndarray
    K: np.ndarray
    C: np.ndarray

    def driven_by(self, source: Innovations) -> Innovations:
        """The series connection in which this system's `e` is the `source`'s output."""
        below = np.zeros((len(source.A), len(self.A)))
        A = np.block([[self.A, self.K @ source.C], [below, source.A]])
        return Innovations(A, np.r_[self.K, source.K], np.c_[self.C, source.C])


def default_time_constant(plant: Plant) -> float:
    """In samples: the factor by which the model magnifies a bias, within `SHORTEST` and `LONGEST`.

    A drifting or slow model sums the bias over a long prediction, and the bias's noise with it. So
    it must be averaged for longer.
    """
    A, K, C = _plant_stage(plant).driven_by(_arma_stage(plant))
    state, magnification = np.zeros_like(K), 1.0
    for _ in range(HORIZON):
        state = A @ state + K
        magnification = max(magnification, np.abs(1 + (C @ state).diagonal()).max())
    return float(np.clip(magnification, SHORTEST, LONGEST))


def design(plant: Plant, time_constant: float) -> Recursion:
    """The constants, as arrays, with which a load is followed in `time_constant` samples."""
    rate, identity = -np.expm1(-1 / time_constant), np.eye(plant.n_y)
    own = _plant_stage(plant).driven_by(_arma_stage(plant))
    bias = Innovations(identity, rate * identity, identity)
    system = _without_slow_errors(own, rate).driven_by(bias)
    return _in_physical_units(plant, system, _gains_after_gaps(system))


def _plant_stage(plant: Plant) -> Innovations:
    """Its live states at the typical state and input, under the predictor's gain."""
    transition, states, outputs = plant.transition(), _live_spread(plant), plant.output_spread
    _, slopes = transition.linearize(plant.state_scaling().shift, plant.mean[plant.n_y :])
    columns = np.nan_to_num(as_array(slopes))[:, : transition.live] * states
    A = columns[: transition.live] / states[:, None]
    K = plant.predictor_gain()[:, :-1].T * outputs / states[:, None]
    return Innovations(A, K, columns[transition.order :] / outputs[:, None])


def _arma_stage(plant: Plant) -> Innovations:
    """The states `z` of `Arma`, one output after the other."""
    from scipy.linalg import block_diag

    order, n_y = plant.disturbance.order, plant.n_y
    if not order:
        return Innovations(np.zeros((0, 0)), np.zeros((0, n_y)), np.zeros((n_y, 0)))
    ar, ma = plant.disturbance.arma()
    A = block_diag(*(np.c_[own, np.eye(order, order - 1)] for own in ar))
    return Innovations(A, block_diag(*(ar - ma)[:, :, None]), block_diag(*[np.eye(1, order)] * n_y))


def _without_slow_errors(system: Innovations, rate: float) -> Innovations:
    """With a further gain for modes of the estimate's error that integrate, or nearly do.

    A load would make their error a ramp, which a bias follows only with an offset. This is
    Kalman's gain for those modes alone: they then fade at about `rate`, and no other pole moves.
    """
    from scipy.linalg import schur

    A, K, C = system
    if not len(A):
        return system
    reach = min(rate / 2, NEAR_ONE)
    triangle, basis, count = schur(
        A - K @ C, sort=lambda real, imag: np.hypot(real - 1, imag) < reach
    )
    modes, slow = basis[:, :count], triangle[:count, :count]
    if np.linalg.norm(C @ modes) < VISIBLE:
        return system
    further = steady_gain(slow, C @ modes, np.full(count, rate), np.ones(len(C)))
    return system if further is None else Innovations(A, K + modes @ further.T, C)


def _gains_after_gaps(system: Innovations) -> np.ndarray:
    """For each of `GAPS` and each output, the gain on the states.

    An error that has built up over a gap needs another correction than one of a single sample:
    under the same gain, a slowly measured output could make the estimate diverge.
    """
    A, K, C = system
    gains = np.tile(K.T, (len(GAPS), 1, 1))
    for output, (drive, sensor) in enumerate(zip(K.T, C, strict=True)):
        unmeasured = A - K @ C + np.outer(drive, sensor)  # the other outputs are measured
        across, noise = unmeasured, np.outer(drive, drive)  # what a gap of one sample does
        for index in range(1, len(GAPS)):
            gains[index:, output] = _periodic_gain(unmeasured, drive, sensor, across, noise)
            across, noise = across @ across, noise + across @ noise @ across.T
            if not max(np.abs(noise).max(), np.abs(across).max() ** 2) < LARGEST_VARIANCE:
                break
    return gains


def _periodic_gain(
    A: np.ndarray, drive: np.ndarray, sensor: np.ndarray, across: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """Kalman's gain if each measurement is followed by a gap, `s ← across s + noise`."""
    covariance = noise
    for _ in range(RICCATI_STEPS):
        gain = (A @ covariance @ sensor + drive) / (sensor @ covariance @ sensor + 1)
        corrected, left = A - np.outer(gain, sensor), drive - gain
        covariance = corrected @ covariance @ corrected.T + np.outer(left, left)
        covariance = across @ covariance @ across.T + noise
    return gain


def _in_physical_units(plant: Plant, system: Innovations, gains: np.ndarray) -> Recursion:
    """Also lay the matrices out for states that are rows, and that hold past inputs too."""
    outputs, wiring, order = plant.output_spread, plant.wiring(), plant.disturbance.order
    live, disturbance = wiring.live, plant.disturbance
    units = np.r_[_live_spread(plant), outputs.repeat(order), outputs]
    past_inputs = np.full(len(wiring.shifts) - live, live)  # where their columns of zeros go

    from_disturbances = (system.A * units[:, None] / units).T[live:]
    gains = (gains * units / outputs[:, None]).reshape(-1, len(units))
    edges = np.array(GAPS[:-1]) + 0.5
    known_noise = as_array(disturbance.noise) if len(disturbance.noise) else 0.0
    return Recursion(
        output=(system.C * outputs[:, None] / units).T[live:],
        coupling=np.insert(from_disturbances[:, :live], past_inputs, 0, 1),
        transition=from_disturbances[:, live:],
        gains=np.insert(gains, past_inputs, 0, 1),
        shortest_gaps=np.r_[-np.inf, edges].repeat(plant.n_y),
        longest_gaps=np.r_[edges, np.inf].repeat(plant.n_y),
        least_limit=WIDENING * np.maximum(known_noise, LEAST_NOISE * outputs),
    )


def _live_spread(plant: Plant) -> np.ndarray:
    return as_array(plant.state_scaling().scale)[: plant.wiring().live]
