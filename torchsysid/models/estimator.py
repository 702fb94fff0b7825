"""The recursive estimator with which a model follows a running plant."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from torchsysid.dynamics.plant import Plant
from torchsysid.errors import DataError, SettingError
from torchsysid.models.arguments import (
    batch_shape,
    history_for,
    require_finite_state,
    state_and_input_for,
)
from torchsysid.models.estimator_gains import default_time_constant, design
from torchsysid.models.estimator_start import first_state, starting_samples
from torchsysid.models.recursion import Recursion
from torchsysid.support.algebra import TORCH
from torchsysid.support.checks import as_array, as_tensor
from torchsysid.support.devices import without_autocast


class Estimator(nn.Module):
    """What `model.estimator()` returns. Arguments and results are in physical units.

    Its state is the model's; then those of the disturbance model; then, with one value for each
    output, the bias, the spike limit and the samples since the last measurement. `Recursion` has
    the formula.

    Attributes:
        model: It is shared, but the gains are fixed: after more training, make a new estimator.
        time_constant: As given or chosen.
    """

    model: Plant
    time_constant: float

    def __init__(self, model: Plant, time_constant: float | None = None) -> None:
        super().__init__()
        dt = model.dt or 1.0
        if time_constant is None:
            time_constant = dt * default_time_constant(model)
        if not (isinstance(time_constant, Real) and float(time_constant) >= dt):
            raise SettingError(
                f"time_constant must be a number of at least one sample time, {dt:g}, or math.inf; "
                f"got {time_constant!r}."
            )
        self.model, self.time_constant = model, float(time_constant)
        with torch.inference_mode(False):
            for name, values in design(model, self.time_constant / dt)._asdict().items():
                self.register_buffer(name, model.mean.new_tensor(values))

    @property
    def recursion(self) -> Recursion:
        """The formula, with this module's buffers as its constants."""
        return Recursion(*(getattr(self, name) for name in Recursion._fields))

    @property
    def n_states(self) -> int:
        """The length of the state."""
        return sum(self.recursion.sizes)

    def extra_repr(self) -> str:
        speed = "no bias" if math.isinf(self.time_constant) else f"{self.time_constant:.3g}"
        return f"a state of {self.n_states}, time constant: {speed}"

    @torch.no_grad()
    def initial_state(self, u: Any, y: Any = None) -> Tensor:
        """The state after the most recent samples; arguments as in `model.initial_state`.

        The first samples give the plant's state, and each later one is an `update`.
        """
        batch, u, y = history_for(self.model, u, y)
        start, recursion = starting_samples(self.model), self.recursion
        x, d, limit, gap = (u.new_zeros(len(u), size) for size in recursion.sizes)
        for member, head in enumerate(zip(u[:, :start], y[:, :start], strict=True)):
            x[member] = u.new_tensor(first_state(self.model, *map(as_array, head)))
        state = torch.cat([x, d, limit + recursion.least_limit, gap], 1)
        for k in range(start, y.shape[1]):
            state = self.update(state, u[:, k], y[:, k])
        require_finite_state(state[:, : x.shape[1] + d.shape[1]])  # a spike limit may be infinite
        return state.reshape(*batch, self.n_states)

    def update(self, state: Any, u: Any, y: Any) -> Tensor:
        """From the state before a sample to the one after it, having seen its output.

        Args:
            state: `(..., n_states)`.
            u: The sample's input, `(..., n_u)`; `None` if there are no inputs.
            y: Its measured output, `(..., n_y)`, with NaN for each one that is missing.
        """
        state, u = state_and_input_for(self.model, state, u, self.n_states)
        y = torch.atleast_1d(as_tensor(y, "y", state))
        if y.shape[-1] != self.model.n_y:
            raise DataError(
                f"update needs one measurement (..., {self.model.n_y}), got {tuple(y.shape)}. "
                "Give NaN for an output that is missing."
            )
        if y.shape[:-1] != state.shape[:-1]:
            batch = batch_shape(state, y, 1)
            state, u, y = (part.expand(*batch, -1) for part in (state, u, y))
        with without_autocast(state):
            return self.recursion.update(self.model, state, u, y, TORCH)

    def step(self, state: Any, u: Any = None) -> tuple[Tensor, Tensor]:
        """The predicted output and the next state, without a measurement: an MPC's model."""
        state, u = state_and_input_for(self.model, state, u, self.n_states)
        with without_autocast(state):
            return self.recursion.step(self.model, state, u, TORCH)

    def forward(self, state: Tensor, u: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`step`, so that `torch.export` and `torch.func` see it."""
        return self.step(state, u)
