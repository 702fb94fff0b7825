"""The precision in which a device computes."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from torchsysid.errors import SettingError


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    """A block in which tensors such as `like` keep their precision, even under `torch.autocast`."""
    if like.dtype is torch.float64 or like.is_meta:  # autocast leaves these alone
        return nullcontext()
    if not torch.is_autocast_enabled(like.device.type):
        return nullcontext()
    return torch.autocast(like.device.type, enabled=False)


def require_float64(device: torch.device | str | None, remedy: str) -> None:
    """Refuse to fit on a device that cannot hold float64 numbers."""
    if device is not None and torch.device(device).type == "mps":
        raise SettingError(f"Fits compute in float64, which Apple's MPS devices lack. {remedy}")
