"""A check of how models behave at amplitudes other than the data's.

A model can earn its last percent with a slow mode or a sharp edge that the data never provokes.
Under an input that swells from rest, such a model parts from its rivals.
"""

from collections.abc import Sequence

import numpy as np
import torch

from torchsysid.dynamics.runs import free_run
from torchsysid.metrics import rms
from torchsysid.models.base import DynamicModel
from torchsysid.selection import tuning
from torchsysid.selection.candidate import Candidate, within
from torchsysid.selection.holdout import Holdout


class Sweep:
    """The median run of the best candidate of each structure; there is none if they are few."""

    def __init__(self, ranked: Sequence[Candidate], holdout: Holdout) -> None:
        near = within(ranked, tuning.PEER_BEHIND)
        kinds = {(c.family.name, c.recipe.order, c.recipe.projection): c for c in near[::-1]}
        peers = [c.models[0] for c in near if c in kinds.values()][: tuning.PEERS]
        record = max(holdout.records, key=len)[: tuning.SWEEP_SAMPLES]
        n = max(holdout.window, *(c.models[0].warmup for c in near))
        self.scale, self.limit = holdout.scale, np.inf
        if (
            len(peers) < tuning.FEWEST_PEERS
            or not record.n_u
            or holdout.short
            or ranked[0].recipe.unstable
            or len(record) <= n
        ):
            return
        gain = torch.linspace(0, tuning.OVERDRIVE, len(record), dtype=torch.float64)[:, None]
        gain[:n], level = 1, record.u.mean(0)
        self.inputs = level + gain * (record.u - level), record.y[:n]
        self.median = np.median([free_run(model, *self.inputs) for model in peers], 0)
        if np.isfinite(self.median).all():
            self.limit = tuning.ODD * max(
                np.median([*map(self._distance, peers)]), ranked[0].rmse.mean()
            )

    def _distance(self, model: DynamicModel) -> float:
        return float(
            rms((free_run(model, *self.inputs) - self.median) / self.scale, empty=0).mean()
        )

    def odd(self, model: DynamicModel) -> bool:
        """Whether the model runs far from where the others do."""
        return self.limit < np.inf and self._distance(model) > self.limit
