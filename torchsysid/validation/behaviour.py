"""What the model itself does, whatever the test data: steps, static curves and terms."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.narx import NARX
from torchsysid.errors import SolverError
from torchsysid.kernels import Linear
from torchsysid.regressors.expansion import Expansion
from torchsysid.support.checks import as_array
from torchsysid.validation.region import Region

STATIC_POINTS = 27  # over all inputs, but at least 7 for each
LONGEST_STEP = 1000


@dataclass(frozen=True)
class StepResponse:
    """The outputs' change, `(samples, n_y)`, after one input steps `up` or `down` by `size`."""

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
    """An additive term's contribution `y` to each output, at the values `x` of its regressor."""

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
    """

    settles: bool | None
    radius: float
    steps: list[StepResponse]
    static: list[StaticCurve]
    terms: list[TermCurve]


def behaviour(model: DynamicModel, region: Region | None, fallback: Tensor) -> Behaviour:
    """Probe the model within the range of its training data."""
    mean, std = as_array(model.mean), as_array(model.std)
    low, high = (mean - 2 * std, mean + 2 * std) if region is None else (region.low, region.high)
    u, settles = model.mean[model.n_y :], None
    try:
        state, settles = model.steady_state(u).state, True
    except SolverError:
        state, settles = fallback, False
    except RuntimeError:  # a user's module may have no derivative
        state = fallback
    steps, static = [], []
    for i, at in enumerate(range(model.n_y, len(mean))):
        if high[at] > low[at]:
            steps.append(_step(model, state, u, i, min(std[at], (high[at] - low[at]) / 2)))
            if settles:
                values = np.linspace(low[at], high[at], max(STATIC_POINTS // model.n_u, 7))
                static.append(_static(model, u, i, values))
    return Behaviour(settles, _radius(model, u, state), steps, static, [*_terms(model, low, high)])


def _radius(model: DynamicModel, u: Tensor, state: Tensor) -> float:
    with suppress(RuntimeError):
        local = model.linearize(u, state)
        if local.A.isfinite().all():
            return float(np.abs(local.poles.numpy(force=True)).max(initial=0))
    return np.nan


def _step(model: DynamicModel, state: Tensor, u: Tensor, index: int, size: float) -> StepResponse:
    inputs = u.repeat(3, LONGEST_STEP if model.built_in else LONGEST_STEP // 5, 1)
    inputs[..., index] += size * u.new_tensor([[0], [1], [-1]])
    runs = as_array(model._run(state.expand(3, -1), inputs))
    change = runs[1:] - runs[0]
    change[~(np.abs(change) < 1e6 * as_array(model.std[: model.n_y]))] = np.nan
    moving = ~(np.abs(change - change[:, -1:]) <= 0.02 * np.abs(change).max((0, 1))).all((0, 2))
    shown = max(int(1.5 * np.flatnonzero(moving).max(initial=0)), 10)
    return StepResponse(model.input_names[index], size, *change[:, :shown])


def _static(model: DynamicModel, u: Tensor, index: int, values: np.ndarray) -> StaticCurve:
    y, radius = np.full((len(values), model.n_y), np.nan), np.full(len(values), np.nan)
    held = u.clone()
    for k, value in enumerate(values):
        held[index] = value
        with suppress(SolverError):
            point = model.steady_state(held)
            y[k], radius[k] = as_array(point.y), _radius(model, held, point.state)
    return StaticCurve(model.input_names[index], values, y, radius)


def _terms(model: DynamicModel, low: np.ndarray, high: np.ndarray) -> Iterator[TermCurve]:
    if not (isinstance(model, NARX) and isinstance(model.regressor, Expansion)):
        return
    features, outputs = model._scalings()
    for index, term in enumerate(model.regressor.fitted_kernel.terms):
        if len(term.columns) == 1 and not isinstance(term, Linear):
            channel = model.taps[term.columns[0]].channel
            x = np.linspace(low[channel], high[channel], 100)
            rows = features.apply(torch.from_numpy(x).to(model.mean)[:, None])
            y = as_array(model.regressor.term(index)(rows) * outputs.scale)
            yield TermCurve(model.regressor_names[term.columns[0]], x, y)
