"""Kernels on chosen columns. Add them with `+` and weight them with `*`.

    Linear(columns=[0]) + 0.5 * Gaussian(width=2.0, columns=["valve[k]"])

`columns` takes positions or, inside a `NARX`, regressor names; the default is all columns.
For a formula of your own, derive a class from `Term` and write its `atoms`.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor

from torchsysid.errors import SettingError
from torchsysid.support.checks import as_columns, require_count, require_positive

DIAGONAL_ROWS = 64  # a diagonal is read from Gram blocks of this size, which bounds the waste


def gaussian_atoms(x: Tensor, centers: Tensor, widths: Tensor | float) -> Tensor:
    """`exp(-|x - c|² / (2 width²))` for `(..., d)` points and `(m, d)` centres, as `(..., m)`."""
    rate = -0.5 / math.log(2) / widths**2  # in base 2, where torch is up to three times as fast
    if centers.shape[-1] == 1:
        gap = x - centers[:, 0]
        exponent = (gap * rate).mul_(gap)
    else:
        # Expanding the square turns the distances into one matrix product. It cancels badly
        # far from the origin, so the origin moves to the middle of the centres.
        origin = centers.detach().mean(0)
        x, centers = x - origin, centers - origin
        left = torch.cat([x, x.square().sum(-1, keepdim=True), torch.ones_like(x[..., :1])], -1)
        right = [-2 * centers.T, torch.ones_like(centers.T[:1]), centers.square().sum(-1)[None]]
        exponent = left @ (torch.cat(right) * rate)
    # Results near underflow send exp, and every later product, down a slow path.
    return exponent.clamp_min_(-430).exp2_()


def polynomial_atoms(x: Tensor, centers: Tensor, degree: int, offset: float) -> Tensor:
    """`(x·c + offset) ** degree` for `(..., d)` points and `(m, d)` centres, as `(..., m)`."""
    return (x @ centers.T).add_(offset) ** degree


class Kernel(ABC):
    """A sum of one or more terms."""

    @abstractmethod
    def expand(self, features: int, feedback: int = 0) -> tuple[Term, ...]:
        """The terms, for `features` columns of which the first `feedback` are past outputs."""

    def resolve(self, features: int, names: Sequence[str] = (), feedback: int = 0) -> Sum:
        """The same kernel as a sum whose terms list their columns by position."""
        terms = self.expand(features, feedback)
        return Sum(tuple(t.changed(columns=_positions(t.columns, features, names)) for t in terms))

    def __call__(self, X: Any, Z: Any = None) -> Tensor:
        """The Gram matrix between the rows of `X` and those of `Z` (default: `X`)."""
        X = as_columns(X, "X")
        return self.resolve(X.shape[1]).gram(X, X if Z is None else as_columns(Z, "Z", X))

    def __add__(self, other: Kernel) -> Sum:
        if not isinstance(other, Kernel):
            return NotImplemented
        return Sum(tuple(p for k in (self, other) for p in (k.terms if type(k) is Sum else [k])))

    def __mul__(self, factor: float) -> Kernel:
        return Weighted(self, factor)

    def __rmul__(self, factor: float) -> Kernel:
        return self * factor


@dataclass(frozen=True)
class Term(Kernel):
    """One additive term.

    Attributes:
        columns: The columns it reads.
        weight: The factor in front of it.
        centered: Whether the fitted term is reported with zero mean over the training data.
    """

    _: KW_ONLY
    columns: Sequence[int | str] | None = None
    weight: float = 1.0
    centered: bool = False

    def __init_subclass__(cls) -> None:
        # The diagonal and the dimension of a parent's formula do not hold for a new formula.
        for name in ("diagonal", "dimension"):
            nearest = next(base for base in cls.__mro__ if {"atoms", name} & vars(base).keys())
            if name not in vars(nearest):
                setattr(cls, name, getattr(Term, name))

    def __post_init__(self) -> None:
        require_positive("A kernel's weight", self.weight)
        if self.columns is not None:
            single = isinstance(self.columns, str | Integral)
            object.__setattr__(self, "columns", (self.columns,) if single else tuple(self.columns))

    def expand(self, features: int, feedback: int = 0) -> tuple[Term, ...]:
        return (self,)

    def __mul__(self, factor: float) -> Term:
        require_positive("A kernel's weight", factor)
        return self.changed(weight=self.weight * factor)

    def changed(self, **fields: Any) -> Self:
        """A copy with other values in some fields. It keeps a subclass's further attributes."""
        other = copy.copy(self)
        vars(other).update(fields)
        return other

    @property
    def built_in(self) -> bool:
        """Whether its formula is one of this module's, which compiled code and exports know."""
        formulas = Linear.atoms, Polynomial.atoms, Gaussian.atoms
        return type(self).atoms in formulas and type(self).select is Term.select

    @property
    def is_linear(self) -> bool:
        """Whether its formula is `x·z`."""
        return self.built_in and isinstance(self, Linear)

    def select(self, X: Tensor) -> Tensor:
        """The columns of `X` that this resolved term reads."""
        columns: Any = self.columns
        if columns == tuple(range(columns[0], columns[-1] + 1)):
            return X[..., columns[0] : columns[-1] + 1]
        return X[..., list(columns)]

    @abstractmethod
    def atoms(self, x: Tensor, centers: Tensor) -> Tensor:
        """The unweighted kernel between `(n, d)` and `(m, d)` selected columns, as `(n, m)`."""

    def diagonal(self, x: Tensor) -> Tensor:
        """`atoms` of each row with itself."""
        return torch.cat([self.atoms(rows, rows).diagonal() for rows in x.split(DIAGONAL_ROWS)])

    def dimension(self, size: int) -> float:
        """The number of features that it has on `size` columns, which bounds its rank."""
        return math.inf


@dataclass(frozen=True)
class Linear(Term):
    """`k(x, z) = x·z`."""

    def atoms(self, x: Tensor, centers: Tensor) -> Tensor:
        return x @ centers.T

    def diagonal(self, x: Tensor) -> Tensor:
        return x.square().sum(-1)


@dataclass(frozen=True)
class Polynomial(Term):
    """`k(x, z) = (x·z + offset) ** degree`."""

    degree: int = 3
    offset: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("degree", self.degree)
        require_positive("offset", self.offset, or_zero=True)

    def atoms(self, x: Tensor, centers: Tensor) -> Tensor:
        return polynomial_atoms(x, centers, self.degree, self.offset)

    def diagonal(self, x: Tensor) -> Tensor:
        return (x.square().sum(-1) + self.offset) ** self.degree

    def dimension(self, size: int) -> float:
        return math.comb(size + self.degree - (self.offset == 0), self.degree)


@dataclass(frozen=True)
class Gaussian(Term):
    """`k(x, z) = exp(-|x - z|² / (2 width²))`. Without a `width`, `fit` chooses one."""

    width: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("width", self.width)

    def atoms(self, x: Tensor, centers: Tensor) -> Tensor:
        if self.width is None:
            raise SettingError("This Gaussian has no width yet: pass width=, or fit a model.")
        return gaussian_atoms(x, centers, self.width)

    def diagonal(self, x: Tensor) -> Tensor:
        return x.new_ones(x.shape[:-1])


@dataclass(frozen=True)
class Sum(Kernel):
    """What `+` builds. A fitted model's `term(i)` counts the terms in this order."""

    terms: tuple[Any, ...]

    def expand(self, features: int, feedback: int = 0) -> tuple[Term, ...]:
        return tuple(term for part in self.terms for term in part.expand(features, feedback))

    def __mul__(self, factor: float) -> Sum:
        return Sum(tuple(term * factor for term in self.terms))

    def gram(self, X: Tensor, Z: Tensor) -> Tensor:
        """The Gram matrix of a resolved kernel."""
        total = None
        for term in self.terms:
            part = term.atoms(term.select(X), term.select(Z))
            part = part if term.weight == 1 else term.weight * part
            total = part if total is None else total + part
        assert total is not None
        return total


@dataclass(frozen=True)
class Weighted(Kernel):
    """What `*` builds from a kernel whose terms depend on the regressors."""

    kernel: Kernel
    weight: float

    def __post_init__(self) -> None:
        require_positive("A kernel's weight", self.weight)

    def expand(self, features: int, feedback: int = 0) -> tuple[Term, ...]:
        return tuple(term * self.weight for term in self.kernel.expand(features, feedback))


@dataclass(frozen=True)
class Additive(Kernel):
    """`y = b + Σ f_i(x_i)`: one centred Gaussian term for each regressor."""

    width: float | None = None

    def expand(self, features: int, feedback: int = 0) -> tuple[Term, ...]:
        return tuple(Gaussian(self.width, columns=[i], centered=True) for i in range(features))


@dataclass(frozen=True)
class Hammerstein(Kernel):
    """Linear in the past outputs (term 0), with a centred Gaussian term for each input lag."""

    width: float | None = None

    def expand(self, features: int, feedback: int = 0) -> tuple[Term, ...]:
        linear = (Linear(columns=range(feedback), centered=True),) if feedback else ()
        return linear + Additive(self.width).expand(features)[feedback:]


def _positions(
    columns: Sequence[int | str] | None, features: int, names: Sequence[str]
) -> tuple[int, ...]:
    if columns is None:
        return tuple(range(features))
    known: dict[int | str, int] = {i: i % features for i in range(-features, features)}
    known |= {name: i for i, name in enumerate(names)}
    if not columns or any(column not in known for column in columns):
        choices = f"0 to {features - 1}" + (f", or {list(names)}" if names else "")
        raise SettingError(f"A kernel asks for columns {list(columns)}; there are {choices}.")
    return tuple(known[column] for column in columns)
