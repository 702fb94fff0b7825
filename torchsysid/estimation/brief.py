"""Brief free-run training, for the many models that a search or a choice of starts compares."""

import os
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from torchsysid.data.pieces import cut
from torchsysid.data.record import IOData
from torchsysid.dynamics.observer import error_sizes
from torchsysid.dynamics.plant import Plant
from torchsysid.estimation.criterion import HEAD, FreeRunCriterion
from torchsysid.estimation.planning import concluded, free_run_plan, train_logged
from torchsysid.support.checks import as_array
from torchsysid.training.descent import descend
from torchsysid.training.objective import Objective, Plan, Stage

SHORT_RUNS = 32  # of `HEAD` samples each
DRIFT = 20  # how many times its local size an error must be to count as a drift
KNOCKS = 100  # a factor on β; a structure's joints knock at high levels, and those are no outliers


def train_briefly(
    plant: Plant,
    records: Sequence[IOData],
    epochs: int,
    strength: float,
    stop: Callable[[], bool] = lambda: False,
    log_dir: str | os.PathLike[str] | None = None,
) -> FreeRunCriterion:
    """Train in place on data without spikes, and return the last criterion.

    A Trainer is only involved if there are logs to write.
    """
    plan = free_run_plan(plant, records, records, epochs, strength)
    if len(plan.stages) == 1 and not plant.disturbance.with_plant:
        stage = Stage(partial(_with_short_runs, plan.objective()), epochs)
        plan = Plan([stage], plan.prior, plan.tolerance)
    plan.stop = stop
    if plant.ringing and not plant.transition().is_linear:
        plan.lenience = KNOCKS
    if log_dir is None:
        descend(plan)
    else:
        train_logged(plant, plan, log_dir=log_dir)
    criterion = concluded(plan)
    plant.learn_states(criterion.pieces, criterion.states)
    return criterion


def _with_short_runs(long: Objective) -> FreeRunCriterion:
    """If the error is a slow drift, add short runs, and make them count as much as the long ones.

    A drift says little about the quick response, and a free initial state would absorb some of
    it, which the state cannot do in use.
    """
    assert isinstance(long, FreeRunCriterion)
    whole, local = error_sizes(as_array(long.residuals()))
    drifts = whole > DRIFT * (local + 1e-9)
    if not drifts.any():
        return long
    short = cut(long.pieces, long.plant.lead_in, HEAD, SHORT_RUNS * HEAD)
    directions = None if long.directions is None else torch.from_numpy(long.directions)
    both = FreeRunCriterion(long.plant, [*long.pieces, *short], None, directions, long.keep_stable)
    of_short_runs, _ = error_sizes(as_array(both.residuals()[len(long) :]))
    both.emphasis = np.where(drifts, np.fmax(whole / (of_short_runs + 1e-9), 1), 1)
    return both
