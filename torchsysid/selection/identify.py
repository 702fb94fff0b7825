"""`identify`: one call from recordings to the best model."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchsysid.data.feedback import find_feedback
from torchsysid.data.lags import Lags
from torchsysid.data.record import Records, as_records
from torchsysid.data.screening import screen
from torchsysid.errors import SolverError
from torchsysid.models.base import DynamicModel
from torchsysid.selection import tuning
from torchsysid.selection.candidate import Candidate
from torchsysid.selection.clock import Clock
from torchsysid.selection.delays import dead_times
from torchsysid.selection.finish import finish
from torchsysid.selection.holdout import Holdout
from torchsysid.selection.pins import Pins
from torchsysid.selection.refit import Refit
from torchsysid.selection.search import Search
from torchsysid.selection.state import SearchState
from torchsysid.selection.work import budget_for
from torchsysid.support.checks import require_count, require_positive
from torchsysid.support.progress import progress_bar
from torchsysid.support.threads import workers


def identify(
    data: Records,
    *,
    seed: int = 0,
    time_limit: float | None = None,
    max_warmup: int | None = None,
    effort: float = 1.0,
    family: str | Sequence[str] | None = None,
    lags: Lags | None = None,
    order: int | None = None,
    delay: int | Sequence[int] | None = None,
    feedthrough: bool | None = None,
    n_centers: int | None = None,
    projection: int | None = None,
    degree: int | None = None,
    tail: int | None = None,
    prior: float | None = None,
    noise: int | None = None,
    despike: bool = True,
    progress: bool | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    device: Any = None,
) -> DynamicModel:
    """Choose a model by its free-run error on held-out parts of the data, and fit it to all.

    Ctrl-C ends the search and returns the best model so far. `model.info["candidates"]` is the
    table of what was tried, and `model.info["stopped"]` says why the search ended.

    Args:
        data: One or several recordings.
        seed: The same data and seed give the same model, unless the clock or Ctrl-C cuts in.
        time_limit: In seconds. The search plans its work to fit, and stops if it does not.
        max_warmup: The most samples that the model may need to start a simulation.
        effort: A factor on the amount of work.
        family: Pins one or several of `"linear"`, `"polynomial"`, `"gaussian"`, `"additive"`,
            `"hammerstein"`, `"iv4"`, `"rbfn"` and `"statespace"`. The arguments from `lags` to
            `prior` pin a choice too, and rule out the families that lack it.
        lags: The regressors of a NARX model.
        order: The number of states, or of lags of each output.
        delay: The dead time in samples, of all inputs or of each.
        feedthrough: Whether `y[k]` may depend on `u[k]`.
        n_centers: Of an RBFN or a state-space model, as is `projection`.
        degree: Of a polynomial.
        tail: The degree of a state-space model's polynomial tail; with 0 it has none.
        prior: The strength of the regularisation.
        noise: The order of the disturbance model that is trained with the plant. With 0, models
            are trained and compared on their free run, whatever the data.
        despike: Whether sensor spikes and a logger's marks, such as -9999, count as missing.
        progress: Whether to show a progress bar; by default, on a terminal.
        log_dir: Where to write TensorBoard logs of the final training.
        device: Where the model should end up; by default where the data is. The search is a
            chain of sequential runs, and always uses the CPU.
    """
    require_count("seed", seed, least=0)
    require_positive("time_limit", time_limit)
    require_positive("effort", effort)
    pins = Pins(
        family,
        lags,
        order,
        delay,
        feedthrough,
        n_centers,
        projection,
        degree,
        prior,
        max_warmup,
        noise,
        tail,
    )
    given = as_records(data)
    records = [record.to("cpu") for record in given]
    clock = Clock(time_limit)
    with torch.inference_mode(False), workers() as pool, np.errstate(all="ignore"):
        screened = screen(records, despike)
        holdout = Holdout.of(screened.clean, max_warmup)
        pins.require_samples(max(map(len, holdout.records)))
        usual = budget_for(screened.clean)
        budget = min(effort * usual, tuning.PACE * (time_limit or math.inf))
        searching = budget * tuning.SEARCH_SHARE * budget_for(holdout.records) / usual
        in_loop = {loop.input for loop in find_feedback(screened.clean)}
        controlled = tuple(name in in_loop for name in records[0].input_names)
        order_of_noise = (tuning.NOISE_ORDER if in_loop else 0) if noise is None else noise
        state = SearchState(
            holdout,
            pins,
            _dead_times(holdout, pins, controlled),
            searching,
            seed,
            order_of_noise,
            controlled,
        )
        with progress_bar("Identifying", 1.0, progress) as bar:
            search = Search(state, clock, pool, bar)
            ranked = _ranking(search)
            bar.set_postfix_str("fitting the best to all the data")
            screened = screened.reviewed(ranked[0].models[0].predict)
            refit = Refit(state, budget - searching, screened.clean, clock, log_dir)
            model = finish(refit, ranked, despike)
    model.note(stopped=clock.reason or search.reason, **screened.counts())
    return model.to(device or given[0].y.device)


def _ranking(search: Search) -> list[Candidate]:
    try:
        search.explore()
        search.play_off()
    except KeyboardInterrupt:
        search.clock.interrupted = True
        if not search.ranked():
            raise
    if not search.ranked():
        raise SolverError(
            "No model of the pinned kind runs stably on this data. Pin fewer choices, raise "
            "max_warmup, or record more data."
        )
    return search.ranked()


def _dead_times(holdout: Holdout, pins: Pins, controlled: tuple[bool, ...]) -> tuple[int, ...]:
    records = holdout.sample
    if pins.lags or not records[0].n_u:
        return ()
    return dead_times(
        records, None if pins.max_warmup is None else max(pins.max_warmup - 2, 0), controlled
    )
