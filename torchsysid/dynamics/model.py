"""What every dynamic model can do: simulate, predict and step."""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchsysid.data.record import IOData, Records, as_records, by_name, labels, spans
from torchsysid.data.scaling import Scaling
from torchsysid.dynamics.operating import Linearization, OperatingPoint, linearize, steady_state
from torchsysid.dynamics.rollout import Loop, free_run
from torchsysid.dynamics.structure import structure_of
from torchsysid.dynamics.wiring import Wiring
from torchsysid.errors import DataError, DivergenceError, NotFittedError, SettingError
from torchsysid.regressors.base import Regressor, require_precision
from torchsysid.regressors.flat import Flat
from torchsysid.support import ranks
from torchsysid.support.checks import as_array, as_tensor, require_count, require_finite
from torchsysid.support.devices import without_autocast
from torchsysid.support.module import FittedModule


class DynamicModel(FittedModule):
    """A regressor in a feedback loop. Arguments and results are in physical units.

    Attributes:
        regressor: The static map.
        mean: Of the training data's outputs, then inputs; `std` likewise.
        summary: What validation needs to know of the training data; filled in on first need.
        recordings: The training data, until then. It is never saved.
        despike: Whether sensor faults count as missing samples, in training and in validation.
    """

    despike: bool
    mean: Tensor
    std: Tensor
    features: Tensor
    shifts: Tensor

    def __init__(self, regressor: nn.Module) -> None:
        super().__init__()
        self.regressor = regressor
        self.summary = FittedModule()
        self.recordings: list[IOData] = []
        for name in ("mean", "std", "features", "shifts"):
            self.put(name, torch.zeros(0, dtype=torch.float64))
        self.register_state_dict_post_hook(_attach_recordings)

    @property
    def warmup(self) -> int:
        """The fewest outputs that fix the state."""
        raise NotImplementedError

    @property
    def lead_in(self) -> int:
        """How many samples of a training record only serve to start a free run."""
        raise NotImplementedError

    def _scalings(self) -> tuple[Scaling, Scaling]:
        """From physical units to those of the regressor's features, and of its outputs."""
        raise NotImplementedError

    def state_scaling(self) -> Scaling:
        """The typical level and spread of each state."""
        raise NotImplementedError

    def error_scaling(self) -> Scaling:
        """From the outputs' physical units to those of the free-run loss."""
        return Scaling(torch.zeros_like(self.std), self.std).pick(slice(self.n_y))

    def _state_after(self, u: Tensor, y: Tensor) -> Tensor:
        """The `(B, n)` state after `(B, T, ·)` samples."""
        raise NotImplementedError

    def _track(self, u: Tensor, y: Tensor) -> Tensor:
        """`_state_after` the first `warmup`, `warmup + 1`, ... T - 1 samples of one record."""
        raise NotImplementedError

    def starting_states(self, pieces: Sequence[IOData]) -> Tensor:
        """For training: the state of each piece after its `lead_in`, by all that it shows."""
        raise NotImplementedError

    def trained_on(self, records: Sequence[IOData], **info: Any) -> Self:
        """Note that the parameters have just been fitted to `records`."""
        self.summary, self.recordings = FittedModule(), list(records)
        self.facts["info"] = {**self.info, **info}
        return self

    def structure(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        return structure_of(self, facts)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state, prefix, *args)
        if prefix + "_extra_state" in state:
            metadata = args[0]
            self.recordings = list(metadata.get("recordings", ()))

    def _bind(self, records: Sequence[IOData], wiring: Wiring) -> None:
        """Take the channels and their statistics from the training data."""
        first = records[0]
        if len(found := set(ranks.each((first.input_names, first.output_names)))) > 1:
            raise DataError(f"All ranks must hold the same channels in one order, got {found}.")
        for channel, name in enumerate(first.output_names):
            absent = all(_all_missing(record.y[:, channel]) for record in records)
            if all(ranks.each(absent)):
                raise DataError(f"Every sample of the output {name!r} is missing.")
        sides = [Scaling.of([getattr(r, side) for r in records], pooled=True) for side in "yu"]
        self.put("mean", torch.cat([side.shift for side in sides]))
        self.put("std", torch.cat([side.scale for side in sides]))
        self.put("features", torch.from_numpy(wiring.features).to(first.y.device))
        self.put("shifts", torch.from_numpy(wiring.shifts).to(first.y.device))
        self.facts = {
            "inputs": list(first.input_names),
            "outputs": list(first.output_names),
            "dt": next((record.dt for record in records if record.dt), None),
            "live": wiring.live,
            "info": {},
        }

    def _fact(self, name: str) -> Any:
        if name not in self.facts:
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call fit first.")
        return self.facts[name]

    @property
    def input_names(self) -> tuple[str, ...]:
        """The inputs, in the order that arrays must have."""
        return tuple(self._fact("inputs"))

    @property
    def output_names(self) -> tuple[str, ...]:
        """The outputs, in the order that arrays have."""
        return tuple(self._fact("outputs"))

    @property
    def n_u(self) -> int:
        """The number of inputs."""
        return len(self._fact("inputs"))

    @property
    def n_y(self) -> int:
        """The number of outputs."""
        return len(self._fact("outputs"))

    @property
    def dt(self) -> float | None:
        """The sample time, if the training data had one."""
        return self._fact("dt")

    @property
    def info(self) -> dict[str, Any]:
        """How the fit went, and how many samples it left out or down-weighted."""
        return self._fact("info")

    def extra_repr(self) -> str:
        return ", ".join(f"{k}={self.facts[k]}" for k in ("inputs", "outputs", "dt") if self.facts)

    def wiring(self) -> Wiring:
        """How the regressor is wired into the loop."""
        features, shifts = (index.numpy(force=True) for index in (self.features, self.shifts))
        return Wiring(features, shifts, self._fact("live"), self.n_u, self.n_y)

    @property
    def built_in(self) -> bool:
        """Whether the regressor has a flat form, as compiled runs and exports need."""
        return isinstance(self.regressor, Regressor) and self.regressor.built_in

    @property
    def compilable(self) -> bool:
        """Whether compiled loops may run it. They would skip the regressor's hooks."""
        return isinstance(self.regressor, Regressor) and self.regressor.compilable

    def flat(self) -> Flat:
        """The regressor's flat form, between physical units."""
        self._fact("live")
        flat = self.regressor.flat() if isinstance(self.regressor, Regressor) else None
        if flat is None or not self.built_in:
            kind = type(self.regressor).__name__
            raise SettingError(
                f"This needs an RBFN, LSSVM or SVR as regressor, not {kind}. Your own module "
                "can be simulated, stepped, and trained on free runs by tsi.FreeRun."
            )
        return flat.within(*self._scalings())

    def require_compilable(self, work: str) -> None:
        """Refuse `work` that uses the flat form in place of the regressor, if the two differ."""
        self.flat()
        if not self.compilable:
            raise SettingError(f"{work} would skip the regressor's hooks. Remove them first.")

    def loop(self) -> Loop:
        """A snapshot for the compiled loops."""
        return Loop(self.flat(), self.wiring())

    def match(self, data: Records) -> list[IOData]:
        """Recordings with this model's channel order, after checking their names and `dt`."""
        return [r.matched(self.input_names, self.output_names, self.dt) for r in as_records(data)]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        net = self.regressor
        if self.facts and isinstance(net, Regressor) and net.fitted:
            require_precision(lambda: net.form().within(*self._scalings()), self.mean, fn)
        return super()._apply(fn, recurse)

    def initial_state(self, u: Any, y: Any = None) -> Tensor:
        """The state after the most recent samples, for `step`.

        Args:
            u: Their inputs, `(..., n, n_u)`, or an `IOData`; `None` if there are no inputs.
            y: Their outputs, `(..., n, n_y)`, with n at least `warmup`.
        """
        if isinstance(u, IOData) and y is None:
            u = self.match(u)[0]
            y = u.y
        y = self._outputs(y, "y")
        u = self._inputs(u, y.shape[-2] if u is None else None)
        if u.shape[-2] != y.shape[-2]:
            raise DataError(f"u and y differ in length: {u.shape[-2]} and {y.shape[-2]} samples.")
        batch, u, y = _batched(u, y)
        return self._state_after(u, y).reshape(*batch, len(self.shifts))

    def step(self, state: Any, u: Any = None) -> tuple[Tensor, Tensor]:
        """The output `(..., n_y)` and the next state, from a state and an input `(..., n_u)`."""
        n, n_u = len(self.shifts), self.n_u
        state = as_tensor(state, "state", self.mean)
        u = torch.atleast_1d(state[..., :0] if u is None else as_tensor(u, "u", self.mean))
        if state.shape[-1:] != (n,) or u.shape[-1] != n_u:
            raise DataError(
                f"step needs a state (..., {n}) from initial_state and one input (..., {n_u}), "
                f"got {tuple(state.shape)} and {tuple(u.shape)}."
            )
        if state.shape[:-1] != u.shape[:-1]:
            batch = _batch_shape(state, u, 1)
            state, u = state.expand(*batch, n), u.expand(*batch, n_u)
        return self._step(state, u, self._scalings())

    def forward(self, state: Tensor, u: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`step`, so that `torch.export` and `torch.func` see it."""
        return self.step(state, u)

    def _step(
        self, state: Tensor, u: Tensor, units: tuple[Scaling, Scaling]
    ) -> tuple[Tensor, Tensor]:
        known = torch.cat([state, u], -1)
        X = units[0].apply(known.index_select(-1, self.features))
        regressor = self.regressor
        X = X.to(next(regressor.parameters(), X).dtype)
        with without_autocast(X):  # the feedback would accumulate 16-bit rounding errors
            f = units[1].undo(regressor(X).to(known.dtype))
        return f[..., -self.n_y :], torch.cat([known, f], -1).index_select(-1, self.shifts)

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
        require_count("steps", steps, least=0)
        if y0 is None:
            u = self._inputs(u, steps)
            state = steady_state(self, u[..., :1, :].sum(-2)).state
            batch, u, state = _batched(u, state[..., None, :])
            state, n = state[:, 0], 0
        else:
            y0 = self._outputs(y0, "y0")
            n = y0.shape[-2]
            batch, u, y0 = _batched(self._inputs(u, None if steps is None else n + steps), y0)
            if u.shape[1] < n:
                raise DataError(f"u must cover y0's {n} samples too, but has only {u.shape[1]}.")
            state = self._state_after(u[:, :n], y0)
        y = self._run(state, u[:, n:], compiled)
        _require_bounded(y, n)
        return y.reshape(*batch, *y.shape[1:])

    @torch.no_grad()
    def predict(self, data: IOData, steps: int = 1) -> Tensor:
        """Rolling prediction: each row uses the measured outputs at least `steps` samples old.

        Returns:
            The last `T - warmup - steps + 1` rows.
        """
        require_count("steps", steps)
        if not isinstance(data, IOData):
            raise DataError(f"predict needs an IOData, got {type(data).__name__}.")
        u = self._inputs(data, None)
        y, count = self.match(data)[0].y.to(u), len(data) - self.warmup - steps + 1
        if count < 1:
            raise DataError(
                f"Predicting {steps} steps ahead needs at least {self.warmup + steps} samples, "
                f"got {len(data)}."
            )
        states = self._track(u, y)[:count]
        ahead = u[self.warmup :].unfold(0, steps, 1).mT
        blocks = spans(count, 1 + (1 << 20) // steps)
        result = torch.cat([self._run(states[span], ahead[span])[:, -1] for span in blocks])
        _require_bounded(result[None], len(data) - count)
        return result

    def steady_state(self, u: Any = None) -> OperatingPoint:
        """The state and output that a constant input `(..., n_u)` leads to."""
        return steady_state(self, self._constant(u))

    def linearize(self, u: Any = None, state: Any = None) -> Linearization:
        """A, B, C and D at a constant input's steady state, or at a given `state`."""
        u = self._constant(u)
        at = steady_state(self, u).state if state is None else as_tensor(state, "state", u)
        return linearize(self, at, u)

    def _constant(self, u: Any) -> Tensor:
        self._fact("live")
        values = None if u is None else torch.atleast_1d(as_tensor(u, "u", self.mean))[..., None, :]
        return self._inputs(values, 1 if u is None else None)[..., 0, :]

    def _run(self, state: Tensor, u: Tensor, compiled: bool = True) -> Tensor:
        """The outputs from `(B, n)` states under `(B, T, n_u)` inputs."""
        if not u.shape[1]:
            return u.new_zeros(len(u), 0, self.n_y)
        traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
        wide = u.is_cuda and len(u) >= 256  # then a GPU's kernels beat the host's loop
        if compiled and not (traced or wide) and self.compilable:
            return free_run(self.flat(), self.wiring(), state, u)
        units, outputs = self._scalings(), []
        for now in u.unbind(1):
            y, state = self._step(state, now, units)
            outputs.append(y)
        return torch.stack(outputs, 1)

    @torch.no_grad()
    def advance(self, state: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`_run` on arrays, with the final state too. Outputs that overflow are no error."""
        if self.compilable:
            run = self.loop().run(state, u)
            return run.y, run.state
        units, now = self._scalings(), self.mean.new_tensor(state)
        y = now.new_empty(*u.shape[:2], self.n_y)
        for k, inputs in enumerate(self.mean.new_tensor(u).unbind(1)):
            y[:, k], now = self._step(now, inputs, units)
        return as_array(y), as_array(now)

    def _inputs(self, u: Any, length: int | None) -> Tensor:
        if u is None:
            if self.n_u or length is None:
                need = f"the inputs {list(self.input_names)}" if self.n_u else "steps="
                raise DataError(f"This model needs {need}.")
            return self.mean.new_zeros(length, 0)
        if length is not None:
            raise SettingError("steps= is for models without inputs; here u sets the length.")
        values = self._signal(self.match(u)[0].u if isinstance(u, IOData) else u, "u")
        require_finite(values, "u", self.input_names)
        return values

    def _outputs(self, y: Any, what: str) -> Tensor:
        values = self._signal(self.match(y)[0].y if isinstance(y, IOData) else y, "y")
        require_finite(values, what, self.output_names, allow_nan=True)
        if values.shape[-2] < self.warmup:
            raise DataError(f"{what} needs at least {self.warmup} samples, got {values.shape[-2]}.")
        return values

    def _signal(self, values: Any, side: str) -> Tensor:
        names = self.input_names if side == "u" else self.output_names
        signal = as_tensor(values, side, self.mean)
        signal = signal.reshape(-1, 1) if signal.ndim < 2 else signal
        return by_name(signal, labels(values), names, side)


class _UnsavedRecordings(list[IOData]):
    """Recordings that go with a `state_dict` and its copies, but are empty once pickled."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return OrderedDict, ()  # which `torch.load` accepts with `weights_only=True`


def _attach_recordings(model: DynamicModel, state: Any, prefix: str, metadata: Any) -> None:
    """Let a model that loads `state` make the summary, if `model` has not needed it yet."""
    if not model.summary.facts:
        metadata["recordings"] = _UnsavedRecordings(model.recordings)


def _batch_shape(a: Tensor, b: Tensor, axes: int) -> torch.Size:
    """The shape that two tensors broadcast to, leaving out their last `axes`."""
    empty: Any = (..., *[slice(0)] * axes)
    try:
        return torch.broadcast_tensors(a[empty], b[empty])[0].shape[:-axes]
    except RuntimeError:
        raise DataError(
            f"The batch shapes of {tuple(a.shape)} and {tuple(b.shape)} differ."
        ) from None


def _batched(u: Tensor, y: Tensor) -> tuple[torch.Size, Tensor, Tensor]:
    """The common batch shape, and both signals with one batch axis."""
    batch = _batch_shape(u, y, 2)
    u, y = (v.expand(*batch, -1, -1).reshape(math.prod(batch), *v.shape[-2:]) for v in (u, y))
    return batch, u, y


def _all_missing(signal: Tensor) -> bool:
    return all(signal[span].isnan().all() for span in spans(len(signal)))


def _require_bounded(y: Tensor, offset: int) -> None:
    if not y.detach().sum().isfinite() and not (finite := y.isfinite().all(2).all(0)).all():
        raise DivergenceError(
            f"The free run overflowed at step {offset + int(finite.int().argmin())}: the model is "
            "unstable for this input. Train it with tsi.refine, or on data that covers the input."
        )
