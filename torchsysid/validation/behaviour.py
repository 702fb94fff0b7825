"""What the model itself does, whatever the test data: steps, static curves, terms and modes."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from torchsysid.dynamics.operating import Linearization, Mode
from torchsysid.errors import SolverError
from torchsysid.models.base import DynamicModel
from torchsysid.support.checks import as_array
from torchsysid.validation.document import NOT_IN_JSON
from torchsysid.validation.region import extent
from torchsysid.validation.summary import Summary

STATIC_POINTS = 27  # over all inputs, but at least 7 for each
SHORTEST_STEP, LONGEST_STEP = 10, 1000
DOUBLINGS = 3  # of an unstable plant's step response, after which it shows nothing new
CURVE_POINTS = 100


@dataclass(frozen=True)
class StepResponse:
    """The outputs' change, `(samples, n_y)`, after one input steps `up` or `down` by `size`.

    A switch only steps up, from 0 to 1.
    """

    input: str
    size: float
    up: np.ndarray
    down: np.ndarray


@dataclass(frozen=True)
class StaticCurve:
    """The steady outputs `y` as one input takes the values `u`; NaN where there are none.

    Attributes:
        radius: The largest modulus of the poles at each point, which is stable if it is below 1.
    """

    input: str
    u: np.ndarray
    y: np.ndarray
    radius: np.ndarray


@dataclass(frozen=True)
class TermCurve:
    """The change `y` in each output as one regressor goes from its mean to the values `x`."""

    regressor: str
    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class Behaviour:
    """The model around its operating point: the steady state at the mean training input.

    Attributes:
        settles: Whether there is such a steady state; `None` if the model cannot be
            differentiated to find out. Without one there are no static curves, and the state at
            the start of the test data serves instead.
        radius: The largest modulus of the poles there.
        modes: The oscillations there.
        linearization: The linear model there, if it has finite derivatives. Not in the JSON.
    """

    settles: bool | None
    radius: float
    steps: list[StepResponse]
    static: list[StaticCurve]
    terms: list[TermCurve]
    modes: list[Mode]
    linearization: Linearization | None = field(metadata=NOT_IN_JSON)

    @property
    def doubling_time(self) -> float:
        """The samples in which a deviation from that state doubles; infinite if it is stable."""
        return _doubling_time(self.radius)


def behaviour(
    model: DynamicModel, summary: Summary, fallback: Tensor, dt: float | None
) -> Behaviour:
    """Probe the model within the range of its training data. A switch is only ever 0 or 1."""
    excitation = summary.experiment.excitation if summary.experiment else []
    switches = [i for i, each in enumerate(excitation) if each.switch]
    mean, std = as_array(model.mean), as_array(model.std)
    low, high = extent(model, summary.region)
    u, settles = model.mean[model.n_y :].clone(), None
    u[switches] = 0
    try:
        state, settles = model.steady_state(u).state, True
    except SolverError:
        state, settles = fallback, False
    except RuntimeError:  # a user's module may have no derivative
        state = fallback
    local = _linearized(model, u, state)
    if local is not None:
        local = replace(local, dt=dt)  # the test data's, if the model has none
    steps, static, radius = [], [], _radius(model, local)
    length = LONGEST_STEP
    if model.disturbance.unstable:
        length = int(np.clip(DOUBLINGS * _doubling_time(radius), SHORTEST_STEP, LONGEST_STEP))
    for i, at in enumerate(range(model.n_y, len(mean))):
        if not high[at] > low[at]:
            continue
        size, points = min(std[at], (high[at] - low[at]) / 2), max(STATIC_POINTS // model.n_u, 7)
        if i in switches:
            size, points = 1.0, 2
        steps.append(_step(model, state, u, i, size, length, both_ways=i not in switches))
        if settles:
            static.append(_static(model, u, i, np.linspace(low[at], high[at], points)))
    terms, modes = [*_terms(model, low, high)], [] if local is None else local.modes()
    return Behaviour(settles, radius, steps, static, terms, modes, local)


def _doubling_time(radius: float) -> float:
    return float(np.log(2) / np.log(radius)) if radius > 1 else np.inf


def _linearized(model: DynamicModel, u: Tensor, state: Tensor) -> Linearization | None:
    if not state.isfinite().all():  # the model has diverged on the start of the test data
        return None
    with suppress(RuntimeError):
        local = model.linearize(u, state)
        if local.A.isfinite().all():
            return local
    return None


def _radius(model: DynamicModel, local: Linearization | None) -> float:
    if local is None:
        return np.nan
    live = model.wiring().live  # the other states are past inputs, with poles at zero
    return float(np.abs(np.linalg.eigvals(as_array(local.A)[:live, :live])).max(initial=0))


def _step(
    model: DynamicModel,
    state: Tensor,
    u: Tensor,
    index: int,
    size: float,
    length: int,
    both_ways: bool,
) -> StepResponse:
    inputs = u.repeat(3, length, 1)
    inputs[..., index] += size * u.new_tensor([[0], [1], [-1 if both_ways else 0]])
    runs = model.transition().run(as_array(state.repeat(3, 1)), as_array(inputs)).y
    change = runs[1:] - runs[0]
    change[~(np.abs(change) < 1e6 * model.output_spread)] = np.nan
    moving = ~(np.abs(change - change[:, -1:]) <= 0.02 * np.abs(change).max((0, 1))).all((0, 2))
    shown = max(int(1.5 * np.flatnonzero(moving).max(initial=0)), SHORTEST_STEP)
    return StepResponse(model.input_names[index], size, *change[:, :shown])


def _static(model: DynamicModel, u: Tensor, index: int, values: np.ndarray) -> StaticCurve:
    y, radius = np.full((len(values), model.n_y), np.nan), np.full(len(values), np.nan)
    held = u.clone()
    for k, value in enumerate(values):
        held[index] = value
        with suppress(SolverError):
            point = model.steady_state(held)
            y[k] = as_array(point.y)
            radius[k] = _radius(model, _linearized(model, held, point.state))
    return StaticCurve(model.input_names[index], values, y, radius)


def _terms(model: DynamicModel, low: np.ndarray, high: np.ndarray) -> Iterator[TermCurve]:
    equations, typical = model.equations(), model.feature_scaling().shift
    for name, feature, channel in model.additive_terms():
        # Terms on one regressor can cancel each other, so only their sum means something.
        x, rows = (
            np.linspace(low[channel], high[channel], CURVE_POINTS),
            typical.repeat(CURVE_POINTS + 1, 1),
        )
        rows[1:, feature] = rows.new_tensor(x)
        y = as_array(equations(rows))
        yield TermCurve(name, x, y[1:] - y[0])
