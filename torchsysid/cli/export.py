"""`torchsysid export`: a saved model as C or ONNX."""

from argparse import Namespace
from pathlib import Path

from torchsysid.cli.sources import open_model
from torchsysid.errors import SettingError
from torchsysid.export import to_c, to_onnx


def run(arguments: Namespace) -> None:
    """Write the files, and print their paths."""
    model, out, name = open_model(arguments.model), arguments.out, arguments.name
    options = {"dtype": arguments.dtype, "overwrite": arguments.overwrite}
    if arguments.format == "c":
        print(*to_c(model, out, name, **options), sep="\n")
    elif not name or Path(name).name != name:
        raise SettingError(f"--name must be a plain file name, got {name!r}.")
    else:
        print(to_onnx(model, out if out.suffix == ".onnx" else out / f"{name}.onnx", **options))
