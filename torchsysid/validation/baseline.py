"""The linear model that a report compares with."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from torchsysid.data.gaps import with_slow_outputs_bridged
from torchsysid.data.lags import Lags
from torchsysid.data.record import IOData
from torchsysid.errors import DataError, SysIdError
from torchsysid.estimation.disturbances import center_outputs, train_with_disturbances
from torchsysid.estimation.starts import best_start
from torchsysid.linear.fitting import LOW_ORDER
from torchsysid.metrics import rms
from torchsysid.models.base import DynamicModel
from torchsysid.models.narx import NARX
from torchsysid.models.statespace import StateSpace
from torchsysid.regressors.rbfn import RBFN
from torchsysid.validation.runs import ahead, default_warmup, excerpt, run_errors, split

ORDERS = (1, 2, 4, LOW_ORDER)
SAMPLES = 32_768
SAMPLES_PER_ORDER = 10  # with fewer, an order only fits noise
GAIN = 0.02  # in the logarithm of the error, that a higher order must bring


def fit_baseline(model: DynamicModel, records: Sequence[IOData]) -> DynamicModel:
    """A linear model with the dead times and the kind of disturbances of `model`.

    Each order is fitted to the first three quarters of `records`, and judged on the last quarter
    and on the whole. The best is fitted again to everything.
    """
    warmup = default_warmup(model, records)
    pieces = excerpt(records, SAMPLES, warmup)
    edges = [(piece, warmup + 3 * (len(piece) - warmup) // 4) for piece in pieces]
    front = [piece[:edge] for piece, edge in edges]
    back = [part.data for part in split([piece[edge - warmup :] for piece, edge in edges], warmup)]
    fit = partial(_state_space, model) if model.n_u else _autoregression

    best, least = 0, np.inf
    for order in _orders(model, sum(map(len, front))):
        try:
            linear = fit(order, front)
        except SysIdError:
            continue
        error = np.mean([_log_error(linear, part, warmup) for part in (pieces, back) if part])
        if error < least - GAIN:
            best, least = order, float(error)
    if not best:
        raise DataError("The training data is too short for a linear model.")
    return fit(best, pieces)


def _orders(model: DynamicModel, samples: int) -> list[int]:
    """A few low ones, and the model's own if that is higher."""
    own = model.order if isinstance(model, StateSpace) else 0
    orders = [*ORDERS, own] if own > LOW_ORDER else ORDERS
    return [order for order in orders if order == 1 or SAMPLES_PER_ORDER * order <= samples]


def _state_space(model: DynamicModel, order: int, pieces: Sequence[IOData]) -> StateSpace:
    blank = StateSpace(order, 0, delay=_dead_times(model), despike=False).bind(pieces)
    train_with_disturbances(blank, min(model.disturbance.order, 1) * model.disturbance.with_plant)
    linear, _ = best_start(blank, pieces, shapes=[], strength=1.0, seed=0)
    if linear.disturbance.with_plant:
        center_outputs(linear, pieces)
    return linear.trained_on(pieces)


def _dead_times(model: DynamicModel) -> list[int]:
    """For each input, the least lag at which the model reads it."""
    if isinstance(model, StateSpace):
        return list(model.dead_times)
    taps = model.taps if isinstance(model, NARX) else []
    inputs = range(model.n_y, model.n_y + model.n_u)
    return [min((tap.lag for tap in taps if tap.channel == i), default=0) for i in inputs]


def _autoregression(order: int, pieces: Sequence[IOData]) -> NARX:
    linear = NARX(RBFN(n_centers=0, epochs=0), Lags(y=order), despike=False)
    return linear.fit([with_slow_outputs_bridged(piece) for piece in pieces])


def _log_error(linear: DynamicModel, pieces: Sequence[IOData], warmup: int) -> float:
    """Of the free run; without inputs, or under a disturbance, of the one-step prediction."""
    if linear.n_u and not linear.disturbance.with_plant:
        errors = run_errors(linear, pieces, warmup)
    else:
        errors = np.concatenate([ahead(linear, piece, warmup, 1, 1)[0] for piece in pieces])
    return float(np.nanmean(np.log(rms(errors) + 1e-9 * linear.output_spread)))
