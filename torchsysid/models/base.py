"""What every dynamic model can do: simulate, predict and step."""

import copy
from abc import abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.lags import Lags
from torchsysid.data.record import IOData, spans
from torchsysid.dynamics.module import ModuleTransition
from torchsysid.dynamics.operating import Linearization, OperatingPoint, linearize, steady_state
from torchsysid.dynamics.prediction import Predictor
from torchsysid.dynamics.transition import Transition
from torchsysid.dynamics.wiring import Equations, Wiring, step, step_through
from torchsysid.errors import DataError
from torchsysid.models.arguments import (
    batched,
    constant_input_for,
    history_for,
    inputs_for,
    outputs_for,
    require_bounded,
    require_finite_state,
    state_and_input_for,
)
from torchsysid.models.estimator import Estimator
from torchsysid.models.fitted import FittedPlant
from torchsysid.support.checks import as_tensor, require_count

PREDICTED_AT_ONCE = 1 << 20  # steps of all runs in one batch of `predict`


class RunStart(NamedTuple):
    """The `(B, n)` states and `(B, T, n_u)` inputs of free runs, after the `warmup` samples."""

    state: Tensor
    u: Tensor
    warmup: int
    batch: torch.Size


class AdditiveTerm(NamedTuple):
    """A feature on which the equations depend through a curve of its own, and its channel."""

    name: str
    feature: int
    channel: int


class DynamicModel(FittedPlant):
    """Equations in a feedback loop. Arguments and results are in physical units.

    Attributes:
        despike: Whether sensor faults count as missing samples, in training and in validation.
        lags: Its regressors, if they are past samples.
    """

    despike: bool
    lags: Lags | None = None

    @abstractmethod
    def equations(self) -> Equations:
        """From the features to the results of one step, as `Wiring` lays them out."""

    @abstractmethod
    def _state_after(self, u: Tensor, y: Tensor) -> Tensor:
        """The `(B, n)` state after `(B, T, ·)` samples."""

    @property
    @abstractmethod
    def dead_times(self) -> tuple[int | None, ...]:
        """For each input, the first lag that the equations read; `None` if they read none."""

    def transition(self) -> Transition:
        return self._transition(self.wiring())

    @torch.inference_mode(False)  # a transition is differentiated, whatever mode it is made in
    def _transition(self, wiring: Wiring) -> Transition:
        return ModuleTransition(self, self.equations(), wiring, self.feature_scaling().scale)

    def restored_transition(self, state: dict[str, Tensor]) -> Transition:
        with torch.inference_mode(False):
            twin = copy.deepcopy(self).cpu().double().eval().requires_grad_()
        transition = ModuleTransition(
            twin, twin.equations(), twin.wiring(), twin.feature_scaling().scale
        )
        return transition.load_state_dict(state)

    def with_settings_of_fit(self, prior: float, despike: bool) -> Self:
        """This fit, in a model whose settings describe it. A search changes sizes as it goes."""
        return self

    def additive_terms(self) -> list[AdditiveTerm]:
        """Those that the model is known to have."""
        return []

    def _kind_and_size(self) -> list[str]:
        return [f"order {self.wiring().live}"]

    def describe(self) -> str:
        """Its kind and size in a few words."""
        return f"{type(self).__name__} ({', '.join(self._kind_and_size())})"

    def _details(self) -> dict[str, str]:
        """The lines of `print(model)`."""
        pairs = zip(self.input_names, self.dead_times, strict=True)
        delays = [f"{name} {'unused' if lag is None else lag}" for name, lag in pairs]
        return {
            "inputs": ", ".join(self.input_names) or "none",
            "outputs": ", ".join(self.output_names),
            "sample time": f"{self.dt:g}" if self.dt else "not given",
            "dead times": f"{', '.join(delays)} (samples)" if delays else "none",
            "disturbance": self._disturbance_in_words(),
            "size": f"{self.n_parameters:,} parameters, a state of {len(self.shifts)}, "
            f"a warmup of {self.warmup}",
        }

    def _disturbance_in_words(self) -> str:
        disturbance = self.disturbance
        if not disturbance.order:
            return "none"
        how = "trained with the plant" if disturbance.with_plant else "fitted to the errors"
        return f"order {disturbance.order}, {how}" + (
            "; unstable plant" if disturbance.unstable else ""
        )

    def __repr__(self) -> str:
        if not self.fitted:
            return f"{type(self).__name__} (not fitted)"
        lines = [f"  {name + ':':13}{text}" for name, text in self._details().items()]
        return "\n".join([self.describe(), *lines])

    def initial_state(self, u: Any, y: Any = None) -> Tensor:
        """The state after the most recent samples, for `step`.

        Args:
            u: Their inputs, `(..., n, n_u)`, or an `IOData`; `None` if there are no inputs.
            y: Their outputs, `(..., n, n_y)`, with n at least `warmup`.
        """
        batch, u, y = history_for(self, u, y)
        state = self._state_after(u, y)
        require_finite_state(state)
        return state.reshape(*batch, len(self.shifts))

    def step(self, state: Any, u: Any = None) -> tuple[Tensor, Tensor]:
        """The output `(..., n_y)` and the next state, from a state and an input `(..., n_u)`."""
        state, u = state_and_input_for(self, state, u, len(self.shifts))
        return step(self.equations(), self.features, self.shifts, self.n_y, state, u)

    def forward(self, state: Tensor, u: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`step`, so that `torch.export` and `torch.func` see it."""
        return self.step(state, u)

    def estimator(self, time_constant: float | None = None) -> Estimator:
        """A recursive estimator of the state and the disturbances, which leaves no offset.

        Args:
            time_constant: With which it follows a change of load, in the unit of `dt`, or in
                samples if there is none. By default it is 10 samples, or up to 30 for a slow or
                drifting model. With `math.inf`, only the model's own disturbances are estimated.
        """
        self.require_fitted()
        return Estimator(self, time_constant)

    def simulate(
        self, u: Any = None, y0: Any = None, *, steps: int | None = None, compiled: bool = True
    ) -> Tensor:
        """The free run: the model is fed its own outputs, and no measurement after `y0`.

        Args:
            u: The inputs of the whole record, `(..., T, n_u)`, or an `IOData`.
            y0: The record's first n ≥ `warmup` outputs. Without it, the run starts from the
                steady state at `u[0]`.
            steps: For a model without inputs, the number of rows wanted.
            compiled: If false, use the plain torch loop, which allows higher derivatives.

        Returns:
            The T - n outputs after `y0`, as `(..., T - n, n_y)`.
        """
        start = self.run_start(u, y0, steps)
        y = self._run(start.state, start.u, compiled)
        require_bounded(y, start.warmup)
        return y.reshape(*start.batch, *y.shape[1:])

    def run_start(self, u: Any, y0: Any, steps: int | None) -> RunStart:
        """Where `simulate` starts from, given its arguments."""
        require_count("steps", steps, least=0)
        if y0 is None:
            u = inputs_for(self, u, steps)
            first_input = u[..., :1, :].sum(-2)  # a sum, as the record may be empty
            batch, u, state = batched(u, steady_state(self, first_input).state[..., None, :])
            return RunStart(state[:, 0], u, 0, batch)
        y0 = outputs_for(self, y0, "y0")
        n = y0.shape[-2]
        batch, u, y0 = batched(inputs_for(self, u, None if steps is None else n + steps), y0)
        if u.shape[1] < n:
            raise DataError(f"u must cover y0's {n} samples too, but has only {u.shape[1]}.")
        return RunStart(self._state_after(u[:, :n], y0), u[:, n:], n, batch)

    @torch.no_grad()
    def predict(self, data: IOData, steps: int = 1) -> Tensor:
        """Rolling prediction: each row uses the measured outputs at least `steps` samples old.

        Returns:
            The last `T - warmup - steps + 1` rows.
        """
        require_count("steps", steps)
        if not isinstance(data, IOData):
            raise DataError(f"predict needs an IOData, got {type(data).__name__}.")
        u = inputs_for(self, data)
        y, count = self.match(data)[0].y.to(u), len(data) - self.warmup - steps + 1
        if count < 1:
            raise DataError(
                f"Predicting {steps} steps ahead needs at least {self.warmup + steps} samples, "
                f"got {len(data)}."
            )
        predictor, blocks = Predictor(self, u, y), spans(count, 1 + PREDICTED_AT_ONCE // steps)
        runs = (predictor.runs(np.arange(span.start, span.stop), steps) for span in blocks)
        result = torch.from_numpy(np.concatenate([run[:, -1] for run in runs])).to(u)
        require_bounded(result[None], len(data) - count)
        return result

    def steady_state(self, u: Any = None) -> OperatingPoint:
        """The state and output that a constant input `(..., n_u)` leads to."""
        return steady_state(self, constant_input_for(self, u))

    def linearize(self, u: Any = None, state: Any = None) -> Linearization:
        """A, B, C and D at a constant input's steady state, or at a given `state`."""
        u = constant_input_for(self, u)
        at = steady_state(self, u).state if state is None else as_tensor(state, "state", u)
        return linearize(self, at, u)

    def _run(self, state: Tensor, u: Tensor, compiled: bool = True) -> Tensor:
        """The outputs from `(B, n)` states under `(B, T, n_u)` inputs."""
        if not u.shape[1]:
            return u.new_zeros(len(u), 0, self.n_y)
        traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
        if compiled and not traced:
            return self.transition().simulate(state, u)
        return step_through(self.equations(), self.features, self.shifts, self.n_y, state, u)
