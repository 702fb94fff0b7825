"""All that `validate` has measured, before any verdict on it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchsysid.validation import evidence
from torchsysid.validation.behaviour import Behaviour
from torchsysid.validation.change import Change
from torchsysid.validation.disturbance import DisturbanceSize
from torchsysid.validation.evidence import SCREENED
from torchsysid.validation.experiment import Experiment
from torchsysid.validation.plant_error import PlantError


@dataclass(frozen=True, repr=False, eq=False)
class Results:
    """How a model does on some data.

    Attributes:
        model: The model's kind and size in words; `baseline` is the linear model's.
        linear: Whether the model itself is linear.
        training: What its training data could show, if that is known; `testing` likewise.
        failed_records: Each `(record, output)` that the model misses much of, by position.
        warmup: The samples at the start of each stretch that only fix the state.
        scored: The number of samples after those, and `banded` how many of them have a band.
        diverged: The record and sample at which the free run is lost, if it is.
        coverage: Per output, the share of measurements inside the 90% band.
        unstable: Whether the plant is, so that it has no free run and is judged by prediction.
        disturbances: For each output, if the plant was trained with a disturbance model.
        plant_errors: Likewise, the part of the error that is the plant's own.
        changes: The outputs on which the plant has changed since training; `None` if that could
            not be tested.
        unavailable: For each reason, the parts that could not be made.
        info: The model's own account of its fit.
        run: The signals. Unlike all else, they are not in `to_dict`.
    """

    model: str
    baseline: str | None
    linear: bool
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    dt: float | None
    warmup: int
    scored: int
    banded: int
    diverged: tuple[int, int] | None
    scores: list[evidence.Score]
    coverage: np.ndarray
    horizon: evidence.Horizon
    residuals: list[evidence.Residuals]
    outliers: list[evidence.Outlier]
    excursions: list[evidence.Excursion]
    failed_records: list[tuple[int, int]]
    training: Experiment | None
    testing: Experiment
    behaviour: Behaviour
    unstable: bool
    disturbances: list[DisturbanceSize]
    plant_errors: list[PlantError]
    changes: list[Change] | None
    unavailable: dict[str, list[str]]
    info: dict[str, Any]
    run: evidence.Run

    def table(self) -> list[list[str]]:
        """The scores as text, under a row of headings."""
        rows = [["Output", "Prediction", "RMSE", "Fit", "Linear RMSE", "Linear fit"]]
        spiky = {outlier.output for outlier in self.outliers}
        shown = [s for s in self.scores if s.kind != SCREENED or s.output in spiky]
        for s in sorted(shown, key=lambda score: self.outputs.index(score.output)):
            rows.append(
                [s.output, s.kind, *_cells(s.rmse, s.bfr), *_cells(s.linear_rmse, s.linear_bfr)]
            )
        return rows


def _cells(error: float, fit: float) -> list[str]:
    if math.isfinite(error):
        return [f"{error:.4g}", f"{fit:.1f}%"]
    return ["diverged" if math.isinf(error) else "-", "-"]
