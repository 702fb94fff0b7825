"""Where the data cannot tell a nonlinear model from a linear one, the linear one wins."""

from collections.abc import Sequence

import numpy as np

from torchsysid.dynamics.scenarios import rms
from torchsysid.selection.trial import Candidate

BLOCKS = 12  # of the held-out errors; each is long enough to be nearly independent of the next
STANDARD_ERRORS = 2.0  # by which the mean gain over the blocks must exceed zero
EVIDENT = 1.2  # a ratio of errors beyond which, on random plants, the nonlinear model was right


def contenders(ranked: Sequence[Candidate]) -> list[Candidate]:
    """The candidates ahead of the best linear one, if they really beat it; then the linear ones."""
    linear = [candidate for candidate in ranked if candidate.recipe.family == "linear"]
    if not linear:
        return list(ranked)
    ahead = list(ranked[: ranked.index(linear[0])])
    return ahead + linear if ahead and beats(ahead[0], linear[0]) else linear


def beats(one: Candidate, other: Candidate) -> bool:
    """A paired test of two candidates' held-out errors, block by block."""
    if other.rmse.mean() > EVIDENT * one.rmse.mean():
        return True
    both = ~(np.isnan(one.errors) | np.isnan(other.errors))
    gains = []
    for rows in np.array_split(np.flatnonzero(both.any(1)), BLOCKS):
        own, rival = (rms(np.where(both, c.errors, np.nan)[rows]).mean() for c in (one, other))
        gains.append(np.log((rival + 1e-12) / (own + 1e-12)))
    return bool(np.mean(gains) > STANDARD_ERRORS * np.std(gains, ddof=1) / np.sqrt(BLOCKS))
