"""The progress bar of long work."""

from typing import Any


def progress_bar(description: str, total: float, show: bool | None = None) -> Any:
    """A bar that appears after a second; with `show=None`, only on a terminal."""
    from tqdm import tqdm

    return tqdm(
        desc=description,
        total=total,
        delay=1,
        leave=False,
        disable=None if show is None else not show,
        bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}",
    )
