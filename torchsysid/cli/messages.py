"""Notes, warnings and errors, as single lines on standard error."""

import re
import sys

from torchsysid.cli.parser import READING, SEARCH, flag

# The library's messages name keyword arguments. In prose, a name is known by its `=` or its `_`.
_NAMES = [name for name in (*READING, *SEARCH, "inputs", "outputs", "steps") if name != "dt"]
_KEYWORD = re.compile(
    rf"(?<!\S)(?:({'|'.join(_NAMES)}|(?<=[Pp]ass )dt|(?<=or )dt)=(?=([^\s,.]?))"
    rf"|({'|'.join(name for name in _NAMES if '_' in name)})(?=[,.]?(?:\s|$)))"
)


def note(text: str) -> None:
    """Say something that is not the command's result."""
    print(text, file=sys.stderr)


def complain(kind: str, message: object) -> None:
    """Print a warning or an error."""
    if isinstance(message, OSError) and message.filename:
        message = f"{message.filename}: {message.strerror}."
    note(f"torchsysid: {kind}: {with_flags(str(message))}")


def with_flags(message: str) -> str:
    """A message of the library as one line, with flags in the place of keyword arguments."""
    text = " ".join(message.splitlines())
    text = text.replace("overwrite=True (--overwrite)", "--overwrite")
    text = text.replace("despike=False", "--no-despike")
    text = re.sub(r"time=\[('[^']*'), ('[^']*')\]", r"time=\1,\2", text)  # a date and a clock
    return _KEYWORD.sub(lambda m: flag(m[1] or m[3]) + " " * bool(m[2]), text)
