"""The one way this package compiles a function."""

import zlib
from collections.abc import Callable
from pathlib import Path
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
        function.__qualname__ += _fingerprint(function)
        return numba.njit(cache=True, **options)(function)
    except OSError, RuntimeError:
        return numba.njit(**options)(function)


def _fingerprint(function: Callable[..., Any]) -> str:
    """Of the files whose helpers it can call. Numba's cache only watches the function's own."""
    files = _helper_files(function) - {function.__code__.co_filename}
    return "".join(f"_{zlib.crc32(Path(file).read_bytes()):08x}" for file in sorted(files))


def _helper_files(function: Callable[..., Any]) -> set[str]:
    """The files of the compiled functions in its module, of those in theirs, and so on."""
    files: set[str] = set()
    waiting = [function]
    while waiting:
        for helper in filter(numba.extending.is_jitted, waiting.pop().__globals__.values()):
            if helper.__code__.co_filename not in files:
                files.add(helper.__code__.co_filename)
                waiting.append(helper.py_func)
    return files


def inline(function: Callable[..., Any]) -> Any:
    """Compile a per-sample helper into its callers, which spares the cost of passing arrays."""
    return jit(function, "always")
