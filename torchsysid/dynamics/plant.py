"""What the layers below the model classes may ask of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchsysid.data.record import IOData, Records, as_records
from torchsysid.data.scaling import Scaling
from torchsysid.dynamics.disturbance import Disturbance
from torchsysid.dynamics.transition import Transition
from torchsysid.dynamics.wiring import Wiring
from torchsysid.regressors.priors import weak_prior
from torchsysid.support.checks import as_array
from torchsysid.support.module import FittedModule
from torchsysid.training.prior import Prior


class Plant(FittedModule, ABC):
    """Anything that steps, in physical units.

    Attributes:
        mean: Of the training data's outputs, then inputs; `std` likewise.
    """

    mean: Tensor
    std: Tensor
    disturbance: Disturbance

    @property
    @abstractmethod
    def input_names(self) -> tuple[str, ...]:
        """The inputs, in the order that arrays must have."""

    @property
    @abstractmethod
    def output_names(self) -> tuple[str, ...]:
        """The outputs, in the order that arrays have."""

    @property
    def n_u(self) -> int:
        """The number of inputs."""
        return len(self.input_names)

    @property
    def n_y(self) -> int:
        """The number of outputs."""
        return len(self.output_names)

    @property
    @abstractmethod
    def dt(self) -> float | None:
        """The sample time, if the training data had one."""

    @property
    @abstractmethod
    def warmup(self) -> int:
        """The fewest outputs that fix the state."""

    @property
    @abstractmethod
    def lead_in(self) -> int:
        """How many samples of a training record only serve to start a free run."""

    @property
    def ringing(self) -> int:
        """If it has many lightly damped modes, the samples that tell their states apart; else 0."""
        return 0

    @property
    def n_parameters(self) -> int:
        """The number of values in the parameters."""
        return sum(parameter.numel() for parameter in self.parameters())

    @property
    def output_level(self) -> np.ndarray:
        """The training outputs' means, on the host."""
        return as_array(self.mean[: self.n_y])

    @property
    def output_spread(self) -> np.ndarray:
        """The training outputs' standard deviations, on the host."""
        return as_array(self.std[: self.n_y])

    def match(self, data: Records) -> list[IOData]:
        """Recordings with this plant's channel order, after checking their names and `dt`."""
        return [r.matched(self.input_names, self.output_names, self.dt) for r in as_records(data)]

    @abstractmethod
    def wiring(self) -> Wiring:
        """How its equations are wired into the loop."""

    @abstractmethod
    def transition(self) -> Transition:
        """How it steps with its present parameters."""

    @abstractmethod
    def restored_transition(self, state: dict[str, Tensor]) -> Transition:
        """The transition that wrote `state`, which was this plant's or a copy's."""

    @abstractmethod
    def state_scaling(self) -> Scaling:
        """The typical level and spread of each state."""

    def feature_scaling(self) -> Scaling:
        """The typical level and spread of each feature that the equations read."""
        states, n_y = self.state_scaling(), self.n_y
        level, spread = (
            torch.cat([states.shift, self.mean[n_y:]]),
            torch.cat([states.scale, self.std[n_y:]]),
        )
        return Scaling(level, spread).pick(self.wiring().features.tolist())

    def error_scaling(self) -> Scaling:
        """From the outputs' physical units to those of the free-run loss."""
        return Scaling(torch.zeros_like(self.std), self.std).pick(slice(self.n_y))

    def resolution(self) -> float:
        """The relative error of one step that is due to rounding."""
        return 100 * torch.finfo(self.mean.dtype).eps

    @abstractmethod
    def initial_state(self, u: Any, y: Any = None) -> Tensor:
        """The state after some measured samples."""

    @abstractmethod
    def starting_states(self, pieces: Sequence[IOData]) -> Tensor:
        """For training: the state of each piece after its `lead_in`, by all that it shows."""

    @abstractmethod
    def states_along(self, u: Tensor, y: Tensor) -> Tensor:
        """The state after the first `warmup`, `warmup + 1`, ... T - 1 samples of one record."""

    def track(self, u: Tensor, y: Tensor) -> tuple[Tensor, np.ndarray | None]:
        """`states_along`, and the ARMA model's states if they are estimated together."""
        return self.states_along(u, y), None

    def predictor_gain(self) -> np.ndarray:
        """As in `Correction`: how `states_along` follows the measurements."""
        if len(self.disturbance.gain):
            return as_array(self.disturbance.gain)
        if self.disturbance.with_plant:
            return np.zeros((self.n_y, self.wiring().live + 1))
        return self.usual_gain()

    @abstractmethod
    def usual_gain(self) -> np.ndarray:
        """The `predictor_gain` unless the disturbance model has another."""

    def possible_gains(self) -> list[np.ndarray]:
        """Those that are worth trying in its place, after free-run training."""
        return []

    def parameter_prior(self, records: Sequence[IOData], strength: float) -> Prior:
        """What free-run training on `records` pulls the trainable parameters towards."""
        return weak_prior(self.transition().parameters, strength)

    @property
    def stable_if_linear_part_is(self) -> bool:
        """Whether all else is bounded, so that training should keep the linear part stable."""
        return False

    def stabilize(self, radius: float) -> None:
        """Shrink the poles of the transition's linear part until they are within `radius`."""
        linear = self.transition().linear_part
        if linear is not None:
            typical = np.r_[as_array(self.state_scaling().shift), as_array(self.mean[self.n_y :])]
            linear.shrink_poles(radius, typical)

    def shift_outputs(self, offsets: np.ndarray) -> None:
        """Add a constant to each output of every run, if the equations have room for one."""

    def enforce_stability(self) -> None:
        """After training under a penalty on unstable poles, remove what that has let pass."""

    def learn_states(self, pieces: Sequence[IOData], starts: np.ndarray | None = None) -> Self:
        """Note what runs over pieces of training data show of the states, from their `starts`."""
        return self


class HiddenStatePlant(Plant):
    """A plant whose state no measurement shows directly.

    Attributes:
        order: The number of hidden states. Any further states are inputs in their dead time.
        noise: The size of the errors that no choice of state can remove, per output.
        integrator: Whether the last hidden state is a pure integrator.
    """

    order: int
    noise: Tensor
    integrator = False

    @abstractmethod
    def aligned(self, u: Tensor, y: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The samples after `lead_in`, with each input delayed by its dead time."""

    @abstractmethod
    def forget_states(self) -> Self:
        """Undo `learn_states`, and expect whitened states."""


class NetworkPlant(HiddenStatePlant):
    """One whose equations are a single network, which a start builds and may replace."""

    regressor: nn.Module

    @abstractmethod
    def with_order(self, order: int) -> Self:
        """A copy with another number of states. Its network has yet to be made to suit."""
