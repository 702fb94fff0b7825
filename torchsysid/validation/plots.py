"""A report's plots. Each draws on the matplotlib axes it is given, and computes nothing.

`output` is a channel's name or position. `legend` labels the curves.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from torchsysid.validation.correlation import Correlation
from torchsysid.validation.drawing import (
    ALERT,
    LINEAR,
    MEASURED,
    MODEL,
    OUTSIDE,
    PREDICTED,
    extremes,
    frame,
    index_of,
    label_axes,
    thinned,
    time_axis,
    time_label,
)
from torchsysid.validation.drawing import legend as legend
from torchsysid.validation.evidence import LEVEL
from torchsysid.validation.frequency_plots import bode_gain as bode_gain
from torchsysid.validation.frequency_plots import bode_phase as bode_phase
from torchsysid.validation.frequency_plots import error_spectrum as error_spectrum
from torchsysid.validation.results import Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def simulation(
    ax: "Axes", report: Results, output: int | str = 0, samples: slice = slice(None)
) -> None:
    """Measured against simulated, with the band, the outliers and unfamiliar inputs."""
    o, run = index_of(report.outputs, output), report.run
    time, y, fit = time_axis(report)[samples], run.measured[samples, o], run.simulated[samples, o]
    ax.plot(*thinned(time, y), color=MEASURED, lw=0.7, label="measured")
    ax.plot(*thinned(time, fit), color=MODEL, lw=0.9, alpha=0.85, label=_kind_of_run(report))
    _band(ax, time, fit, run.reach[samples, o])
    _annotate(ax, report, time, y, run.spikes[samples, o])
    frame(ax, y)
    label_axes(ax, time_label(report), report.outputs[o])


def residuals(ax: "Axes", report: Results, output: int | str = 0) -> None:
    """Measured minus simulated, inside the band, and where the plant has changed."""
    o, run, time = index_of(report.outputs, output), report.run, time_axis(report)
    errors = run.measured[:, o] - run.simulated[:, o]
    ax.plot(*thinned(time, errors), color=MEASURED, lw=0.6)
    _band(ax, time, np.zeros(len(time)), run.reach[:, o])
    _annotate(ax, report, time, errors, run.spikes[:, o])
    for change in report.changes or []:
        if change.output == report.outputs[o]:
            onset = time[run.starts[change.record] + change.sample]
            ax.axvline(onset, color=ALERT, lw=1.5, ls="--", label="start of the change")
    frame(ax, errors)
    label_axes(ax, time_label(report), "residual")


def disturbance(ax: "Axes", report: Results, output: int | str = 0) -> None:
    """What the plant leaves of the measurements, and what the disturbance model leaves of that."""
    o, run, time = index_of(report.outputs, output), report.run, time_axis(report)
    ax.plot(*thinned(time, run.errors[:, o]), color=MEASURED, lw=0.7, label="disturbance")
    ax.plot(*thinned(time, run.whitened[:, o]), color=PREDICTED, lw=0.5, label="whitened")
    label_axes(ax, time_label(report), report.outputs[o])


def horizon(ax: "Axes", report: Results, output: int | str = 0) -> None:
    """The error against the number of steps predicted ahead."""
    o, (steps, own, linear) = index_of(report.outputs, output), report.horizon
    ax.plot(steps, own[:, o], ".-", ms=3, color=MODEL, label="model")
    if report.baseline:
        ax.plot(steps, linear[:, o], color=LINEAR, label="linear model")
    ax.set_ylim(bottom=0)
    label_axes(ax, "steps ahead", f"RMSE of {report.outputs[o]}")


def autocorrelation(ax: "Axes", report: Results, output: int | str = 0) -> None:
    """Of the free-run and the one-step residual, with 99% bounds."""
    tests = report.residuals[index_of(report.outputs, output)]
    _correlation(
        ax, tests.free_run, MEASURED, "plant's residual" if report.unstable else "free-run residual"
    )
    _correlation(ax, tests.one_step, PREDICTED, "1-step residual")
    label_axes(ax, "lag", "autocorrelation")


def cross_correlation(ax: "Axes", report: Results, output: int | str = 0) -> None:
    """Of the free-run residual with each earlier input, with 99% bounds."""
    for name, test in report.residuals[index_of(report.outputs, output)].inputs.items():
        _correlation(ax, test, _colour(report, name), name)
    label_axes(ax, "lag", "correlation with input")


def step_response(ax: "Axes", report: Results, output: int | str = 0) -> None:
    """The response to a step up (solid) and down (dashed) in each input."""
    o = index_of(report.outputs, output)
    for step in report.behaviour.steps:
        time, colour = np.arange(len(step.up)) * (report.dt or 1), _colour(report, step.input)
        label = f"{step.input} ± {step.size:.3g}"
        ax.plot(*thinned(time, step.up[:, o]), color=colour, label=label)
        ax.plot(*thinned(time, step.down[:, o]), "--", color=colour, lw=1)
    ax.axhline(0, color=MEASURED, lw=0.5)
    label_axes(ax, f"{time_label(report)} after the step", f"change in {report.outputs[o]}")


def static_curve(ax: "Axes", report: Results, output: int | str = 0) -> None:
    """The steady output against each input; crosses mark unstable points."""
    o = index_of(report.outputs, output)
    for curve in report.behaviour.static:
        x, unstable = _swept(ax, report, curve.u), curve.radius >= 1
        ax.plot(x, curve.y[:, o], color=_colour(report, curve.input), label=curve.input)
        if unstable.any():
            ax.plot(x[unstable], curve.y[unstable, o], "x", color=ALERT, label="unstable")
    label_axes(ax, None, f"steady {report.outputs[o]}")


def stability(ax: "Axes", report: Results) -> None:
    """The largest pole's modulus along each static curve, which is stable below 1."""
    for curve in report.behaviour.static:
        x = _swept(ax, report, curve.u)
        ax.plot(x, curve.radius, color=_colour(report, curve.input), label=curve.input)
    ax.axhline(1, color=ALERT, lw=0.8, ls=":", label="stability limit")
    label_axes(ax, None, "largest |pole|")


def term(ax: "Axes", report: Results, index: int | str = 0) -> None:
    """One nonlinearity of an additive model, by position or by its regressor's name."""
    terms = report.behaviour.terms
    curve = terms[index_of([t.regressor for t in terms], index)]
    for o, name in enumerate(report.outputs):
        ax.plot(curve.x, curve.y[:, o], color=f"C{o}", label=name)
    label_axes(ax, curve.regressor, "contribution")


def _colour(report: Results, name: str) -> str:
    return f"C{(2, 4, 5, 6, 8, 3, 9, 0, 1, 7)[report.inputs.index(name) % 10]}"


def _kind_of_run(report: Results) -> str:
    return "plant's 1-step prediction" if report.unstable else "free run"


def _swept(ax: "Axes", report: Results, u: np.ndarray) -> np.ndarray:
    """Where a static curve lies along the x axis, which several inputs have to share."""
    alone = len(report.inputs) == 1
    name = report.inputs[0] if alone else "input, % of its training range"
    ax.set_xlabel(name, parse_math=False, usetex=False)
    return u if alone else np.linspace(0, 100, len(u))


def _band(ax: "Axes", time: np.ndarray, middle: np.ndarray, reach: np.ndarray) -> None:
    if np.isfinite(reach).any():
        (at, low, _), high = extremes(time, middle - reach), extremes(time, middle + reach)[2]
        ax.fill_between(at, low, high, color=MODEL, alpha=0.2, lw=0, label=f"{LEVEL:.0%} band")


def _annotate(
    ax: "Axes", report: Results, time: np.ndarray, y: np.ndarray, spikes: np.ndarray
) -> None:
    """Mark outliers, unfamiliar inputs and the start of each further record."""
    step, starts = report.dt or 1.0, report.run.starts
    if spikes.any():
        some = np.flatnonzero(spikes)[:: 1 + int(spikes.sum()) // 200]
        ax.plot(time[some], y[some], "x", color=ALERT, ms=4, label="outlier")
    outside = np.zeros(len(report.run.u))
    for record, start, stop, *_ in report.excursions:
        outside[starts[record] + start : starts[record] + stop] = 1
    at, _, marked = extremes(time, outside[np.rint(time / step).astype(int)])
    edges = np.r_[at, time[-1] + step][np.flatnonzero(np.diff(np.r_[0, marked, 0]))].reshape(-1, 2)
    across: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "zorder": 0}
    if len(edges):
        bars = [(start, stop - start) for start, stop in edges]
        ax.broken_barh(bars, (0, 1), color=OUTSIDE, lw=0, label="unfamiliar input", **across)
    if 1 < len(starts) <= 100:
        ax.vlines(starts[1:] * step, 0, 1, color=MEASURED, lw=0.6, ls=":", **across)
    ax.set_xlim(time[0], time[-1] + step)


def _correlation(ax: "Axes", test: Correlation | None, colour: str, label: str) -> None:
    if test is not None:
        ax.plot(test.lags, test.values, ".-", color=colour, ms=4, lw=0.8, label=label)
        bounds = [-test.bound, test.bound]
        ax.hlines(bounds, test.lags[0], test.lags[-1], color=colour, lw=0.7, ls="--")
