"""`torchsysid validate`: a saved model's report on other data."""

from argparse import Namespace
from functools import partial
from pathlib import Path

from torchsysid.cli.recordings import recordings
from torchsysid.cli.results import REPORTS, reserved
from torchsysid.cli.sources import files_behind, open_model, read_for, warn_if_seen
from torchsysid.validation.report import SUFFIXES, validate


def run(arguments: Namespace) -> None:
    """Print the scores and the verdict, and save them if asked."""
    paths = _reports(arguments.out)
    with reserved(paths, arguments.overwrite, [*arguments.files, *files_behind(arguments.model)]):
        model = open_model(arguments.model, arguments.device)
        records = []
        read = partial(read_for, model, arguments=arguments)
        for files, record in recordings(arguments.files, read):
            warn_if_seen(record, files, model.provenance.fingerprints)
            records.append(record)
        report = validate(model, records, warmup=arguments.warmup, despike=arguments.despike)
        for path in paths:
            report.save(path)
    print(report)
    if paths:
        print(f"\nReport: {paths[0]}")


def _reports(out: Path | None) -> list[Path]:
    if out is None:
        return []
    return [out] if out.suffix.lower() in SUFFIXES else [out / name for name in REPORTS]
