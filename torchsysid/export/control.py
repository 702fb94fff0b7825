"""Models and linearisations as python-control systems."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchsysid.dynamics.operating import Linearization
from torchsysid.errors import SettingError
from torchsysid.export.extras import needs
from torchsysid.export.formula import Formula
from torchsysid.models.base import DynamicModel
from torchsysid.support.checks import as_array


def to_control(model: DynamicModel | Linearization) -> Any:
    """A model as a discrete `NonlinearIOSystem`, or a linearisation as a `StateSpace`.

    The state is that of `model.step`. Without a sample time, the system has `dt=True`.
    """
    with needs("control", "control"):
        import control

    if isinstance(model, Linearization):
        if model.A.ndim > 2:
            raise SettingError(
                f"to_control takes one linearisation, got a batch of {tuple(model.A.shape[:-2])}. "
                "Linearise at one input at a time."
            )
        return control.ss(*map(as_array, (model.A, model.B, model.C, model.D)), **_signals(model))

    formula = Formula.of(model)

    def step(state: Any, u: Any) -> tuple[np.ndarray, np.ndarray]:
        return formula(np.reshape(state, (1, -1)), np.reshape(u, (1, -1)))

    return control.NonlinearIOSystem(
        lambda t, state, u, params: step(state, u)[1][0],
        lambda t, state, u, params: step(state, u)[0][0],
        states=formula.order,
        **_signals(model),
    )


def _signals(model: DynamicModel | Linearization) -> dict[str, Any]:
    inputs, outputs = _labels(model.input_names), _labels(model.output_names)
    return {"inputs": inputs, "outputs": outputs, "dt": model.dt or True}


def _labels(names: Sequence[str]) -> list[str] | int:
    """Names without the dots that python-control reserves; a count if they then collide."""
    labels = [name.replace(".", "_") for name in names]
    return labels if len(set(labels)) == len(labels) else len(labels)
