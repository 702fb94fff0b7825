"""Writing files without ever leaving half of one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from torchsysid.errors import SettingError


def refuse_special(path: Path) -> None:
    """Refuse a FIFO, a socket or a device, which other programs rely on."""
    if path.exists() and not path.is_file() and not path.is_dir():
        raise SettingError(
            f"{path} is a pipe, a socket or a device, and is never replaced. Name a regular file."
        )


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete and on disk."""
    refuse_special(Path(path))
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
