"""`torchsysid identify`: from files to a folder with a model and its report."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torchsysid as tsi
from torchsysid.cli.config import CONFIG, with_config, write_config
from torchsysid.cli.marks import reading_options
from torchsysid.cli.messages import complain, note
from torchsysid.cli.parser import SEARCH, TESTING, given
from torchsysid.cli.recordings import names_of, read_at, recordings
from torchsysid.cli.results import REPORTS, new_folder, reserved
from torchsysid.cli.signals import uninterrupted
from torchsysid.cli.sources import (
    MODEL,
    fingerprint,
    named,
    paired,
    require_device,
    warn_if_seen,
    with_hold_renamed,
)
from torchsysid.data.marks import without_marks
from torchsysid.data.reading.packed import COMPRESSED
from torchsysid.data.reading.request import Request
from torchsysid.data.record import IOData
from torchsysid.errors import DataError, SettingError
from torchsysid.models.info import Provenance
from torchsysid.validation.report import Report
from torchsysid.validation.runs import split

LOGS = "tensorboard"
RESULTS = (MODEL, CONFIG, *REPORTS)
TEST_SHARE = 0.25
SHORTEST_TEST = 8  # samples


def run(arguments: Namespace) -> None:
    """Identify, and print the verdict."""
    arguments = with_config(arguments)
    if not arguments.files:
        raise SettingError("Name at least one FILE, or a --config.")
    arguments.out = arguments.out or new_folder(_stem(arguments.files[0]))
    results = [arguments.out / name for name in RESULTS]
    with reserved(results, arguments.overwrite, [*arguments.files, *(arguments.test or [])]):
        report = identify_files(arguments)
    print(report)
    print(f"\nModel:  {arguments.out / MODEL}\nReport: {arguments.out / REPORTS[0]}")


def _stem(path: Path) -> str:
    """`plant` for `plant.csv`, and for `plant.csv.gz`."""
    return Path(path.stem).stem if path.suffix.lower() in COMPRESSED else path.stem


def identify_files(arguments: Namespace) -> Report:
    """Fill the run's folder, which the caller has reserved. All checks come before the search."""
    folder, search = arguments.out, given(arguments, SEARCH)
    search.setdefault("seed", 0)
    require_device(arguments.device)
    reading = reading_options(arguments, arguments.files[0])
    request = Request(arguments.inputs, arguments.outputs, **reading)
    records = [record for _, record in _read(arguments.files, request)]
    seen = [fingerprint(record) for record in records]
    if arguments.despike is not False:  # here, so that a warning counts the file's own samples
        records = [without_marks(record) for record in records]
    train, test, share = _divide(records, seen, arguments, reading)
    pins: dict[str, Any] = search | {"lags": arguments.lags and tsi.Lags(**arguments.lags)}
    if not train[0].n_u:
        complain("warning", "There are no --inputs, so the model is a time series.")
    note(f"Identifying on {_count(train)}, and keeping {_count(test)} for the test")
    model = tsi.identify(train, log_dir=folder / LOGS, device=arguments.device, **pins)

    model.provenance = Provenance(reading, seen)
    settings = Namespace(**vars(arguments) | reading | search | {"test_share": share})
    with uninterrupted():  # a second Ctrl-C must not cost the model
        tsi.save(model, folder / MODEL)
        for name in REPORTS:  # an earlier model's must not outlive it
            (folder / name).unlink(missing_ok=True)
        write_config(settings, folder / CONFIG)
    if (reason := model.info["stopped"]) in ("interrupted", "time limit"):
        note(f"The search ended early ({reason}), so a repeat may choose another model")
    try:
        report = tsi.validate(model, test)
    except DataError as error:
        raise DataError(f"{folder / MODEL} is saved, but has no report. {error}") from None
    for name in REPORTS:
        report.save(folder / name)
    return report


def _read(
    paths: list[Path], request: Request, like: IOData | None = None
) -> list[tuple[str, IOData]]:
    """The recordings, all with the channel names and sample time of `like` or of the first."""
    found: list[tuple[str, IOData]] = []

    def read(group: list[Path]) -> IOData:
        first = like or (found[0][1] if found else None)
        data = read_at(group, request, first.dt if first else None)
        first = first or data
        return named(data, names_of(group), first.input_names, first.output_names, first.dt)

    for recording in recordings(paths, read):
        found.append(recording)
    return found


def _divide(
    records: list[IOData], seen: list[str], arguments: Namespace, reading: dict[str, Any]
) -> tuple[list[IOData], list[IOData], float | None]:
    """The training data, the test data, and the share of each file that was held out."""
    share = arguments.test_share
    if given(arguments, TESTING).keys() - {"test_share"}:
        if share:
            raise SettingError("Give either --test-share or the test data, not both.")
        chosen, paths = (arguments.test_inputs, arguments.test_outputs), arguments.test
        inputs, outputs = paired(chosen, (arguments.inputs or [], arguments.outputs), True, "test_")
        renamed = (arguments.inputs or [], inputs), (arguments.outputs, outputs)
        request = Request(inputs, outputs, **with_hold_renamed(reading, *renamed))
        train, test = records, []
        for files, record in _read(paths or arguments.files, request, records[0]):
            warn_if_seen(record, files, seen)
            test.append(record)
    else:
        share = share or TEST_SHARE
        edges = [(record, round((1 - share) * len(record))) for record in records]
        train = [record[:edge] for record, edge in edges if edge]
        test = [record[edge:] for record, edge in edges if edge < len(record)]
    if not train or not split(test, SHORTEST_TEST - 1):
        raise DataError(
            f"There are {_count(train)} to train on, and {_count(test)} to test on, of which "
            f"{SHORTEST_TEST} in a row must be measured. Change --test-share, or give --test."
        )
    return train, test, share


def _count(records: list[IOData]) -> str:
    return f"{sum(map(len, records)):,} samples"
