"""Importing optional libraries."""

from collections.abc import Iterator
from contextlib import contextmanager

from torchsysid.errors import MissingExtraError


@contextmanager
def needs(library: str, extra: str) -> Iterator[None]:
    """Turn a failed import inside the block into an error with the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'This needs {library}. Run `pip install ".[{extra}]"` in a clone of torchsysid, '
            f"or `pip install {library}`."
        ) from error
