"""Sums and samples across `torch.distributed` ranks; identities in a single process."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchsysid.errors import SettingError

_shared = ContextVar("shared", default=False)


@contextmanager
def across_ranks(enabled: bool = True) -> Iterator[None]:
    """Fit one model to the data of all ranks: each rank passes its own share to `fit`.

    Every rank must make the same calls inside the block.
    """
    if enabled and not dist.is_initialized():
        raise SettingError("across_ranks() needs torch.distributed.init_process_group() first.")
    token = _shared.set(enabled or _shared.get())
    try:
        yield
    finally:
        _shared.reset(token)


@contextmanager
def alone() -> Iterator[None]:
    """Suspend `across_ranks`, for work that each rank does by itself."""
    token = _shared.set(False)
    try:
        yield
    finally:
        _shared.reset(token)


def shared() -> bool:
    """Whether the ranks are fitting together."""
    return _shared.get()


def rank() -> int:
    """This process's position among those fitting together."""
    return dist.get_rank() if shared() else 0


def total(values: Tensor) -> Tensor:
    """The sum of `values` over ranks."""
    if not shared():
        return values
    # The configuration reads "cpu:gloo,cuda:gloo", or "cuda:nccl" by default on a GPU machine.
    served = [pair.split(":")[0] for pair in dist.get_backend_config().split(",")]
    device = values.device if values.device.type in served else served[0]
    summed = values.to(device, copy=True).contiguous()
    dist.all_reduce(summed)
    return summed.to(values.device)


def each(value: Any) -> list[Any]:
    """Every rank's `value`, in rank order."""
    if not shared():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def joined(rows: Tensor) -> Tensor:
    """The rows of all ranks, in rank order."""
    return torch.cat(each(rows.cpu())).to(rows.device) if shared() else rows
