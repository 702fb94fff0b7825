"""How a plant's equations are wired into a feedback loop."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.lags import Tap

Equations = Callable[[Tensor], Tensor]  # from `(..., features)` to `(..., results)`


class Wiring(NamedTuple):
    """One step of any model, as picks from the pool `[state, u, f]`.

        f = equations(pool[features]);   y = f[-n_y:];   next state = pool[shifts]

    A state-space model's `f` holds its next state; a NARX model's state is a shift register.

    Attributes:
        live: How many of the leading states depend on `f`. The rest are past inputs.
        n_results: The length of `f`.
    """

    features: np.ndarray
    shifts: np.ndarray
    live: int
    n_u: int
    n_y: int
    n_results: int

    @classmethod
    def shift_register(cls, taps: Sequence[Tap], n_u: int, n_y: int) -> Wiring:
        """A NARX model, whose state is `register(taps)`."""
        held = register(taps)
        where = {tap: i for i, tap in enumerate(held)}
        where |= {Tap(n_y + i, 0): len(held) + i for i in range(n_u)}
        where |= {Tap(i, 0): len(held) + n_u + i for i in range(n_y)}
        return cls(
            np.array([where[tap] for tap in taps], np.int64),
            np.array([where[Tap(channel, lag - 1)] for channel, lag in held], np.int64),
            sum(tap.channel < n_y for tap in held),
            n_u,
            n_y,
            n_y,
        )

    @classmethod
    def state_space(cls, order: int, delays: Sequence[int], n_y: int) -> Wiring:
        """`(x[k+1], y[k]) = f(x[k], u[k - delays])`, with the waiting inputs behind `x`."""
        n_u, hidden = len(delays), np.arange(order)
        inputs = cls.shift_register([Tap(*tap) for tap in enumerate(delays)], n_u, 0)
        shifts = np.r_[hidden + order + len(inputs.shifts) + n_u, order + inputs.shifts]
        return cls(np.r_[hidden, order + inputs.features], shifts, order, n_u, n_y, order + n_y)

    def delayed_inputs(self, state: np.ndarray, u: np.ndarray) -> np.ndarray:
        """The features that are inputs, at each sample of a run from `state` under `u`."""
        columns = []
        for source in self.features[self.features >= self.live]:
            waiting = []  # the values that are under way, in the order of their arrival
            while source < len(self.shifts):
                waiting.append(state[source])
                source = self.shifts[source]
            columns.append(np.r_[waiting, u[:, source - len(self.shifts)]][: len(u)])
        return np.array(columns).reshape(-1, len(u)).T


def step(
    equations: Equations, features: Tensor, shifts: Tensor, n_y: int, state: Tensor, u: Tensor
) -> tuple[Tensor, Tensor]:
    """The output and the next state, by the rule that `Wiring` states."""
    known = torch.cat([state, u], -1)
    f = equations(known.index_select(-1, features))
    return f[..., -n_y:], torch.cat([known, f], -1).index_select(-1, shifts)


def step_through(
    equations: Equations, features: Tensor, shifts: Tensor, n_y: int, state: Tensor, u: Tensor
) -> Tensor:
    """The outputs of a `step` for each of the `(B, T, n_u)` inputs."""
    outputs = []
    for now in u.unbind(1):
        y, state = step(equations, features, shifts, n_y, state, now)
        outputs.append(y)
    return torch.stack(outputs, 1)


def register(taps: Sequence[Tap]) -> list[Tap]:
    """Every past sample that must be remembered: per channel, lags 1 up to the largest."""
    deepest = dict(sorted(taps))
    return [Tap(channel, lag + 1) for channel, most in deepest.items() for lag in range(most)]
