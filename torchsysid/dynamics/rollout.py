"""Running the compiled loops on arrays, and on tensors with gradients."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchsysid.data.record import spans
from torchsysid.dynamics.loops import adjoint_pass, rollout, sensitivity_pass
from torchsysid.dynamics.wiring import Wiring
from torchsysid.regressors.compiled import layout, pack, scratch
from torchsysid.regressors.flat import PARAMETERS, Flat
from torchsysid.support.checks import as_array
from torchsysid.support.threads import spread, workers

_NO_GAIN = np.empty((0, 0))


class Run(NamedTuple):
    """The outputs, the final state and, if asked for, the state before each step."""

    y: np.ndarray
    state: np.ndarray
    path: np.ndarray


class Loop:
    """A snapshot of a model in physical units, ready for the compiled loops."""

    def __init__(self, flat: Flat, wiring: Wiring) -> None:
        self.net, self.wiring = pack(flat), wiring
        self.order = len(wiring.shifts)
        self.fixed = layout(flat, ())

    def _pool(self, state: np.ndarray) -> np.ndarray:
        pool = np.zeros((*state.shape[:-1], self.order + self.wiring.n_u + len(self.net.linear)))
        pool[..., : self.order] = state
        return pool

    def run(
        self,
        state: np.ndarray,
        u: np.ndarray,
        path: bool = False,
        measured: np.ndarray | None = None,
        gain: np.ndarray = _NO_GAIN,
    ) -> Run:
        """Run `(B, n)` states through `(B, T, n_u)` inputs; with a `gain`, as an observer."""
        pools = self._pool(state)
        y = np.empty((*u.shape[:2], self.wiring.n_y)) if measured is None else measured.copy()
        states = np.empty((*u.shape[:2], self.order * path))

        def part(s: slice) -> None:
            rollout(self.net, scratch(self.net), self.wiring, pools[s], u[s], y[s], states[s], gain)

        cost = u.shape[1] * (60 + self.net.weights.size) + 1  # of one run, in about nanoseconds
        parts = list(spans(len(u), 1 + 1_000_000 // cost))
        with workers() if len(parts) > 2 else nullcontext():
            list(spread(part, parts))
        return Run(y, pools[:, : self.order], states)

    def jacobian(
        self, state: np.ndarray, state_scale: np.ndarray, starts: np.ndarray, scale: np.ndarray
    ) -> Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]:
        """A function of `(u, y, beta)` that continues a free run from `state`, call by call.

        It returns a row for each sample and output: the derivative of `ŷ / scale` in the
        parameters that `starts` lays out and in the live initial states over `state_scale`,
        then the residual; all times the root of the residual's logistic weight.
        """
        pool, work, live = self._pool(state), scratch(self.net), self.wiring.live
        S = np.zeros((len(pool), starts[-1] + live + 1))
        S[:live, starts[-1] : -1] = np.diag(state_scale[:live])

        def rows(u: np.ndarray, y: np.ndarray, beta: np.ndarray) -> np.ndarray:
            J = np.empty((y.size, S.shape[1]))
            sensitivity_pass(self.net, work, self.wiring, pool, S, u, y, starts, scale, beta, J)
            return J

        return rows


def free_run(flat: Flat, wiring: Wiring, state: Tensor, u: Tensor) -> Tensor:
    """The compiled run of `(B, n)` states through `(B, T, n_u)` inputs, differentiable once."""
    return _FreeRun.apply(flat, wiring, state, u, *(getattr(flat, name) for name in PARAMETERS))


class _FreeRun(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Flat, wiring: Wiring, *tensors: Tensor) -> Tensor:
        ctx.flat, ctx.loop = flat, Loop(flat, wiring)
        if not any(tensor.is_inference() for tensor in tensors):
            ctx.save_for_backward(*tensors)
        state, u = tensors[:2]
        return torch.from_numpy(ctx.loop.run(as_array(state), as_array(u)).y).to(u)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (state, u, *tensors), loop = ctx.saved_tensors, ctx.loop
        wiring, n = loop.wiring, loop.order
        path = loop.run(as_array(state), as_array(u), path=True).path
        points = np.concatenate([path, as_array(u)], 2).take(wiring.features, 2)
        pull = loop._pool(0 * path)
        pull[..., -wiring.n_y :] = as_array(gradients[0])
        adjoint_pass(loop.net, scratch(loop.net), wiring, points, pull, loop.fixed, _NO_GAIN)
        on_state, on_u, on_f = torch.from_numpy(pull).to(u).tensor_split([n, n + wiring.n_u], 2)

        leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
        flat = replace(ctx.flat, **dict(zip(PARAMETERS, leaves, strict=True)))
        X, on_f = torch.from_numpy(points).to(u).flatten(0, 1), on_f.flatten(0, 1)
        if any(leaf.requires_grad for leaf in leaves):
            with torch.enable_grad():
                for span in spans(len(X), 64 + (1 << 20) // (len(flat.weights) + 1)):
                    flat(X[span]).backward(on_f[span])
        return None, None, on_state[:, 0], on_u, *(leaf.grad for leaf in leaves)
