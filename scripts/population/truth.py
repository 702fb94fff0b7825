"""The true error of a model, and that of a fit which knows the plant's equations."""

from contextlib import suppress
from functools import lru_cache

import numpy as np
import torch
from draws import NOISE
from numpy.lib.stride_tricks import sliding_window_view
from scipy import optimize, signal
from simulation import parameter_count, simulate

import torchsysid as tsi

WINDOW = 50  # true outputs that start the model's run, unless it needs more
LOST = 10.0  # the error of a run that fails, and the most that any run counts for
ARX_ORDER = 10
NUDGE = 1e-5  # of a parameter's logarithm, for the Jacobian


def _error(draw, true, modelled):
    """The NRMSE apart from a constant offset, averaged over the outputs."""
    if draw.plant.integrator:
        true, modelled = np.diff(true, axis=0), np.diff(modelled, axis=0)
    with np.errstate(all="ignore"):
        return float(np.fmin((true - modelled).std(0) / true.std(0), LOST).mean())


@torch.no_grad()
def model_error(draw, model, amplitude=1.0):
    """On a fresh input: in open loop, or for an unstable plant inside its stabilising loop."""
    fresh, n = draw.data(*draw.response(amplitude * draw.fresh_drive)), max(WINDOW, model.warmup)
    try:
        if draw.stabiliser:
            modelled = _in_loop(draw, model, fresh, n)
        else:
            modelled = model.simulate(fresh.u, fresh.y[:n]).numpy()
    except tsi.SysIdError:
        return LOST
    return _error(draw, fresh.y[n:].numpy(), modelled)


def _in_loop(draw, model, fresh, n):
    """The model's outputs when it takes the plant's place in the loop after `n` samples."""
    control = draw.stabiliser.start(draw.experiment.h)

    def action(y, k):
        measured = (float(y[0]) - draw.y_level[0]) / draw.y_unit[0]
        return control(measured, draw.fresh_drive[k, 0]) * draw.u_unit[0] + draw.u_level[0]

    u, state, outputs = fresh.u.clone(), model.initial_state(fresh[:n]), []
    for k in range(n):
        action(fresh.y[k], k)
    for k in range(n, len(u)):
        u[k, 0] = u[k - 1, 0]  # the sensor is read before the input changes
        u[k, 0] = action(model.step(state, u[k])[0], k)
        y, state = model.step(state, u[k])
        outputs.append(y)
    return torch.stack(outputs).numpy()


@torch.no_grad()
def one_step_ratio(draw, model):
    """The test's one-step error over the lesser of an ARX model's and the free run's error."""
    stretch = max(draw.test.stretches(), key=lambda span: span.stop - span.start)
    test, n = draw.test[stretch], max(WINDOW, model.warmup)
    measured = test.y[n:].numpy()
    rivals = [_arx_prediction(draw.train, test)[n - ARX_ORDER :]]
    with suppress(tsi.SysIdError):
        rivals.append(model.simulate(test.u, test.y[:n]).numpy())
    own, ratios = model.predict(test)[n - model.warmup :].numpy(), []
    for rival in rivals:
        both = ~np.isnan(measured - rival)
        if both.any():  # an ARX model has no rows for a slow output
            with np.errstate(all="ignore"):
                ours, theirs = (np.where(both, measured - y, 0) ** 2 for y in (own, rival))
                ratios.append(np.nanmean(np.sqrt(ours.sum(0) / theirs.sum(0))))
    return float(max(ratios, default=0.0))


def _arx_prediction(train, test):
    """By least squares on the complete rows; NaN where a row is not complete."""

    def rows(record):
        signals = torch.cat([record.y, record.u], 1).numpy()
        past = sliding_window_view(signals[:-1], ARX_ORDER, 0).reshape(len(record) - ARX_ORDER, -1)
        return np.c_[past, np.ones(len(past))], record.y[ARX_ORDER:].numpy()

    X, Y = rows(train)
    complete = ~np.isnan(np.c_[X, Y]).any(1)
    return rows(test)[0] @ np.linalg.lstsq(X[complete], Y[complete])[0]


def reference_error(draw):
    """Of the plant's own equations and dead times, with parameters fitted to the training record.

    The fit starts from the true values, and knows the colour of the disturbance. An unstable
    plant is fitted inside its known loop, from the test signal to the output.
    """
    count, record = parameter_count(draw.plant), draw.training
    inputs = record.u if draw.experiment.loop and not draw.stabiliser else record.drive
    whitening, measured = _whitening(draw.experiment), ~np.isnan(record.y)

    @lru_cache(1)
    def residuals(point):
        """At a point of log factors and output offsets, and after a nudge to each of those."""
        points = np.array(point)[:, None] + NUDGE * np.eye(len(point), len(point) + 1, 1)
        with np.errstate(all="ignore"):
            _, y = simulate(
                draw.plant,
                inputs[:, : draw.used],
                draw.experiment.h,
                draw.stabiliser,
                factors=np.exp(points[:count]),
            )
        errors = (record.y[..., None] - y) / draw.size[:, None] - points[count:]
        white = signal.lfilter(*whitening, np.nan_to_num(errors).clip(-100, 100), axis=0)
        return np.vstack([white[measured] / NOISE, points])  # the last rows are a weak prior

    fit = optimize.least_squares(
        lambda point: residuals(tuple(point))[:, 0],
        np.zeros(count + len(draw.size)),
        lambda point: (residuals(tuple(point))[:, 1:] - residuals(tuple(point))[:, :1]) / NUDGE,
        loss="cauchy" if draw.experiment.faults else "linear",
        f_scale=3,
        ftol=1e-5,
        max_nfev=12,
    )
    _, true = draw.response(draw.fresh_drive)
    _, fitted = draw.response(draw.fresh_drive, np.exp(fit.x[:count, None]))
    return _error(draw, true[WINDOW:], fitted[WINDOW:])


def _whitening(experiment):
    """The numerator and denominator of the filter that whitens the disturbance plus the noise."""
    if not experiment.disturbance:
        return [1.0], [1.0]
    pole = experiment.pole
    variance = experiment.disturbance**2 * (1 - pole**2) + NOISE**2 * (1 + pole**2)
    ratio = variance / (2 * pole * NOISE**2)
    return [1, -pole], [1, -(ratio - np.sqrt(ratio**2 - 1))]
