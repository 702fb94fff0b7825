"""What the kernel solvers return."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from torchsysid.kernels import Sum


@dataclass(frozen=True)
class Solution:
    """`f(x) = bias + Σ_i term_i.atoms(x, centers_i) @ weights_i`.

    Attributes:
        info: How the solve went, as JSON values.
    """

    centers: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    bias: Tensor
    info: dict[str, Any]

    @classmethod
    def from_dual(cls, kernel: Sum, Z: Tensor, alpha: Tensor, bias: Tensor, **info: Any) -> Self:
        """The expansion `Σ_k alpha_k K(Z_k, ·)`, split into its terms (IV paper, eq. 34)."""
        centers = tuple(term.select(Z) for term in kernel.terms)
        return cls(centers, tuple(term.weight * alpha for term in kernel.terms), bias, info)
