"""Finding out whether a model survives float32, by running it."""

from typing import Any

import numpy as np

from torchsysid.dynamics.plant import Plant
from torchsysid.errors import PrecisionError
from torchsysid.export.formula import Formula
from torchsysid.support.checks import as_array, require_choice

# Of the output's standard deviation, at any step. Other inputs, or another order of summation,
# can double the error; it should still be under 1e-3 then.
TOLERANCE = 4e-4
STEPS = 1000
HOLDS = (1, 1, 3, 3, 10, 10, 100, 100)  # one run for each: the samples between input changes
REACH = 10  # standard deviations from the mean beyond which a run has left the model's range


def accurate_formula(model: Plant, dtype: Any) -> Formula:
    """The model's formula in `dtype`, which is refused if it does not match float64."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    require_choice("dtype", name, ("float64", "float32"))
    if name == "float32" and not (error := float32_error(model)) <= TOLERANCE:
        raise PrecisionError(
            f"In float32, a {STEPS}-step free run of this model is off by {error:.1e} of the "
            f"output's scale; the limit is {TOLERANCE:.0e}. Export it in float64, or fit a more "
            "strongly regularised model to signals without a large offset."
        )
    return Formula.of(model, name)


@np.errstate(all="ignore")
def float32_error(model: Plant) -> float:
    """The largest gap between float32 and float64 free runs, in output standard deviations.

    The runs need only the training data's mean and spread, which a saved model keeps.
    """
    exact, rounded = Formula.of(model), Formula.of(model, "float32")
    mean, std, n_y = as_array(model.mean), as_array(model.std), model.n_y
    rng = np.random.default_rng(0)
    levels = [rng.uniform(-1.7, 1.7, (STEPS, model.n_u)).repeat(n, 0)[:STEPS] for n in HOLDS]
    u = mean[n_y:] + std[n_y:] * np.stack(levels, 1)
    level, spread = map(as_array, model.state_scaling())
    state = level + spread * rng.uniform(-0.5, 0.5, (len(HOLDS), 1))

    y = _free_run(exact, state, u)
    errors = np.abs(_free_run(rounded, state.astype(np.float32), u.astype(np.float32)) - y)
    inside = np.logical_and.accumulate((np.abs(y - mean[:n_y]) <= REACH * std[:n_y]).all(2))
    inside[0] = True
    return float(np.nan_to_num(errors[inside] / std[:n_y], nan=np.inf, posinf=np.inf).max())


def _free_run(formula: Formula, state: np.ndarray, u: np.ndarray) -> np.ndarray:
    outputs = []
    for now in u:
        y, state = formula(state, now)
        outputs.append(y)
    return np.stack(outputs)
