"""What the chosen model says about itself and about the search."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchsysid.data.pieces import cut
from torchsysid.data.record import IOData
from torchsysid.dynamics.plant import Plant
from torchsysid.estimation.disturbances import center_outputs, fit_predictor
from torchsysid.estimation.prediction_error import criterion_for
from torchsysid.metrics import rms
from torchsysid.selection.candidate import Candidate
from torchsysid.selection.holdout import Holdout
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
    errors = criterion_for(model, cut(records, model.lead_in)).residuals()
    model.trained_on(
        records,
        noise=origin.recipe.noise,
        feedback=[
            name
            for name, closed in zip(model.input_names, refit.state.controlled, strict=True)
            if closed
        ],
        family=origin.family.name,
        held_out_rmse=_held_out_rmse(origin, refit.state.holdout).tolist(),
        candidates=_table(origin.recipe, ranked, passed_over, refit.state),
        downweighted=int((errors.square() > beta_floor(errors)).any(1).sum()),
    )
    fit_predictor(model, records, refit.predictor_order, _held_out(origin, refit.state.holdout))
    return model


def _held_out(candidate: Candidate, holdout: Holdout) -> list[tuple[Plant, Sequence[IOData]]]:
    """On a short record, each fold's model with the blocks that it has not seen."""
    if not holdout.short or candidate.recipe.noise:
        return []
    cases: list[tuple[Plant, Sequence[IOData]]] = []
    for model, fold in zip(candidate.models, holdout.folds, strict=True):
        blocks = [r[max(start - model.warmup, 0) : stop] for r, start, stop in fold.held]
        if any(len(block) > model.warmup for block in blocks):
            cases.append((copy.deepcopy(model).trained_on(fold.train), blocks))
    return cases


def _held_out_rmse(candidate: Candidate, holdout: Holdout) -> np.ndarray:
    """Of the free run, or for an unstable plant of the prediction, in physical units."""
    if not candidate.recipe.noise or candidate.recipe.unstable:
        return candidate.rmse * holdout.scale
    errors = []
    for model, fold in zip(candidate.models, holdout.folds, strict=True):
        center_outputs(model, fold.excerpt)
        errors.append(holdout.long_run_errors(model, fold))
    return rms(np.concatenate(errors), empty=0) * holdout.scale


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
