"""A job for the search, and the candidate that it yields."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from torchsysid.data.record import IOData
from torchsysid.linear.spectra import flatness
from torchsysid.models.base import DynamicModel
from torchsysid.selection import tuning
from torchsysid.selection.recipe import Family, Recipe


class Job(NamedTuple):
    """Train a model of each fold for some epochs.

    Attributes:
        start: Makes it from the fold's position and data; by default the recipe's family does.
        approach: From a fold's data, easier data to train on first, stage by stage.
        allowance: The work that the epochs may take; a costly model gets fewer of them.
        alone: Whether it has all the workers to itself, and shares its pieces of data among them.
    """

    recipe: Recipe
    epochs: int
    start: Callable[[int, list[IOData]], DynamicModel] | None = None
    approach: Callable[[list[IOData]], list[list[IOData]]] = lambda records: []
    allowance: float = math.inf
    alone: bool = False


@dataclass(eq=False)
class Candidate:
    """A recipe's models, one for each fold, and their score.

    Attributes:
        work: That it took, as in `work`.
        models: Empty if they could not be fitted, diverged or were hopeless.
        rmse: The held-out error of each output, in standard deviations.
        by_fold: Its mean on each fold.
        redundancy: How many neighbouring samples repeat each error; 1 for white noise.
        score: What candidates are ordered by: the log error plus a charge for each parameter.
        converged: Whether no training ran out of epochs.
        errors: The held-out errors themselves.
    """

    recipe: Recipe
    work: float
    models: list[DynamicModel] = field(default_factory=list)
    rmse: np.ndarray = field(default_factory=lambda: np.array([math.inf]))
    by_fold: Sequence[float] = ()
    redundancy: float = 1.0
    score: float = math.inf
    converged: bool = False
    errors: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @property
    def family(self) -> Family:
        """The recipe's."""
        return self.recipe.family

    @property
    def white(self) -> bool:
        """Whether its errors are white noise, or too small to matter."""
        flat = self.redundancy < tuning.WHITE and flatness(self.errors).min() > tuning.FLAT
        return bool(flat or self.rmse.max() < tuning.EXACT)

    @property
    def standard_error(self) -> float:
        """Roughly that of the score, given how few independent errors it rests on."""
        return math.sqrt(self.redundancy / max(self.errors.size, 1))


def best_first(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those that have models, by their score."""
    return sorted((c for c in candidates if c.models), key=lambda candidate: candidate.score)


def within(ranked: Sequence[Candidate], margin: float) -> list[Candidate]:
    """Those whose score is less than `margin` behind the first's."""
    return [candidate for candidate in ranked if candidate.score < ranked[0].score + margin]
