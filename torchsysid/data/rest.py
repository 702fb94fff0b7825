"""Step tests that begin with the plant at rest.

Free-run training estimates each record's initial state. After a single step, a free initial state
can stand in for a part of the gain. The few samples before the step do not rule that out, but the
way in which step tests are made does: the plant had settled first.
"""

import numpy as np
import torch

from torchsysid.data.record import BLOCK, IOData
from torchsysid.support.checks import as_array

FEW_MOVES = 4  # of the inputs; more of them show the gain without any assumption
SHORTEST_REST = 8  # samples
TREND = 3.0  # standard errors, beyond which an output's slope shows that it was not at rest


def resting_samples(record: IOData) -> int:
    """How many samples precede the first move of a step test, if the plant rests in them; or 0."""
    if not record.n_u or not SHORTEST_REST < len(record) <= BLOCK:
        return 0
    moves = np.flatnonzero((np.diff(as_array(record.u), axis=0) != 0).any(1)) + 1
    if len(moves) == 1 and moves[0] < SHORTEST_REST:  # nothing else could show the gain
        return 0 if record.y[: moves[0]].isnan().all(0).any() else int(moves[0])
    if not 0 < len(moves) <= FEW_MOVES or moves[0] < SHORTEST_REST:
        return 0
    for y in as_array(record.y[: moves[0]]).T:
        times = np.flatnonzero(~np.isnan(y))
        if len(times) < 3:
            return 0
        time, deviation = times - times.mean(), y[times] - y[times].mean()
        trend = time * (time @ deviation) / (time @ time)
        noise = np.sqrt(np.square(deviation - trend).sum() / (len(times) - 2))
        if np.linalg.norm(trend) > TREND * noise + 1e-12 * np.abs(y[times]).max():
            return 0
    return int(moves[0])


def with_longer_rest(record: IOData, resting: int | None = None) -> IOData:
    """The record after a repeat of its `resting` samples, and an unmeasured wait as long as it."""
    resting = resting_samples(record) if resting is None else resting
    if not resting:
        return record
    u = torch.cat([record.u[:1].expand(resting + len(record), -1), record.u])
    y = torch.cat([record.y[:resting], torch.full_like(record.y, torch.nan), record.y])
    return record.with_signals(u, y)
