"""Steady states, and the linearisation around them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsysid.dynamics.plant import Plant
from torchsysid.dynamics.transition import Transition
from torchsysid.errors import DataError, NoSteadyStateError
from torchsysid.linear.frequency import frequency_response, oscillating_poles
from torchsysid.support.checks import as_array, as_tensor
from torchsysid.support.devices import without_autocast

SETTLING_STEPS = (200, 5000)  # of a free run, each followed by Newton's method
NEWTON_STEPS = 30
NUDGE = 1e-3  # of the spread; a symmetric plant could rest on an unstable point at its mean
REMOTE = 10  # spreads from the mean; an equilibrium there, with a pole near 1, is an integrator's
NEAR_ONE, AT_ONE = 1e-3, 1e-9  # distances of such a pole


class OperatingPoint(NamedTuple):
    """A state, the input applied in it, and the output."""

    state: Tensor
    u: Tensor
    y: Tensor


class Mode(NamedTuple):
    """An oscillation, with the poles `s = 2π frequency (-damping ± j sqrt(1 - damping²))`.

    Attributes:
        frequency: The natural, undamped frequency in Hz; in cycles per sample if there is no `dt`.
        damping: The damping ratio, which is negative if the oscillation grows.
    """

    frequency: float
    damping: float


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

    def frequency_response(self, hz: Any) -> Tensor:
        """`C (zI - A)⁻¹ B + D` at `z = exp(2πj hz dt)`. It carries no gradient.

        Args:
            hz: One frequency or several, in Hz; in cycles per sample if there is no `dt`.

        Returns:
            Complex `(..., frequencies, n_y, n_u)`; not finite at a pole on the unit circle.
        """
        frequencies = np.atleast_1d(as_array(as_tensor(hz, "hz")))
        if frequencies.ndim > 1:
            raise DataError(f"hz must be a number or a vector, got shape {frequencies.shape}.")
        if not np.isfinite(frequencies).all():
            raise DataError("hz must be finite, but holds NaN or inf.")
        cycles = frequencies * (self.dt or 1.0)
        A, B, C, D = map(as_array, (self.A, self.B, self.C, self.D))
        batch = A.shape[:-2]
        response = np.empty((*batch, len(cycles), *D.shape[-2:]), complex)
        for at in np.ndindex(batch):
            response[at] = frequency_response(A[at], B[at], C[at], D[at], cycles)
        dtype = torch.promote_types(self.A.dtype, torch.complex64)
        return torch.from_numpy(response).to(self.A.device, dtype)

    def modes(self) -> list[Mode]:
        """One mode for each complex pair of poles, by ascending frequency.

        Real poles have none: a lag, an integrator, a stored input (at zero), or a negative pole,
        which only alternates from sample to sample. They are in `poles`.
        """
        if self.A.ndim > 2:
            raise DataError(
                f"modes needs one operating point, got a batch of {tuple(self.A.shape[:-2])}. "
                "Linearize at each input in turn."
            )
        if not self.A.isfinite().all():
            raise DataError("The model has no finite derivatives at this state, and so no modes.")
        s = np.log(oscillating_poles(as_array(self.A))) / (self.dt or 1.0)
        frequencies, dampings = np.abs(s) / (2 * np.pi), -s.real / np.abs(s)
        return sorted(map(Mode, frequencies.tolist(), dampings.tolist(), strict=True))


def linearize(plant: Plant, state: Tensor, u: Tensor) -> Linearization:
    """The derivatives of the plant's step."""
    transition = plant.transition()
    n = transition.order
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
    state, u = (part.detach().expand(*batch, -1).clone() for part in (state, u))
    y, J = transition.linearize(state, u)
    matrices = J[..., :n, :n], J[..., :n, n:], J[..., n:, :n], J[..., n:, n:]
    point = OperatingPoint(state, u, y)
    return Linearization(*matrices, point, plant.dt, plant.input_names, plant.output_names)


def steady_state(plant: Plant, u: Tensor) -> OperatingPoint:
    """The equilibrium under constant `(..., n_u)` inputs: a stable one where there is a choice."""
    transition, inputs = plant.transition(), u.reshape(u.shape[:-1].numel(), u.shape[-1])
    search = _Equilibria(plant, transition)
    state = u.new_empty(len(inputs), transition.order)
    with torch.no_grad():
        for row, held in zip(state, inputs, strict=True):
            row.copy_(search.under(held))
    # One more Newton step changes nothing, but carries the implicit function's gradient.
    residual = transition.step(state, inputs)[1] - state
    state = state + _settle(search.slopes(state, inputs), residual[..., None])[..., 0]
    state = state.reshape(*u.shape[:-1], state.shape[-1])
    return OperatingPoint(state, u, transition.step(state, u)[0])


class _Equilibria:
    def __init__(self, plant: Plant, transition: Transition) -> None:
        self.transition, self.resolution = transition, max(plant.resolution(), 1e-9)
        self.level, self.spread = plant.state_scaling()

    def slopes(self, state: Tensor, u: Tensor) -> Tensor:
        """The matrix A."""
        n = self.transition.order
        return self.transition.linearize(state, u)[1][..., :n, :n]

    def under(self, u: Tensor) -> Tensor:
        """The equilibrium state under one input."""
        live, unstable = self.transition.live, None
        for steps in SETTLING_STEPS:
            state = self._newton(self._after(u, steps), u)
            if state is None:
                state = self._newton(self.level, u)
            if state is None:
                continue
            poles = torch.linalg.eigvals(self.slopes(state, u)[:live, :live])
            remote = ((state - self.level).abs() > REMOTE * self.spread)[:live].any()
            if ((poles - 1).abs() < (NEAR_ONE if remote else AT_ONE)).any():
                continue
            if (poles.abs() < 1).all():
                return state
            unstable = state
        if unstable is None:
            raise NoSteadyStateError(u.tolist())
        return unstable

    def _after(self, u: Tensor, steps: int) -> Tensor:
        start = as_array(self.level + NUDGE * self.spread)
        return u.new_tensor(
            self.transition.run(start[None], as_array(u.expand(1, steps, -1))).state[0]
        )

    def _newton(self, state: Tensor, u: Tensor) -> Tensor | None:
        eps = torch.finfo(state.dtype).eps
        for _ in range(NEWTON_STEPS):
            if not state.isfinite().all():
                break
            residual = self.transition.step(state, u)[1] - state
            size = self.spread + (state - self.level).abs()
            if (residual.abs() <= self.resolution * size + 4 * eps * state.abs()).all():
                return state
            state = state + _settle(self.slopes(state, u), residual[:, None])[:, 0]
        return None


def _settle(A: Tensor, B: Tensor) -> Tensor:
    """`(I - A)⁻¹ B`."""
    return torch.linalg.solve_ex(torch.eye(A.shape[-1]).to(A) - A, B).result
