"""Which candidates are worth averaging."""

from collections.abc import Sequence

import numpy as np

from torchsysid.dynamics.scenarios import rms
from torchsysid.selection.trial import Candidate

SEATS = 8
BEHIND = 0.5  # in log error, the most that a member may be behind the best
ALIKE = 0.25  # of the best error: closer than this, two candidates are one opinion


def committee(ranked: Sequence[Candidate]) -> list[Candidate]:
    """As many of the best candidates as make their average better on the held-out data."""
    near = [ranked[0]]
    for candidate in ranked[1:]:
        alike = min(rms(candidate.errors - other.errors).mean() for other in near)
        seat = len(near) < SEATS and candidate.rank < near[0].rank + BEHIND
        near += [candidate] * bool(seat and alike > ALIKE * near[0].rmse.mean())
    sums = np.cumsum([candidate.errors for candidate in near], 0)
    errors = np.array([rms(total).mean() / (i + 1) for i, total in enumerate(sums)])
    # The first few owe some of their lead to luck, the more so if their errors are not noise.
    slack = 1.5 * near[0].luck * (1 - 1 / near[0].redundancy) ** 0.5
    if errors.min() > (0.97 + slack * (near[0].recipe.family != "linear")) * errors[0]:
        return near[:1]
    return near[: 1 + np.flatnonzero(errors <= (1.02 + slack) * errors.min())[-1]]
