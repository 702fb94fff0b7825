"""`validate`, and the report that it returns."""

import json
import math
import os
import textwrap
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchsysid.data.record import Records
from torchsysid.data.screening import screen
from torchsysid.dynamics.model import DynamicModel
from torchsysid.errors import SettingError
from torchsysid.support import ranks
from torchsysid.support.checks import require_choice, require_count
from torchsysid.support.files import replacing
from torchsysid.validation import evidence
from torchsysid.validation.behaviour import Behaviour, behaviour
from torchsysid.validation.evidence import FREE_RUN, ONE_STEP, SCREENED
from torchsysid.validation.experiment import Experiment
from torchsysid.validation.runs import default_warmup, first_state, split
from torchsysid.validation.summary import summary_of
from torchsysid.validation.text import aligned, described, is_linear
from torchsysid.validation.verdict import Finding, judge

SUFFIXES = (".html", ".htm", ".json")
_PARTS = {
    "baseline": "linear model",
    "calibration": "band",
    "region": "check of the input's range",
    "experiment": "check of the training experiment",
}


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """How a model does on some data. Print it, show it in a notebook, or `save` it.

    Attributes:
        model: The model's kind and size in words; `baseline` is the linear model's.
        linear: Whether the model itself is linear.
        training: What its training data could show, if that is known; `testing` likewise.
        failed_records: Each `(record, output)` that the model misses much of, by position.
        warmup: The samples at the start of each stretch that only fix the state.
        scored: The number of samples after those, and `banded` how many of them have a band.
        diverged: The record and sample at which the free run is lost, if it is.
        coverage: Per output, the share of measurements inside the 90% band.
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
    unavailable: dict[str, list[str]]
    info: dict[str, Any]
    run: evidence.Run

    @cached_property
    def findings(self) -> list[Finding]:
        """The overall verdict, then the findings behind it."""
        return judge(self)

    @property
    def verdict(self) -> str:
        """The findings as one paragraph."""
        return " ".join(finding.text for finding in self.findings)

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

    def __repr__(self) -> str:
        overall, *findings = self.findings
        details = [
            textwrap.fill(text, 100, initial_indent=f"  {grade:9}", subsequent_indent=" " * 11)
            for grade, text in findings
        ]
        title = f"{self.model}, on {self.scored:,} samples after a warmup of {self.warmup}"
        return "\n".join([title, "", aligned(self.table(), left=2), "", overall.text, *details])

    def _repr_html_(self) -> str:
        from torchsysid.validation.page import render

        return render(self, standalone=False)

    def to_dict(self) -> dict[str, Any]:
        """JSON values, with `None` for any number that is not finite."""
        parts = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "run"}
        return _plain({"verdict": self.verdict, "findings": self.findings, **parts})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page or the JSON, as the suffix `.html` or `.json` says."""
        suffix = Path(path).suffix.lower()
        require_choice("A report's suffix", suffix, SUFFIXES)
        if suffix == ".json":
            text = json.dumps(self.to_dict(), allow_nan=False, ensure_ascii=False, indent=1)
        else:
            from torchsysid.validation.page import render

            text = render(self, standalone=True)
        with replacing(path) as file:
            file.write(text.encode())


@torch.no_grad()
def validate(
    model: DynamicModel, data: Records, *, warmup: int | None = None, despike: bool | None = None
) -> Report:
    """Test a fitted model on data that it was not fitted to.

    Args:
        model: A `NARX`, an `IV4LSSVM` or a `StateSpace`.
        data: One or several recordings. Missing outputs are left out, and a missing input
            starts a new stretch.
        warmup: How many samples of each stretch only fix the state. The default is 50, or a
            quarter of a short record, and never less than `model.warmup`.
        despike: Whether to look for sensor faults; by default, if the model's own fit did.
    """
    if not isinstance(model, DynamicModel):
        raise SettingError(f"validate needs a NARX or StateSpace, got {type(model).__name__}.")
    require_count("warmup", warmup, least=model.warmup)
    despike = model.despike if despike is None else despike
    screened = screen(model.match(data), despike).reviewed(model.predict)
    records, names = screened.clean, model.output_names
    warmup = default_warmup(model, records) if warmup is None else int(warmup)
    summary, pieces = summary_of(model), split(records, warmup)
    unavailable: dict[str, list[str]] = {}
    for part, reason in summary.problems.items():
        unavailable.setdefault(reason, []).append(_PARTS[part])

    with np.errstate(all="ignore"), ranks.alone():
        run = evidence.simulate_all(model, summary, screened, warmup)
        predicted, errors = evidence.predict_all(model, run, pieces, warmup)
        linear, linear_errors = evidence.predict_all(summary.baseline, run, pieces, warmup)
        scores = evidence.scores(names, FREE_RUN, run, run.simulated, run.linear)
        if run.spikes.any():
            scores += evidence.scores(names, SCREENED, run, run.simulated, run.linear)
        lost = np.flatnonzero(np.isinf(run.simulated[:, 0]))
        return Report(
            model=described(model),
            baseline=None if summary.baseline is None else described(summary.baseline),
            linear=is_linear(model),
            inputs=model.input_names,
            outputs=names,
            dt=model.dt or records[0].dt,
            warmup=warmup,
            scored=_measured(run, run.simulated),
            banded=_measured(run, run.reach),
            diverged=run.locate(lost[0]) if len(lost) else None,
            scores=scores + evidence.scores(names, ONE_STEP, run, predicted, linear),
            coverage=evidence.coverage(run),
            horizon=evidence.Horizon(np.arange(len(errors)) + 1, errors, linear_errors),
            residuals=evidence.residual_tests(model, run, predicted),
            outliers=evidence.outliers(model, run),
            excursions=evidence.excursions(model, summary.region, run) if summary.region else [],
            failed_records=evidence.failed_records(run),
            training=summary.experiment,
            testing=Experiment.of(records),
            behaviour=behaviour(model, summary, first_state(model, pieces[0].data, warmup)),
            unavailable=unavailable,
            info=dict(model.info),
            run=run,
        )


def _measured(run: evidence.Run, values: np.ndarray) -> int:
    return int((~np.isnan(run.measured) & ~np.isnan(values)).any(1).sum())


def _cells(error: float, fit: float) -> list[str]:
    if math.isfinite(error):
        return [f"{error:.4g}", f"{fit:.1f}%"]
    return ["diverged" if math.isinf(error) else "-", "-"]


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
