"""One step of any built-in model, written once for every kind of array."""

from dataclasses import dataclass
from functools import reduce
from operator import add, mul
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from torchsysid.dynamics.plant import Plant
from torchsysid.dynamics.wiring import Wiring
from torchsysid.errors import SettingError
from torchsysid.models.regressor import RegressorModel
from torchsysid.regressors.flat import AtomKind, Group
from torchsysid.support.algebra import NUMPY, Algebra
from torchsysid.support.checks import as_array


class GaussianAtoms(NamedTuple):
    """`exp(rate |z - center|²)` at `z = v @ projection`, with their `weights` on each result."""

    projection: np.ndarray
    centers: np.ndarray
    weights: np.ndarray
    rates: np.ndarray

    @property
    def kind(self) -> str:
        """The name by which the C template knows them."""
        return "Gaussian"

    def __call__(self, v: Any, algebra: Algebra) -> Any:
        """This group's share of the results."""
        # Differences, one coordinate at a time: the expanded square would cancel in float32.
        pairs = zip(self.projection.T, self.centers.T, strict=True)
        gaps = (v @ direction[:, None] - centers[None] for direction, centers in pairs)
        return algebra.exp(reduce(add, (gap * gap for gap in gaps)) * self.rates) @ self.weights


class PolynomialAtoms(NamedTuple):
    """`(z·center + offset) ** degree`; the rest is as in `GaussianAtoms`."""

    projection: np.ndarray
    centers: np.ndarray
    weights: np.ndarray
    degree: int
    offset: np.ndarray

    @property
    def kind(self) -> str:
        """The name by which the C template knows them."""
        return "polynomial"

    def __call__(self, v: Any, algebra: Algebra) -> Any:
        """This group's share of the results."""
        base = v @ self.projection @ self.centers.T + self.offset
        return reduce(mul, [base] * self.degree) @ self.weights


@dataclass(frozen=True)
class Formula:
    """A snapshot of a model's flat form and wiring, with the scales folded into the weights.

        v = [state, u][features] - origin;    f = v @ linear + Σ groups(v) + bias

    Vectors are stored as rows. The bias comes last, so that the sum is formed before a large
    resting level is added to it.
    """

    wiring: Wiring
    origin: np.ndarray
    linear: np.ndarray
    groups: tuple[GaussianAtoms | PolynomialAtoms, ...]
    bias: np.ndarray

    @classmethod
    def of(cls, model: Plant, dtype: str = "float64") -> Self:
        """The formula of a fitted model, with its constants rounded to `dtype`."""
        if not isinstance(model, RegressorModel):
            raise SettingError(
                "Only a NARX, IV4LSSVM or StateSpace, or its estimator, can be exported, "
                f"got {type(model).__name__}."
            )

        def constant(values: Tensor) -> np.ndarray:
            return np.atleast_2d(as_array(values)).astype(dtype)

        flat = model.flat()
        if not model.compilable:
            raise SettingError("An export would skip the regressor's hooks. Remove them first.")
        per_input, per_output = flat.inputs.scale[:, None].double(), flat.outputs.scale.double()

        def atoms(group: Group) -> GaussianAtoms | PolynomialAtoms:
            projection = constant(flat.projection[:, group.coordinates] / per_input)
            centers = constant(flat.centers[group.atoms, : group.size])
            weights = constant(flat.weights[group.atoms] * per_output)
            if group.kind == AtomKind.POLYNOMIAL:
                offset = np.full((1, 1), group.offset, dtype)
                return PolynomialAtoms(projection, centers, weights, group.degree, offset)
            rates = constant(-0.5 / flat.widths[group.atoms].double() ** 2)
            return GaussianAtoms(projection, centers, weights, rates)

        groups = tuple(atoms(group) for group in flat.groups if group.count)
        linear, bias = flat.linear / per_input * per_output, flat.outputs.undo(flat.bias.double())
        wiring = model.wiring()
        return cls(wiring, constant(flat.inputs.shift), constant(linear), groups, constant(bias))

    @property
    def order(self) -> int:
        """The length of the state."""
        return len(self.wiring.shifts)

    def __call__(self, state: Any, u: Any, algebra: Algebra = NUMPY) -> tuple[Any, Any]:
        """The output and the next state. Each matrix has a row for each member of the batch."""
        known = algebra.join([state, u])
        v = algebra.pick(known, self.wiring.features) - self.origin
        f = reduce(add, (group(v, algebra) for group in self.groups), v @ self.linear) + self.bias
        outputs = np.arange(self.bias.size)[-self.wiring.n_y :]
        return algebra.pick(f, outputs), algebra.pick(algebra.join([known, f]), self.wiring.shifts)
