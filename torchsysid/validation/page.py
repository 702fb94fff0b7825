"""A report as one self-contained HTML page, with its plots as inline SVG."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib.resources import files
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from torchsysid.validation import plots, text
from torchsysid.validation.findings import Finding
from torchsysid.validation.results import Results

Panel = Callable[[Axes], None]

WIDTH, ROW = 10.0, 1.9  # inches
LEFT, RIGHT, BELOW, ABOVE, LEGEND = 0.7, 0.25, 0.45, 0.17, 0.2  # around each panel
CLOSE_UP = 200  # samples
LISTED = 20  # rows of a table
STYLE: Any = {
    "svg.fonttype": "none",  # text stays text, in the browser's own fonts
    "svg.hashsalt": "torchsysid",
    "text.usetex": False,
    "font.size": 8.5,
    "font.sans-serif": ["DejaVu Sans"],
    "lines.linewidth": 1.2,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-3, 6),
}


def render(report: Results, findings: Sequence[Finding], standalone: bool) -> str:
    """The page or, unless `standalone`, a fragment for a notebook."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        defaults: Any = matplotlib.rcParamsDefault
        matplotlib.rcParams.update(
            {k: v for k, v in defaults.items() if "backend" not in k} | STYLE
        )
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figures = {name: _svg(rows) for name, rows in _layout(report).items() if rows}
    candidates = report.info.get("candidates") or []
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["cell"] = text.cell
    template = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        report=report,
        findings=findings,
        figures=figures,
        standalone=standalone,
        listed=LISTED,
        candidates=candidates,
        columns=list(dict.fromkeys(key for row in candidates for key in row)),
    )


def _layout(report: Results) -> dict[str, list[list[Panel]]]:
    """Each figure's rows of panels."""
    outputs, probed = range(len(report.outputs)), report.behaviour

    def each(plot: Any, indices: Sequence[int] = outputs) -> list[Panel]:
        return [partial(_draw, plot, report, index) for index in indices]

    def beside(*columns: list[Panel]) -> list[list[Panel]]:
        return [list(row) for row in zip(*columns, strict=True)]

    def wrapped(panels: list[Panel]) -> list[list[Panel]]:
        width = 2 if len(panels) in (2, 4) else 3
        return [panels[start : start + width] for start in range(0, len(panels), width)]

    run, tests = beside(each(plots.simulation), each(plots.residuals)), [each(plots.horizon)]
    if len(outputs) <= 2:
        run = [[panel] for row in run for panel in row]
    tests += [each(plots.autocorrelation)] + [each(plots.cross_correlation)] * bool(report.inputs)
    first = int(np.isnan(report.run.simulated[:, 0]).argmin())
    close_up = partial(plots.simulation, samples=slice(first, first + CLOSE_UP))
    stability = partial(_draw, plots.stability, report)
    return {
        "run": run,
        "disturbance": wrapped(each(plots.disturbance)) if report.disturbances else [],
        "close_up": wrapped(each(close_up)) if len(report.run.u) > 3 * CLOSE_UP else [],
        "tests": beside(*tests),
        "steps": wrapped(each(plots.step_response)) if probed.steps else [],
        "static": wrapped([*each(plots.static_curve), stability]) if probed.static else [],
        "terms": wrapped(each(plots.term, range(len(probed.terms)))),
    }


def _draw(plot: Any, report: Results, *arguments: Any) -> None:
    *index, ax = arguments
    plot(ax, report, *index)


def _svg(rows: list[list[Panel]]) -> str:
    """Fixed margins, because matplotlib's layout engines would double the time."""
    height, cell = len(rows) * ROW + LEGEND, WIDTH / len(rows[0])
    figure = Figure((WIDTH, height))
    size = (cell - LEFT - RIGHT) / WIDTH, (ROW - BELOW - ABOVE) / height
    for down, row in enumerate(reversed(rows)):
        for across, panel in enumerate(row):
            ax = figure.add_axes(
                ((across * cell + LEFT) / WIDTH, (down * ROW + BELOW) / height, *size)
            )
            ax.xaxis.set_major_locator(MaxNLocator(int(cell) + 1, steps=[1, 2, 5, 10]))
            ax.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
            ax.xaxis.set_label_coords(0.5, -0.27 / (ROW - BELOW - ABOVE))
            ax.yaxis.set_label_coords(-0.56 / (cell - LEFT - RIGHT), 0.5)
            ax.set_title("", y=1)  # a fixed position spares measuring all the labels
            panel(ax)
    plots.legend(figure.axes, figure, loc="upper center", ncols=8, frameon=False, borderaxespad=0)
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]
