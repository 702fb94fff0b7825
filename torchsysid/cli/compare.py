"""`torchsysid compare`: several saved models on the same data."""

from argparse import Namespace

from torchsysid.cli.results import COMPARISONS, report_paths, reserved
from torchsysid.cli.sources import files_behind, open_model, read_tests
from torchsysid.errors import SettingError
from torchsysid.validation.comparison import compare


def run(arguments: Namespace) -> None:
    """Print the table and the verdicts, and save them if asked. A model is named by its path."""
    sources, files = arguments.paths, arguments.test
    if not files:
        sources, files = sources[:-1], sources[-1:]
    if repeated := [source for source in sources if sources.count(source) > 1]:
        raise SettingError(f"{repeated[0]} is given twice. Name each model once.")
    paths = report_paths(arguments.out, COMPARISONS)
    protected = [*files, *(file for source in sources for file in files_behind(source))]
    with reserved(paths, arguments.overwrite, protected):
        models = {str(source): open_model(source, arguments.device) for source in sources}
        seen = [digest for model in models.values() for digest in model.provenance.fingerprints]
        records = read_tests(models[str(sources[0])], files, arguments, seen)
        comparison = compare(models, records, warmup=arguments.warmup, despike=arguments.despike)
        for path in paths:
            comparison.save(path)
    print(comparison)
    if paths:
        print(f"\nComparison: {paths[0]}")
