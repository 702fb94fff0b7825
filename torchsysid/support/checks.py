"""Conversion and checking of what callers pass in."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsysid.errors import DataError, SettingError


def as_tensor(values: Any, what: str, like: Tensor | None = None) -> Tensor:
    """Return `values` as float64, or in the dtype and on the device of `like`.

    Tensors keep their autograd history; anything else is copied.
    """
    if not isinstance(values, Tensor):
        try:
            found = getattr(values, "dtypes", [])
            for dtype in [values.dtype] if hasattr(values, "dtype") else found:
                if getattr(dtype, "kind", "f") in "cmM":
                    raise TypeError(f"they are {dtype}")
            if hasattr(values, "to_numpy"):
                values = values.astype("float64").to_numpy()
            if np.ma.isMaskedArray(values):
                values = np.ma.filled(values.astype(np.float64), np.nan)
            if np.iscomplexobj(values):
                raise TypeError("they are complex")
            values = torch.from_numpy(np.array(values, dtype=np.float64, order="C"))
        except (TypeError, ValueError) as error:
            raise DataError(f"{what} must be an array of real numbers: {error}") from None
    if values.is_complex():
        raise DataError(f"{what} must be an array of real numbers: they are complex")
    return values.to(torch.float64) if like is None else values.to(like)


def as_array(tensor: Tensor) -> np.ndarray:
    """Return a contiguous float64 NumPy array, sharing memory where it can."""
    return np.ascontiguousarray(tensor.numpy(force=True), dtype=np.float64)


def as_columns(values: Any, what: str, like: Tensor | None = None) -> Tensor:
    """Return `(rows, columns)`; one-dimensional input is a single column."""
    table = as_tensor(values, what, like)
    if table.ndim not in (1, 2):
        raise DataError(f"{what} must be (rows,) or (rows, columns), got {tuple(table.shape)}.")
    return table[:, None] if table.ndim == 1 else table


def require_finite(
    values: Tensor, what: str, names: Sequence[str] | None = None, allow_nan: bool = False
) -> None:
    """Raise an error naming the first bad row and channel of `(..., rows, channels)` values."""
    values = values.detach()
    if (values.nansum() if allow_nan else values.sum()).isfinite():
        return
    bad = (values.isinf() if allow_nan else ~values.isfinite()).nonzero()
    if len(bad):
        *_, row, column = index = bad[0].tolist()
        channel = f"channel {names[column]!r}" if names else f"column {column}"
        remedy = "Replace it with NaN to mark it as missing" if allow_nan else "Fill or remove it"
        raise DataError(f"{what} holds {values[*index].item()} in {channel}, row {row}. {remedy}.")


def require_positive(name: str, value: Any, or_zero: bool = False) -> None:
    """Accept `None` (chosen automatically) or a finite number above zero."""
    if value is None:
        return
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf and (value or or_zero)):
        bound = "zero or positive" if or_zero else "positive"
        raise SettingError(f"{name} must be a finite {bound} number, got {value!r}.")


def require_count(name: str, value: Any, least: int = 1) -> None:
    """Accept `None` (chosen automatically) or an integer of at least `least`."""
    if value is not None and not (isinstance(value, Integral) and int(value) >= least):
        raise SettingError(f"{name} must be an integer of at least {least}, got {value!r}.")


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Accept one of `choices`."""
    if value not in choices:
        raise SettingError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")
