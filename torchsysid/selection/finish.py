"""From the search's ranking to the model that `identify` returns."""

from collections.abc import Sequence

import numpy as np
import torch

from torchsysid.errors import DataError, DivergenceError, SolverError, SysIdError
from torchsysid.models.base import DynamicModel
from torchsysid.selection import tuning
from torchsysid.selection.candidate import Candidate
from torchsysid.selection.choice import contenders, tail_is_supported, with_tails_first
from torchsysid.selection.families import ARX, LINEAR_STATES
from torchsysid.selection.labels import labelled
from torchsysid.selection.refit import Entry, Refit
from torchsysid.selection.sweep import Sweep
from torchsysid.validation.summary import keep_baseline


def finish(refit: Refit, ranked: Sequence[Candidate], despike: bool) -> DynamicModel:
    """The best candidate that never diverges on the data, fitted to all of it and labelled."""
    passed_over: dict[Candidate, str] = {}
    chosen = _choose(refit, ranked, passed_over)
    model = labelled(chosen, ranked, passed_over, refit, despike)
    linear = refit.state.ranked(ARX, LINEAR_STATES)
    if chosen.origin.family.linear:
        keep_baseline(model, model)
    elif linear:
        keep_baseline(model, refit.baseline(linear[0]))
    return model


def _choose(refit: Refit, ranked: Sequence[Candidate], passed_over: dict[Candidate, str]) -> Entry:
    """Also note why each candidate that ranks above the chosen one was not taken."""
    holdout = refit.state.holdout
    held, free = holdout.held_outputs, refit.state.pins.tail is None
    for candidate in ranked:
        if free and candidate.recipe.tail and not tail_is_supported(candidate, ranked, held):
            passed_over[candidate] = "its tail does not help at the largest amplitudes"
    ranked = [candidate for candidate in ranked if candidate not in passed_over]
    preferred = with_tails_first(ranked)
    for candidate in ranked[: ranked.index(preferred[0])] if ranked else ():
        passed_over[candidate] = "about as good as a model whose tail holds beyond the data"
    sweep, order = Sweep(ranked, holdout), contenders(preferred, holdout.many_levels)
    for candidate in set(ranked) - set(order):
        passed_over[candidate] = "within chance of a linear model"
    for place, candidate in enumerate(order):
        nonlinear = not candidate.family.linear
        if nonlinear and candidate is not order[-1] and sweep.odd(candidate.models[0]):
            passed_over[candidate] = "parts from its rivals at other amplitudes"
            continue
        alike = [other for other in order[place:] if other.family.linear != nonlinear]
        refitted = _refitted(refit, alike)
        options = [Entry(candidate, model) for model in candidate.models]
        if refitted and not (nonlinear and sweep.odd(refitted.model)):
            options.insert(0, refitted)
        if nonlinear and candidate.recipe.many_modes:  # a resonance may grow in the longest runs
            options.sort(key=lambda entry: _run_error(entry.model, refit))
        for entry in options:
            if _run_error(entry.model, refit) < np.inf:
                for other in order[place : order.index(entry.origin)]:
                    passed_over[other] = "further from the average of the best models"
                return entry
        passed_over[candidate] = "diverges on the data"
    raise SolverError("Every candidate diverges on the data. Pin fewer choices.")


def _refitted(refit: Refit, ranked: Sequence[Candidate]) -> Entry | None:
    """`Refit.of`, unless there is no time or it fails. The search's own models then serve."""
    try:
        return None if refit.clock.expired() else refit.of(ranked)
    except KeyboardInterrupt:
        refit.clock.interrupted = True
    except SysIdError:
        pass
    return None


@torch.no_grad()
def _run_error(model: DynamicModel, refit: Refit) -> float:
    """The mean square error of free runs through all the data; infinite if one diverges."""
    if model.disturbance.unstable:  # it is meant to; its predictor has passed the search
        return 0.0
    n, total = max(refit.state.holdout.window, model.warmup), 0.0
    for run in (record[span] for record in refit.records for span in record.stretches()):
        try:
            errors = (run.y[n:] - model.simulate(run.u, run.y[:n])).numpy() / model.output_spread
        except DivergenceError:
            return np.inf
        except DataError:  # too short, or nothing measured to start from
            continue
        if (np.abs(errors) > tuning.RUNAWAY).sum() > tuning.RUNAWAY_SHARE * len(run):
            return np.inf
        total += np.nansum(errors**2)
    return float(total / sum(map(len, refit.records)))
