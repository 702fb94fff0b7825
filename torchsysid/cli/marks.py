"""The list after `--missing`, where a comma may separate two marks or be a decimal comma."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from torchsysid.cli.messages import note
from torchsysid.cli.parser import CHANNELS, READING, given, items
from torchsysid.data.reading import decimal_mark
from torchsysid.data.reading.request import Request

# A quoted item, which stays as it is, or else two neighbouring items that make one number.
_NUMBER_WITH_COMMA = re.compile(
    r'"[^"]*"|(?<![^, ])(?P<number>[-+−]?(?:\d+|\d{1,3}(?:\.\d{3})+),\d+(?:[eE][-+]?\d+)?)(?![^,])'
)


def reading_options(
    arguments: Namespace, path: Path, inherited: dict[str, Any] | None = None
) -> dict[str, Any]:
    """The options of `read` that the flags give for a file.

    `--missing -999,9` is one mark if the file has decimal commas, and otherwise two.
    """
    options = given(arguments, READING)
    if "missing" not in options:
        return options
    lists = options["missing"]
    options["missing"] = [mark for text in lists for mark in items(text)]
    found = (match["number"] for text in lists for match in _NUMBER_WITH_COMMA.finditer(text))
    number = next(filter(None, found), None)
    if number is None:
        return options

    known = {name: value for name, value in (inherited or {}).items() if name in READING}
    if decimal_mark(path, Request(**given(arguments, CHANNELS) | known | options)) == ",":
        quoted = (_NUMBER_WITH_COMMA.sub(_quote, text) for text in lists)
        options["missing"] = [mark for text in quoted for mark in items(text)]
        note(f"Took --missing {number} as one number. For two marks, repeat the flag")
    else:
        note(f"Took --missing {number} as two marks. For one, write {number.replace(',', '.')}")
    return options


def _quote(match: re.Match[str]) -> str:
    return f'"{match[0]}"' if match["number"] else match[0]
