"""`torchsysid validate`: a saved model's report on other data."""

from argparse import Namespace

from torchsysid.cli.results import REPORTS, report_paths, reserved
from torchsysid.cli.sources import files_behind, open_model, read_tests
from torchsysid.validation.report import validate


def run(arguments: Namespace) -> None:
    """Print the scores and the verdict, and save them if asked."""
    paths = report_paths(arguments.out, REPORTS)
    with reserved(paths, arguments.overwrite, [*arguments.files, *files_behind(arguments.model)]):
        model = open_model(arguments.model, arguments.device)
        records = read_tests(model, arguments.files, arguments, model.provenance.fingerprints)
        report = validate(model, records, warmup=arguments.warmup, despike=arguments.despike)
        for path in paths:
            report.save(path)
    print(report)
    if paths:
        print(f"\nReport: {paths[0]}")
