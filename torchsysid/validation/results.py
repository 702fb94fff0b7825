"""All that `validate` has measured, before any verdict on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from torchsysid.data.record import IOData
from torchsysid.validation import evidence
from torchsysid.validation.behaviour import Behaviour
from torchsysid.validation.bode import Bode, ModelResponse, records_of
from torchsysid.validation.change import Change
from torchsysid.validation.disturbance import DisturbanceSize
from torchsysid.validation.document import NOT_IN_JSON
from torchsysid.validation.error_spectrum import ErrorSpectrum
from torchsysid.validation.evidence import SCREENED
from torchsysid.validation.experiment import Experiment
from torchsysid.validation.frf import frequency_unit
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
        run: The signals. They are not in `to_dict`.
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
    run: evidence.Run = field(metadata=NOT_IN_JSON)

    @cached_property
    def bode(self) -> Bode | None:
        """The measured frequency response, made on first need; `None` without inputs."""
        return Bode.of(self.run, self._records(self.run.screened)) if self.inputs else None

    @cached_property
    def model_response(self) -> ModelResponse | None:
        """The model's curves in the Bode plot, made on first need; `None` without inputs."""
        return self.response_beside(self.bode) if self.bode else None

    def response_beside(self, bode: Bode) -> ModelResponse:
        """The model's curves for a Bode plot of this data, which may be another report's."""
        free_run = None if self.linear or self.unstable else self._records(self.run.simulated)
        return bode.beside(self.behaviour.linearization, free_run)

    def _records(self, y: np.ndarray) -> list[IOData]:
        return records_of(self.run, y, self.inputs, self.outputs, self.dt)

    @cached_property
    def error_spectrum(self) -> ErrorSpectrum | None:
        """The spectrum of the run's error, made on first need; `None` if the run is too short."""
        return ErrorSpectrum.of(self.run, self.dt)

    def mode_table(self) -> list[list[str]]:
        """The model's modes as text, under a row of headings."""
        rows = [["Mode", f"Frequency ({frequency_unit(self.dt)})", "Damping"]]
        for number, mode in enumerate(self.behaviour.modes, 1):
            rows.append([str(number), f"{mode.frequency:.5g}", f"{100 * mode.damping:.3g}%"])
        return rows

    def table(self) -> list[list[str]]:
        """The scores as text, under a row of headings."""
        rows = [["Output", "Prediction", "RMSE", "Fit", "Linear RMSE", "Linear fit"]]
        spiky = {outlier.output for outlier in self.outliers}
        shown = [s for s in self.scores if s.kind != SCREENED or s.output in spiky]
        for s in sorted(shown, key=lambda score: self.outputs.index(score.output)):
            own, linear = score_cells(s.rmse, s.bfr), score_cells(s.linear_rmse, s.linear_bfr)
            rows.append([s.output, s.kind, *own, *linear])
        return rows


def score_cells(error: float, fit: float) -> list[str]:
    """An RMSE and its fit, as text."""
    if math.isfinite(error):
        return [f"{error:.4g}", f"{fit:.1f}%"]
    return ["diverged" if math.isinf(error) else "-", "-"]


def positions(names: Sequence[str], among: Sequence[str]) -> list[int]:
    """Where some channels lie among the same ones in another order. Unnamed ones go by position."""
    if set(names) == set(among):
        return [among.index(name) for name in names]
    return list(range(len(names)))
