"""Values and tables as plain text."""

from collections.abc import Sequence
from typing import Any


def cell(value: Any) -> str:
    """A value as it stands in a table."""
    if isinstance(value, list | tuple):
        return ", ".join(map(cell, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)


def aligned(rows: Sequence[Sequence[str]], left: int) -> str:
    """A table whose first `left` columns are flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    forms = [f"{'<' if i < left else '>'}{width}" for i, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, forms, strict=True)).rstrip() for row in rows)
