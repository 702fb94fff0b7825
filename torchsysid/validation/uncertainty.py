"""Prediction bands around a free run."""

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsysid.dynamics.observer import WINDOW
from torchsysid.dynamics.transition import Transition
from torchsysid.errors import DataError, SettingError, SolverError
from torchsysid.estimation.sensitivities import Stretch, ridge_weights, without_nuisance
from torchsysid.models.base import DynamicModel
from torchsysid.support.checks import as_array
from torchsysid.validation.calibration import LEVELS
from torchsysid.validation.sensitivity import sensitivities
from torchsysid.validation.summary import Summary, summary_of

WIDEST = 1e6  # standard deviations of the output; sensitivities that overflow end up here
MEMORY = 20  # samples over which the doubt from an unfamiliar input fades by a factor of e
NO_FREE_RUN = (
    "The plant is unstable: without its controller, the smallest error grows beyond all bounds."
)


class Bands(NamedTuple):
    """A free run, and the bounds that a measurement is expected within; each `(T, n_y)`."""

    simulated: Tensor
    lower: Tensor
    upper: Tensor


class RunUncertainty(NamedTuple):
    """Root mean squares for each output.

    Attributes:
        response: From the parameters, less what an offset or another first state would undo.
        start: From the noise in the measurements that a run starts from.
    """

    response: np.ndarray
    start: np.ndarray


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

    It adds the noise and the disturbance to the parameters' uncertainty, passed through the run's
    sensitivities, and widens further where the input leaves the training data's range.

    Args:
        model: A fitted model.
        u: As in `simulate`, like `y0` and `steps`, but for one record only.
        level: Between 0 and 1.
    """
    if not (isinstance(level, Real) and 0 < level < 1):
        raise SettingError(f"level must lie between 0 and 1, such as 0.9; got {level!r}.")
    if model.disturbance.unstable:
        raise SolverError(f"This model has no bands. {NO_FREE_RUN} Use predict instead.")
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
                    np.square(deviations).sum(2) + np.square(initial * jitter * measured).sum(2)
                    for deviations, initial in _deviations(model, summary.stand_in, root, state, u)
                ]
            )
        if summary.region is not None:
            # Gaussian atoms, and their sensitivities, vanish far from the data: the parameters
            # alone would claim to know the plant best where it has never been seen.
            excess = summary.region.excess(u).max(1, initial=0)
            variance += np.square(lingering(excess)[:, None] * curvature)
        factors = [np.interp(level, LEVELS, column) for column in quantiles.T]
        return np.fmin(factors * np.sqrt(variance), WIDEST * spread)


def _deviations(
    model: DynamicModel, stand_in: Transition, root: np.ndarray, state: np.ndarray, u: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The run's derivatives along each column of `root`, and in its first state, in chunks.

    Under a disturbance model, `root` also holds changes of a hidden state's coordinates. The first
    state is estimated in those same coordinates, so it undoes them.
    """
    follows = model.disturbance.with_plant and not model.outputs_in_state
    undone = None if follows else np.zeros((stand_in.live, root.shape[1]))
    for J, initial in sensitivities(stand_in, model.output_spread, state, u):
        deviations = np.tensordot(J, root, 1)
        if undone is None:
            undone = ridge_weights(deviations[:WINDOW], initial[:WINDOW])
        yield deviations - initial @ undone, initial


def run_uncertainty(
    model: DynamicModel, summary: Summary, stretches: Sequence[Stretch]
) -> RunUncertainty:
    """Of the runs through some stretches; zero if the model has no stored uncertainty."""
    if summary.calibration is None or summary.stand_in is None:
        return RunUncertainty(*np.zeros((2, model.n_y)))
    root, spread, variances = summary.calibration.root, model.output_spread, []
    for state, u, y in stretches:
        fed_back = model.disturbance.correction(y[None])
        chunks = sensitivities(summary.stand_in, spread, state, u, fed_back)
        parts = [(np.tensordot(J, root, 1), initial) for J, initial in chunks]
        deviations, initial = (np.concatenate(side) for side in zip(*parts, strict=True))
        deviations = without_nuisance(deviations - deviations.mean(0), initial - initial.mean(0))
        from_start = initial * summary.calibration.jitter
        variances.append(np.stack([np.square(d).sum(2) for d in (deviations, from_start)], 1))
    return RunUncertainty(*np.sqrt(np.concatenate(variances).mean(0)))


def lingering(excess: np.ndarray) -> np.ndarray:
    """The largest of all earlier values, each fading exponentially."""
    age = np.arange(len(excess)) / MEMORY
    return np.exp(np.maximum.accumulate(np.log(excess) + age) - age)
