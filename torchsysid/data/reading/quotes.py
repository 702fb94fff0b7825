"""Stray double quotes, which join the rows between them into one cell of a text table."""

from collections.abc import Callable, Iterable, Iterator

from torchsysid.data.reading import cells
from torchsysid.data.reading.cells import Kind
from torchsysid.data.reading.layout import Layout
from torchsysid.data.reading.table import Options
from torchsysid.errors import DataError

Splitter = Callable[[Iterable[str]], Iterator[list[str]]]


def refuse_stray_quotes(
    lines: Iterable[str], split: Splitter, layout: Layout, options: Options
) -> None:
    """Refuse a quoted cell that takes in samples, or that never ends.

    A note may run over several lines, but only one of those then holds the row's values.
    """
    row_lines: list[str] = []  # the lines of the row that is being split
    first_line = 1

    def watched() -> Iterator[str]:
        """Pass the lines on, and stop as soon as one row has taken a second sample."""
        for line in lines:
            if row_lines and is_sample(line) and any(map(is_sample, row_lines)):
                break
            row_lines.append(line)
            yield line
        if row_lines:
            raise DataError(
                f'row {first_line} opens a double quote (") that it does not close, so the rows '
                "below would become part of one cell. Delete the quote, or close it."
            )

    def is_sample(line: str) -> bool:
        """Whether a line, without its quotes, has a cell for each column of values."""
        row = next(split([line.replace('"', "")]), [])
        kinds = [cells.kind(cell, options.missing) for cell in row]
        filled = Kind.VALUE in kinds or Kind.MISSING in kinds
        return filled and len(kinds) - kinds.count(Kind.TEXT) >= len(layout.numeric)

    for _ in split(watched()):
        first_line += len(row_lines)
        row_lines.clear()
