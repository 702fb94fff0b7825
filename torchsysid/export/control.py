"""Models, estimators and linearisations as python-control systems."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchsysid.dynamics.operating import Linearization
from torchsysid.dynamics.plant import Plant
from torchsysid.errors import SettingError
from torchsysid.export.extras import needs
from torchsysid.export.methods import Exportable, Exported
from torchsysid.support.algebra import NUMPY
from torchsysid.support.checks import as_array, require_choice


def to_control(model: Exportable | Linearization, method: str = "step") -> Any:
    """A model or estimator as a discrete `NonlinearIOSystem`; a linearisation as a `StateSpace`.

    The state is that of `model.step`. Without a sample time, the system has `dt=True`.
    With `method="update"`, an estimator's inputs are the plant's inputs and then its measured
    outputs, and its output is its state.
    """
    with needs("control", "control"):
        import control

    if isinstance(model, Linearization):
        require_choice("For a linearisation, method", method, ("step",))
        if model.A.ndim > 2:
            raise SettingError(
                f"to_control takes one linearisation, got a batch of {tuple(model.A.shape[:-2])}. "
                "Linearise at one input at a time."
            )
        return control.ss(*map(as_array, (model.A, model.B, model.C, model.D)), **_signals(model))

    exported = Exported.of(model)
    arguments, _, evaluate = exported.method(method, NUMPY)
    plant, states = exported.model, exported.n_states

    def results(state: Any, inputs: Any) -> tuple[np.ndarray, ...]:
        row = np.r_[np.ravel(state), np.ravel(inputs)][None]
        return evaluate(*np.hsplit(row, np.cumsum(list(arguments.values()))[:-1]))

    def next_state(t: float, state: Any, inputs: Any, params: Any) -> np.ndarray:
        return results(state, inputs)[-1][0]

    def output(t: float, state: Any, inputs: Any, params: Any) -> np.ndarray:
        return results(state, inputs)[0][0]

    if method == "step":
        return control.NonlinearIOSystem(next_state, output, states=states, **_signals(plant))
    signals = {"inputs": _labels(plant.input_names + plant.output_names), "outputs": states}
    return control.NonlinearIOSystem(next_state, None, states=states, **_signals(plant) | signals)


def _signals(model: Plant | Linearization) -> dict[str, Any]:
    inputs, outputs = _labels(model.input_names), _labels(model.output_names)
    return {"inputs": inputs, "outputs": outputs, "dt": model.dt or True}


def _labels(names: Sequence[str]) -> list[str] | int:
    """Names without the dots that python-control reserves; a count if they then collide."""
    labels = [name.replace(".", "_") for name in names]
    return labels if len(set(labels)) == len(labels) else len(labels)
