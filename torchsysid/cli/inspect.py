"""`torchsysid inspect`: what a data file holds, as text and as a plot."""

from argparse import Namespace
from pathlib import Path

import numpy as np

from torchsysid.cli.marks import reading_options
from torchsysid.cli.messages import with_flags
from torchsysid.cli.overview import PICTURES, plot_signals
from torchsysid.cli.results import reserved
from torchsysid.data.reading.cells import name_key
from torchsysid.data.reading.request import Request
from torchsysid.data.reading.survey import Entry, Spacing, Survey, survey
from torchsysid.data.reading.table import listed
from torchsysid.errors import DataError, SettingError
from torchsysid.validation.text import aligned, cell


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
            plot_signals(surveys, shown, picture)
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
    shared = next(
        (entry.spacing for entry in found.entries if entry.spacing and not found.tags), None
    )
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
    if found.tags:
        titles += [f"{title} (s)" if found.in_seconds else title for title in ("step", "spread")]
        titles.append("gaps")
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
        "spread": f"steps of {steps}, standard deviation {cell(spacing.spread)}{unit} outside gaps",
        "gaps": f"{spacing.gaps:,}{longest}",
        "repeated stamps": f"{spacing.repeats:,}" if spacing.repeats else "",
    }


def _row(entry: Entry) -> list[str]:
    numbers = entry.values[~np.isnan(entry.values)]
    counts = [f"{len(numbers):,}", f"{len(entry.values) - len(numbers):,}"]
    extremes = [cell(float(pick(numbers))) if len(numbers) else "" for pick in (np.min, np.max)]
    timing = ["", "", ""]
    if spacing := entry.spacing:
        timing = [cell(spacing.step) or "uneven", cell(spacing.spread), f"{spacing.gaps:,}"]
    return [entry.name, *counts, *extremes, *timing]


def _is_constant(entry: Entry) -> bool:
    return bool(np.fmin.reduce(entry.values) == np.fmax.reduce(entry.values))
