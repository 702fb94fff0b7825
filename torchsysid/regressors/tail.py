"""An RBFN's polynomial tail: the part of it that does not fade outside the data.

On the network's projected coordinates `z`, the tail is a sum of atoms `(z · center) ** degree`: for
each degree from 2 up, as many as `z` has coordinates. They follow the Gaussians in the flat form.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsysid.errors import SettingError
from torchsysid.regressors.flat import AtomKind, Flat, Group
from torchsysid.support.checks import require_count

MOST_DEGREE = 5  # a higher power follows the noise at the edge of the data
LEAST_SIZE = 1e-9  # of a coordinate; a smaller one is a constant feature's, and is not scaled up


@dataclass(eq=False)
class NetworkForm(Flat):
    """An RBFN's flat form. Its tail's centres are directions, and not points of the data."""

    def peaks(self, group: Group) -> Tensor:
        """On the data, the tail's atoms are of about unit size, like the Gaussians."""
        return self.centers.new_ones(group.count)


def require_tail(degree: int) -> None:
    """Refuse a `tail=` that is no degree of one."""
    require_count("tail", degree, least=0)
    if degree == 1 or degree > MOST_DEGREE:
        raise SettingError(f"tail must be 0, or a degree from 2 to {MOST_DEGREE}, got {degree}.")


def gaussians(flat: Flat) -> int:
    """How many of the atoms are Gaussians."""
    return sum(group.count for group in flat.groups if group.kind == AtomKind.GAUSSIAN)


def tail_degree(flat: Flat) -> int:
    """The highest; 0 without a tail."""
    return max([0] + [group.degree for group in flat.groups])


def with_tail(flat: Flat, V: Tensor, degree: int) -> Flat:
    """With a tail of no weight, whose atoms are of unit size at the standardised features `V`."""
    sizes = (V @ flat.projection).square().mean(0).sqrt()
    axes = torch.diag(1 / torch.where(sizes > LEAST_SIZE, sizes, 1.0))
    centers = axes.repeat(degree - 1, 1)
    return regrouped(
        replace(
            flat,
            centers=torch.cat([flat.centers.reshape(-1, len(axes)), centers]),
            widths=pad(flat.widths, (0, len(centers)), value=1.0),
            weights=pad(flat.weights, (0, 0, 0, len(centers))),
        ),
        [len(axes)] * (degree - 1),
    )


def regrouped(flat: Flat, tail: list[int] | None = None) -> Flat:
    """With groups that suit its tensors, after Gaussians or directions were added or removed.

    Args:
        flat: An RBFN's.
        tail: The number of atoms of each degree from 2 up; by default as many as before.
    """
    if tail is None:
        tail = [group.count for group in flat.groups if group.kind == AtomKind.POLYNOMIAL]
    atoms, size = flat.centers.shape
    first = atoms - sum(tail)
    groups = [Group(0, first, 0, size)] if first else []
    for degree, count in enumerate(tail, 2):
        groups.append(Group(first, count, 0, size, degree, 0.0, AtomKind.POLYNOMIAL))
        first += count
    return replace(flat, groups=tuple(groups))


def tail_values(flat: Flat, V: Tensor) -> Tensor:
    """The tail's atoms at `(..., features)` standardised points."""
    tail = [flat.atoms(group, V) for group in flat.groups if group.kind == AtomKind.POLYNOMIAL]
    return torch.cat([V[..., :0], *tail], -1)
