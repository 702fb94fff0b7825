"""`torchsysid export`: a saved model as C or ONNX."""

from argparse import Namespace
from pathlib import Path

from torchsysid.cli.results import reserved
from torchsysid.cli.sources import files_behind, open_model
from torchsysid.errors import SettingError
from torchsysid.export import to_c, to_onnx


def run(arguments: Namespace) -> None:
    """Write the files, and print their paths."""
    out, name = arguments.out, arguments.name
    if not name or Path(name).name != name:
        raise SettingError(f"--name must be a plain file name, got {name!r}.")
    if arguments.format == "c":
        paths = [out / f"{name}.h", out / f"{name}.c"]
    else:
        paths = [out if out.suffix == ".onnx" else out / f"{name}.onnx"]
    with reserved(paths, arguments.overwrite, files_behind(arguments.model)):
        model = open_model(arguments.model)
        options = {"dtype": arguments.dtype, "overwrite": arguments.overwrite}
        if arguments.format == "c":
            to_c(model, out, name, **options)
        else:
            to_onnx(model, paths[0], **options)
    print(*paths, sep="\n")
