"""Estimating a hidden state from measurements."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.gaps import bridged
from torchsysid.dynamics.disturbance import Disturbance
from torchsysid.dynamics.loops import LOST
from torchsysid.dynamics.transition import Correction, Transition
from torchsysid.linear.arma import Whitening
from torchsysid.linear.kalman import steady_gain
from torchsysid.metrics import rms
from torchsysid.regressors.compiled import apply_logistic_weights
from torchsysid.support.checks import as_array
from torchsysid.training.descent import redundancy
from torchsysid.training.loss import RUN, logistic_loss

WINDOW = 64  # samples that a state is fitted to; an observer takes over after them
CUTOFF = 9.0  # β, in noise variances
STARTS = 4  # typical states from which a fit is tried, at most
ITERATIONS = 20  # of Gauss-Newton
STEP_LENGTHS = np.array([0, 1, 0.4, 0.1])  # that each iteration compares
NEGLIGIBLE = 0.01  # a gain in -2 log likelihood
EXPECTED = 1.5  # -2 log likelihood for each measurement, under which a fit is as good as can be

EXAMPLES = 16  # typical states that a model keeps
LEAST_NOISE = (
    1e-7  # of an output's spread; a perfect fit must not make the state's problem singular
)

LINEARISATIONS = 64  # along the training runs, whose mean the observer is designed for
PROCESS_NOISES = 10.0 ** np.arange(-3, 4)  # relative to the measurement noise
CLIPPED = 5  # standard deviations, beyond which an error corrects the state no further
AHEAD, EVERY = 10, 7  # an observer is judged by runs of so many steps, so many samples apart


class StatePrior(NamedTuple):
    """What the training data says about the state and the errors.

    Attributes:
        examples: Typical states, of which the first is their mean.
        precision: The inverse of the states' covariance, times the errors' `redundancy`.
        noise: The size of the errors that no choice of state can remove, per output.
    """

    examples: np.ndarray
    precision: np.ndarray
    noise: np.ndarray


class Record(NamedTuple):
    """A first state, and the inputs and measured outputs after it."""

    state: np.ndarray
    u: np.ndarray
    y: np.ndarray


def error_sizes(errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The root mean square of a free run's errors, and of what a fresh state would leave of them.

    Over a short stretch, the state of a slow plant can absorb an offset and a trend.
    """
    whole = rms(errors, empty=0)
    if len(errors) < RUN:
        return whole, whole
    filled = np.nan_to_num(bridged(errors).T)
    runs = filled[:, : len(errors) // RUN * RUN].reshape(len(filled), -1, RUN)
    lines = np.linalg.qr(np.vander(np.arange(RUN), 2))[0]
    sizes = (runs - runs @ lines @ lines.T).std(2)
    return whole, np.quantile(sizes, 0.75, axis=1)  # a few runs span the end of a piece


def fit_state(
    transition: Transition,
    disturbance: Disturbance,
    prior: StatePrior,
    u: np.ndarray,
    y: np.ndarray,
) -> np.ndarray:
    """The most probable first state of a short run, by Gauss-Newton on the logistic loss."""
    if not len(y):
        return prior.examples[0]
    problem = _StateFit(transition, disturbance, prior, u, y)
    if transition.is_linear:
        return problem.minimum_from(prior.examples[0], problem.errors(prior.examples[:1])[0])[1]
    errors = problem.errors(prior.examples)
    nearly_squared = problem.costs(prior.examples, errors, np.array(100 * CUTOFF))
    # A nonlinear plant's cost has several minima: try on until one fits as well as it should.
    results = []
    for i in nearly_squared.argsort()[:STARTS]:
        results.append(problem.minimum_from(prior.examples[i], errors[i]))
        if results[-1][0] < EXPECTED * y.size + transition.live:
            break
    return min(results, key=lambda result: result[0])[1]


class _StateFit(NamedTuple):
    transition: Transition
    disturbance: Disturbance
    prior: StatePrior
    u: np.ndarray
    y: np.ndarray

    def errors(self, states: np.ndarray) -> np.ndarray:
        """Of the run from each state, over the noise; finite, and 0 where nothing was measured."""
        u, y = (np.repeat(signal[None], len(states), 0) for signal in (self.u, self.y))
        modelled = self.transition.run(states, u, False, self.disturbance.correction(y)).y
        with np.errstate(over="ignore"):  # a polynomial may diverge from a wrong state
            errors = np.fmax(np.fmin((self.y - modelled) / self.prior.noise, 1e50), -1e50)
        errors = np.where(np.isnan(self.y), 0, errors)
        if not self.disturbance.with_plant:
            return errors
        return self._whitened(errors.transpose(1, 2, 0).copy()).transpose(2, 0, 1)

    def _whitened(self, rows: np.ndarray) -> np.ndarray:
        return Whitening(self.disturbance.arma(), ~np.isnan(self.y), rows.shape[2])(rows)

    def jacobian(self, state: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """As in `Transition.jacobian`, in the state alone."""
        gain, cutoff = self.disturbance.training_gain, np.full_like(scale, CUTOFF)
        rows = self.transition.jacobian(state, np.ones(len(state)), scale, False, gain)
        if not self.disturbance.with_plant:
            return rows(self.u, self.y, cutoff)
        J = rows(self.u, self.y, np.inf * cutoff)
        self._whitened(J.reshape(*self.y.shape, -1))
        apply_logistic_weights(J, cutoff)
        return J

    def costs(self, states: np.ndarray, errors: np.ndarray, beta: np.ndarray) -> np.ndarray:
        """Twice the logistic loss, plus the prior's term."""
        offset = states - self.prior.examples[0]
        misfit = 2 * logistic_loss(torch.from_numpy(errors), torch.from_numpy(beta)).numpy()
        return misfit.sum((1, 2)) + (offset @ self.prior.precision * offset).sum(1)

    def minimum_from(self, state: np.ndarray, errors: np.ndarray) -> tuple[float, np.ndarray]:
        """The cost and the state at the nearest minimum."""
        examples, precision, noise = self.prior
        damping = 1 + 1e-13 * np.eye(len(state))  # keeps a singular problem solvable
        for _ in range(ITERATIONS):
            # The cut-off follows the errors down, so that a poor first guess abandons nothing.
            size = np.maximum(np.sort(np.abs(errors), 0)[len(errors) // 2], 1)
            J = self.jacobian(state, noise * size)
            J *= np.tile(size, len(self.y))[:, None]
            normal = J.T @ J
            if not np.abs(normal).max() < 1e100:
                break
            descent = normal[-1, :-1] - precision @ (state - examples[0])
            step = np.linalg.solve(normal[:-1, :-1] * damping + precision, descent)
            trials = state + STEP_LENGTHS[:, None] * step
            trial_errors = self.errors(trials)
            costs = self.costs(trials, trial_errors, CUTOFF * size**2)
            state, errors = trials[costs.argmin()], trial_errors[costs.argmin()]
            if costs[0] - costs.min() < NEGLIGIBLE:
                break
        return float(self.costs(state[None], errors[None], np.array(CUTOFF))[0]), state


class TrainingRuns:
    """What free runs through some training `records` show of the states and the errors.

    Args:
        output_spread: Stands in for the size of errors that are all zero or missing.
    """

    def __init__(
        self,
        transition: Transition,
        disturbance: Disturbance,
        records: Sequence[Record],
        output_spread: np.ndarray,
    ) -> None:
        self.transition, self.records, self._output_spread = transition, records, output_spread
        runs = [
            transition.run(x[None], u[None], True, disturbance.correction(y[None]))
            for x, u, y in records
        ]
        self.path = np.concatenate([run.path[0] for run in runs])
        self.errors = np.concatenate(
            [disturbance.whitened(r.y - run.y[0]) for r, run in zip(records, runs, strict=True)]
        )

    @property
    def bounded(self) -> bool:
        """Whether no run has diverged."""
        return bool(np.abs(self.path).max() < LOST)

    def _error_sizes(self) -> list[np.ndarray]:
        spread = self._output_spread
        sizes = error_sizes(self.errors)
        return [np.where(size > 0, size, spread).clip(LEAST_NOISE * spread) for size in sizes]

    def _covariance(self) -> np.ndarray:
        return np.atleast_2d(np.cov(self.path.T, bias=True)) + 1e-8 * np.eye(self.path.shape[1])

    def state_prior(self) -> StatePrior:
        """For `fit_state`."""
        whole, local = self._error_sizes()
        evenly_spread = np.linspace(0, len(self.path) - 1, EXAMPLES).astype(int)
        examples = np.vstack([self.path.mean(0), self.path[evenly_spread]])
        # Errors that repeat each other say less about the state than their number suggests.
        repeats = redundancy(torch.from_numpy(self.errors / whole))
        return StatePrior(examples, repeats * np.linalg.inv(self._covariance()), local)

    def observer_gain(self, like: Tensor) -> np.ndarray:
        """The steady Kalman gain, laid out as in `Correction`, that predicts the records best.

        The filter is that of the mean linearisation, found in the dtype and on the device of
        `like`. Its process noise has the shape of the states' spread, and its size is searched for.
        """
        n, some = self.path.shape[1], slice(None, None, 1 + len(self.path) // LINEARISATIONS)
        u = np.concatenate([record.u for record in self.records])
        _, slopes = self.transition.linearize(
            like.new_tensor(self.path[some]), like.new_tensor(u[some])
        )
        A, C = as_array(slopes[:, :n, :n].mean(0)), as_array(slopes[:, n:, :n].mean(0))
        noise, spread = self._error_sizes()[0], self._covariance().diagonal() ** 0.5
        gains = [
            np.zeros_like(C),
            *(steady_gain(A, C, size * spread, noise) for size in PROCESS_NOISES),
        ]
        clipping = [np.c_[gain, CLIPPED * noise] for gain in gains if gain is not None]
        return min(clipping, key=lambda gain: self._log_error(gain, noise))

    def _log_error(self, gain: np.ndarray, noise: np.ndarray) -> float:
        """Of short runs from an observer's states, on the longest record."""
        state, u, y = max(self.records, key=lambda record: len(record.u))
        ahead = min(AHEAD, len(u))
        windows = np.arange(0, len(u) - ahead + 1, EVERY)[:, None] + np.arange(ahead)
        path = self.transition.run(state[None], u[None], True, Correction(y[None], gain)).path[0]
        modelled = np.nan_to_num(self.transition.run(path[windows[:, 0]], u[windows]).y, nan=np.inf)
        with np.errstate(over="ignore"):  # a polynomial may diverge under a wrong gain
            size = np.nan_to_num(np.abs(y[windows] - modelled) / noise).clip(max=100)
        return float(np.log((size**2).mean((0, 2)) + 1e-20).mean())
