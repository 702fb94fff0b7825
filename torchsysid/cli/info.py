"""`torchsysid info`: what a model file holds."""

from argparse import Namespace

from torchsysid.cli.sources import as_flags, open_model
from torchsysid.models.narx import NARX
from torchsysid.validation.text import aligned, cell

LISTED = 10  # candidates


def run(arguments: Namespace) -> None:
    """Print the model's structure, how its fit went, and the table of candidates."""
    model = open_model(arguments.model)
    info = model.info
    candidates = info.pop("candidates", [])
    facts = {
        "model": model.describe(),
        "inputs": model.input_names,
        "outputs": model.output_names,
        "sample time": model.dt,
        "warmup": model.warmup,
        "regressors": model.regressor_names if isinstance(model, NARX) else None,
        "disturbance order": model.disturbance.order if model.disturbance.with_plant else None,
        "unstable": model.disturbance.unstable or None,
        **info,
        "reading": as_flags(model.provenance.reading),
    }
    rows = [[key.replace("_", " "), cell(value)] for key, value in facts.items() if cell(value)]
    print(aligned(rows, left=2))
    if candidates:
        shown = candidates if arguments.all else candidates[:LISTED]
        rows = [[cell(row.get(key)) for key in candidates[0]] for row in shown]
        print(f"\nThe best {len(shown)} of {len(candidates)} candidates:\n")
        print(aligned([[key.replace("_", " ") for key in candidates[0]], *rows], left=2))
