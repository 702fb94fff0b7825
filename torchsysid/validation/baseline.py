"""The linear model that a report compares with."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import NamedTuple

import numpy as np

from torchsysid.data.gaps import with_slow_outputs_bridged
from torchsysid.data.lags import Lags
from torchsysid.data.record import IOData
from torchsysid.errors import DataError, SysIdError
from torchsysid.estimation.planning import free_run_plan
from torchsysid.metrics import rms
from torchsysid.models.base import DynamicModel
from torchsysid.models.narx import NARX
from torchsysid.regressors.rbfn import RBFN
from torchsysid.training.descent import descend
from torchsysid.validation.runs import ahead, default_warmup, excerpt, run_errors, split

ORDERS = (1, 2, 3, 4, 8, 16)
MOST_PARAMETERS = 160
SAMPLES = 32_768
EPOCHS, WORK = 10, 1e5  # of free-run training, and its most samples × outputs × parameters


class _Entry(NamedTuple):
    score: float
    stage: int
    linear: NARX


def linear_baseline(model: DynamicModel, records: Sequence[IOData]) -> NARX:
    """The best of several ARX and FIR models, with or without training on the free-run error.

    They are fitted to the first three quarters of `records`, and judged by their free run over
    the last quarter and over the whole. Without inputs, or under a disturbance that `model` was
    trained with, the one-step error judges instead.
    """
    by_free_run = bool(model.n_u) and not model.disturbance.with_plant
    stable = bool(model.n_u) and not model.disturbance.unstable
    warmup = default_warmup(model, records)
    pieces = excerpt(records, SAMPLES, warmup)
    edges = [(piece, warmup + 3 * (len(piece) - warmup) // 4) for piece in pieces]
    front = [piece[:edge] for piece, edge in edges]
    back = [part.data for part in split([piece[edge - warmup :] for piece, edge in edges], warmup)]

    def judged(stage: int, linear: NARX) -> _Entry:
        errors = [_error(linear, part, warmup, by_free_run) for part in (pieces, back) if part]
        return _Entry(sum(errors), stage, linear)

    def stages(lags: Lags, data: Sequence[IOData], work: float) -> Iterator[NARX]:
        linear = _one_step_fit(lags, data, stable)
        yield linear
        if by_free_run and linear.wiring().live:
            yield _trained_on_free_run(linear, data, work)

    field: list[_Entry] = []
    for lags in _structures(model, sum(map(len, front)), warmup):
        with suppress(SysIdError):
            field += (judged(*stage) for stage in enumerate(stages(lags, front, WORK)))
    if not field:
        raise DataError("The training data is too short for a linear model.")
    best = min(field, key=lambda entry: entry.score)
    refits = zip(range(best.stage + 1), stages(best.linear.lags, pieces, 5 * WORK), strict=False)
    return min([best, *(judged(*stage) for stage in refits)], key=lambda e: e.score).linear


def _structures(model: DynamicModel, samples: int, warmup: int) -> list[Lags]:
    """Rising orders while the data can carry them, a FIR model, and the model's own lags."""
    most = min(MOST_PARAMETERS / model.n_y, samples / 8)  # regressors
    orders = [n for n in ORDERS if n * (model.n_y + model.n_u) <= most and n <= warmup] or [1]
    choices = [Lags(y=n, u=range(n + 1)) for n in orders]
    if model.n_u:
        choices.append(Lags(y=0, u=range(min(warmup, int(most) // model.n_u) + 1)))
    if model.lags is not None and model.lags not in choices and len(model.features) <= 2 * most:
        choices.append(model.lags)
    return choices


def _one_step_fit(lags: Lags, pieces: Sequence[IOData], stable: bool) -> NARX:
    linear = NARX(RBFN(n_centers=0, epochs=0), lags, despike=False)
    linear.fit([with_slow_outputs_bridged(piece) for piece in pieces])
    if stable and linear.wiring().live:
        linear.stabilize(1.0)
    return linear


def _trained_on_free_run(linear: NARX, pieces: Sequence[IOData], work: float) -> NARX:
    trained = deepcopy(linear)
    affordable = int(max(work / (linear.n_y**2 * (len(linear.taps) + 1)), 1024))
    some = excerpt(pieces, affordable, linear.warmup)
    descend(free_run_plan(trained, some, some, EPOCHS))
    return trained


def _error(linear: NARX, pieces: Sequence[IOData], warmup: int, free_run: bool) -> float:
    if free_run:
        errors = run_errors(linear, pieces, warmup)
    else:
        errors = np.concatenate([ahead(linear, piece, warmup, 1, 1)[0] for piece in pieces])
    return float(np.nansum(np.log(rms(errors) + 1e-9 * linear.output_spread)))
