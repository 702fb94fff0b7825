"""Which candidates are worth averaging."""

from collections.abc import Sequence

import numpy as np

from torchsysid.dynamics.scenarios import rms
from torchsysid.selection.trial import Candidate

SEATS = 8
BEHIND = 0.5  # in log error, the most that a member may be behind the best
ALIKE = 0.25  # of the best error: closer than this, two candidates are one opinion


def committee(ranked: Sequence[Candidate]) -> list[Candidate]:
    """As many of the best candidates as make their average better on the held-out data.

    State-space models err more independently than others, so they may also form one alone.
    """
    best = ranked[0]
    near = [candidate for candidate in ranked if candidate.rank < best.rank + BEHIND]
    hidden = [candidate for candidate in near if candidate.recipe.family == "statespace"]
    seated, errors = min(map(_seated, filter(None, [near, hidden])), key=lambda s: s[1].min())
    # The first few owe some of their lead to luck, the more so if their errors are not noise.
    slack = 1.5 * best.luck * (1 - 1 / best.redundancy) ** 0.5
    if errors.min() > (0.97 + slack * (best.recipe.family != "linear")) * best.rmse.mean():
        return [best]
    return seated[: 1 + np.flatnonzero(errors <= (1.02 + slack) * errors.min())[-1]]


def _seated(ranked: Sequence[Candidate]) -> tuple[list[Candidate], np.ndarray]:
    """The best that differ from each other, and the error of the average of the first 1, 2, ..."""
    seated = [ranked[0]]
    for candidate in ranked[1:]:
        gap = min(rms(candidate.errors - other.errors).mean() for other in seated)
        if len(seated) < SEATS and gap > ALIKE * seated[0].rmse.mean():
            seated.append(candidate)
    sums = np.cumsum([candidate.errors for candidate in seated], 0)
    return seated, np.array([rms(total).mean() / (i + 1) for i, total in enumerate(sums)])
