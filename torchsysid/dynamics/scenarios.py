"""Comparing models on rearranged training inputs.

A short record leaves many models that agree on the data and differ away from it. Their average
is better than most of them, and its runs can serve as further data for one model.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.record import IOData
from torchsysid.dynamics.model import DynamicModel
from torchsysid.errors import SysIdError
from torchsysid.support.checks import as_array

SHORT = 2500  # samples, up to which a record is too short to spare a part for judging
FIT = 2.5  # times the best training error, beyond which a model has no vote
LENGTH = 800  # of a scenario


@torch.no_grad()
def scenarios(
    models: Sequence[DynamicModel],
    records: Sequence[IOData],
    window: int,
    count: int,
    rng: np.random.Generator,
) -> tuple[list[IOData], np.ndarray]:
    """Records of the models' average run, and each model's distance from them.

    The average leaves out the outer quarters, and is missing where the rest disagree widely.

    Args:
        models: At least one.
        records: The training data, without missing inputs.
        window: The measured samples that a run starts from.
        count: How many records to make.
        rng: For the rearranging.
    """
    n, scale = max(window, *(model.warmup for model in models)), _scale(models[0])
    sources = [r for r in records if len(r) > n and not r.y[:n].isnan().all(0).any()]
    pool, trim = torch.cat([record.u for record in records]), len(models) // 4
    made, distances = [], np.zeros(len(models))
    for _ in range(count if sources else 0):
        source = sources[rng.integers(len(sources))]
        u = torch.cat([source.u[:n], _rearranged(pool, source.u[n], rng)])
        runs = np.stack([free_run(model, u, source.y[:n]) for model in models])
        middle = np.sort(runs, 0)[trim : len(models) - trim]
        with np.errstate(invalid="ignore"):
            average = np.where(middle[-1] - middle[0] < scale, middle.mean(0), np.nan)
            distances += [(rms((run - average) / scale) ** 2).mean() for run in runs]
        names = {"inputs": source.input_names, "outputs": source.output_names}
        made.append(IOData(u=u, y=np.r_[source.y[:n], average], dt=source.dt, **names))
    return made, distances


def distance(model: DynamicModel, made: Sequence[IOData]) -> float:
    """As in `scenarios`, for a further model."""
    errors = (r.y[-LENGTH:].numpy() - free_run(model, r.u, r.y[:-LENGTH]) for r in made)
    return sum((rms(part / _scale(model)) ** 2).mean() for part in errors)


def rms(errors: np.ndarray) -> np.ndarray:
    """Of each column, without its NaNs."""
    return np.sqrt(np.nansum(errors**2, 0) / np.maximum((errors == errors).sum(0), 1))


def _scale(model: DynamicModel) -> np.ndarray:
    return as_array(model.std[: model.n_y])


@torch.no_grad()
def free_run(model: DynamicModel, u: Tensor, y0: Tensor) -> np.ndarray:
    """The model's run; infinite if it fails."""
    try:
        return as_array(model.simulate(u, y0))
    except SysIdError:
        return np.full((len(u) - len(y0), model.n_y), np.inf)


def _rearranged(pool: Tensor, first: Tensor, rng: np.random.Generator) -> Tensor:
    """Stretches of the inputs, forwards or backwards, joined where they nearly meet."""
    spread, parts = pool.std(0) + 1e-300, [first[None]]
    while sum(map(len, parts)) < LENGTH:
        way = pool.flip(0) if rng.random() < 0.5 else pool
        gaps = ((way - parts[-1][-1]) / spread).norm(dim=1).numpy()
        start = int((gaps + rng.exponential(2.0, len(gaps))).argmin())
        parts.append(way[start : start + rng.integers(2, len(pool) // 8 + 3)])
    return torch.cat(parts)[:LENGTH]
