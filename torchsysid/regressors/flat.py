"""The flat form: an affine part plus groups of Gaussian or polynomial atoms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsysid.data.scaling import Scaling
from torchsysid.kernels import Term, gaussian_atoms, polynomial_atoms
from torchsysid.support.devices import without_autocast

# The trainable tensors, in the order in which a Jacobian lists their entries.
PARAMETERS = ("bias", "linear", "weights", "centers", "widths", "projection")


class AtomKind(IntEnum):
    """The formula of a group's atoms. Compiled code reads it as a number."""

    GAUSSIAN = 0  # exp(-|z - center|² / (2 width²))
    POLYNOMIAL = 1  # (z·center + offset) ** degree


class Group(NamedTuple):
    """Atoms `first:first + count`, which read the projected coordinates `start:start + size`.

    They are Gaussians unless `kind` says otherwise. Only polynomials use `degree` and `offset`.
    """

    first: int
    count: int  # type: ignore[assignment]
    start: int
    size: int
    degree: int = 0
    offset: float = 0.0
    kind: AtomKind = AtomKind.GAUSSIAN

    @classmethod
    def from_saved(cls, fields: Sequence[Any]) -> Group:
        """The inverse of `saved`."""
        first, count, start, size, degree, offset = fields
        kind = AtomKind.GAUSSIAN if degree == 0 else AtomKind.POLYNOMIAL
        return cls(first, count, start, size, degree, offset, kind)

    def saved(self) -> list[float]:
        """The fields in the order of model files. Those hold no kind: Gaussians have degree 0."""
        return [self.first, self.count, self.start, self.size, self.degree, self.offset]

    @property
    def atoms(self) -> slice:
        """This group's rows of `centers`, `widths` and `weights`."""
        return slice(self.first, self.first + self.count)

    @property
    def coordinates(self) -> slice:
        """This group's columns of `projection`."""
        return slice(self.start, self.start + self.size)


@dataclass(eq=False)  # not frozen: torch.compile cannot trace that in torch 2.11
class Flat:
    """With `v = inputs.apply(x)` and `z = v @ projection`, the map

        outputs.undo(bias + v @ linear + atoms(z) @ weights)

    Attributes:
        inputs: Scaling of the `d` features.
        outputs: Scaling of the `o` outputs.
        bias: `(o,)`.
        linear: `(d, o)`.
        weights: `(atoms, o)`.
        centers: `(atoms, largest group size)`; smaller groups leave zeros on the right.
        widths: `(atoms,)`; polynomial atoms ignore theirs.
        projection: `(d, sum of group sizes)`.
        groups: How the atoms and the projected coordinates are divided.
    """

    inputs: Scaling
    outputs: Scaling
    bias: Tensor
    linear: Tensor
    weights: Tensor
    centers: Tensor
    widths: Tensor
    projection: Tensor
    groups: tuple[Group, ...]

    def __call__(self, x: Tensor) -> Tensor:
        """Evaluate at `(..., d)` points."""
        v = self.inputs.apply(x)
        with without_autocast(v):  # large weights cancel each other, which 16 bits cannot follow
            total = self.affine(v)
            for group in self.groups:
                total = total + self.atoms(group, v) @ self.weights[group.atoms]
        return self.outputs.undo(total)

    def affine(self, v: Tensor) -> Tensor:
        """The bias and the linear term at standardised points."""
        return self.bias + v @ self.linear

    def atoms(self, group: Group, v: Tensor) -> Tensor:
        """One group's atoms at standardised points."""
        z = v @ self.projection[:, group.coordinates]
        centers = self.centers[group.atoms, : group.size]
        if group.kind == AtomKind.POLYNOMIAL:
            return polynomial_atoms(z, centers, group.degree, group.offset)
        return gaussian_atoms(z, centers, self.widths[group.atoms])

    def peaks(self, group: Group) -> Tensor:
        """The value of each of a group's atoms at its own centre."""
        centers = self.centers[group.atoms, : group.size]
        if group.kind == AtomKind.POLYNOMIAL:
            return (centers.square().sum(1) + group.offset) ** group.degree
        return centers.new_ones(group.count)

    def within(self, inputs: Scaling, outputs: Scaling) -> Flat:
        """The same map behind a further pair of scalings."""
        return replace(self, inputs=self.inputs.after(inputs), outputs=self.outputs.after(outputs))

    def rounding_error(self, dtype: torch.dtype) -> float:
        """Roughly the error of evaluating in `dtype`, relative to the output's scale.

        It is large when big weights cancel each other, or when a signal rests far from zero.
        """
        with torch.no_grad(), without_autocast(self.bias):
            offset = (self.inputs.shift / self.inputs.scale).abs()
            size = (1 + offset) @ self.linear.abs() + (
                self.outputs.shift / self.outputs.scale
            ).abs()
            for group in self.groups:
                size = size + (self.peaks(group)[:, None] * self.weights[group.atoms]).norm(dim=0)
            return max(size.tolist(), default=0.0) * torch.finfo(dtype).eps


@dataclass(eq=False)
class TermForm(Flat):
    """The same tensors, with each group's atoms computed by the kernel term in `terms`.

    It serves kernels with a formula of the user's own, which only torch can evaluate.
    """

    terms: dict[Group, Term]

    def atoms(self, group: Group, v: Tensor) -> Tensor:
        term, centers = self.terms[group], self.centers[group.atoms, : group.size]
        rows = v.reshape(-1, v.shape[-1])
        return term.atoms(term.select(rows), centers).reshape(*v.shape[:-1], group.count)

    def peaks(self, group: Group) -> Tensor:
        return self.terms[group].diagonal(self.centers[group.atoms, : group.size])
