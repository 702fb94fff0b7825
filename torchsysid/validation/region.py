"""The region that the training data covers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from torchsysid.data.record import IOData, spans
from torchsysid.models.base import DynamicModel
from torchsysid.support.checks import as_array

MARGIN = 0.05  # of a range, by which an input may pass it and still count as inside
THIN = 0.1  # the variance of standardised inputs along a direction that was hardly explored


class Region(NamedTuple):
    """The training data's extent along each of `axes`.

    Attributes:
        axes: Columns that act on `[y, u]`: one for each channel, in its own units, and one for
            each combination of inputs that hardly varied.
        low: The least value along each; `high` the greatest.
        unit: The standard deviation that distances along each are measured in.
    """

    axes: np.ndarray
    low: np.ndarray
    high: np.ndarray
    unit: np.ndarray

    @classmethod
    def of(cls, model: DynamicModel, records: Sequence[IOData]) -> Self:
        """Measure the region, a block of samples at a time."""
        mean, std, n_y = as_array(model.mean), as_array(model.std), model.n_y
        inputs = (np.nan_to_num((block - mean) / std)[:, n_y:] for block in _blocks(records))
        variances, directions = np.linalg.eigh(
            sum(u.T @ u for u in inputs) / sum(map(len, records))
        )
        thin = np.pad(directions[:, variances < THIN], ((n_y, 0), (0, 0))) / std[:, None]
        axes = np.hstack([np.eye(len(std)), thin])
        unit = np.r_[std, np.ones(thin.shape[1])]
        return cls(axes, np.nan * unit, np.nan * unit, unit).including(records)

    def including(self, records: Sequence[IOData]) -> Self:
        """The region that also covers further recordings."""
        low, high, n_y = self.low, self.high, records[0].n_y
        thin = self.axes[n_y:, len(self.axes) :]
        for block in _blocks(records):
            along = np.hstack([block, block[:, n_y:] @ thin])
            low, high = np.fmin(low, np.fmin.reduce(along)), np.fmax(high, np.fmax.reduce(along))
        return self._replace(low=low, high=high)

    def excess(self, u: np.ndarray) -> np.ndarray:
        """How many standard deviations each input sample lies outside, along each input axis."""
        n_y = len(self.axes) - u.shape[1]
        low, high, unit = self.low[n_y:], self.high[n_y:], self.unit[n_y:]
        along = u @ self.axes[n_y:, n_y:]
        margin = MARGIN * np.maximum(high - low, unit * (np.arange(len(unit)) >= u.shape[1]))
        return np.fmax(np.maximum(low - along, along - high) - margin - 1e-6 * unit, 0) / unit


def extent(model: DynamicModel, region: Region | None) -> tuple[np.ndarray, np.ndarray]:
    """The range of each output and input in training; without a `region`, two deviations."""
    mean, std = as_array(model.mean), as_array(model.std)
    if region is None:
        return mean - 2 * std, mean + 2 * std
    return region.low[: len(mean)], region.high[: len(mean)]


def _blocks(records: Sequence[IOData]) -> Iterator[np.ndarray]:
    for record in records:
        for span in spans(len(record)):
            yield np.hstack([as_array(record.y[span]), as_array(record.u[span])])
