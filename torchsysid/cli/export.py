"""`torchsysid export`: a saved model, or its estimator, as C or ONNX."""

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
    if arguments.time_constant is not None and not arguments.estimator:
        raise SettingError("--time-constant is a setting of the estimator. Add --estimator.")
    graphs = _graphs(out if out.suffix == ".onnx" else out / f"{name}.onnx", arguments.estimator)
    paths = (
        [out / f"{name}.h", out / f"{name}.c"] if arguments.format == "c" else [*graphs.values()]
    )
    with reserved(paths, arguments.overwrite, files_behind(arguments.model)):
        model = open_model(arguments.model)
        source = model.estimator(arguments.time_constant) if arguments.estimator else model
        options = {"dtype": arguments.dtype, "overwrite": arguments.overwrite}
        if arguments.format == "c":
            to_c(source, out, name, **options)
        else:
            for method, path in graphs.items():
                to_onnx(source, path, method=method, **options)
    print(*paths, sep="\n")


def _graphs(step: Path, estimator: bool) -> dict[str, Path]:
    """The ONNX file of each method."""
    update = step.with_name(f"{step.stem}_update.onnx")
    return {"step": step, "update": update} if estimator else {"step": step}
