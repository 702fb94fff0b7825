"""Dense linear algebra that torch lacks."""

import os
from itertools import pairwise

import torch
from torch import Tensor

from torchsysid.errors import TooLargeError


def gram(A: Tensor) -> Tensor:
    """`A.T @ A`. For a wide matrix only one triangle is computed, in panels."""
    width = A.shape[1]
    if width < 256:
        return A.T @ A
    result = A.new_empty(width, width)
    for start, stop in pairwise([*range(0, width, max(128, width // 64 * 8)), width]):
        panel = A[:, start:stop].T @ A[:, start:]
        result[start:stop, start:] = panel
        result[start:, start:stop] = panel.T
    return result


def memory(device: torch.device) -> int:
    """The bytes that one solve may use: half of the device's memory."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 2
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    return 4 << 30


def require_memory(numbers: float, device: torch.device, what: str, remedy: str) -> None:
    """Refuse work that needs more float64 `numbers` than `memory` allows."""
    if 8 * numbers > memory(device):
        raise TooLargeError(
            f"{what} needs {8 * numbers / 1e9:,.1f} GB, but the limit on this device is "
            f"{memory(device) / 1e9:.1f} GB. {remedy}"
        )
