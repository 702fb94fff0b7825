"""Distilling several models into one.

A short record leaves many models that agree on the data and differ away from it. Their average is
better than most of them. Its runs on rearranged training inputs serve as further data for one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.record import IOData
from torchsysid.dynamics.plant import Plant
from torchsysid.dynamics.runs import free_run
from torchsysid.metrics import rms

SHORT = 2500  # samples, up to which a record is too short to spare a part for judging
POOR_FIT = 2.5  # times the best training error, beyond which a model has no part in the average
LENGTH = 800  # samples of a simulated record
JOINT = 2.0  # standard deviations: how far apart two stretches of the input typically are joined


def well_fitted(errors: Sequence[float]) -> list[int]:
    """The positions of the models, given their training errors, that are worth averaging."""
    return [i for i, error in enumerate(errors) if error <= POOR_FIT * min(errors)]


class Average(NamedTuple):
    """Records of the models' average run, and each model's `distance` from them."""

    records: list[IOData]
    distances: np.ndarray

    @classmethod
    @torch.no_grad()
    def of(
        cls,
        models: Sequence[Plant],
        data: Sequence[IOData],
        window: int,
        count: int,
        rng: np.random.Generator,
    ) -> Average:
        """The average leaves out the outer quarters, and is missing where the rest disagree widely.

        Args:
            models: At least one.
            data: The training data, without missing inputs.
            window: The measured samples that a run starts from.
            count: How many records to make.
            rng: For the rearranging.
        """
        n, scale = max(window, *(model.warmup for model in models)), models[0].output_spread
        sources = [r for r in data if len(r) > n and not r.y[:n].isnan().all(0).any()]
        inputs, trimmed = torch.cat([record.u for record in data]), len(models) // 4
        records, distances = [], np.zeros(len(models))
        for _ in range(count if sources else 0):
            source = sources[rng.integers(len(sources))]
            u = torch.cat([source.u[:n], _rearranged(inputs, source.u[n], rng)])
            runs = np.stack([free_run(model, u, source.y[:n]) for model in models])
            middle = np.sort(runs, 0)[trimmed : len(models) - trimmed]
            with np.errstate(invalid="ignore"):
                average = np.where(middle[-1] - middle[0] < scale, middle.mean(0), np.nan)
                distances += [_mean_square(run - average, scale) for run in runs]
            records.append(source.with_signals(u, torch.cat([source.y[:n], u.new_tensor(average)])))
        return cls(records, distances)

    @property
    def most_typical(self) -> int:
        """The position of the model that is nearest to the average."""
        return int(self.distances.argmin())

    def distance(self, model: Plant) -> float:
        """The standardised mean square gap to a model's runs, summed over the records."""
        gaps = (r.y[-LENGTH:].numpy() - free_run(model, r.u, r.y[:-LENGTH]) for r in self.records)
        return sum(_mean_square(gap, model.output_spread) for gap in gaps)


def _mean_square(gaps: np.ndarray, scale: np.ndarray) -> float:
    return float((rms(gaps / scale, empty=0) ** 2).mean())


def _rearranged(inputs: Tensor, first: Tensor, rng: np.random.Generator) -> Tensor:
    """Stretches of the inputs, forwards or backwards, joined where they nearly meet."""
    spread, parts = inputs.std(0) + 1e-300, [first[None]]
    while sum(map(len, parts)) < LENGTH:
        way = inputs.flip(0) if rng.random() < 0.5 else inputs
        gaps = ((way - parts[-1][-1]) / spread).norm(dim=1).numpy()
        start = int((gaps + rng.exponential(JOINT, len(gaps))).argmin())
        parts.append(way[start : start + rng.integers(2, len(inputs) // 8 + 3)])
    return torch.cat(parts)[:LENGTH]
