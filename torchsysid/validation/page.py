"""The figures on a report's page."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torchsysid.validation import plots
from torchsysid.validation.drawing import close_up
from torchsysid.validation.findings import Finding
from torchsysid.validation.rendering import Panel, Rows, beside, render, stacked, wrapped
from torchsysid.validation.results import Results


def report_page(report: Results, findings: Sequence[Finding], standalone: bool) -> str:
    """The page or, unless `standalone`, a fragment for a notebook."""
    candidates = report.info.get("candidates") or []
    return render(
        "report.html.jinja",
        _layout(report),
        report=report,
        findings=findings,
        standalone=standalone,
        candidates=candidates,
        columns=list(dict.fromkeys(key for row in candidates for key in row)),
    )


def _layout(report: Results) -> dict[str, Rows]:
    """Each figure's rows of panels."""
    outputs, probed = range(len(report.outputs)), report.behaviour

    def each(plot: Any, indices: Sequence[int] = outputs) -> list[Panel]:
        return [partial(_draw, plot, report, index) for index in indices]

    run, tests = beside(each(plots.simulation), each(plots.residuals)), [each(plots.horizon)]
    if len(outputs) <= 2:
        run = [[panel] for row in run for panel in row]
    tests += [each(plots.autocorrelation)] + [each(plots.cross_correlation)] * bool(report.inputs)
    start = close_up(report)
    stability = partial(_draw, plots.stability, report)
    pairs = report.bode.pairs if report.bode else []
    gains: list[Panel] = [partial(_draw, plots.bode_gain, report, *pair) for pair in pairs]
    phases: list[Panel] = [partial(_draw, plots.bode_phase, report, *pair) for pair in pairs]
    return {
        "run": run,
        "disturbance": wrapped(each(plots.disturbance)) if report.disturbances else [],
        "close_up": wrapped(each(partial(plots.simulation, samples=start))) if start else [],
        "tests": beside(*tests),
        "bode": stacked(gains, phases),
        "spectrum": wrapped(each(plots.error_spectrum)) if report.error_spectrum else [],
        "steps": wrapped(each(plots.step_response)) if probed.steps else [],
        "static": wrapped([*each(plots.static_curve), stability]) if probed.static else [],
        "terms": wrapped(each(plots.term, range(len(probed.terms)))),
    }


def _draw(plot: Any, report: Results, *arguments: Any) -> None:
    *index, ax = arguments
    plot(ax, report, *index)
