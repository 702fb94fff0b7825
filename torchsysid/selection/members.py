"""Which candidates are worth averaging."""

from collections.abc import Sequence

import numpy as np

from torchsysid.metrics import rms
from torchsysid.selection import tuning
from torchsysid.selection.candidate import Candidate, within
from torchsysid.selection.families import STATE_SPACE


def members_to_average(ranked: Sequence[Candidate]) -> list[Candidate]:
    """As many of the best candidates as make their average better on the held-out data.

    State-space models err more independently than others, so they are also tried on their own.
    """
    best, near = ranked[0], within(ranked, tuning.MEMBER_BEHIND)
    state_space = [candidate for candidate in near if candidate.family is STATE_SPACE]
    choices = [_distinct(group) for group in (near, state_space) if group]
    members = min(choices, key=lambda group: _errors_of_averages(group).min())
    errors = _errors_of_averages(members)
    # The first few owe some of their lead to chance, the more so if their errors are not noise.
    chance = tuning.CHANCE_FACTOR * best.standard_error * (1 - 1 / best.redundancy) ** 0.5
    required = tuning.WORTH_AVERAGING + (0 if best.family.linear else chance)
    if errors.min() > required * best.rmse.mean():
        return [best]
    return members[: 1 + np.flatnonzero(errors <= (tuning.AS_GOOD + chance) * errors.min())[-1]]


def _distinct(ranked: Sequence[Candidate]) -> list[Candidate]:
    """The best that differ from each other."""
    members = [ranked[0]]
    for candidate in ranked[1:]:
        gap = min(rms(candidate.errors - other.errors, empty=0).mean() for other in members)
        if len(members) < tuning.MEMBERS and gap > tuning.ALIKE * members[0].rmse.mean():
            members.append(candidate)
    return members


def _errors_of_averages(members: Sequence[Candidate]) -> np.ndarray:
    """Of the first one, the first two, and so on."""
    sums = np.cumsum([candidate.errors for candidate in members], 0)
    return np.array([rms(total, empty=0).mean() / (i + 1) for i, total in enumerate(sums)])
