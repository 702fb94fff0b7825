"""Models whose equations are one static regressor between two scalings."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchsysid.data.record import IOData
from torchsysid.data.scaling import Scaling
from torchsysid.dynamics import module
from torchsysid.dynamics.compiled import CompiledTransition
from torchsysid.dynamics.transition import Transition
from torchsysid.dynamics.wiring import Equations, Wiring
from torchsysid.errors import SettingError
from torchsysid.models.base import DynamicModel
from torchsysid.regressors.base import FlatMap, require_precision
from torchsysid.regressors.flat import Flat
from torchsysid.regressors.modal import ModalNetwork
from torchsysid.regressors.rbfn import RBFN
from torchsysid.regressors.tail import gaussians, tail_degree
from torchsysid.support.devices import without_autocast
from torchsysid.support.module import package_class
from torchsysid.training.prior import Prior


class RegressorModel(DynamicModel):
    """A built-in regressor runs in compiled loops, and any other module through torch.

    Attributes:
        regressor: The static map.
    """

    regressor: nn.Module

    @abstractmethod
    def regressor_units(self) -> tuple[Scaling, Scaling]:
        """From physical units to those of the regressor's features, and of its results."""

    def equations(self) -> Equations:
        regressor, (features, results) = self.regressor, self.regressor_units()

        def evaluate(X: Tensor) -> Tensor:
            V = features.apply(X).to(next(regressor.parameters(), X).dtype)
            with without_autocast(V):  # the feedback would accumulate 16-bit rounding errors
                return results.undo(regressor(V).to(X.dtype))

        return evaluate

    @property
    def built_in(self) -> bool:
        """Whether the regressor has a flat form, as compiled runs and exports need."""
        return isinstance(self.regressor, FlatMap) and self.regressor.built_in

    @property
    def compilable(self) -> bool:
        """Whether compiled loops may run it. They would skip the regressor's hooks."""
        return isinstance(self.regressor, FlatMap) and self.regressor.compilable

    def flat(self) -> Flat:
        """The regressor's flat form, between physical units."""
        self.require_fitted()
        flat = self.regressor.flat() if isinstance(self.regressor, FlatMap) else None
        if flat is None or not self.built_in:
            raise SettingError(
                "This needs an RBFN, LSSVM or SVR as regressor, not "
                f"{type(self.regressor).__name__}. To deploy your own module, use torch.export."
            )
        return flat.within(*self.regressor_units())

    @torch.inference_mode(False)
    def _transition(self, wiring: Wiring) -> Transition:
        if self.compilable:
            return CompiledTransition(self.flat(), self.equations(), wiring)
        return super()._transition(wiring)

    def restored_transition(self, state: dict[str, Tensor]) -> Transition:
        if any(key.startswith(module.PREFIX) for key in state):
            return super().restored_transition(state)
        return CompiledTransition.from_state_dict(state, self.wiring())

    def resolution(self) -> float:
        dtype = next(self.regressor.parameters(), self.mean).dtype
        cancellation = self._form().rounding_error(dtype) if self._has_form() else 0.0
        return max(100 * torch.finfo(dtype).eps, 4 * cancellation)

    def _has_form(self) -> bool:
        return self.fitted and isinstance(self.regressor, FlatMap) and self.regressor.fitted

    def _form(self) -> Flat:
        assert isinstance(self.regressor, FlatMap)
        return self.regressor.form().within(*self.regressor_units())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self._has_form():
            require_precision(self._form, self.mean, fn)
        return super()._apply(fn, recurse)

    @torch.no_grad()
    def shift_outputs(self, offsets: np.ndarray) -> None:
        if not isinstance(self.regressor, FlatMap):
            return
        features, results = self.regressor_units()
        of_states = np.zeros(len(self.shifts) + self.n_u)  # past outputs move with the present one
        of_states[: len(self.outputs_in_state)] = offsets[self.outputs_in_state]
        self.regressor.x_shift += self.mean.new_tensor(of_states)[self.features] / features.scale
        self.regressor.y_shift[-self.n_y :] += (
            self.mean.new_tensor(offsets) / results.scale[-self.n_y :]
        )

    @property
    def stable_if_linear_part_is(self) -> bool:
        return isinstance(self.regressor, RBFN | ModalNetwork)

    def parameter_prior(self, records: Sequence[IOData], strength: float) -> Prior:
        if isinstance(self.regressor, RBFN) and self.built_in:
            return self.regressor.parameter_prior(strength)
        return super().parameter_prior(records, strength)

    def structure(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        return super().structure(facts) | {"regressor": package_class(self.regressor)}

    def _regressor_kind(self) -> str:
        kind = type(self.regressor).__name__
        if not (isinstance(self.regressor, FlatMap) and self.built_in):
            return kind
        form = self.regressor.form()
        if not len(form.weights):
            return "linear"
        if not isinstance(self.regressor, RBFN | ModalNetwork):
            return f"{kind} with {len(form.weights)} centres"
        tail = f" and a tail of degree {tail_degree(form)}" if tail_degree(form) else ""
        return f"RBFN with {gaussians(form)} centres{tail}"
