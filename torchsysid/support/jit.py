"""The one way this package compiles a function."""

from collections.abc import Callable
from typing import Any

import numba

# Full fastmath would assume away NaN and inf, and so delete the divergence checks.
_FASTMATH = {"contract", "reassoc", "arcp", "nsz"}


def jit(function: Callable[..., Any], inline: str = "never") -> Any:
    """Compile with Numba, releasing the GIL, and cache the result if a folder is writable."""
    options: dict[str, Any] = {
        "nogil": True,
        "fastmath": _FASTMATH,
        "error_model": "numpy",
        "inline": inline,
    }
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:
        return numba.njit(**options)(function)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a per-sample helper into its callers, which spares the cost of passing arrays."""
    return jit(function, "always")
