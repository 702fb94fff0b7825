"""From panels and a template to one self-contained HTML page, with its plots as inline SVG."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from torchsysid.validation import text
from torchsysid.validation.drawing import legend

Panel = Callable[[Axes], None]
Rows = list[list[Panel]]

WIDTH, ROW = 10.0, 1.9  # inches
LEFT, RIGHT, BELOW, ABOVE, LEGEND = 0.7, 0.25, 0.45, 0.17, 0.2  # around each panel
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


def render(template: str, layout: dict[str, Rows], **values: Any) -> str:
    """Fill a template of this package with values, and with the `figures` that have panels."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        defaults: Any = matplotlib.rcParamsDefault
        matplotlib.rcParams.update(
            {k: v for k, v in defaults.items() if "backend" not in k} | STYLE
        )
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figures = {name: _svg(rows) for name, rows in layout.items() if rows}
    loader = jinja2.PackageLoader("torchsysid.validation", ".")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["cell"] = text.cell
    return environment.get_template(template).render(figures=figures, listed=LISTED, **values)


def beside(*columns: list[Panel]) -> Rows:
    """Rows with one panel of each column."""
    return [list(row) for row in zip(*columns, strict=True)]


def wrapped(panels: list[Panel]) -> Rows:
    """Rows of up to three panels."""
    width = 2 if len(panels) in (2, 4) else 3
    return [panels[start : start + width] for start in range(0, len(panels), width)]


def stacked(upper: list[Panel], lower: list[Panel]) -> Rows:
    """`wrapped`, with each lower panel under its upper one."""
    return [row for pair in zip(wrapped(upper), wrapped(lower), strict=True) for row in pair]


def _svg(rows: Rows) -> str:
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
    legend(figure.axes, figure, loc="upper center", ncols=8, frameon=False, borderaxespad=0)
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]
