"""Models, values and tables as plain text."""

from collections.abc import Sequence
from typing import Any

from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.narx import NARX


def is_linear(model: DynamicModel) -> bool:
    """Whether the model is known to be linear."""
    return model.built_in and not len(model.flat().weights)


def described(model: DynamicModel) -> str:
    """A model's kind and size."""
    size = (
        f"{len(model.taps)} regressors"
        if isinstance(model, NARX)
        else f"order {model.wiring().live}"
    )
    kind = type(model.regressor).__name__
    if model.built_in:
        kind = "linear" if is_linear(model) else f"{kind} with {len(model.flat().weights)} centres"
    return f"{type(model).__name__} ({kind}, {size})"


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
    return "\n".join("  ".join(map(format, row, forms)).rstrip() for row in rows)
