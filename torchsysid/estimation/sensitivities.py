"""The derivatives of a run, as the errors that the plant was trained on see them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchsysid.data.record import spans
from torchsysid.dynamics.disturbance import Disturbance
from torchsysid.dynamics.plant import Plant
from torchsysid.dynamics.transition import Transition
from torchsysid.linear.arma import Arma, Whitening
from torchsysid.metrics import rms
from torchsysid.regressors.compiled import chunk_rows

NUDGE = 1e-3  # of a channel's gain or offset; large enough for a model in float32
ROUNDING = 1e-9  # a relative ridge that keeps a regression on dependent columns solvable


class Stretch(NamedTuple):
    """A first state, and the `(T, ·)` inputs and measured outputs after it."""

    state: np.ndarray
    u: np.ndarray
    y: np.ndarray

    def head(self, samples: int) -> Stretch:
        """Its first samples."""
        return Stretch(self.state, self.u[:samples], self.y[:samples])

    def modelled(self, transition: Transition, disturbance: Disturbance) -> np.ndarray:
        """The free run or, for an unstable plant, the run with the measurements fed back."""
        correction = disturbance.correction(self.y[None])
        return transition.run(self.state[None], self.u[None], correction=correction).y[0]


def whitened_columns(arma: Arma, measured: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """`(T, ·)` signals through the whitening of one output; zero where that is not `measured`."""
    rows = np.where(measured[:, None], columns, 0.0)[:, None]
    if not arma.ar.size:
        return rows[:, 0]
    return Whitening(arma, measured[:, None], columns.shape[1])(np.ascontiguousarray(rows))[:, 0]


def whitened_jacobian(
    transition: Transition,
    disturbance: Disturbance,
    stretch: Stretch,
    state_scale: np.ndarray,
    output_scale: np.ndarray,
    in_parameters: bool = True,
) -> Iterator[np.ndarray]:
    """The rows of `Transition.jacobian`, unweighted and whitened, as `(samples, n_y, ·)` chunks."""
    state, u, y = stretch
    size = sum(parameter.numel() for parameter in transition.parameters) if in_parameters else 0
    gain, unweighted = disturbance.training_gain, np.full(len(output_scale), np.inf)
    rows = transition.jacobian(state, state_scale, output_scale, in_parameters, gain)
    whiten = None
    if disturbance.with_plant and disturbance.order:
        whiten = Whitening(disturbance.arma(), ~np.isnan(y), size + transition.live + 1)
    for span in spans(len(u), chunk_rows(size, len(output_scale))):
        J = rows(u[span], y[span], unweighted).reshape(*y[span].shape, -1)
        yield whiten(J) if whiten else J


def input_slopes(plant: Plant, stretch: Stretch, moves: np.ndarray) -> np.ndarray:
    """The run's derivatives `(T, n_y, n_u)` as each input in turn moves by its `moves`."""
    transition = plant.transition()
    usual = stretch.modelled(transition, plant.disturbance)
    slopes = np.zeros((*usual.shape, plant.n_u))
    for index, alone in enumerate(np.eye(plant.n_u)):
        nudged = stretch._replace(u=stretch.u + NUDGE * alone * moves)
        slopes[..., index] = (nudged.modelled(transition, plant.disturbance) - usual) / NUDGE
    return slopes


def output_slopes(plant: Plant, stretch: Stretch, moves: np.ndarray) -> np.ndarray:
    """The same, `(T, n_y, n_y)`, as each of the plant's outputs moves by its `moves`."""
    slopes = moves[..., None] * np.eye(plant.n_y)
    if plant.disturbance.unstable:  # what is fed back is the measurement less that move
        transition = plant.transition()
        usual = stretch.modelled(transition, plant.disturbance)
        for index, alone in enumerate(np.eye(plant.n_y)):
            nudged = stretch._replace(y=stretch.y - NUDGE * alone * moves)
            slopes[..., index] += (nudged.modelled(transition, plant.disturbance) - usual) / NUDGE
    return slopes


def ridge_weights(targets: np.ndarray, columns: np.ndarray, ridge: float = 0.0) -> np.ndarray:
    """The weights for which `columns @ weights` is nearest to `targets`.

    Both have the same leading dimensions, such as `(T, n_y)`, and their signals last.
    """
    rows = int(np.prod(targets.shape[:-1]))
    flat = columns.reshape(rows, columns.shape[-1])
    gram = flat.T @ flat
    gram += np.diag(ROUNDING * gram.diagonal() + ridge + 1e-300)
    return np.linalg.solve(gram, flat.T @ targets.reshape(rows, targets.shape[-1]))


def without_nuisance(targets: np.ndarray, nuisance: np.ndarray, ridge: float = 0.0) -> np.ndarray:
    """What such a regression on some `nuisance` columns leaves of the `targets`."""
    return targets - nuisance @ ridge_weights(targets, nuisance, ridge)


def white_size(errors: np.ndarray) -> np.ndarray:
    """The size of the white part of `(T, n_y)` errors, from the steps between measured ones."""
    steps = [np.diff(column[~np.isnan(column)]) for column in errors.T]
    return np.array([rms(own) for own in steps]) / 2**0.5
