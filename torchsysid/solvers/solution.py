"""What the kernel solvers return."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from torch import Tensor

from torchsysid.kernels import Sum


@dataclass(frozen=True)
class FitInfo:
    """How a fit went. Subclasses add fields, which are `None` where they do not apply."""

    def as_dict(self) -> dict[str, Any]:
        """The fields that apply, as the JSON values that `info` shows and files hold."""
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class LSSVMInfo(FitInfo):
    """How an LS-SVM system was solved.

    Attributes:
        solver: `"dense"`, `"lowrank"` or `"cg"`.
        rank: The number of centres of a low-rank solve.
        exact: Whether the solution is that of the whole system, to rounding.
        iterations: Of conjugate gradients, which ended at the relative `residual`.
        gamma: As given or chosen, like `max_rank`. `LSSVM.fit` adds both.
    """

    solver: str
    rank: int | None = None
    exact: bool = True
    iterations: int | None = None
    residual: float | None = None
    gamma: float | None = None
    max_rank: int | None = None

    def as_dict(self) -> dict[str, Any]:
        if self.gamma is None:
            return super().as_dict()
        return super().as_dict() | {"max_rank": self.max_rank}  # here `None` means no limit


@dataclass(frozen=True)
class SVRInfo(FitInfo):
    """For each output, the minimum of the dual QP and the steps that it took."""

    objective: list[float]
    iterations: list[int]


@dataclass(frozen=True)
class Solution:
    """`f(x) = bias + Σ_i term_i.atoms(x, centers_i) @ weights_i`.

    Attributes:
        info: How the solve went.
    """

    centers: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    bias: Tensor
    info: FitInfo | None = None

    @classmethod
    def from_dual(cls, kernel: Sum, Z: Tensor, alpha: Tensor, bias: Tensor, info: FitInfo) -> Self:
        """The expansion `Σ_k alpha_k K(Z_k, ·)`, split into its terms (IV paper, eq. 34)."""
        centers = tuple(term.select(Z) for term in kernel.terms)
        return cls(centers, tuple(term.weight * alpha for term in kernel.terms), bias, info)
