"""Finding the chosen channels: in which file, and whether as columns or as tags."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torchsysid.data.reading import cells
from torchsysid.data.reading.formats import Source, label, load, naming
from torchsysid.data.reading.logs import Choice, Log, wide_log
from torchsysid.data.reading.request import Request
from torchsysid.data.reading.table import AbsentColumn, Column, Table, listed
from torchsysid.data.reading.tags import Tags, find_tags, long_logs, tag_columns
from torchsysid.errors import DataError, SettingError

Place = tuple[int, int]  # a file's number, and a column's position or a tag's number in it


@dataclass(frozen=True)
class _File:
    """A loaded table, with its column of `tags` if it is a long one."""

    label: str
    table: Table
    tags: Tags | None
    joined: bool

    @property
    def prefix(self) -> str:
        """What sets its channels apart from those of other files: `imu.` for `imu.csv.gz`."""
        return Path(self.label).name.partition(".")[0] + "."

    def find(self, column: Column) -> list[int]:
        """The keys of the channels of that name, of which a matrix has several."""
        found = self._find(column)
        key, prefix = cells.name_key(str(column)), cells.name_key(self.prefix)
        if not found and self.joined and key.startswith(prefix):
            return self._find(key.removeprefix(prefix))
        return found

    def _find(self, column: Column) -> list[int]:
        if self.tags is None:
            with suppress(AbsentColumn):
                return self.table.find(column)
            return []
        found = self.tags.find(column)
        if len(found) > 1:
            names = listed([self.tags.names[i] for i in found])
            raise DataError(f"{column!r} may be any of the tags {names}. Spell it as one of them.")
        return found

    def name(self, key: int) -> str:
        return self.tags.names[key] if self.tags else self.table.name(key)

    def available(self) -> str:
        """Sentences that list the columns, and the texts that may be tags."""
        texts = [Tags.of(self.table, i) for i in tag_columns(self.table)[:1]]
        return self.table.available() + "".join(
            f" Column {self.table.name(tags.position)!r} holds {listed(tags.names)}."
            for tags in ([self.tags] if self.tags else texts)
        )


def choose(
    sources: Sequence[Source], request: Request, notes: list[str]
) -> tuple[list[Log], list[Choice]]:
    """The logs of the chosen channels, and those channels in the caller's order."""
    files = [_open(source, request, joined=len(sources) > 1) for source in sources]
    with naming(", ".join(file.label for file in files)):
        chosen = _choices(files, request)
    logs = []
    for number, file in enumerate(files):
        own = [choice for (source, _), choice in chosen.items() if source == number]
        own_notes: list[str] = []
        with naming(file.label):
            logs += [replace(log, source=number) for log in _logs(file, own, request, own_notes)]
        notes += [f"{file.label}: {note}" for note in dict.fromkeys(own_notes)]
    return logs, list(chosen.values())


def _open(source: Source, request: Request, joined: bool) -> _File:
    """Load a table. It is a long one if more of the names are tags than are columns."""
    with naming(label(source)):
        file = _File(label(source), load(source, request.options), None, joined)
        wanted = request.columns("inputs") + request.columns("outputs")
        absent = [name for name in wanted if isinstance(name, str) and not file.find(name)]
    in_header = sum(isinstance(name, str) for name in wanted) - len(absent)
    if joined:
        absent = [name.removeprefix(file.prefix) for name in absent]
    if len(absent) <= in_header:
        return file
    return replace(file, tags=find_tags(file.table, absent, more_than=in_header))


def _choices(files: list[_File], request: Request) -> dict[Place, Choice]:
    def places(column: Column) -> list[Place]:
        return [(number, key) for number, file in enumerate(files) for key in file.find(column)]

    found = [
        (side, column, places(column))
        for side in ("inputs", "outputs")
        for column in request.columns(side)
    ]
    shared = [(column, where) for _, column, where in found if len(dict(where)) > 1]
    for side, column, where in found:
        if not where:  # a further file may have it, unless these cannot be joined anyway
            raise _absent(files, column, None if shared else side)
    if not request.columns("outputs") and not request.inputs_only:
        raise DataError(f"name at least one column with outputs=. {_available(files)}")
    for column, where in shared[:1]:
        raise DataError(
            f"{column!r} is in more than one file. Put the file's name before it, as in "
            f"{files[where[0][0]].prefix + str(column)!r}. Files in a list are joined on time; "
            "read separate recordings one by one."
        )

    held = set()
    for column in request.columns("hold"):
        own = [place for _, _, where in found for place in where if place in places(column)]
        if not own:
            raise SettingError(f"hold= names {column!r}, which is not a chosen input or output.")
        held.update(own)

    sides = [(place, side) for side, _, where in found for place in where]
    names = [files[number].name(key) for (number, key), _ in sides]
    choices = {}
    for ((number, key), side), name in zip(sides, names, strict=True):
        if (number, key) in choices:
            raise DataError(f"column {name!r} is chosen as a channel twice.")
        if sum(bool(file.find(name)) for file in files) > 1:
            name = files[number].prefix + name
        choices[number, key] = Choice(name, key, side == "inputs", (number, key) in held)
    return choices


def _absent(files: list[_File], column: Column, side: str | None) -> AbsentColumn:
    if len(files) == 1 and not isinstance(column, str) and files[0].tags is None:
        files[0].table.find(column, side)  # which explains positions
    kind = "tag" if all(file.tags for file in files) else "column"
    return AbsentColumn(f"there is no {kind} {column!r}. {_available(files)}", side)


def _available(files: list[_File]) -> str:
    if len(files) == 1:
        return files[0].available()
    return " ".join(f"In {file.label}: {file.available()}" for file in files)


def _logs(file: _File, choices: list[Choice], request: Request, notes: list[str]) -> list[Log]:
    if not choices:
        raise DataError(f"none of the chosen channels is in this file. {file.available()}")
    time = time_columns(file.table, request, file.joined)
    if file.tags:
        return long_logs(file.table, file.tags, choices, time, request, notes)
    if file.joined and not time:
        raise DataError(f"files are joined on time: name its column with time=. {file.available()}")
    return [wide_log(file.table, choices, time, request, notes)]


def time_columns(table: Table, request: Request, joined: bool = False) -> list[int]:
    """The positions of the stamps. Of the names given for joined files, each uses those it has."""
    positions: list[int] = []
    absent = None
    for column in request.columns("time"):
        try:
            positions += table.find(column, "time")
        except AbsentColumn as error:
            absent = absent or error
    if not positions and request.time is not False and table.time_index is not None:
        positions = [table.time_index]
    if absent and not (joined and positions):
        raise absent
    if len(positions) > 2:
        raise DataError(f"time takes one column, or a date and a clock; got {len(positions)}.")
    return positions
