"""The methods that can be exported: `step` of a model or an estimator, and `update`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchsysid.dynamics.plant import Plant
from torchsysid.errors import SettingError
from torchsysid.export.formula import Formula
from torchsysid.export.precision import accurate_formula
from torchsysid.models.estimator import Estimator
from torchsysid.models.recursion import Recursion
from torchsysid.support.algebra import Algebra
from torchsysid.support.checks import as_array, require_choice

Exportable = Plant | Estimator


class Exported(NamedTuple):
    """A model's formula and, for an estimator, its `recursion` with constants of the same dtype."""

    model: Plant
    formula: Formula
    recursion: Recursion | None

    @classmethod
    def of(cls, source: Exportable, dtype: Any = "float64") -> Exported:
        """It is refused if the model is not accurate in `dtype`."""
        if not isinstance(source, Estimator):
            return cls(source, accurate_formula(source, dtype), None)
        formula = accurate_formula(source.model, dtype)
        rows = (np.atleast_2d(as_array(part)) for part in source.recursion)  # as in `Formula`
        return cls(source.model, formula, Recursion(*(r.astype(formula.bias.dtype) for r in rows)))

    @property
    def n_states(self) -> int:
        """The length of the state."""
        return self.formula.order if self.recursion is None else sum(self.recursion.sizes)

    def method(self, name: str, algebra: Algebra) -> Method:
        """`"step"` or `"update"`, on the matrices of an `algebra`."""
        require_choice("method", name, ("step", "update"))
        plant, recursion = partial(self.formula, algebra=algebra), self.recursion
        arguments = {"state": self.n_states, "u": self.model.n_u}
        y, next_state = {"y": self.model.n_y}, {"next_state": self.n_states}
        if name == "step":
            step = plant if recursion is None else partial(recursion.step, plant, algebra=algebra)
            return Method(arguments, y | next_state, step)
        if recursion is None:
            raise SettingError("Only an estimator has an update. Export model.estimator().")

        def update(state: Any, u: Any, measured: Any) -> tuple[Any]:
            return (recursion.update(plant, state, u, measured, algebra),)

        return Method(arguments | y, next_state, update)


class Method(NamedTuple):
    """A function of matrices with a row for each member of the batch.

    Attributes:
        arguments: Their names and numbers of columns, in order; `results` likewise.
    """

    arguments: dict[str, int]
    results: dict[str, int]
    evaluate: Callable[..., tuple[Any, ...]]
