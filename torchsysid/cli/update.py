"""`torchsysid update`: a saved model, brought up to date with new recordings."""

from argparse import Namespace
from dataclasses import replace
from functools import partial

from torchsysid.cli.messages import complain
from torchsysid.cli.recordings import recordings
from torchsysid.cli.results import reserved
from torchsysid.cli.signals import uninterrupted
from torchsysid.cli.sources import (
    MODEL,
    files_behind,
    fingerprint,
    open_model,
    read_for,
)
from torchsysid.storage import save
from torchsysid.updating.update import update


def run(arguments: Namespace) -> None:
    """Write the new model, and say whether the plant had changed. The old model's file stays."""
    out = arguments.out
    path = out / MODEL if out.is_dir() or not out.suffix else out
    with reserved([path], arguments.overwrite, [*arguments.files, *files_behind(arguments.model)]):
        model = open_model(arguments.model)
        read = partial(read_for, model, arguments=arguments)
        files, records = zip(*recordings(arguments.files, read), strict=True)
        known, prints = model.provenance.fingerprints, [fingerprint(record) for record in records]
        for file, digest in zip(files, prints, strict=True):
            if digest in known:
                complain(
                    "warning", f"The model has learnt from {file} before; it now counts twice."
                )
        updated = update(model, records, despike=arguments.despike)
        updated.provenance = replace(model.provenance, fingerprints=[*known, *prints])
        with uninterrupted():
            save(updated, path)
    samples = f"{sum(map(len, records)):,} samples"
    if updated.fit_info.changed:
        print(f"The plant has changed, and the model now follows the new {samples}.")
    else:
        print(f"The plant is as it was, and the new {samples} were added to what the model knew.")
    print(f"\nModel: {path}")
