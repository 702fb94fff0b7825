"""A model or an estimator as a C99 header and source."""

import os
import re
import textwrap
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from torchsysid.dynamics.plant import HiddenStatePlant
from torchsysid.errors import PrecisionError, SettingError
from torchsysid.export.methods import Exportable, Exported
from torchsysid.export.writing import write
from torchsysid.models import estimator_start
from torchsysid.models.recursion import NARROWING, WIDENING
from torchsysid.support.checks import as_array

# A header of one of these names would hide the C library's from the compiler.
_TAKEN = (
    "assert|complex|ctype|errno|features|fenv|float|inttypes|limits|locale|math|setjmp|signal|"
    "std(arg|bool|def|int|io|lib)|string|tgmath|time|wchar|wctype"
)


def to_c(
    model: Exportable,
    directory: str | os.PathLike[str],
    name: str = "model",
    dtype: Any = "float64",
    overwrite: bool = False,
) -> tuple[Path, Path]:
    """Write `name.h` and `name.c`, which allocate nothing and need only libm.

    Args:
        model: A fitted model; or its estimator, which adds the function `name_update`.
        directory: Where the files go; it is created if need be.
        name: Of the files, and the prefix of every public C name.
        dtype: `"float64"`, or `"float32"` if the model stays accurate in it.
        overwrite: Whether existing files may be replaced.

    Returns:
        The paths of the header and the source.
    """
    from jinja2 import Environment, StrictUndefined

    _require_identifier(name)
    context = {"name": name, "NAME": name.upper()} | _constants(Exported.of(model, dtype))
    jinja = Environment(
        trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True, undefined=StrictUndefined
    )
    jinja.filters |= {"literal": _literal, "braces": _braces, "comment": _comment}

    def render(template: str) -> bytes:
        text = files(__package__).joinpath(template).read_text("ascii")
        return jinja.from_string(text).render(context).encode("ascii")

    header, source = Path(directory, f"{name}.h"), Path(directory, f"{name}.c")
    write({header: render("header.h.jinja"), source: render("source.c.jinja")}, overwrite)
    return header, source


def _constants(exported: Exported) -> dict[str, Any]:
    """What the templates read, with every real number in the export's dtype."""
    plant, formula, recursion = exported
    real = formula.bias.dtype
    level, spread = (as_array(part).astype(real) for part in plant.state_scaling())
    sensor_variances = None
    if isinstance(plant, HiddenStatePlant):
        sensor_variances = estimator_start.sensor_variances(plant).astype(real)
    return {
        "single": real == np.float32,
        "model": plant,
        "formula": formula,
        "n_states": exported.n_states,
        "level": level,
        "spread": spread,
        "hidden": sensor_variances is not None,
        "sensor_variances": sensor_variances,
        "least_nudge": real.type(estimator_start.LEAST_NUDGE),
        "recursion": recursion,
        "starting_samples": estimator_start.starting_samples(plant),
        "widening": real.type(WIDENING),
        "narrowing": real.type(NARROWING),
    }


def _require_identifier(name: str) -> None:
    if not (isinstance(name, str) and re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name)):
        raise SettingError(
            f"name must be an ASCII letter followed by letters, digits or _, got {name!r}."
        )
    if re.fullmatch(_TAKEN, name.lower()):
        raise SettingError(f"{name}.h is a header of the C library. Choose another name.")


def _literal(number: np.integer | np.floating) -> str:
    """The shortest C constant that reads back as exactly this number."""
    if not np.isfinite(number):
        raise PrecisionError(f"The model holds {number} as a {number.dtype} parameter. Refit it.")
    if isinstance(number, np.integer):
        return str(number)
    digits = np.format_float_scientific(number, trim="0")
    return digits + "f" * isinstance(number, np.float32)


def _braces(table: np.ndarray) -> str:
    """The initialiser of a vector or matrix. C has no empty arrays, so those get a zero."""
    if table.ndim == 2:
        return "{\n" + "".join(f"    {_braces(row)},\n" for row in table) + "}"
    return "{" + "\n     ".join(textwrap.wrap(", ".join(map(_literal, table)) or "0", 92)) + "}"


def _comment(text: str) -> str:
    """Percent-encode whatever could end a comment, splice a line or form a trigraph."""
    return quote(text, safe=" !#$&'()+,/:;<=>@[]^{|}", errors="backslashreplace")
