"""Short records leave many models that agree on the data and differ away from it.

Their average is better than most of them. It is evaluated on rearranged training inputs, and
serves as further data for one model of ordinary size.
"""

from collections.abc import Sequence

import numpy as np
import torch

from torchsysid.data.record import IOData
from torchsysid.dynamics.model import DynamicModel
from torchsysid.errors import SysIdError
from torchsysid.selection.holdout import Holdout, rms
from torchsysid.selection.trial import Candidate

SEATS = 8
BEHIND = 0.5  # in log error, the most that a member may be behind the best
ALIKE = 0.25  # of the best error: closer than this, two candidates are one opinion
LENGTH = 800  # of a scenario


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


@torch.no_grad()
def scenarios(
    models: Sequence[DynamicModel], holdout: Holdout, count: int, rng: np.random.Generator
) -> tuple[list[IOData], np.ndarray]:
    """Records of the models' average run, and each model's distance from them.

    The average leaves out the outer quarters, and is missing where the rest disagree widely.
    """
    n = max(holdout.window, *(model.warmup for model in models))
    sources = [r for r in holdout.records if len(r) > n and not r.y[:n].isnan().all(0).any()]
    records, distances, trim = [], np.zeros(len(models)), len(models) // 4
    for _ in range(count if sources else 0):
        source = sources[rng.integers(len(sources))]
        u = torch.cat([source.u[:n], _rearranged(holdout, source.u[n], rng)])
        runs = np.stack([_run(model, u, source.y[:n]) for model in models])
        middle = np.sort(runs, 0)[trim : len(models) - trim]
        with np.errstate(invalid="ignore"):
            average = np.where(middle[-1] - middle[0] < holdout.scale, middle.mean(0), np.nan)
            distances += [(rms((run - average) / holdout.scale) ** 2).mean() for run in runs]
        names = {"inputs": source.input_names, "outputs": source.output_names}
        records.append(IOData(u=u, y=np.r_[source.y[:n], average], dt=source.dt, **names))
    return records, distances


def distance(model: DynamicModel, records: Sequence[IOData], holdout: Holdout) -> float:
    """As in `scenarios`, for a further model."""
    errors = (r.y[-LENGTH:].numpy() - _run(model, r.u, r.y[:-LENGTH]) for r in records)
    return sum((rms(part / holdout.scale) ** 2).mean() for part in errors)


@torch.no_grad()
def _run(model: DynamicModel, u: torch.Tensor, y0: torch.Tensor) -> np.ndarray:
    try:
        return model.simulate(u, y0).numpy()
    except SysIdError:
        return np.full((LENGTH, model.n_y), np.inf)


def _rearranged(holdout: Holdout, first: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """Stretches of the inputs, forwards or backwards, joined where they nearly meet."""
    pool = torch.cat([record.u for record in holdout.records])
    spread, parts = pool.std(0) + 1e-300, [first[None]]
    while sum(map(len, parts)) < LENGTH:
        way = pool.flip(0) if rng.random() < 0.5 else pool
        gaps = ((way - parts[-1][-1]) / spread).norm(dim=1).numpy()
        start = int((gaps + rng.exponential(2.0, len(gaps))).argmin())
        parts.append(way[start : start + rng.integers(2, len(pool) // 8 + 3)])
    return torch.cat(parts)[:LENGTH]
