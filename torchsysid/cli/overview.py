"""The picture of a file's signals that `torchsysid inspect` draws."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from torchsysid.cli.messages import note
from torchsysid.data.reading.survey import Entry, Survey
from torchsysid.errors import DataError
from torchsysid.support.files import replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PICTURES = (".png", ".svg", ".pdf")
MOST_PLOTS = 24  # signals in one picture
BINS = 2000  # a longer signal is drawn as the extremes of this many bins


def plot_signals(surveys: list[Survey], shown: set[str], path: Path) -> None:
    """Draw each signal on axes of its own. Those of one file share their time."""
    from matplotlib.figure import Figure

    signals = [(found, e) for found in surveys for e in found.entries if e.name in shown]
    if not signals:
        raise DataError("There is no column of numbers to plot.")
    if len(signals) > MOST_PLOTS:
        note(f"Plotted the first {MOST_PLOTS} of {len(signals)} signals. Choose with --channels")
        signals = signals[:MOST_PLOTS]
    figure = Figure((10, 0.6 + 1.4 * len(signals)), layout="constrained")
    first_of_file: dict[int, Axes] = {}
    for number, (found, entry) in enumerate(signals, 1):
        axes = figure.add_subplot(len(signals), 1, number, sharex=first_of_file.get(id(found)))
        first_of_file.setdefault(id(found), axes)
        _draw(axes, entry, found.in_seconds)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())


def _draw(axes: "Axes", entry: Entry, in_seconds: bool) -> None:
    """A dot for each value, so that gaps show, and a line that missing values break."""
    times, values = entry.times, entry.values
    if times is None:
        times, clock = np.arange(len(values)), "sample"
    else:
        clock = "time from the first stamp" + (" (s)" if in_seconds else "")
    if len(values) > 2 * BINS:
        starts = np.linspace(0, len(values), BINS, endpoint=False).astype(int)
        extremes = np.c_[np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)]
        times, values = times[starts].repeat(2), extremes.ravel()
    axes.plot(times, values, lw=0.5, marker=".", markersize=2.5)
    axes.set_xlabel(clock)
    axes.set_ylabel(entry.name, parse_math=False, usetex=False)
