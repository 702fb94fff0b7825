"""Steady states, and the linearisation around them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsysid.errors import DataError, SolverError
from torchsysid.regressors.base import Regressor
from torchsysid.support.checks import as_array
from torchsysid.support.devices import without_autocast

if TYPE_CHECKING:
    from torchsysid.dynamics.model import DynamicModel

SETTLING_STEPS = (0, 200, 5000)  # of a free run, each followed by Newton's method


class OperatingPoint(NamedTuple):
    """A state, the input applied in it, and the output."""

    state: Tensor
    u: Tensor
    y: Tensor


@dataclass(frozen=True)
class Linearization:
    """`δx[k+1] = A δx[k] + B δu[k]` and `δy[k] = C δx[k] + D δu[k]`, around `point`."""

    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor
    point: OperatingPoint
    dt: float | None
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]

    @property
    def poles(self) -> Tensor:
        """The eigenvalues of `A`. Each past input that a NARX model stores adds one at zero."""
        return torch.linalg.eigvals(self.A)

    @property
    def stable(self) -> Tensor:
        """Whether all poles lie inside the unit circle."""
        return (self.poles.abs() < 1).all(-1)

    @property
    def gain(self) -> Tensor:
        """The static gain, `(n_y, n_u)`; not finite at an integrator."""
        with without_autocast(self.A):
            return self.C @ _settle(self.A, self.B) + self.D


def linearize(model: "DynamicModel", state: Tensor, u: Tensor) -> Linearization:
    """The derivatives of `step`, from one backward pass over a copy for each of its results."""
    n, n_y = len(model.shifts), model.n_y
    if state.shape[-1:] != (n,):
        raise DataError(f"state must be (..., {n}), from initial_state; got {tuple(state.shape)}.")
    if not state.isfinite().all():
        raise DataError("state must be finite, but holds NaN or inf.")
    try:
        batch = np.broadcast_shapes(state.shape[:-1], u.shape[:-1])
    except ValueError:
        raise DataError(
            f"The batches of state {tuple(state.shape)} and u {tuple(u.shape)} do not broadcast."
        ) from None
    weights = next(model.regressor.parameters(), state)
    with torch.inference_mode(False), torch.enable_grad(), without_autocast(weights):
        point = torch.cat([v.detach().expand(*batch, -1) for v in (state, u)], -1)
        copies = point[..., None, :].repeat_interleave(n + n_y, -2).requires_grad_()
        y, after = model.step(copies[..., :n], copies[..., n:])
        (J,) = torch.autograd.grad(torch.cat([after, y], -1).diagonal(0, -2, -1).sum(), copies)
    at = OperatingPoint(point[..., :n], point[..., n:], y.detach()[..., 0, :])
    matrices = J[..., :n, :n], J[..., :n, n:], J[..., n:, :n], J[..., n:, n:]
    return Linearization(*matrices, at, model.dt, model.input_names, model.output_names)


def steady_state(model: "DynamicModel", u: Tensor) -> OperatingPoint:
    """The equilibrium under constant `(..., n_u)` inputs: a stable one where there is a choice."""
    inputs = u.reshape(u.shape[:-1].numel(), u.shape[-1])
    state = u.new_empty(len(inputs), len(model.shifts))
    with torch.no_grad():
        for row, held in zip(state, inputs, strict=True):
            row.copy_(_equilibrium(model, held))
    # One more Newton step changes nothing, but carries the implicit function's gradient.
    residual = model.step(state, inputs)[1] - state
    state = state + _settle(linearize(model, state, inputs).A, residual[..., None])[..., 0]
    state = state.reshape(*u.shape[:-1], state.shape[-1])
    return OperatingPoint(state, u, model.step(state, u)[0])


def _equilibrium(model: "DynamicModel", u: Tensor) -> Tensor:
    level, spread = model.state_scaling()
    unstable = None
    for steps in SETTLING_STEPS[1 if model.compilable else 0 :]:
        # A symmetric model could rest on an unstable equilibrium at `level` itself.
        state = _newton(model, _after(model, level + 1e-3 * spread, u, steps), u)
        if state is None:
            state = _newton(model, level, u)
        if state is None:
            continue
        local = linearize(model, state, u)
        # An identified integrator has a pole just off 1, and so a spurious, remote equilibrium.
        distance = (local.poles - 1).abs()
        remote = ((state - level).abs() > 10 * spread)[: model.wiring().live].any()
        if (distance < 1e-9).any() or (remote and (distance < 1e-3).any()):
            continue
        if local.stable:
            return state
        unstable = state
    if unstable is not None:
        return unstable
    raise SolverError(
        f"The model has no steady state at u = {u.tolist()}; it may contain an integrator. "
        "Pass y0= to simulate, or state= to linearize."
    )


def _after(model: "DynamicModel", state: Tensor, u: Tensor, steps: int) -> Tensor:
    _, final = model.advance(as_array(state[None]), as_array(u.expand(1, steps, -1)))
    return u.new_tensor(final[0])


def _newton(model: "DynamicModel", state: Tensor, u: Tensor) -> Tensor | None:
    level, spread = model.state_scaling()
    resolution, eps = _resolution(model), torch.finfo(state.dtype).eps
    for _ in range(30):
        if not state.isfinite().all():
            break
        residual = model.step(state, u)[1] - state
        allowed = resolution * (spread + (state - level).abs()) + 4 * eps * state.abs()
        if (residual.abs() <= allowed).all():
            return state
        state = state + _settle(linearize(model, state, u).A, residual[:, None])[:, 0]
    return None


def _resolution(model: "DynamicModel") -> float:
    """The relative residual that rounding in the regressor cannot hide."""
    dtype = next(model.regressor.parameters(), model.mean).dtype
    cancellation = 0.0
    if isinstance(model.regressor, Regressor):
        cancellation = model.regressor.form().within(*model._scalings()).rounding_error(dtype)
    return max(1e-9, 100 * torch.finfo(dtype).eps, 4 * cancellation)


def _settle(A: Tensor, B: Tensor) -> Tensor:
    """`(I - A)⁻¹ B`."""
    return torch.linalg.solve_ex(torch.eye(A.shape[-1]).to(A) - A, B).result
