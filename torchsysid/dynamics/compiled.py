"""The transition of a built-in regressor, whose flat form the compiled loops evaluate."""

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchsysid.data.record import spans
from torchsysid.dynamics.loops import adjoint_pass, rollout, sensitivity_pass
from torchsysid.dynamics.stability import DensePart, LinearPart
from torchsysid.dynamics.transition import NO_GAIN, Correction, JacobianRows, Run, Transition
from torchsysid.dynamics.wiring import Equations, Wiring
from torchsysid.regressors.base import Regressor
from torchsysid.regressors.compiled import Packed, layout, pack, scratch
from torchsysid.regressors.flat import PARAMETERS, Flat
from torchsysid.support.checks import as_array
from torchsysid.support.threads import spread, workers

STEP_COST = 60  # nanoseconds of a step, plus about one for each weight
THREAD_WORK = 1_000_000  # nanoseconds that are worth handing to a thread
GPU_BATCH = 256  # runs from which a GPU's kernels beat the host's loop


class CompiledTransition(Transition):
    """It copies the flat form's values to the host when it first runs.

    Args:
        flat: In physical units. It shares the regressor's tensors.
        equations: The same map in torch.
    """

    def __init__(self, flat: Flat, equations: Equations, wiring: Wiring) -> None:
        super().__init__(equations, wiring)
        self.flat = flat

    @classmethod
    def from_state_dict(cls, state: dict[str, Tensor], wiring: Wiring) -> Self:
        """The inverse of `state_dict`."""
        regressor = Regressor()
        regressor.load_state_dict(state)
        return cls(regressor.flat(), regressor, wiring)

    def state_dict(self) -> dict[str, Tensor]:
        return Regressor().set_flat(self.flat, self._free).state_dict()

    @cached_property
    def _net(self) -> Packed:
        return pack(self.flat)

    @property
    def _free(self) -> Collection[str]:
        return [name for name in PARAMETERS if getattr(self.flat, name).requires_grad]

    @property
    def parameters(self) -> list[Tensor]:
        return [getattr(self.flat, name) for name in self._free]

    @property
    def is_linear(self) -> bool:
        return not len(self.flat.weights)

    @property
    def linear_part(self) -> LinearPart:
        first_column = layout(self.flat, self._free)[PARAMETERS.index("linear")]
        return DensePart(self.flat, self.wiring, int(first_column))

    def refreshed(self) -> Self:
        return type(self)(self.flat, self.equations, self.wiring)

    def run(
        self,
        state: np.ndarray,
        u: np.ndarray,
        path: bool = False,
        correction: Correction | None = None,
    ) -> Run:
        net, pools = self._net, self._pool(state)
        if correction is None:
            y, gain = np.empty((*u.shape[:2], self.wiring.n_y)), NO_GAIN
        else:
            y, gain = correction.measured.copy(), correction.gain
        states = np.empty((*u.shape[:2], self.order if path else 0))

        def part(runs: slice) -> None:
            rollout(
                net, scratch(net), self.wiring, pools[runs], u[runs], y[runs], states[runs], gain
            )

        cost_of_one = u.shape[1] * (STEP_COST + net.weights.size) + 1
        parts = list(spans(len(u), 1 + THREAD_WORK // cost_of_one))
        with workers() if len(parts) > 2 else nullcontext():
            list(spread(part, parts))
        return Run(y, pools[:, : self.order], states)

    def jacobian(
        self,
        state: np.ndarray,
        state_scale: np.ndarray,
        output_scale: np.ndarray,
        in_parameters: bool = True,
        gain: np.ndarray = NO_GAIN,
        in_gain: bool = False,
    ) -> JacobianRows:
        starts = layout(self.flat, self._free if in_parameters else ())
        net, work, pool = self._net, scratch(self._net), self._pool(state)
        S = self._first_sensitivities(state_scale, starts[-1], in_gain)

        def rows(u: np.ndarray, y: np.ndarray, beta: np.ndarray) -> np.ndarray:
            J = np.empty((y.size, S.shape[1]))
            sensitivity_pass(
                net, work, self.wiring, pool, S, u, y, starts, output_scale, beta, gain, J
            )
            return J

        return rows

    def simulate(self, state: Tensor, u: Tensor) -> Tensor:
        """Differentiable once."""
        if u.is_cuda and len(u) >= GPU_BATCH:
            return super().simulate(state, u)
        return _Simulation.apply(self, state, u, *(getattr(self.flat, name) for name in PARAMETERS))

    def adjoint(
        self, state: np.ndarray, u: np.ndarray, on_y: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each step's features, and the gradient in its pool, given that in the outputs."""
        path = self.run(state, u, path=True).path
        points = np.concatenate([path, u], 2).take(self.wiring.features, 2)
        on_pool = self._pool(np.zeros_like(path))
        on_pool[..., -self.wiring.n_y :] = on_y
        net, no_parameters = self._net, layout(self.flat, ())
        adjoint_pass(net, scratch(net), self.wiring, points, on_pool, no_parameters, NO_GAIN)
        return points, on_pool


class _Simulation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transition: CompiledTransition, *tensors: Tensor) -> Tensor:
        ctx.transition = transition
        if not any(tensor.is_inference() for tensor in tensors):
            ctx.save_for_backward(*tensors)
        state, u = tensors[:2]
        return torch.from_numpy(transition.run(as_array(state), as_array(u)).y).to(u)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (state, u, *tensors), transition = ctx.saved_tensors, ctx.transition
        arrays = transition.adjoint(as_array(state), as_array(u), as_array(gradients[0]))
        points, on_pool = (torch.from_numpy(array).to(u) for array in arrays)
        n = transition.order
        on_state, on_u, on_f = on_pool.tensor_split([n, n + transition.wiring.n_u], 2)

        # Given the gradient in each step's results, that in the parameters is a static problem.
        leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
        flat = replace(transition.flat, **dict(zip(PARAMETERS, leaves, strict=True)))
        points, on_f = points.flatten(0, 1), on_f.flatten(0, 1)
        if any(leaf.requires_grad for leaf in leaves):
            with torch.enable_grad():
                for span in spans(len(points), 64 + (1 << 20) // (len(flat.weights) + 1)):
                    flat(points[span]).backward(on_f[span])
        return None, on_state[:, 0], on_u, *(leaf.grad for leaf in leaves)
