"""Writing the files of an export."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from torchsysid.errors import SettingError
from torchsysid.support.files import refuse_special, replacing


def require_free(paths: Iterable[Path], overwrite: bool) -> None:
    """Refuse to replace a folder or a special file, or a regular file unasked."""
    for path in paths:
        refuse_special(path)
        if path.is_dir():
            raise SettingError(f"{path} is a folder, but a file must go there.")
        if path.exists() and not overwrite:
            raise SettingError(f"{path} exists. To replace it, pass overwrite=True (--overwrite).")


def write(files: Mapping[Path, bytes], overwrite: bool) -> None:
    """Write files that belong together: none appears until all are complete."""
    require_free(files, overwrite)
    with ExitStack() as stack:
        for path, content in files.items():
            stack.enter_context(replacing(path)).write(content)
