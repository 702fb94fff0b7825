"""What the test data shows: runs, scores, residual tests, outliers and unfamiliar inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchsysid.data.gaps import usual_spacing
from torchsysid.data.screening import Screened
from torchsysid.errors import DataError
from torchsysid.estimation.sensitivities import Stretch
from torchsysid.metrics import rms, rmse
from torchsysid.models.base import DynamicModel
from torchsysid.support.checks import as_array
from torchsysid.validation.correlation import (
    LAGS,
    Correlation,
    Signal,
    autocorrelation,
    cross_correlation,
)
from torchsysid.validation.region import Region
from torchsysid.validation.runs import Piece, ahead, run_through, split
from torchsysid.validation.summary import Summary
from torchsysid.validation.uncertainty import half_width

LEVEL = 0.9
FREE_RUN, SCREENED, ONE_STEP = "free-run", "free-run without outliers", "1-step"
STEPS, ORIGINS = 50, 1000  # the longest horizon, and the number of runs that measure it
PREDICTED_PIECES = 8  # the longest ones; estimating the state in each has a fixed cost
BAND_WORK = 2e7  # samples × outputs × parameters that get a band
EXAMINED, EXAMINED_STRETCHES = 8192, 32  # the most in which the plant's own error is estimated
ABOVE_NOISE = 2  # times a record's white noise, from which its error is the model's
JOIN = 10  # samples between two excursions that make them one


@dataclass(frozen=True)
class Run:
    """All records end to end, as `(samples, channels)` arrays with NaN where there is nothing.

    Attributes:
        starts: Where each record begins.
        simulated: The free run, infinite once it has diverged; `linear` is the baseline's.
            For an unstable plant, it is the run with the measurements fed back.
        reach: The half width of the 90% band.
        spikes: Which measurements are outliers.
        whitened: The `errors` through the disturbance model that the plant was trained with.
        stretches: What each run was given, by its first row.
    """

    starts: np.ndarray
    u: np.ndarray
    measured: np.ndarray
    simulated: np.ndarray
    linear: np.ndarray
    reach: np.ndarray
    spikes: np.ndarray
    whitened: np.ndarray
    stretches: dict[int, Stretch]

    @property
    def screened(self) -> np.ndarray:
        """The measurements without their outliers."""
        return np.where(self.spikes, np.nan, self.measured)

    @property
    def errors(self) -> np.ndarray:
        """What the run leaves of those."""
        return self.screened - self.simulated

    def rows(self) -> Iterator[tuple[slice, Stretch]]:
        """Each stretch, and where it lies."""
        for start, stretch in self.stretches.items():
            yield slice(start, start + len(stretch.u)), stretch

    def excerpt(self) -> list[tuple[slice, Stretch]]:
        """The same for the heads of the longest stretches, with at most `EXAMINED` samples."""
        parts, left = [], EXAMINED
        longest = sorted(self.rows(), key=lambda part: -len(part[1].u))[:EXAMINED_STRETCHES]
        for rows, stretch in longest:
            if count := min(left, len(stretch.u)):
                parts.append((slice(rows.start, rows.start + count), stretch.head(count)))
                left -= count
        return parts

    def locate(self, position: int) -> tuple[int, int]:
        """The record that a row belongs to, and its sample there."""
        record = int(np.searchsorted(self.starts, position, "right")) - 1
        return record, int(position - self.starts[record])


class Score(NamedTuple):
    """One output's error in one kind of prediction, and the linear model's; see `tsi.metrics`.

    The NRMSE and the fit compare it with the variation within each record.
    """

    output: str
    kind: str
    rmse: float
    nrmse: float
    bfr: float
    linear_rmse: float
    linear_bfr: float


class Horizon(NamedTuple):
    """The RMSE of predicting each number of `steps` ahead, `(steps, n_y)`."""

    steps: np.ndarray
    rmse: np.ndarray
    linear_rmse: np.ndarray


class Residuals(NamedTuple):
    """One output's tests: each residual against itself, and the free-run one against inputs.

    An input's entry is the test against its square if only that one fails. If the plant was
    trained with a disturbance model, that test is of the whitened residual.
    """

    free_run: Correlation | None
    one_step: Correlation | None
    inputs: dict[str, Correlation]


class Outlier(NamedTuple):
    """A measurement that `fit` would take for a sensor spike."""

    record: int
    sample: int
    output: str


class Excursion(NamedTuple):
    """In `start:stop`, so many `samples` lie up to `distance` standard deviations outside.

    `inputs` is empty if each is within its range, and only their combination is new.
    """

    record: int
    start: int
    stop: int
    inputs: list[str]
    distance: float
    samples: int


def simulate_all(model: DynamicModel, summary: Summary, data: Screened, warmup: int) -> Run:
    """Run the model and its baseline through every stretch without missing inputs."""
    records, pieces = data.measured, split(data.clean, warmup)
    if not pieces:
        raise DataError(
            f"No stretch of the data without missing inputs has a measured output after the "
            f"{warmup} samples of the warmup. Pass a longer record, or a shorter warmup=."
        )
    u, y = (np.concatenate([as_array(getattr(r, side)) for r in records]) for side in "uy")
    screened = np.concatenate([as_array(record.y) for record in data.clean])
    simulated, linear, reach, whitened = np.full((4, *y.shape), np.nan)
    budget, stretches, unstable = 0, {}, model.disturbance.unstable
    if summary.calibration and not unstable:
        budget = int(BAND_WORK / (model.n_y * (len(summary.calibration.root) + 1)))
    for start, piece in pieces:
        scored = slice(start + warmup, start + len(piece))
        simulated[scored], stretch = run_through(model, piece, warmup)
        stretches[scored.start], state = stretch, stretch.state
        whitened[scored] = model.disturbance.whitened(stretch.y - simulated[scored])
        if summary.baseline is not None and not unstable:
            linear[scored], _ = run_through(summary.baseline, piece, warmup)
        if count := min(budget, int(np.isfinite(simulated[scored, 0]).sum())):
            reach[scored][:count] = half_width(model, summary, state, u[scored][:count], LEVEL)
            budget -= count
    starts = np.cumsum([0, *map(len, records[:-1])])
    spikes = np.isnan(screened) & ~np.isnan(y)
    return Run(starts, u, y, simulated, linear, reach, spikes, whitened, stretches)


def predict_all(
    model: DynamicModel | None, run: Run, pieces: Sequence[Piece], warmup: int
) -> tuple[np.ndarray, np.ndarray]:
    """The one-step predictions, laid out like `run`, and the RMSE at each horizon."""
    measured = run.screened
    predicted = np.full_like(measured, np.nan)
    pieces = sorted(pieces, key=lambda piece: len(piece.data))[-PREDICTED_PIECES:]
    total, errors = sum(len(piece.data) for piece in pieces), []
    steps = int(np.clip((len(pieces[-1].data) - warmup) // 4, 1, STEPS))
    if model is None:
        return predicted, np.full((steps, measured.shape[1]), np.nan)
    for start, piece in pieces:
        span = slice(start, start + len(piece))
        first, later = ahead(model, piece, warmup, steps, 1 + ORIGINS * len(piece) // total)
        predicted[span][warmup:] = measured[span][warmup:] - first
        errors.append(later)
    return predicted, rms(np.concatenate(errors))


def scores(
    names: Sequence[str], kind: str, run: Run, own: np.ndarray, linear: np.ndarray
) -> list[Score]:
    """Score both models on the samples that the first has predicted."""
    measured = np.where(np.isnan(own), np.nan, run.measured if kind == FREE_RUN else run.screened)
    errors = np.array([as_array(rmse(measured, modelled)) for modelled in (own, linear)])
    return _scores(names, kind, run, measured, errors)


def free_run_scores(names: Sequence[str], run: Run) -> list[Score]:
    """With the outliers and, if there are any, without."""
    kinds = (FREE_RUN, SCREENED) if run.spikes.any() else (FREE_RUN,)
    return [s for kind in kinds for s in scores(names, kind, run, run.simulated, run.linear)]


def scores_ahead(names: Sequence[str], run: Run, horizon: Horizon, samples: float) -> list[Score]:
    """Of predicting about so many `samples` ahead; none if the horizon is a single step."""
    steps = int(min(max(np.nan_to_num(samples), 2), len(horizon.steps)))
    if steps == 1:
        return []
    errors = np.array([horizon.rmse[steps - 1], horizon.linear_rmse[steps - 1]])
    return _scores(names, f"{steps}-step", run, run.screened, errors)


def _scores(
    names: Sequence[str], kind: str, run: Run, measured: np.ndarray, errors: np.ndarray
) -> list[Score]:
    """From the `(2, n_y)` RMSE of the model and of the linear model."""
    variation = rms(np.concatenate([_centred(y) for y in np.split(measured, run.starts[1:])]))
    relative = np.where(errors == 0, 0, errors / variation)
    fits = 100 * np.maximum(1 - relative, 0)
    rows = np.array([errors[0], relative[0], fits[0], errors[1], fits[1]]).T.tolist()
    return [Score(name, kind, *row) for name, row in zip(names, rows, strict=True)]


def failed_records(run: Run) -> list[tuple[int, int]]:
    """Of several records, each record and output of which over half of the variation is missed."""
    failed = []
    measured = np.where(np.isnan(run.simulated), np.nan, run.screened)
    parts = (np.split(signal, run.starts[1:]) for signal in (measured, measured - run.simulated))
    for record, (y, errors) in enumerate(zip(*parts, strict=True)):
        missed, white_noise = rms(_centred(errors)), rms(np.diff(errors, axis=0)) / 2**0.5
        fails = (missed > rms(_centred(y)) / 2) & (missed > ABOVE_NOISE * white_noise)
        failed += [(record, int(output)) for output in np.flatnonzero(fails)]
    return failed if len(run.starts) > 1 else []


def _centred(y: np.ndarray) -> np.ndarray:
    return y - np.nansum(y, 0) / (~np.isnan(y)).sum(0)


def residual_tests(model: DynamicModel, run: Run, predicted: np.ndarray) -> list[Residuals]:
    """The correlation tests of each output. Up to lag 25, no pair of samples spans two records."""

    def apart(signals: np.ndarray) -> Iterator[Signal]:
        return map(Signal, np.insert(signals, run.starts[1:].repeat(LAGS), np.nan, 0).T)

    inputs = dict(zip(model.input_names, apart(run.u), strict=True))
    squares = {name: u.squared() for name, u in inputs.items()}
    n_y, cross_tests, tests = model.n_y, 2 * model.n_y * model.n_u, []
    residuals = map(apart, (run.errors, run.whitened, run.screened - predicted))
    for free, white, one_step in zip(*residuals, strict=True):
        traces = {}
        for name in inputs:
            both = (cross_correlation(white, u[name], cross_tests) for u in (inputs, squares))
            if found := [test for test in both if test]:
                traces[name] = max(found, key=lambda test: test.significant)
        spacing = usual_spacing(free.values)
        own = autocorrelation(free, n_y, spacing), autocorrelation(one_step, n_y, spacing)
        tests.append(Residuals(*own, traces))
    return tests


def coverage(run: Run) -> np.ndarray:
    """Per output, the share of the measurements with a band that lie inside it."""
    margin = run.reach - np.abs(run.errors)
    return (margin >= 0).sum(0) / np.isfinite(margin).sum(0)


def outliers(model: DynamicModel, run: Run) -> list[Outlier]:
    """The measurements that look like sensor spikes."""
    return [Outlier(*run.locate(k), model.output_names[o]) for k, o in np.argwhere(run.spikes)]


def excursions(model: DynamicModel, region: Region, run: Run) -> list[Excursion]:
    """The stretches in which the input is outside the region of the training data."""
    found = []
    for record, excess in enumerate(np.split(region.excess(run.u), run.starts[1:])):
        outside = np.flatnonzero(excess.any(1))
        for rows in np.split(outside, np.flatnonzero(np.diff(outside) > JOIN) + 1):
            if len(rows):
                peak = excess[rows].max(0)
                names = [name for name, far in zip(model.input_names, peak, strict=False) if far]
                span = int(rows[0]), int(rows[-1]) + 1
                found.append(Excursion(record, *span, names, float(peak.max()), len(rows)))
    return found
