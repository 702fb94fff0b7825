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
from torchsysid.dynamics.statespace import StateSpace
from torchsysid.errors import DataError, DivergenceError, SolverError
from torchsysid.regressors.expansion import Expansion
from torchsysid.regressors.rbfn import RBFN
from torchsysid.selection.consensus import most_typical
from torchsysid.selection.proposals import Proposer
from torchsysid.selection.trial import Candidate, epoch_work, parameter_count
from torchsysid.support.threads import spread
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
        try:
            refitted = [] if stop() else [_refit(candidate, proposer, guides, stop)]
        except KeyboardInterrupt:
            refitted, stop = [], lambda: True
        for model in refitted + candidate.models:
            if _bounded(model, guides, proposer.holdout.window):
                return _label(model, candidate, ranked, proposer, records, guides)
    raise SolverError("Every candidate diverges on the data. Pin fewer choices.")


def _refit(
    candidate: Candidate, proposer: Proposer, guides: list[IOData], stop: Callable[[], bool]
) -> DynamicModel:
    models, strength = copy.deepcopy(candidate.models), candidate.recipe.prior
    if not models[0].n_u:
        if isinstance(models[0].regressor, Expansion):
            return models[0].fit(guides)
        descend(models[0].regressor.plan(models[0].rows(guides)), stop)
        return models[0]
    cost = len(models) * epoch_work(models[0], sum(map(len, guides)))
    epochs = int(np.clip(FINAL_SHARE * proposer.budget / cost, 1, 15 if len(models) > 1 else 150))
    list(spread(lambda model: rehearse(model, guides, epochs, strength, stop), models))
    return models[0] if len(models) == 1 else most_typical(models, proposer.holdout, proposer.rng)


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
    failed = [candidate for candidate in proposer.results if not candidate.models]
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
    recipe, model = candidate.recipe, next(iter(candidate.models), None)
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
