"""Checking the signals that a model's methods are given, and bringing them into one shape."""

import math
from typing import Any

import torch
from torch import Tensor

from torchsysid.data.record import IOData, by_name, labels
from torchsysid.dynamics.plant import Plant
from torchsysid.errors import DataError, DivergenceError, SettingError
from torchsysid.support.checks import as_tensor, require_finite


def inputs_for(plant: Plant, u: Any, length: int | None = None) -> Tensor:
    """`(..., T, n_u)` inputs. A plant that has none is given `None`, and their `length`."""
    if u is None:
        if plant.n_u or length is None:
            need = f"the inputs {list(plant.input_names)}" if plant.n_u else "steps="
            raise DataError(f"This model needs {need}.")
        return plant.mean.new_zeros(length, 0)
    if length is not None:
        raise SettingError("steps= is for models without inputs; here u sets the length.")
    values = _signal(plant, u, "u")
    require_finite(values, "u", plant.input_names)
    return values


def constant_input_for(plant: Plant, u: Any) -> Tensor:
    """One `(..., n_u)` input."""
    if u is None:
        return inputs_for(plant, None, 1)[0]
    one_sample = torch.atleast_1d(as_tensor(u, "u", plant.mean))[..., None, :]
    return inputs_for(plant, one_sample)[..., 0, :]


def outputs_for(plant: Plant, y: Any, what: str) -> Tensor:
    """`(..., T, n_y)` measurements, enough to fix the state. Errors call them `what`."""
    values = _signal(plant, y, "y")
    require_finite(values, what, plant.output_names, allow_nan=True)
    if values.shape[-2] < plant.warmup:
        raise DataError(f"{what} needs at least {plant.warmup} samples, got {values.shape[-2]}.")
    return values


def history_for(plant: Plant, u: Any, y: Any) -> tuple[torch.Size, Tensor, Tensor]:
    """The arguments of `initial_state`, as `batched` gives them."""
    y = outputs_for(plant, u if isinstance(u, IOData) and y is None else y, "y")
    u = inputs_for(plant, u, y.shape[-2] if u is None else None)
    if u.shape[-2] != y.shape[-2]:
        raise DataError(f"u and y differ in length: {u.shape[-2]} and {y.shape[-2]} samples.")
    return batched(u, y)


def state_and_input_for(plant: Plant, state: Any, u: Any, n: int) -> tuple[Tensor, Tensor]:
    """A state `(..., n)` and one input `(..., n_u)`, with the same batch shape."""
    n_u, state = plant.n_u, as_tensor(state, "state", plant.mean)
    u = torch.atleast_1d(state[..., :0] if u is None else as_tensor(u, "u", plant.mean))
    if state.shape[-1:] != (n,) or u.shape[-1] != n_u:
        raise DataError(
            f"step needs a state (..., {n}) from initial_state and one input (..., {n_u}), "
            f"got {tuple(state.shape)} and {tuple(u.shape)}."
        )
    if state.shape[:-1] == u.shape[:-1]:
        return state, u
    batch = batch_shape(state, u, 1)
    return state.expand(*batch, n), u.expand(*batch, n_u)


def _signal(plant: Plant, values: Any, side: str) -> Tensor:
    names = plant.input_names if side == "u" else plant.output_names
    if isinstance(values, IOData):
        values = getattr(plant.match(values)[0], side)
    signal = as_tensor(values, side, plant.mean)
    signal = signal.reshape(-1, 1) if signal.ndim < 2 else signal
    return by_name(signal, labels(values), names, side)


def batch_shape(a: Tensor, b: Tensor, axes: int) -> torch.Size:
    """The shape that two tensors broadcast to, leaving out their last `axes`."""
    empty: Any = (..., *[slice(0)] * axes)
    try:
        return torch.broadcast_tensors(a[empty], b[empty])[0].shape[:-axes]
    except RuntimeError:
        raise DataError(
            f"The batch shapes of {tuple(a.shape)} and {tuple(b.shape)} differ."
        ) from None


def batched(u: Tensor, y: Tensor) -> tuple[torch.Size, Tensor, Tensor]:
    """The common batch shape, and both signals with one batch axis."""
    batch = batch_shape(u, y, 2)
    u, y = (v.expand(*batch, -1, -1).reshape(math.prod(batch), *v.shape[-2:]) for v in (u, y))
    return batch, u, y


def require_finite_state(state: Tensor) -> None:
    """Refuse an estimated state that has overflowed."""
    if not state.isfinite().all():
        raise DivergenceError(
            "The state's estimate overflowed: the model is unstable for these samples. Start from "
            "fewer of them, or train it on data that covers their inputs."
        )


def require_bounded(y: Tensor, first_step: int) -> None:
    """Refuse `(B, T, n_y)` outputs that have overflowed."""
    if y.detach().sum().isfinite():
        return
    finite = y.isfinite().all(2).all(0)
    if not finite.all():
        raise DivergenceError(
            f"The free run overflowed at step {first_step + int(finite.int().argmin())}: the model "
            "is unstable for this input. Train it with tsi.refine, or on data that covers the "
            "input."
        )
