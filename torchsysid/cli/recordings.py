"""Reading the files on a command line as recordings, of one file each or of several."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from torchsysid.data.reading import read_record
from torchsysid.data.reading.grid import StepConflict
from torchsysid.data.reading.request import Request
from torchsysid.data.reading.table import AbsentColumn, EmptyColumn
from torchsysid.data.record import IOData


def recordings(
    paths: Sequence[Path], read: Callable[[list[Path]], IOData]
) -> Iterator[tuple[str, IOData]]:
    """Each recording, and the names of its files.

    A file that lacks a channel is joined with the files after it, until all are found.
    """
    group: list[Path] = []
    for number, path in enumerate(paths, 1):
        group.append(path)
        try:
            data = read(group)
        except EmptyColumn:
            raise
        except AbsentColumn as error:
            if error.side in ("inputs", "outputs") and number < len(paths):
                continue
            raise
        yield names_of(group), data
        group = []


def names_of(paths: Sequence[Path]) -> str:
    """What messages call a recording."""
    return ", ".join(map(str, paths))


def read_at(paths: Sequence[Path], request: Request, dt: float | None) -> IOData:
    """A recording. Unless the request has a `dt`, uneven stamps are resampled to this one."""
    if request.dt or not dt:
        return read_record(paths, request)
    try:
        return read_record(paths, replace(request, dt=dt))
    except StepConflict:  # the caller then tells of the record's own sample time
        return read_record(paths, request)
