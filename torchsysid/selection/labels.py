"""What the chosen model says about itself and about the search."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchsysid.data.pieces import cut
from torchsysid.estimation.criterion import FreeRunCriterion
from torchsysid.selection.candidate import Candidate
from torchsysid.selection.recipe import Recipe
from torchsysid.selection.refit import Entry, Refit
from torchsysid.selection.state import SearchState
from torchsysid.training.loss import beta_floor


@torch.no_grad()
def labelled(
    chosen: Entry,
    ranked: Sequence[Candidate],
    passed_over: Mapping[Candidate, str],
    refit: Refit,
    despike: bool,
) -> Any:
    """The chosen model, with settings and an `info` that describe it."""
    origin, records = chosen.origin, refit.records
    model = chosen.model.with_settings_of_fit(origin.recipe.prior, despike)
    errors = FreeRunCriterion(model, cut(records, model.lead_in)).residuals()
    return model.trained_on(
        records,
        family=origin.family.name,
        held_out_rmse=(origin.rmse * refit.state.holdout.scale).tolist(),
        candidates=_table(origin.recipe, ranked, passed_over, refit.state),
        downweighted=int((errors.square() > beta_floor(errors)).any(1).sum()),
    )


def _table(
    chosen: Recipe,
    ranked: Sequence[Candidate],
    passed_over: Mapping[Candidate, str],
    state: SearchState,
) -> list[dict[str, Any]]:
    """A row for the best candidate of each recipe."""
    failed = [candidate for candidate in state.results if not candidate.models]
    best: dict[Recipe, Candidate] = {}
    for candidate in (*ranked, *failed):
        best.setdefault(candidate.recipe, candidate)
    rows, above_chosen = [], True
    for recipe, candidate in best.items():
        above_chosen = above_chosen and recipe != chosen
        reason = passed_over.get(candidate, "") if above_chosen else ""
        usable = bool(candidate.models)
        row = {
            "family": recipe.family.name,
            "structure": recipe.in_words(lags_pinned=bool(state.pins.lags)),
            "prior": recipe.prior,
            "parameters": candidate.models[0].n_parameters if usable else None,
            "held_out_nrmse": float(candidate.rmse.mean()) if usable else None,
            "chosen": recipe == chosen,
            "passed_over": reason if usable else "failed, or far behind on its first test",
        }
        rows.append(row)
    return rows
