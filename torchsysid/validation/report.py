"""`validate`, and the report that it returns."""

import textwrap
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from torchsysid.data.record import Records
from torchsysid.data.screening import Screened, screen
from torchsysid.errors import SettingError
from torchsysid.models.base import DynamicModel
from torchsysid.support import ranks
from torchsysid.support.checks import require_count
from torchsysid.validation import evidence
from torchsysid.validation.behaviour import behaviour
from torchsysid.validation.change import Change, find_changes
from torchsysid.validation.disturbance import disturbance_sizes
from torchsysid.validation.document import Document, plain
from torchsysid.validation.evidence import ONE_STEP
from torchsysid.validation.experiment import Experiment
from torchsysid.validation.findings import Finding
from torchsysid.validation.plant_error import PlantError, plant_errors
from torchsysid.validation.results import Results
from torchsysid.validation.runs import default_warmup, first_state, split
from torchsysid.validation.summary import Summary, summary_of
from torchsysid.validation.text import aligned
from torchsysid.validation.uncertainty import run_uncertainty
from torchsysid.validation.verdict import judge

PRINTED_MODES = 20  # the page and the JSON have them all
_PARTS = {
    "baseline": "linear model",
    "calibration": "band",
    "region": "check of the input's range",
    "experiment": "check of the training experiment",
}


@dataclass(frozen=True, repr=False, eq=False)
class Report(Results, Document):
    """The results with their verdict. Print it, show it in a notebook, or `save` it."""

    @cached_property
    def findings(self) -> list[Finding]:
        """The overall verdict, then the findings behind it."""
        return judge(self)

    @property
    def verdict(self) -> str:
        """The findings as one paragraph."""
        return " ".join(finding.text for finding in self.findings)

    def __repr__(self) -> str:
        overall, *findings = self.findings
        details = [
            textwrap.fill(text, 100, initial_indent=f"  {grade:9}", subsequent_indent=" " * 11)
            for grade, text in findings
        ]
        title = f"{self.model}, on {self.scored:,} samples after a warmup of {self.warmup}"
        parts = [title, aligned(self.table(), left=2)]
        if self.behaviour.modes:
            parts.append(self._printed_modes())
        return "\n\n".join([*parts, "\n".join([overall.text, *details])])

    def _printed_modes(self) -> str:
        table = aligned(self.mode_table()[: 1 + PRINTED_MODES], left=1)
        further = len(self.behaviour.modes) - PRINTED_MODES
        return f"{table}\nand {further} more" if further > 0 else table

    def to_dict(self) -> dict[str, Any]:
        return plain({"verdict": self.verdict, "findings": self.findings}) | plain(self)

    def _page(self, standalone: bool) -> str:
        from torchsysid.validation.page import report_page

        return report_page(self, self.findings, standalone)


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
    warmup = default_warmup(model, screened.clean) if warmup is None else int(warmup)
    return report_on(model, screened, warmup)


def report_on(model: DynamicModel, screened: Screened, warmup: int) -> Report:
    """`validate`, on data that has the model's channels and has been screened."""
    records, names = screened.clean, model.output_names
    dt = model.dt or records[0].dt
    summary, pieces = summary_of(model), split(records, warmup)
    unavailable: dict[str, list[str]] = {}
    for part, reason in summary.problems.items():
        unavailable.setdefault(reason, []).append(_PARTS[part])

    with np.errstate(all="ignore"), ranks.alone():
        run = evidence.simulate_all(model, summary, screened, warmup)
        predicted, errors = evidence.predict_all(model, run, pieces, warmup)
        linear, linear_errors = evidence.predict_all(summary.baseline, run, pieces, warmup)
        horizon = evidence.Horizon(np.arange(len(errors)) + 1, errors, linear_errors)
        probed = behaviour(model, summary, first_state(model, pieces[0].data, warmup), dt)
        scores = evidence.scores(names, ONE_STEP, run, predicted, linear)
        if model.disturbance.unstable:
            scores += evidence.scores_ahead(names, run, horizon, probed.doubling_time)
        else:
            scores = evidence.free_run_scores(names, run) + scores
        lost = np.flatnonzero(np.isinf(run.simulated[:, 0]))
        own_errors, changes = ([], None) if len(lost) else _plant_itself(model, summary, run)
        return Report(
            model=model.describe(),
            baseline=None if summary.baseline is None else summary.baseline.describe(),
            linear=model.transition().is_linear,
            inputs=model.input_names,
            outputs=names,
            dt=dt,
            warmup=warmup,
            scored=_measured(run, run.simulated),
            banded=_measured(run, run.reach),
            diverged=run.locate(lost[0]) if len(lost) else None,
            scores=scores,
            coverage=evidence.coverage(run),
            horizon=horizon,
            residuals=evidence.residual_tests(model, run, predicted),
            outliers=evidence.outliers(model, run),
            excursions=evidence.excursions(model, summary.region, run) if summary.region else [],
            failed_records=evidence.failed_records(run),
            training=summary.experiment,
            testing=Experiment.of(records),
            behaviour=probed,
            unstable=model.disturbance.unstable,
            disturbances=disturbance_sizes(model, summary, run),
            plant_errors=own_errors,
            changes=changes,
            unavailable=unavailable,
            info=model.info,
            run=run,
        )


def _plant_itself(
    model: DynamicModel, summary: Summary, run: evidence.Run
) -> tuple[list[PlantError], list[Change] | None]:
    """Its own error under a disturbance, and its changes; both show in its response to inputs."""
    if not model.n_u:
        return [], None
    uncertainty = run_uncertainty(model, summary, [part for _, part in run.excerpt()])
    errors = plant_errors(model, run, uncertainty.response) if model.disturbance.with_plant else []
    return errors, find_changes(model, summary, run, uncertainty) if summary.calibration else None


def _measured(run: evidence.Run, values: np.ndarray) -> int:
    return int((~np.isnan(run.measured) & ~np.isnan(values)).any(1).sum())
