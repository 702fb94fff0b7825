"""`compare`: several models on the same samples, in one table and on one page."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.record import IOData, Records, as_records
from torchsysid.data.screening import Screened, screen
from torchsysid.errors import DataError, NotFittedError, SettingError
from torchsysid.models.base import DynamicModel
from torchsysid.support.checks import require_count
from torchsysid.validation.document import Document, plain
from torchsysid.validation.evidence import FREE_RUN, ONE_STEP, SCREENED
from torchsysid.validation.report import Report, report_on
from torchsysid.validation.results import positions, score_cells
from torchsysid.validation.runs import default_warmup
from torchsysid.validation.text import aligned

Models = Sequence[DynamicModel] | Mapping[str, DynamicModel]


class Row(NamedTuple):
    """One model's scores on one output, without the outliers; see `tsi.metrics`.

    `rmse` and `bfr` are of the free run. The RMSE is infinite if that diverges, and NaN for an
    unstable plant, which has none.
    """

    output: str
    model: str
    parameters: int
    rmse: float
    bfr: float
    one_step_rmse: float
    one_step_bfr: float


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Document):
    """Print it, show it in a notebook, or `save` it.

    Attributes:
        rows: Output by output, with the models in the order given.
        warmup: The samples at the start of each stretch that only fix each model's state.
        scored: The number of samples after those.
        reports: Each model's own report on these samples, by its name.
    """

    rows: list[Row]
    warmup: int
    scored: int
    reports: dict[str, Report]

    def table(self) -> list[list[str]]:
        """The rows as text, under a row of headings."""
        table = [["Output", "Model", "Parameters", "Free-run RMSE", "Fit", "1-step RMSE", "Fit"]]
        for row in self.rows:
            free_run = score_cells(row.rmse, row.bfr)
            one_step = score_cells(row.one_step_rmse, row.one_step_bfr)
            table.append([row.output, row.model, f"{row.parameters:,}", *free_run, *one_step])
        return table

    def __repr__(self) -> str:
        count = len(self.reports)
        title = f"{count} models, on {self.scored:,} samples after a warmup of {self.warmup}"
        verdicts = [
            [name, report.model, report.findings[0].text] for name, report in self.reports.items()
        ]
        return "\n\n".join([title, aligned(self.table(), left=2), aligned(verdicts, left=3)])

    def to_dict(self) -> dict[str, Any]:
        own = {"rows": self.rows, "warmup": self.warmup, "scored": self.scored}
        return plain(own) | {"reports": {n: r.to_dict() for n, r in self.reports.items()}}

    def _page(self, standalone: bool) -> str:
        from torchsysid.validation.comparison_page import comparison_page

        return comparison_page(self.reports, self.table(), standalone)


@torch.no_grad()
def compare(
    models: Models, data: Records, *, warmup: int | None = None, despike: bool | None = None
) -> Comparison:
    """Test fitted models on the same samples of data that they were not fitted to.

    Args:
        models: Two or more, with the same channels. A dict names them.
        data: One or several recordings, as for `validate`.
        warmup: How many samples of each stretch only fix the state. The default is the longest
            that `validate` would give any of the models.
        despike: Whether to look for sensor faults; by default, if any model's own fit did. A
            sample is left out of all scores unless one of the models predicts it.
    """
    named = _named(models)
    records = _matching(named, as_records(data))
    require_count("warmup", warmup, least=max(model.warmup for model in named.values()))
    if despike is None:
        despike = any(model.despike for model in named.values())
    screened = screen(records, despike)
    for model in named.values():
        screened = screened.reviewed(partial(_predict, model))
    if warmup is None:
        warmup = max(default_warmup(model, screened.clean) for model in named.values())

    reports = {
        name: report_on(model, _in_order_of(model, screened), int(warmup))
        for name, model in named.items()
    }
    first = next(iter(reports.values()))
    rows = []
    for o, output in enumerate(first.outputs):
        for name, report in reports.items():
            scores = _scores(report, positions(first.outputs, report.outputs)[o])
            rows.append(Row(output, name, named[name].n_parameters, *scores))
    return Comparison(rows, int(warmup), first.scored, reports)


def _named(models: Models) -> dict[str, DynamicModel]:
    if isinstance(models, Mapping):
        named = {str(name): model for name, model in models.items()}
    elif isinstance(models, list | tuple):
        named = {f"model {number}": model for number, model in enumerate(models, 1)}
    else:
        raise SettingError(f"compare needs a list or dict of models, got {type(models).__name__}.")
    if len(named) < 2:
        raise SettingError("compare needs at least two models. For one, use validate.")
    for name, model in named.items():
        if not isinstance(model, DynamicModel):
            raise SettingError(f"{name!r} is not a dynamic model, but {type(model).__name__}.")
        if not model.fitted:
            raise NotFittedError(f"{name!r} is not fitted. Call its fit first.")
    return named


def _matching(named: dict[str, DynamicModel], records: list[IOData]) -> list[IOData]:
    """The records with the first model's channels, once it is clear that they suit every model."""
    sample_times = [record.dt for record in records] + [model.dt for model in named.values()]
    dt = next(filter(None, sample_times), None)
    common = [record[:] for record in records]
    for record in common:
        record.dt = dt
    for number, (name, model) in enumerate(named.items()):
        try:
            model.match(records)
            matched = model.match(common)
        except DataError as error:
            raise DataError(f"{name!r} does not match the data. {error}") from None
        if number == 0:
            common = matched
    return common


def _predict(model: DynamicModel, record: IOData) -> Tensor:
    """With the outputs in the record's order."""
    return model.predict(record)[:, positions(record.output_names, model.output_names)]


def _in_order_of(model: DynamicModel, screened: Screened) -> Screened:
    spikes = screened.spikes.copy()
    own = positions(screened.measured[0].output_names, model.output_names)
    spikes["output"] = np.array(own)[spikes["output"]]
    return Screened(model.match(screened.measured), spikes)


def _scores(report: Report, position: int) -> tuple[float, float, float, float]:
    """An output's RMSE and fit in free run, and one step ahead."""
    own = {s.kind: (s.rmse, s.bfr) for s in report.scores if s.output == report.outputs[position]}
    free_run = own.get(SCREENED) or own.get(FREE_RUN) or (math.nan, math.nan)
    return (*free_run, *own[ONE_STEP])
