"""Prediction bands around a free run."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsysid.errors import DataError, SettingError, SolverError
from torchsysid.models.base import DynamicModel
from torchsysid.support.checks import as_array
from torchsysid.validation.calibration import LEVELS
from torchsysid.validation.sensitivity import sensitivities
from torchsysid.validation.summary import Summary, summary_of

WIDEST = 1e6  # standard deviations of the output; sensitivities that overflow end up here
MEMORY = 20  # samples over which the doubt from an unfamiliar input fades by a factor of e


class Bands(NamedTuple):
    """A free run, and the bounds that a measurement is expected within; each `(T, n_y)`."""

    simulated: Tensor
    lower: Tensor
    upper: Tensor


@torch.no_grad()
def bands(
    model: DynamicModel,
    u: Any = None,
    y0: Any = None,
    level: float = 0.9,
    *,
    steps: int | None = None,
) -> Bands:
    """Simulate, with a band that should hold a share `level` of fresh measurements.

    It adds the residual noise to the parameters' uncertainty, passed through the run's
    sensitivities, and widens further where the input leaves the training data's range.

    Args:
        model: A fitted model.
        u: As in `simulate`, like `y0` and `steps`, but for one record only.
        level: Between 0 and 1.
    """
    if not (isinstance(level, Real) and 0 < level < 1):
        raise SettingError(f"level must lie between 0 and 1, such as 0.9; got {level!r}.")
    y = model.simulate(u, y0, steps=steps)
    if y.ndim > 2:
        raise DataError(f"bands takes one record at a time, got a batch of {tuple(y.shape[:-2])}.")
    summary = summary_of(model)
    if summary.calibration is None:
        raise SolverError(f"This model has no bands. {summary.problems['calibration']}")
    start = model.run_start(u, y0, steps)
    state, inputs = as_array(start.state[0]), as_array(start.u[0])
    reach = half_width(model, summary, state, inputs, level, y0 is not None)
    return Bands(y, y - y.new_tensor(reach), y + y.new_tensor(reach))


def half_width(
    model: DynamicModel,
    summary: Summary,
    state: np.ndarray,
    u: np.ndarray,
    level: float,
    measured: bool = True,
) -> np.ndarray:
    """Of the band around the run from `state`, which was `measured` or else is exact."""
    assert summary.calibration is not None
    noise, jitter, root, quantiles, curvature = summary.calibration
    spread = model.output_spread
    variance = np.tile(noise**2, (len(u), 1))
    with np.errstate(all="ignore"):
        if summary.stand_in is not None and len(u):
            variance += np.concatenate(
                [
                    np.square(np.tensordot(J, root, 1)).sum(2)
                    + np.square(initial * jitter * measured).sum(2)
                    for J, initial in sensitivities(summary.stand_in, spread, state, u)
                ]
            )
        if summary.region is not None:
            # Gaussian atoms, and their sensitivities, vanish far from the data: the parameters
            # alone would claim to know the plant best where it has never been seen.
            excess = summary.region.excess(u).max(1, initial=0)
            variance += np.square(_lingering(excess)[:, None] * curvature)
        factors = [np.interp(level, LEVELS, column) for column in quantiles.T]
        return np.fmin(factors * np.sqrt(variance), WIDEST * spread)


def _lingering(excess: np.ndarray) -> np.ndarray:
    """The largest of all earlier values, each fading exponentially."""
    age = np.arange(len(excess)) / MEMORY
    return np.exp(np.maximum.accumulate(np.log(excess) + age) - age)
