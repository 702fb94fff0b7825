"""Brief free-run training, for the many models that a search or a race of starts compares."""

import os
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from torchsysid.data.record import IOData
from torchsysid.dynamics.freerun import HEAD, FreeRunError, cut
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.observer import error_sizes
from torchsysid.dynamics.planning import concluded, free_run_plan, train_logged
from torchsysid.dynamics.statespace import StateSpace
from torchsysid.support.checks import as_array
from torchsysid.training.descent import descend
from torchsysid.training.objective import Objective, Plan, Stage

PROBES = 32  # short runs, of `HEAD` samples
DRIFT = 20  # how many times its local size an error must be to count as a drift


def rehearse(
    model: DynamicModel,
    records: Sequence[IOData],
    epochs: int,
    strength: float,
    stop: Callable[[], bool] = lambda: False,
    log_dir: str | os.PathLike[str] | None = None,
) -> FreeRunError:
    """Train in place on data without spikes, and return the last objective.

    A Trainer is only involved if there are logs to write.
    """
    plan = free_run_plan(model, records, records, epochs, strength)
    if len(plan.stages) == 1:
        probed = Stage(partial(_with_probes, plan.objective()), epochs)
        plan = Plan([probed], plan.prior, plan.tolerance)
    plan.stop = stop
    if log_dir is None:
        descend(plan)
    else:
        train_logged(model, plan, log_dir=log_dir)
    objective = concluded(plan)
    if isinstance(model, StateSpace):
        model.calibrate(objective.pieces, objective.states)
    return objective


def _with_probes(objective: Objective) -> FreeRunError:
    """If the error is a slow drift, add short runs, and make them count as much as the long ones.

    A drift says little about the quick response, and a free initial state would absorb some of
    it, which the state cannot do in use.
    """
    assert isinstance(objective, FreeRunError)
    model, pieces = objective.model, objective.pieces
    whole, local = error_sizes(as_array(objective.residuals()))
    if not (drifts := whole > DRIFT * (local + 1e-9)).any():
        return objective
    probes = cut(pieces, model.lead_in, HEAD, PROBES * HEAD)
    directions = None if objective.directions is None else torch.from_numpy(objective.directions)
    result = FreeRunError(model, [*pieces, *probes], None, directions, objective.guarded)
    brief = error_sizes(as_array(result.residuals()[len(objective) :]))[0]
    result.emphasis = np.where(drifts, np.fmax(whole / (brief + 1e-9), 1), 1)
    return result
