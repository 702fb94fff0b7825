"""What free-run training pulls a regressor's parameters towards."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchsysid.regressors.expansion import Expansion
from torchsysid.support.linalg import pseudo_inverse
from torchsysid.training.objective import flatten
from torchsysid.training.prior import Prior

MAX_RANK = 300  # of a kernel model under training
WEAK = 1.0  # a precision; about the size of a small network's weights on standardised signals
FREE = 1e-6  # the precision of the affine part
LEAST_SIZE = 0.1  # of a kernel term's squared norm, in the first guess of its precision


def weak_prior(parameters: Sequence[Tensor], strength: float) -> Prior:
    """That parameters of which nothing is known stay near their present values."""
    present = flatten(parameters)
    return Prior(
        present, torch.full_like(present, WEAK), torch.zeros_like(present).long(), strength
    )


def kernel_prior(regressor: Expansion, X: Tensor, strength: float) -> Prior:
    """That each term is small in its kernel's norm. This reduces the regressor's rank at `X`."""
    if "weights" not in regressor.free_parameters():
        return weak_prior(list(regressor.free_parameters().values()), strength)
    directions, terms = _reduced(regressor, X)
    inverse = pseudo_inverse(directions)
    rho = inverse @ flatten(list(regressor.free_parameters().values()))
    sizes = torch.zeros_like(rho).index_add_(0, terms, rho.square())[terms]
    precision = torch.where(terms > 0, 1 / sizes.clamp_min(LEAST_SIZE), FREE)
    zero = torch.zeros_like(directions[:, 0])
    return Prior(zero, precision, terms, strength, directions, inverse)


def _reduced(regressor: Expansion, X: Tensor) -> tuple[Tensor, Tensor]:
    """`reduce_rank`, except that a frozen bias or linear term stays, and gets no direction."""
    frozen = {name: p.clone() for name, p in regressor.named_parameters() if not p.requires_grad}
    directions, terms = regressor.requires_grad_().reduce_rank(X, MAX_RANK)
    masks = [
        torch.full((p.numel(),), name not in frozen)
        for name, p in regressor.free_parameters().items()
    ]
    for name, value in frozen.items():
        regressor.get_parameter(name).requires_grad_(False).copy_(value)
    directions = directions[torch.cat(masks)]
    used = directions.any(0)
    return directions[:, used], terms[used]
