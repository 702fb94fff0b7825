"""The few operations in which a formula is written, so that it serves every kind of array."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch


class Algebra(NamedTuple):
    """What a formula needs of its matrices besides `+`, `-`, `*`, `@` and `>`.

    Attributes:
        exp: The elementwise exponential.
        join: Puts a list of matrices side by side.
        pick: Takes the columns at the given positions.
        where: Elementwise, its second argument where the first is true, and else its third.
    """

    exp: Callable[[Any], Any]
    join: Callable[[list[Any]], Any]
    pick: Callable[[Any, np.ndarray], Any]
    where: Callable[[Any, Any, Any], Any]

    def larger(self, a: Any, b: Any) -> Any:
        """The elementwise maximum."""
        return self.where(a > b, a, b)

    def smaller(self, a: Any, b: Any) -> Any:
        """The elementwise minimum."""
        return self.where(a > b, b, a)


def _columns(matrix: Any, columns: np.ndarray) -> Any:
    return matrix[..., columns]


NUMPY = Algebra(np.exp, np.hstack, _columns, np.where)
TORCH = Algebra(torch.exp, lambda matrices: torch.cat(matrices, -1), _columns, torch.where)
