"""One model from the folds' models, which agree on the data and differ away from it."""

from collections.abc import Sequence

import numpy as np
import torch

from torchsysid.dynamics.model import DynamicModel
from torchsysid.errors import SysIdError
from torchsysid.selection.holdout import Holdout

SCENARIOS = 12


@torch.no_grad()
def most_typical(
    models: Sequence[DynamicModel], holdout: Holdout, rng: np.random.Generator
) -> DynamicModel:
    """The model that stays nearest to the pointwise median, on rearranged training inputs."""
    n, inputs = max(holdout.window, models[0].warmup), torch.cat([r.u for r in holdout.records])
    length, distances = max(len(inputs) // 8, 4), torch.zeros(len(models))
    sources = [record for record in holdout.records if len(record) > n]
    for _ in range(SCENARIOS):
        source = sources[rng.integers(len(sources))]
        head = source[(start := rng.integers(len(source) - n)) : start + n]
        parts = [inputs[at : at + length] for at in rng.integers(len(inputs) - length, size=2)]
        u = torch.cat([head.u, parts[0], parts[1].flip(0)])
        try:
            runs = torch.stack([model.simulate(u, head.y) for model in models])
        except SysIdError:
            continue
        median = runs.quantile(0.5, dim=0)
        distances += ((runs - median) / torch.from_numpy(holdout.scale)).square().mean((1, 2))
    return models[int(distances.argmin())]
