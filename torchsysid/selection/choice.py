"""Where the data cannot tell a nonlinear model from a linear one, the linear one wins."""

from collections.abc import Sequence

import numpy as np

from torchsysid.metrics import rms
from torchsysid.selection import tuning
from torchsysid.selection.candidate import Candidate, within


def contenders(ranked: Sequence[Candidate], many_levels: bool = False) -> list[Candidate]:
    """The candidates ahead of the best linear one, if they really beat it; then the linear ones.

    They need not prove that if the inputs took `many_levels`, and the linear model plainly fails.
    """
    linear = [candidate for candidate in ranked if candidate.family.linear]
    if not linear:
        return list(ranked)
    ahead = list(ranked[: ranked.index(linear[0])])
    if ahead and ((many_levels and _fails(linear[0])) or beats(ahead[0], linear[0])):
        return ahead + linear
    return linear


def with_tails_first(ranked: Sequence[Candidate]) -> list[Candidate]:
    """Near ties go to feedback with a tail, if a tail alone does nearly as well as any model.

    The nonlinearity is then close to a polynomial, and is likely to go on so outside the data.
    """
    near = within(ranked, tuning.WORTH_ENLARGING)
    if not any(c.recipe.tail and not c.recipe.size for c in near):
        return list(ranked)
    first = [c for c in within(ranked, tuning.TAIL_BEHIND) if c.recipe.tail and c.recipe.channels]
    return first + [candidate for candidate in ranked if candidate not in first]


def tail_does_most(best: Candidate, others: Sequence[Candidate]) -> bool:
    """Whether a tail alone gains most of what the `best` model gains over a linear one."""
    alone = [c.rmse.mean() for c in others if c.recipe.tail and not c.recipe.size]
    linear = [c.rmse.mean() for c in others if c.family.linear]
    if not (best.recipe.tail and alone and linear):
        return False
    return bool(min(linear) - min(alone) > tuning.MOST_GAIN * (min(linear) - best.rmse.mean()))


def tail_is_supported(candidate: Candidate, ranked: Sequence[Candidate], held: np.ndarray) -> bool:
    """Whether it beats the best candidate without a tail where the `held` outputs are largest."""
    rival = next((c for c in ranked if not c.recipe.tail), None)
    if rival is None:
        return True
    scored = ~np.isnan(candidate.errors + rival.errors)
    size = np.where(scored, np.abs(held - np.nanmean(held, 0)), 0)
    loudest = size >= np.quantile(size, 1 - tuning.LOUDEST, axis=0)
    own, other = (
        rms(np.where(loudest & scored, c.errors, np.nan), empty=0) for c in (candidate, rival)
    )
    return bool(own.mean() < other.mean())


def _fails(linear: Candidate) -> bool:
    """Whether its errors are large, and neither white noise nor a known disturbance."""
    large = linear.rmse.mean() > tuning.FAILING
    return bool(large and linear.redundancy > tuning.WHITE and not linear.recipe.noise)


def beats(one: Candidate, other: Candidate) -> bool:
    """A paired test of two candidates' held-out errors, block by block."""
    if other.rmse.mean() > tuning.EVIDENT * one.rmse.mean():
        return True
    both = ~(np.isnan(one.errors) | np.isnan(other.errors))
    gains = []
    for rows in np.array_split(np.flatnonzero(both.any(1)), tuning.BLOCKS):
        own, rival = (
            rms(np.where(both, c.errors, np.nan)[rows], empty=0).mean() for c in (one, other)
        )
        gains.append(np.log((rival + 1e-12) / (own + 1e-12)))
    return bool(
        np.mean(gains) > tuning.STANDARD_ERRORS * np.std(gains, ddof=1) / np.sqrt(tuning.BLOCKS)
    )
