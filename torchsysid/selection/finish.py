"""From the search's ranking to the model that `identify` returns."""

import copy
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torchsysid.data.record import IOData
from torchsysid.dynamics.freerun import FreeRunError, cut
from torchsysid.dynamics.growth import rehearse
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.narx import NARX, count_missing
from torchsysid.dynamics.refine import refine
from torchsysid.dynamics.statespace import StateSpace
from torchsysid.errors import DataError, DivergenceError, SolverError
from torchsysid.regressors.expansion import Expansion
from torchsysid.regressors.rbfn import RBFN
from torchsysid.selection.proposals import Proposer
from torchsysid.selection.trial import Candidate, epoch_work, parameter_count
from torchsysid.training.descent import descend
from torchsysid.training.loss import beta_floor

FINAL_SHARE = 0.3  # of the search's budget
RUNAWAY = 30  # standard deviations of error at which a run has diverged


def finish(
    ranked: Sequence[Candidate],
    proposer: Proposer,
    records: list[IOData],
    guides: list[IOData],
    stop: Callable[[], bool],
    log_dir: str | os.PathLike[str] | None,
) -> DynamicModel:
    """Fit the best candidate that never diverges on the data to all of it, and label it."""
    for candidate in ranked:
        assert candidate.model is not None
        refitted = _refit(candidate, proposer, guides, stop, log_dir)
        for model in (refitted, copy.deepcopy(candidate.model)):
            if _bounded(model, guides, proposer.holdout.window):
                return _label(model, candidate, ranked, proposer, records, guides)
    raise SolverError("Every candidate diverges on the data. Pin fewer choices.")


def _refit(
    candidate: Candidate,
    proposer: Proposer,
    guides: list[IOData],
    stop: Callable[[], bool],
    log_dir: str | os.PathLike[str] | None,
) -> DynamicModel:
    model: Any = copy.deepcopy(candidate.model)
    if stop():
        return model
    try:
        if not model.n_u:
            if isinstance(model.regressor, Expansion):
                return model.fit(guides)
            descend(model.regressor.plan(model.rows(guides)), stop)
            return model
        affordable = FINAL_SHARE * proposer.budget / epoch_work(model, sum(map(len, guides)))
        # On short data the candidate has already seen everything, and was scored as it is.
        epochs = int(np.clip(affordable, 1, 1 if proposer.holdout.short else 150))
        rehearse(model, guides, epochs, candidate.recipe.prior, stop)
    except KeyboardInterrupt:
        return copy.deepcopy(candidate.model)  # type: ignore[arg-type]
    return model


@torch.no_grad()
def _bounded(model: DynamicModel, records: Sequence[IOData], window: int) -> bool:
    n = max(window, model.warmup)
    for run in (record[span] for record in records for span in record.stretches()):
        try:
            errors = (run.y[n:] - model.simulate(run.u, run.y[:n])) / model.std[: model.n_y]
        except DivergenceError:
            return False
        except DataError:  # too short, or nothing measured to start from
            continue
        if (errors.abs() > RUNAWAY).sum() > 0.001 * len(run):
            return False
    return True


@torch.no_grad()
def _label(
    model: DynamicModel,
    chosen: Candidate,
    ranked: Sequence[Candidate],
    proposer: Proposer,
    records: list[IOData],
    guides: list[IOData],
) -> DynamicModel:
    """Make the model's settings and `info` describe it."""
    net: Any = model.regressor
    sized = model if isinstance(model, StateSpace) else net
    if isinstance(net, RBFN):
        sized.n_centers, sized.prior, sized.epochs = len(net.centers), chosen.recipe.prior, None
    if isinstance(model, StateSpace):
        model.projection = net.projection.shape[1] or None
    elif isinstance(model, NARX):
        model.despike = True
        if isinstance(net, RBFN):
            net.project = net.projection.shape[1] or True
        else:
            net.center_terms(model.rows(guides).preview.X)
    errors = FreeRunError(model, cut(guides, model.lead_in)).residuals()
    failed = [candidate for candidate in proposer.results if candidate.model is None]
    rows = [_row(c, proposer, c is chosen) for c in (*ranked, *failed)]
    return model.trained_on(
        guides,
        family=chosen.recipe.family,
        held_out_rmse=(chosen.rmse * proposer.holdout.scale).tolist(),
        candidates=rows,
        missing=sum(map(count_missing, records)),
        downweighted=int((errors.square() > beta_floor(errors)).any(1).sum()),
    )


def _row(candidate: Candidate, proposer: Proposer, chosen: bool) -> dict[str, Any]:
    recipe, model = candidate.recipe, candidate.model
    if recipe.hidden:
        structure = f"{recipe.order} states" + f", delay {list(recipe.delays)}" * any(recipe.delays)
    elif proposer.pins.lags:
        structure = "pinned lags"
    else:
        inputs = ", ".join(f"{d}..{d + recipe.taps - 1}" for d in recipe.delays)
        structure = f"y lags {recipe.order}" + f", u lags {inputs}" * bool(inputs)
    if recipe.family == "polynomial":
        structure += f", degree {recipe.size}"
    elif recipe.size:
        structure += f", {recipe.size} centres in {recipe.projection}-D"
    return {
        "family": recipe.family,
        "structure": structure,
        "prior": recipe.prior,
        "parameters": model and parameter_count(model),
        "held_out_nrmse": model and float(candidate.rmse.mean()),
        "chosen": chosen,
    }
