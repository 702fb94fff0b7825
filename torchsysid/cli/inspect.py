"""`torchsysid inspect`: what a data file holds, as text and as a plot."""

from argparse import Namespace
from pathlib import Path

import numpy as np

from torchsysid.cli.marks import reading_options
from torchsysid.cli.messages import note, with_flags
from torchsysid.cli.results import reserved
from torchsysid.data.reading.cells import name_key
from torchsysid.data.reading.request import Request
from torchsysid.data.reading.survey import Entry, Spacing, Survey, survey
from torchsysid.data.reading.table import listed
from torchsysid.errors import DataError, SettingError
from torchsysid.support.files import replacing
from torchsysid.validation.text import aligned, cell

PICTURES = (".png", ".svg", ".pdf")
MOST_PLOTS = 24  # signals in one picture
BINS = 2000  # a longer signal is drawn as the extremes of this many bins
MOST_DOTS = 500  # a signal with no more values has each of them marked


def run(arguments: Namespace) -> None:
    """Describe each file, and plot the signals if asked."""
    picture = arguments.plot
    if picture and picture.suffix.lower() not in PICTURES:
        raise SettingError(f"--plot writes {', '.join(PICTURES)}, so {picture} should end in one.")
    with reserved([picture] if picture else [], arguments.overwrite, arguments.files):
        surveys = [
            survey(path, Request(**reading_options(arguments, path))) for path in arguments.files
        ]
        shown = _chosen([entry for found in surveys for entry in found.entries], arguments.channels)
        pairs = zip(arguments.files, surveys, strict=True)
        print("\n\n".join(_description(path, found, shown) for path, found in pairs))
        if picture:
            _plot(surveys, shown, picture)
            print(f"\nPlot: {picture}")


def _chosen(entries: list[Entry], names: list[str] | None) -> set[str]:
    """The names of the entries to show."""
    known = {name_key(entry.name) for entry in entries}
    for name in names or []:
        if name_key(name) not in known:
            choices = listed([entry.name for entry in entries])
            raise DataError(f"There is no channel {name!r}. The channels are {choices}.")
    wanted = set(map(name_key, names)) if names else known
    return {entry.name for entry in entries if name_key(entry.name) in wanted}


def _description(path: Path, found: Survey, shown: set[str]) -> str:
    entries = [entry for entry in found.entries if entry.name in shown]
    unit = " s" if found.in_seconds else ""
    shared = next((entry.spacing for entry in found.entries if not found.tags), None)
    facts = {
        "file": str(path),
        "rows": f"{found.rows:,}",
        "tags": found.tags and f"{len(found.entries):,}, in the column {found.tags!r}",
        "time": ", ".join(found.time) or "no column of stamps was found",
        **(_spacing(shared, unit) if shared else {}),
        "constant": ", ".join(entry.name for entry in entries if _is_constant(entry)),
        "other columns": ", ".join(found.others),
    }
    parts = [aligned([[key, value] for key, value in facts.items() if value], left=2)]

    titles = ["tag" if found.tags else "column", "values", "missing", "least", "greatest"]
    titles += ["step", "spread", "gaps"] if found.tags else []
    if entries:
        parts.append(aligned([titles, *(_row(entry)[: len(titles)] for entry in entries)], left=1))
    remarks = [
        f"Suspect: {entry.name!r} holds {suspect.what} in {suspect.count:,} row(s), "
        f"first in row {suspect.row}."
        for entry in entries
        for suspect in entry.suspects
    ]
    parts.append("\n".join([*remarks, *map(with_flags, found.remarks)]))
    return "\n\n".join(filter(None, parts))


def _spacing(spacing: Spacing, unit: str) -> dict[str, str]:
    step = f"{spacing.step:g}{unit}" if spacing.step else "none is evident; choose one with --dt"
    steps = f"{spacing.shortest:g} to {spacing.longest:g}{unit}"
    longest = f", the longest before row {spacing.row_after_longest}" if spacing.gaps else ""
    return {
        "time step": step,
        "spread": f"steps of {steps}, standard deviation {_spread(spacing):.2g}{unit} outside gaps",
        "gaps": f"{spacing.gaps:,}{longest}",
        "repeated stamps": f"{spacing.repeats:,}" if spacing.repeats else "",
    }


def _spread(spacing: Spacing) -> float:
    """Without the error of subtracting stamps in floating point."""
    return spacing.spread if spacing.spread > 1e-9 * spacing.longest else 0.0


def _row(entry: Entry) -> list[str]:
    numbers = entry.values[~np.isnan(entry.values)]
    counts = [f"{len(numbers):,}", f"{len(entry.values) - len(numbers):,}"]
    extremes = [cell(float(pick(numbers))) if len(numbers) else "" for pick in (np.min, np.max)]
    timing = ["", "", ""]
    if spacing := entry.spacing:
        timing = [cell(spacing.step) or "uneven", f"{_spread(spacing):.2g}", f"{spacing.gaps:,}"]
    return [entry.name, *counts, *extremes, *timing]


def _is_constant(entry: Entry) -> bool:
    return bool(np.fmin.reduce(entry.values) == np.fmax.reduce(entry.values))


def _plot(surveys: list[Survey], shown: set[str], path: Path) -> None:
    """One axis for each signal. Those of one file share their time."""
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    signals = [(found, e) for found in surveys for e in found.entries if e.name in shown]
    if not signals:
        raise DataError("There is no column of numbers to plot.")
    if len(signals) > MOST_PLOTS:
        note(f"Plotted the first {MOST_PLOTS} of {len(signals)} signals. Choose with --channels")
        signals = signals[:MOST_PLOTS]
    figure = Figure((10, 0.6 + 1.4 * len(signals)), layout="constrained")
    first_axes: dict[int, Axes] = {}
    for axes, (found, entry) in zip(
        figure.subplots(len(signals), squeeze=False)[:, 0], signals, strict=True
    ):
        times = np.arange(len(entry.values)) if entry.times is None else entry.times
        known = ~np.isnan(entry.values)
        marker = "." if known.sum() <= MOST_DOTS else ""
        axes.plot(*_thinned(times[known], entry.values[known]), lw=0.8, marker=marker, ms=3)
        axes.set_ylabel(entry.name, parse_math=False, usetex=False)
        if entry.times is None:
            axes.set_xlabel("sample")
            continue
        axes.set_xlabel("time from the first stamp" + (" (s)" if found.in_seconds else ""))
        if (first := first_axes.setdefault(id(found), axes)) is not axes:
            axes.sharex(first)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())


def _thinned(times: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if len(values) <= 2 * BINS:
        return times, values
    starts = np.linspace(0, len(values), BINS, endpoint=False).astype(int)
    extremes = np.c_[np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)]
    return times[starts].repeat(2), extremes.ravel()
