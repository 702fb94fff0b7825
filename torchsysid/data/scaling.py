"""Standardisation of channels."""

from collections.abc import Iterable
from statistics import NormalDist
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchsysid.data.record import spans
from torchsysid.support import ranks


class Scaling(NamedTuple):
    """The map `(x - shift) / scale`, per channel."""

    shift: Tensor
    scale: Tensor

    @classmethod
    def identity(cls, channels: int, like: Tensor) -> Self:
        """The scaling that changes nothing."""
        return cls(like.new_zeros(channels), like.new_ones(channels))

    @classmethod
    def of(cls, signals: Iterable[Tensor], pooled: bool = False) -> Self:
        """Mean and standard deviation, ignoring NaN; over all ranks if `pooled`."""
        parts = []
        for signal in signals:
            for span in spans(max(len(signal), 1)):
                block = signal[span].double().T.contiguous()
                count = (block == block).sum(1)
                mean = block.nansum(1) / count.clamp(min=1)
                parts.append(torch.stack([count, mean, (block - mean[:, None]).square().nansum(1)]))
        stacked = torch.stack(parts)
        counts, means, squares = (ranks.joined(stacked) if pooled else stacked).unbind(1)
        count = counts.sum(0).clamp(min=1)
        mean = (counts * means).sum(0) / count
        std = ((squares + counts * (means - mean).square()).sum(0) / count).sqrt()
        constant = std <= 1e-13 * mean.abs()
        return cls(mean, torch.where(constant, torch.where(mean == 0, 1.0, mean.abs()), std))

    @classmethod
    def robust(cls, values: Tensor) -> Self:
        """Mean and standard deviation after clipping values far from the bulk."""
        low, high = values.quantile(values.new_tensor([0.15, 0.85]), dim=0)
        reach = torch.where(high > low, 2 * (high - low), torch.inf)
        return cls.of([values.clamp(low - reach, high + reach)])

    def apply(self, values: Tensor) -> Tensor:
        """Physical to standardised."""
        return (values - self.shift) / self.scale

    def undo(self, values: Tensor) -> Tensor:
        """Standardised to physical."""
        return values * self.scale + self.shift

    def after(self, first: Scaling) -> Scaling:
        """The single scaling that applies `first` and then this one."""
        return Scaling(first.undo(self.shift), first.scale * self.scale)

    def pick(self, channels: list[int] | slice | Tensor) -> Scaling:
        """The scaling of some channels."""
        return Scaling(self.shift[channels], self.scale[channels])


def robust_std(errors: Tensor, quantile: float = 0.5) -> Tensor:
    """Per column, the deviation of a Gaussian that has the same `quantile` of `|errors|`."""
    size = errors.detach().abs().T.contiguous()
    present = (size == size).sum(1).tolist()
    picks = [
        row.kthvalue(int(quantile * n) + 1).values for row, n in zip(size, present, strict=True)
    ]
    return torch.stack(picks).nan_to_num(0.0) / NormalDist().inv_cdf((1 + quantile) / 2)
