"""A check of how models behave at amplitudes other than the data's.

A model can earn its last percent with a slow mode or a sharp edge that the data never provokes.
Under an input that swells from rest, such a model parts from its rivals.
"""

from collections.abc import Sequence

import numpy as np
import torch

from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.scenarios import free_run, rms
from torchsysid.selection.holdout import Holdout
from torchsysid.selection.trial import OVERDRIVE, Candidate

SAMPLES = 30_000
PEERS = 9
NEAR = 0.3  # in log error, the most that a peer may be behind the best
ODD = 6  # times the peers' median distance


class Sweep:
    """The median run of the best candidate of each structure; there is none if they are few."""

    def __init__(self, ranked: Sequence[Candidate], holdout: Holdout) -> None:
        near = [c for c in ranked if c.rank < ranked[0].rank + NEAR]
        kinds = {(c.recipe.family, c.recipe.order, c.recipe.projection): c for c in near[::-1]}
        peers = [c.models[0] for c in near if c in kinds.values()][:PEERS]
        record = max(holdout.records, key=len)[:SAMPLES]
        n = max(holdout.window, *(c.models[0].warmup for c in near))
        self.scale, self.limit = holdout.scale, np.inf
        if len(peers) < 3 or not record.n_u or holdout.short or len(record) <= n:
            return
        gain = torch.linspace(0, OVERDRIVE, len(record), dtype=torch.float64)[:, None]
        gain[:n], level = 1, record.u.mean(0)
        self.inputs = level + gain * (record.u - level), record.y[:n]
        self.median = np.median([free_run(model, *self.inputs) for model in peers], 0)
        if np.isfinite(self.median).all():
            self.limit = ODD * max(np.median([*map(self._distance, peers)]), ranked[0].rmse.mean())

    def _distance(self, model: DynamicModel) -> float:
        return float(rms((free_run(model, *self.inputs) - self.median) / self.scale).mean())

    def odd(self, model: DynamicModel) -> bool:
        """Whether the model runs far from where the others do."""
        return self.limit < np.inf and self._distance(model) > self.limit
