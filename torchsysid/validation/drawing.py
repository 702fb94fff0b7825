"""What all plots share: colours, labels, legends, and the thinning of long signals."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from torchsysid.errors import SettingError
from torchsysid.validation.results import Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MEASURED, MODEL, PREDICTED, LINEAR = "#555555", "#1f6fb4", "#17a5b8", "#d98c1f"
ALERT, OUTSIDE = "#c0392b", "#f6dcd8"
CLOSE_UP = 200  # samples, which can be told apart across a panel
BINS = 600  # a longer signal is drawn as the extremes of this many bins


def legend(axes: Sequence["Axes"], on: Any = None, **options: Any) -> None:
    """One legend for some axes, `on` a figure or the first of them, with its labels as text."""
    artists = [artist for ax in axes for artist in (*ax.lines, *ax.collections)]
    entries: dict[str, Any] = {}
    for artist in artists:
        if not str(artist.get_label()).startswith("_child"):  # matplotlib's name for unlabelled
            entries.setdefault(str(artist.get_label()), artist)
    if entries:
        # Labels are set afterwards, because matplotlib drops those with a leading underscore.
        box = (on or axes[0]).legend(entries.values(), ["x"] * len(entries), **options)
        for text, label in zip(box.get_texts(), entries, strict=True):
            text.set(text=label, parse_math=False, usetex=False)


def index_of(names: Sequence[str], key: int | str) -> int:
    """The position of a channel that is given by name or by position."""
    known: dict[int | str, int] = {k: i for i, name in enumerate(names) for k in (i, name)}
    if key not in known:
        raise SettingError(f"There is no {key!r} to plot; the choices are {list(names)}.")
    return known[key]


def label_axes(ax: "Axes", x: str | None, y: str) -> None:
    """Label the axes with plain text."""
    if x is not None:
        ax.set_xlabel(x, parse_math=False, usetex=False)
    ax.set_ylabel(y, parse_math=False, usetex=False)


def time_label(report: Results) -> str:
    """What the time axis is called."""
    return "time" if report.dt else "samples"


def time_axis(report: Results) -> np.ndarray:
    """The time of each sample, with the records end to end."""
    return np.arange(len(report.run.u)) * (report.dt or 1.0)


def close_up(report: Results) -> slice | None:
    """The first samples after the warmup; `None` if the plot of the whole run shows them well."""
    first = int(np.isnan(report.run.simulated[:, 0]).argmin())
    return slice(first, first + CLOSE_UP) if len(report.run.u) > 3 * CLOSE_UP else None


def extremes(time: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The start of each bin, and its least and greatest value."""
    edges = np.unique(np.linspace(0, len(y), BINS, endpoint=False).astype(int))
    y = np.where(np.isfinite(y), y, np.nan)
    return time[edges], np.fmin.reduceat(y, edges), np.fmax.reduceat(y, edges)


def thinned(time: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A signal with at most two points for each bin, which keeps its peaks."""
    if len(y) <= 2 * BINS:
        return time, np.where(np.isfinite(y), y, np.nan)
    time, low, high = extremes(time, y)
    return time.repeat(2), np.c_[low, high].ravel()


def frame(ax: "Axes", y: np.ndarray) -> None:
    """Keep a runaway simulation or band from squeezing `y` flat."""
    known = y[np.isfinite(y)]
    if len(known) and (span := np.ptp(known)) > 0:
        low, high = ax.get_ylim()
        ax.set_ylim(max(low, known.min() - span / 2), min(high, known.max() + span / 2))
