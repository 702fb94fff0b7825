"""Fast dense products, and the cores and memory that they may use."""

from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsysid.errors import TooLargeError
from torchsysid.support.memory import usable_memory
from torchsysid.support.threads import inside_workers, workers

RANK_TOLERANCE = 1e-14  # of the largest singular value; a smaller one is rounding


def allocate(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty(shape)`. NumPy asks for huge pages, which are far cheaper to touch first."""
    if like.is_cpu and like.dtype == torch.float64:
        return torch.from_numpy(np.empty(shape))
    return like.new_empty(shape)


def product(A: Tensor, B: Tensor) -> Tensor:
    """`A @ B`, without gradients.

    NumPy's BLAS is up to twice as fast as torch's, and it halves the work of `A.T @ A`. It is
    used wherever its threads cannot fight torch's.
    """
    if A.is_cpu and inside_workers():
        with np.errstate(all="ignore"):
            return torch.from_numpy(A.numpy(force=True) @ B.numpy(force=True))
    return A @ B


def gram(A: Tensor) -> Tensor:
    """`A.T @ A`. For a wide matrix only one triangle is computed, in panels."""
    width = A.shape[1]
    if width < 256 or (A.is_cpu and inside_workers()):
        return product(A.T, A)
    result = A.new_empty(width, width)
    for start, stop in pairwise([*range(0, width, max(128, width // 64 * 8)), width]):
        panel = A[:, start:stop].T @ A[:, start:]
        result[start:stop, start:] = panel
        result[start:, start:stop] = panel.T
    return result


def lower_product(L: Tensor, B: Tensor) -> Tensor:
    """`L @ B` for a lower triangular `L`, skipping most of its zeros."""
    if len(L) < 256:
        return product(L, B)
    edges = pairwise([*range(0, len(L), 128), len(L)])
    return torch.cat([product(L[start:stop, :stop], B[:stop]) for start, stop in edges])


def memory(device: torch.device) -> int:
    """The bytes that one solve may use: half of the GPU's memory, or of the process's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 2
    return usable_memory() // 2


def sharing(like: Tensor, work: float, numbers: float = 0) -> AbstractContextManager[Any]:
    """`workers` for a job on the CPU, if it has enough `work` and each can hold `numbers`."""
    if like.is_cpu and work > 1e8 and 16 * numbers * torch.get_num_threads() < memory(like.device):
        return workers()
    return nullcontext()


def require_memory(numbers: float, device: torch.device, what: str, remedy: str) -> None:
    """Refuse work that needs more float64 `numbers` than `memory` allows."""
    if 8 * numbers > memory(device):
        raise TooLargeError(
            f"{what} needs {8 * numbers / 1e9:,.1f} GB, but the limit on this device is "
            f"{memory(device) / 1e9:.1f} GB. {remedy}"
        )


def svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`U, S, Vh`, by NumPy. On Intel processors, torch's rounding differs from call to call."""
    U, S, Vh = map(matrix.new_tensor, np.linalg.svd(matrix.numpy(force=True)))
    return U, S, Vh


def pseudo_inverse(matrix: Tensor) -> Tensor:
    """By NumPy, for the same reason as `svd`."""
    return matrix.new_tensor(np.linalg.pinv(matrix.numpy(force=True), rtol=RANK_TOLERANCE))
