"""The one interface through which a plant is run and differentiated."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchsysid.dynamics.stability import LinearPart
from torchsysid.dynamics.wiring import Equations, Wiring, step, step_through
from torchsysid.support.devices import without_autocast

# Takes the next `(samples, ·)` inputs and measurements of a run, and β for each output.
JacobianRows = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

NO_GAIN = np.empty((0, 0))


class Run(NamedTuple):
    """The outputs, the final state and, if asked for, the state before each step."""

    y: np.ndarray
    state: np.ndarray
    path: np.ndarray


ROW_OVERHEAD = 6  # multiplications that a row of sensitivities costs beside those of the chain rule


class Correction(NamedTuple):
    """Measurements that are fed back, which makes a run an observer.

    Attributes:
        measured: `(B, T, n_y)`, with NaN where there is none.
        gain: A measurement adds `gain[output, :-1]` times its error to the next state. The error
            is first clipped to `gain[output, -1]`.
    """

    measured: np.ndarray
    gain: np.ndarray


class Transition(ABC):
    """A plant's step `(state, u) -> (y, next state)`, in physical units.

    Arrays are float64 and on the host. A run that overflows is no error here.

    Attributes:
        equations: The step's formula in torch; `wiring` says what it reads and what it gives.
        thread_safe: Whether several threads may run and differentiate it at once.
    """

    thread_safe = True

    def __init__(self, equations: Equations, wiring: Wiring) -> None:
        self.equations, self.wiring = equations, wiring

    @property
    def order(self) -> int:
        """The length of the state."""
        return len(self.wiring.shifts)

    @property
    def live(self) -> int:
        """How many of the leading states depend on the parameters. The rest are past inputs."""
        return self.wiring.live

    @property
    @abstractmethod
    def parameters(self) -> list[Tensor]:
        """The plant's own trainable tensors, in the order of a Jacobian's columns."""

    @property
    def differentiable(self) -> bool:
        """Whether `jacobian` works."""
        return True

    @property
    def is_linear(self) -> bool:
        """Whether the step is known to be linear."""
        return False

    @property
    def linear_part(self) -> LinearPart | None:
        """The step's linear term, if it has one apart from the rest."""
        return None

    @abstractmethod
    def refreshed(self) -> Self:
        """The transition to use after the parameters have changed."""

    @abstractmethod
    def run(
        self,
        state: np.ndarray,
        u: np.ndarray,
        path: bool = False,
        correction: Correction | None = None,
    ) -> Run:
        """Run `(B, order)` states through `(B, T, n_u)` inputs."""

    @abstractmethod
    def jacobian(
        self,
        state: np.ndarray,
        state_scale: np.ndarray,
        output_scale: np.ndarray,
        in_parameters: bool = True,
        gain: np.ndarray = NO_GAIN,
        in_gain: bool = False,
    ) -> JacobianRows:
        """A function that continues one run from `state`, a chunk of samples at a time.

        It returns a row for each sample and output: the derivative of `ŷ / output_scale` in the
        parameters, if asked for, and in the live initial states over `state_scale`; then the
        residual. Each row is scaled by the root of its residual's logistic weight. With a `gain`,
        the measurements are fed back to the live states as in `Correction`. `in_gain` puts
        the derivatives in its entries, output by output, after those in the parameters.
        """

    @property
    def couplings(self) -> int:
        """The multiplications that take one column of `jacobian` through one sample, roughly."""
        return self.wiring.n_results * (self.live + ROW_OVERHEAD)

    @property
    def has_normal_matrix(self) -> bool:
        """Whether `normal_matrix` works."""
        return False

    def normal_matrix(
        self,
        state: np.ndarray,
        state_scale: np.ndarray,
        output_scale: np.ndarray,
        u: np.ndarray,
        errors: np.ndarray,
        weights: np.ndarray,
    ) -> np.ndarray:
        """`[J e]ᵀ W [J e]` of a free run, by a faster way than through the rows of `jacobian`.

        The `errors` are over `output_scale`. They are finite: a missing one has no weight.
        """
        raise NotImplementedError

    @abstractmethod
    def state_dict(self) -> dict[str, Tensor]:
        """Tensors from which `Plant.restored_transition` builds this one again."""

    def simulate(self, state: Tensor, u: Tensor) -> Tensor:
        """The outputs of `run`, on tensors and with gradients."""
        return step_through(self.equations, *self._picks(state), self.wiring.n_y, state, u)

    def step(self, state: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """One step, in torch."""
        return step(self.equations, *self._picks(state), self.wiring.n_y, state, u)

    def _picks(self, like: Tensor) -> tuple[Tensor, Tensor]:
        features, shifts = self.wiring.features, self.wiring.shifts
        return like.new_tensor(features, dtype=torch.long), like.new_tensor(
            shifts, dtype=torch.long
        )

    def linearize(self, state: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """The output and the matrix `[[A, B], [C, D]]`, at states and inputs of one batch shape.

        One backward pass over a copy of the point for each of the step's results gives it all.
        """
        n = self.order
        with torch.inference_mode(False), torch.enable_grad(), without_autocast(state):
            point = torch.cat([state.detach(), u.detach()], -1)
            copies = point[..., None, :].repeat_interleave(n + self.wiring.n_y, -2)
            copies.requires_grad_()
            y, after = self.step(copies[..., :n], copies[..., n:])
            own_results = torch.cat([after, y], -1).diagonal(0, -2, -1)
            (matrix,) = torch.autograd.grad(own_results.sum(), copies)
        return y.detach()[..., 0, :], matrix

    def _pool(self, state: np.ndarray) -> np.ndarray:
        """Working memory `[state, u, f]` for each state."""
        pool = np.zeros((*state.shape[:-1], self.order + self.wiring.n_u + self.wiring.n_results))
        pool[..., : self.order] = state
        return pool

    def _first_sensitivities(
        self, state_scale: np.ndarray, parameters: int, in_gain: bool
    ) -> np.ndarray:
        """Of each entry of the pool, in the parameters and live states; and a spare column."""
        rows = self.order + self.wiring.n_u + self.wiring.n_results
        parameters += self.wiring.n_y * self.live if in_gain else 0
        S = np.zeros((rows, parameters + self.live + 1))
        S[: self.live, parameters:-1] = np.diag(state_scale[: self.live])
        return S
