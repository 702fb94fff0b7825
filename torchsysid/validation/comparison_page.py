"""The figures on a comparison's page. Each model has one colour in all of them."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from torchsysid.validation import frequency_plots as frequency
from torchsysid.validation.bode import Bode, ModelResponse
from torchsysid.validation.drawing import (
    MEASURED,
    close_up,
    frame,
    label_axes,
    thinned,
    time_axis,
    time_label,
)
from torchsysid.validation.error_spectrum import ErrorSpectrum
from torchsysid.validation.frequency_plots import GAIN, PHASE, BodePart
from torchsysid.validation.rendering import Panel, Rows, beside, render, stacked, wrapped
from torchsysid.validation.results import Results, positions

Reports = Mapping[str, Results]

COLOURS = ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9")  # matplotlib's, without the grey


def comparison_page(reports: Reports, table: list[list[str]], standalone: bool) -> str:
    """The page or, unless `standalone`, a fragment for a notebook."""
    first = _first(reports)

    def each(plot: Any, *arguments: Any) -> list[Panel]:
        return [partial(plot, reports, *arguments, o) for o in range(len(first.outputs))]

    start, spectrum = close_up(first), first.error_spectrum
    layout = {
        "run": beside(each(_simulation, slice(None)), each(_residuals)),
        "close_up": wrapped(each(_simulation, start)) if start else [],
        "horizon": wrapped(each(_horizon)),
        "bode": _bode_rows(reports, first.bode) if first.bode else [],
        "spectrum": wrapped(each(_error_spectrum, spectrum)) if spectrum else [],
    }
    values = {"reports": reports, "first": first, "scores": table, "standalone": standalone}
    return render("comparison.html.jinja", layout, **values)


def _first(reports: Reports) -> Results:
    """Its data and its order of channels serve for all."""
    return next(iter(reports.values()))


def _models(reports: Reports, o: int) -> Iterator[tuple[Results, int, dict[str, Any]]]:
    """Each report, where it has the output, and the style of its curves."""
    for number, (name, report) in enumerate(reports.items()):
        style = {"color": COLOURS[number % len(COLOURS)], "label": name}
        yield report, positions(_first(reports).outputs, report.outputs)[o], style


def _simulation(reports: Reports, samples: slice, o: int, ax: Axes) -> None:
    first = _first(reports)
    time, y = time_axis(first)[samples], first.run.screened[samples, o]
    ax.plot(*thinned(time, y), color=MEASURED, lw=0.7, label="measured")
    for report, own, style in _models(reports, o):
        ax.plot(*thinned(time, report.run.simulated[samples, own]), lw=0.7, alpha=0.7, **style)
    frame(ax, y)
    label_axes(ax, time_label(first), first.outputs[o])


def _residuals(reports: Reports, o: int, ax: Axes) -> None:
    first = _first(reports)
    models = list(_models(reports, o))
    sizes = [np.nansum(np.abs(report.run.errors[:, own])) for report, own, _ in models]
    layers = len(models) - np.argsort(np.argsort(sizes))  # small errors lie in front of large ones
    bounded = []
    for (report, own, style), layer in zip(models, layers, strict=True):
        errors = report.run.errors[:, own]
        ax.plot(*thinned(time_axis(first), errors), lw=0.6, zorder=layer, **style)
        if not report.diverged:
            bounded.append(errors)
    if bounded:
        frame(ax, np.concatenate(bounded))
    label_axes(ax, time_label(first), "residual")


def _horizon(reports: Reports, o: int, ax: Axes) -> None:
    bounded = [0.0]
    for report, own, style in _models(reports, o):
        errors = report.horizon.rmse[:, own]
        ax.plot(report.horizon.steps, errors, ".-", ms=3, **style)
        if not report.diverged:
            bounded += errors.tolist()
    frame(ax, np.array(bounded))
    ax.set_ylim(bottom=0)
    label_axes(ax, "steps ahead", f"RMSE of {_first(reports).outputs[o]}")


def _bode_rows(reports: Reports, bode: Bode) -> Rows:
    """The data is measured once, for all models."""
    responses = [report.response_beside(bode) for report in reports.values()]
    panel = partial(_bode, reports, bode, responses)
    gains: list[Panel] = [partial(panel, GAIN, *pair) for pair in bode.pairs]
    phases: list[Panel] = [partial(panel, PHASE, *pair) for pair in bode.pairs]
    return stacked(gains, phases)


def _bode(
    reports: Reports,
    bode: Bode,
    responses: list[ModelResponse],
    part: BodePart,
    o: int,
    i: int,
    ax: Axes,
) -> None:
    first = _first(reports)
    frequency.draw_measured(ax, bode, part, o, i)
    for (report, own, style), response in zip(_models(reports, o), responses, strict=True):
        own_input = positions(first.inputs, report.inputs)[i]
        if response.simulated is not None:
            frequency.draw_estimate(ax, response.simulated, part, own, own_input, **style)
        else:
            frequency.draw_linearized(ax, response, part, own, own_input, **style)
    frequency.finish_bode(ax, first, bode, part, o, i)


def _error_spectrum(reports: Reports, shared: ErrorSpectrum, o: int, ax: Axes) -> None:
    at = shared.frequencies
    frequency.draw_density(ax, at, shared.output[:, o], color=MEASURED, label="measured")
    for report, own, style in _models(reports, o):
        if report.error_spectrum is not None:
            frequency.draw_density(ax, at, report.error_spectrum.error[:, own], **style)
    frequency.finish_density(ax, _first(reports), at, o)
