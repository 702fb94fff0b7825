"""What the chosen model says about itself and about the search."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchsysid.data.record import IOData
from torchsysid.dynamics.freerun import FreeRunError, cut
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.narx import NARX
from torchsysid.dynamics.statespace import StateSpace
from torchsysid.regressors.rbfn import RBFN
from torchsysid.selection.proposals import Proposer
from torchsysid.selection.recipe import Recipe
from torchsysid.selection.trial import Candidate, parameter_count
from torchsysid.training.loss import beta_floor


@torch.no_grad()
def label(
    model: DynamicModel,
    chosen: Candidate,
    ranked: Sequence[Candidate],
    passed_over: Mapping[Candidate, str],
    proposer: Proposer,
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
        if isinstance(net, RBFN):
            net.project = net.projection.shape[1] or True
        else:
            net.center_terms(model.typical_features(guides))
    errors = FreeRunError(model, cut(guides, model.lead_in)).residuals()
    failed = [candidate for candidate in proposer.results if not candidate.models]
    best: dict[Recipe, Candidate] = {}
    for candidate in (*ranked, *failed):
        best.setdefault(candidate.recipe, candidate)
    rows, above = [], True
    for recipe, candidate in best.items():
        above = above and recipe != chosen.recipe
        reason = passed_over.get(candidate, "") if above else ""
        reason = reason if candidate.models else "failed, or far behind on its first test"
        marks = {"chosen": recipe == chosen.recipe, "passed_over": reason}
        rows.append(_row(candidate, proposer) | marks)
    return model.trained_on(
        guides,
        family=chosen.recipe.family,
        held_out_rmse=(chosen.rmse * proposer.holdout.scale).tolist(),
        candidates=rows,
        downweighted=int((errors.square() > beta_floor(errors)).any(1).sum()),
    )


def _row(candidate: Candidate, proposer: Proposer) -> dict[str, Any]:
    recipe, model = candidate.recipe, next(iter(candidate.models), None)
    if recipe.hidden:
        structure = f"order {recipe.order}" + ", integrator" * recipe.integrator
        structure += f", delay {list(recipe.delays)}" * any(recipe.delays)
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
    }
