"""Opening the models and recordings that a command names."""

import hashlib
import re
import shlex
import textwrap
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from torchsysid.cli.config import recordings_in
from torchsysid.cli.marks import reading_options
from torchsysid.cli.messages import complain, note
from torchsysid.cli.parser import ABOUT_TIME, READING, as_list, flag
from torchsysid.cli.recordings import names_of, read_at, recordings
from torchsysid.data.reading.cells import name_key
from torchsysid.data.reading.request import Request
from torchsysid.data.reading.table import AbsentColumn
from torchsysid.data.record import IOData
from torchsysid.errors import DataError, ModelFileError, SettingError
from torchsysid.models.base import DynamicModel
from torchsysid.storage import load

MODEL = "model.pt"
LONGEST_REASON = 160  # characters; torch goes on to list every backend


def require_device(device: str | None) -> None:
    """Refuse a device that cannot hold float64 numbers, or is not there."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device).item()
    except Exception as error:  # each backend has its own type
        reason = textwrap.shorten(str(error), LONGEST_REASON, placeholder=" ...")
        raise SettingError(f"--device {device} cannot be used: {reason}") from None


def open_model(path: Path, device: str | None = None) -> DynamicModel:
    """The model in a file or in a run's folder."""
    require_device(device)
    model = load(_model_file(path))
    if not isinstance(model, DynamicModel):
        raise ModelFileError(f"{path} holds a bare {type(model).__name__}, not a dynamic model.")
    return model.to(device) if device else model


def files_behind(path: Path) -> list[Path]:
    """A model's file, and the measurements that it was identified from."""
    return [_model_file(path), *recordings_in(_model_file(path).parent)]


def _model_file(path: Path) -> Path:
    return path / MODEL if path.is_dir() else path


def read_tests(
    model: DynamicModel, paths: Sequence[Path], arguments: Namespace, seen: Sequence[str]
) -> list[IOData]:
    """The recordings in some files, with a warning for each whose fingerprint is among `seen`."""
    records = []
    for files, record in recordings(paths, partial(read_for, model, arguments=arguments)):
        warn_if_seen(record, files, seen)
        records.append(record)
    return records


def read_for(
    model: DynamicModel, paths: Sequence[Path], arguments: Namespace, need_outputs: bool = True
) -> IOData:
    """A recording under the model's channel names, by default read as its training file was.

    Several files are joined on time. Unless `need_outputs`, outputs that they lack are NaN.
    """
    inputs, outputs = paired(
        (arguments.inputs, arguments.outputs), (model.input_names, model.output_names), need_outputs
    )
    inherited = {} if arguments.no_inherit else model.provenance.reading
    options = reading_options(arguments, paths[0], inherited)
    replaced = [*options]
    if "time" in options:
        replaced += ABOUT_TIME
    if options.get("time"):  # a column, rather than False
        replaced.append("dt")
    inherited = {k: v for k, v in inherited.items() if k in READING and k not in replaced}
    files = names_of(paths)
    while True:
        try:
            renamed = (model.input_names, inputs), (model.output_names, outputs)
            settings = with_hold_renamed(inherited, *renamed) | options
            request = Request(inputs, outputs, inputs_only=not outputs, **settings)
            data = read_at(paths, request, model.dt)
            break
        except DataError as error:
            absent = error if isinstance(error, AbsentColumn) else None
            side = absent.side if absent else None
            if side == "outputs" and outputs and not need_outputs and not arguments.outputs:
                outputs = []
            elif side == "time" and "time" in inherited:
                complain("warning", f"{files} has no time column; it is taken as evenly sampled.")
                inherited = {k: v for k, v in inherited.items() if k not in ABOUT_TIME}
            elif absent or not inherited or not all(path.is_file() for path in paths):
                raise
            else:
                hint = f"It was read with {as_flags(inherited)}; --no-inherit leaves those out."
                raise DataError(f"{error} {hint}") from None
    if inherited:
        note(f"Read {files} as the training file was, with {as_flags(inherited)}")
    if not outputs:
        blank = torch.full((len(data), model.n_y), torch.nan)
        names = {"inputs": data.output_names, "outputs": model.output_names}
        data = IOData(u=data.y, y=blank, dt=data.dt, **names)
    return named(data, files, model.input_names, model.output_names, model.dt)


def with_hold_renamed(
    reading: dict[str, Any], *sides: tuple[Sequence[str], Sequence[str]]
) -> dict[str, Any]:
    """Reading options whose `hold` names the columns that stand in for the training data's.

    Each side is a pair of the training data's columns and those that are now read.
    """
    if not reading.get("hold"):
        return reading
    held = _keys(reading["hold"])
    known = _keys([name for usual, _ in sides for name in usual])
    hold = [column for column in reading["hold"] if name_key(column) not in known]  # positions
    for usual, chosen in sides:
        by_order = _keys(usual) != _keys(chosen)
        pairs = zip(usual if by_order else chosen, chosen, strict=False)
        hold += [new for old, new in pairs if name_key(old) in held]
    return reading | {"hold": hold or None}


def paired(
    chosen: Sequence[Sequence[str] | None],
    usual: Sequence[Sequence[str]],
    need_outputs: bool = True,
    prefix: str = "",
) -> list[list[str]]:
    """The inputs and outputs to read: those chosen, or else the usual ones.

    If only one side is other columns, the usual columns of the other side may well belong to a
    different experiment in the same file. They are not assumed.
    """
    flags = [flag(prefix + side) for side in ("inputs", "outputs")]
    sides = [list(u if c is None else c) for c, u in zip(chosen, usual, strict=True)]
    for one, other in ((0, 1), (1, 0)):
        if _keys(sides[one]) != _keys(usual[one]) and chosen[other] is None and usual[other]:
            if other == 0 or need_outputs:
                raise SettingError(f"{flags[one]} names other columns, so give {flags[other]} too.")
            sides[other] = []
    return sides


def named(
    data: IOData, path: str, inputs: Sequence[str], outputs: Sequence[str], dt: float | None
) -> IOData:
    """A record under these names: by name if it has the same ones, or else in its own order."""
    sides = []
    for kind, have, want in (
        ("inputs", data.input_names, inputs),
        ("outputs", data.output_names, outputs),
    ):
        if len(have) != len(want):
            raise DataError(f"{path}: expected the {kind} {list(want)}, got {list(have)}.")
        titled = not any(re.fullmatch(r"column\d+", name) for name in have)
        if titled and {*have} == {*want}:
            sides.append(list(have))
        elif titled and _keys(have) == _keys(want) and len({*_keys(want)}) == len(want):
            spelling = {name_key(name): name for name in want}
            sides.append([spelling[name_key(name)] for name in have])
        else:
            sides.append(list(want))
            if pairs := [f"{a} as {b}" for a, b in zip(have, want, strict=True) if a != b]:
                note(f"Took {', '.join(pairs)} from {path}")
    try:
        return data.rename(*sides).matched(inputs, outputs, dt)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None


def _keys(names: Sequence[str]) -> list[str]:
    return sorted(map(name_key, names))


def fingerprint(data: IOData) -> str:
    """A digest by which a model knows its training data again."""
    values = torch.cat([data.u, data.y], 1).nan_to_num().numpy()
    return hashlib.sha256(values.data).hexdigest()[:16]


def warn_if_seen(data: IOData, path: str, seen: Sequence[str]) -> None:
    """Warn of a test on training data."""
    if fingerprint(data) in seen:
        complain("warning", f"{path} is training data too, so its scores flatter.")


def as_flags(options: dict[str, Any]) -> str:
    """Options as they would be typed."""
    return " ".join(f"{flag(name)} {shlex.quote(_typed(value))}" for name, value in options.items())


def _typed(value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    return as_list(value) if any("," in item for item in value) else ",".join(value)
