"""The transition of a `ModalNetwork`. It runs like any flat form, but differentiates faster."""

from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.scaling import Scaling
from torchsysid.dynamics.compiled import CompiledTransition
from torchsysid.dynamics.loops import Core, modal_sensitivity_pass
from torchsysid.dynamics.stability import ModalPart
from torchsysid.dynamics.transition import NO_GAIN, ROW_OVERHEAD, JacobianRows
from torchsysid.dynamics.wiring import Equations, Wiring
from torchsysid.linear import modal
from torchsysid.linear.normal import normal_matrix
from torchsysid.regressors.compiled import layout, pack, scratch
from torchsysid.regressors.modal import CORE, ModalNetwork
from torchsysid.support.checks import as_array


class Units(NamedTuple):
    """From physical units to those of a network's features, and of its results."""

    features: Scaling
    results: Scaling


class ModalTransition(CompiledTransition):
    """Its flat form is computed from the network's parameters, with their gradients."""

    def __init__(
        self, network: ModalNetwork, units: Units, equations: Equations, wiring: Wiring
    ) -> None:
        super().__init__(network.flat().within(*units), equations, wiring)
        self.network, self.units = network, units

    def state_dict(self) -> dict[str, Tensor]:
        return self.network.state_dict()

    @property
    def parameters(self) -> list[Tensor]:
        return list(self.network.free_parameters().values())

    @property
    def linear_part(self) -> ModalPart:
        return ModalPart(self.network)

    @torch.no_grad()
    def refreshed(self) -> Self:
        return type(self)(self.network, self.units, self.equations, self.wiring)

    @cached_property
    def _system(self) -> modal.System:
        return self.network.core()

    def jacobian(
        self,
        state: np.ndarray,
        state_scale: np.ndarray,
        output_scale: np.ndarray,
        in_parameters: bool = True,
        gain: np.ndarray = NO_GAIN,
        in_gain: bool = False,
    ) -> JacobianRows:
        network, net, pool = self.network, self._net, self._pool(state)
        free = network.free_parameters() if in_parameters else {}
        sizes = [free[name].numel() if name in free else 0 for name in CORE]
        of_core = np.where(sizes, np.cumsum(sizes) - sizes, -1)
        of_feedback = layout(network.feedback.flat(), free)
        of_feedback[of_feedback >= 0] += sum(sizes)

        result_scale = net.outputs[1]
        C = self._system.C * result_scale[self.live :, None]
        channels = as_array(network.channels) * result_scale
        core = Core(modal.block_rows(self._system.A), C, channels, of_core)
        feedback = pack(network.feedback.flat())
        parts = net, scratch(net), core, feedback, scratch(feedback), of_feedback
        S = self._first_sensitivities(state_scale, of_feedback[-1], in_gain)
        W = np.zeros((len(channels), S.shape[1]))

        def rows(u: np.ndarray, y: np.ndarray, beta: np.ndarray) -> np.ndarray:
            J = np.empty((y.size, S.shape[1]))
            modal_sensitivity_pass(
                *parts, self.wiring, pool, S, W, u, y, output_scale, beta, gain, J
            )
            return J

        return rows

    @property
    def couplings(self) -> int:
        each_row = 2 * len(self.network.channels) + self.wiring.n_y + ROW_OVERHEAD
        return self.wiring.n_results * each_row

    @property
    def has_normal_matrix(self) -> bool:
        return self.is_linear and tuple(self.network.free_parameters()) == CORE[:2]

    def normal_matrix(
        self,
        state: np.ndarray,
        state_scale: np.ndarray,
        output_scale: np.ndarray,
        u: np.ndarray,
        errors: np.ndarray,
        weights: np.ndarray,
    ) -> np.ndarray:
        n, (shift, per_unit), result_scale = self.live, self._net.inputs, self._net.outputs[1]
        inputs = (self.wiring.delayed_inputs(state, u) - shift[n:]) * per_unit[n:]
        inputs = np.c_[inputs, np.ones(len(u))]
        path = modal.state_path(self._system, state[:n], inputs)
        factors = result_scale[n:] / output_scale  # from the core's outputs to the errors' units
        matrix = normal_matrix(self._system, path, inputs, errors / factors, weights * factors**2)
        of_states = result_scale[:n].repeat(self.network.state_rows.shape[1])
        units = np.r_[of_states, np.ones(self.network.output_rows.numel()), state_scale[:n], 1]
        matrix *= units
        matrix *= units[:, None]
        return matrix
