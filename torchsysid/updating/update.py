"""`update`: deciding whether the plant has changed, and training on the new data accordingly."""

import copy

import numpy as np
import torch

from torchsysid.data.pieces import cut
from torchsysid.data.record import Records
from torchsysid.data.screening import screen
from torchsysid.errors import DataError, DivergenceError, SettingError
from torchsysid.estimation.criterion import FreeRunCriterion
from torchsysid.estimation.sensitivities import white_size
from torchsysid.estimation.updating import Task, Updated, train_anchored
from torchsysid.metrics import rms
from torchsysid.models.base import DynamicModel
from torchsysid.support import ranks
from torchsysid.support.module import in_precision_of
from torchsysid.training.objective import trainable
from torchsysid.updating.anchoring import anchor_of, trainable_copy
from torchsysid.updating.carrying import carry_summary
from torchsysid.updating.gains import can_rescale, fit_gains, spans_the_range
from torchsysid.validation.change import OVER_MISFIT, usual_misfit
from torchsysid.validation.region import extent
from torchsysid.validation.runs import RUNAWAY, split
from torchsysid.validation.summary import Summary, summary_of

FEWEST = 10  # measured samples after the warmup
# In -2 log likelihood: what a change must gain over none, and what each gain and offset costs.
THRESHOLD, PER_UNKNOWN = 15.0, 6.0
# The most by which data of a narrow range outweighs all the old data. With more, the last few
# percent of fit in that range would be paid for in all the others.
LOCAL_WEIGHT = 5.0
OVER_LOCAL_MISFIT = 3.0  # as `OVER_MISFIT`, for a narrow range, where the misfit may be at its peak
NOISIER = 1.2  # times the training errors, from which the new data's noise is estimated afresh


@torch.no_grad()
def update[M: DynamicModel](model: M, data: Records, *, despike: bool | None = None) -> M:
    """A new model: what `data` shows, and otherwise what `model` knew. The old data is not needed.

    If the plant is as it was, the new data is added to the old. If it has changed, the model
    follows it, and `info["changed"]` is true. Its structure and its disturbance model stay, and so
    do parameters that do not require gradients.

    Args:
        model: Any fitted model, also one from `load` or from an earlier `update`.
        data: One or several new recordings, all of the plant as it is now.
        despike: Whether sensor faults count as missing; by default as in the model's own `fit`.
    """
    if not isinstance(model, DynamicModel):
        raise SettingError(f"update needs a NARX or StateSpace, got {type(model).__name__}.")
    despike = model.despike if despike is None else despike
    screened = screen(model.match(data), despike).reviewed(model.predict)
    records = [record.to("cpu") for record in screened.clean]
    if sum(len(piece.data) - model.warmup for piece in split(records, model.warmup)) < FEWEST:
        raise DataError(
            f"update needs at least {FEWEST} samples with their inputs and a measured output, "
            f"after the model's warmup of {model.warmup}."
        )
    trainable(model.parameters())
    summary = summary_of(model)
    with ranks.alone(), torch.inference_mode(False), torch.no_grad(), np.errstate(all="ignore"):
        anchor = anchor_of(summary)
        task = Task(anchor, extent(model, summary.region), records, anchor.independent_error)
        updated, changed = _likeliest(trainable_copy(model, summary), task, summary)
        if not (rms(updated.errors, empty=0) < RUNAWAY * model.output_spread).all():
            raise DivergenceError("The model diverges on the new data, so it cannot learn from it.")
        carry_summary(updated, summary, _baseline(summary, task, changed), records, changed)
        result = updated.plant
        assert isinstance(result, type(model))
        result.note(updates=(model.fit_info.updates or 0) + 1, changed=changed, **screened.counts())
        return in_precision_of(model, result).to(model.mean.device).train(model.training)


def _likeliest(start: DynamicModel, task: Task, summary: Summary) -> tuple[Updated, bool]:
    """The model of an unchanged plant or of a changed one, and which it is."""
    errors = np.concatenate(FreeRunCriterion(start, cut(task.records, start.lead_in)).errors())
    if (white_size(errors) > NOISIER * task.anchor.error_size).any():
        task = _with_present_noise(start, task)
    same = train_anchored(copy.deepcopy(start), task, most_forgetting=0)
    # Errors that are white may still be a change, under a white input. The evidence then decides.
    systematic = np.sqrt(np.fmax(rms(errors) ** 2 - white_size(errors) ** 2, 0))
    factor = OVER_MISFIT if spans_the_range(start, task.records) else OVER_LOCAL_MISFIT
    if (systematic >= factor * usual_misfit(start, summary, errors)).any():
        changed = _of_changed_plant(start, task)
        if changed.loss < same.loss - THRESHOLD:
            return changed, True
    return same, False


def _with_present_noise(start: DynamicModel, task: Task) -> Task:
    """The sensors may have become noisier. What no change of the plant explains shows that."""
    errors = train_anchored(copy.deepcopy(start), task, np.inf).errors
    noise = np.fmin(white_size(errors), rms(start.disturbance.whitened(errors)))
    return task._replace(error_size=np.fmax(task.error_size, noise))


def _of_changed_plant(start: DynamicModel, task: Task) -> Updated:
    """The likeliest change: of the parameters alone, or after one of the gains and offsets."""
    if not spans_the_range(start, task.records):
        most = LOCAL_WEIGHT * float(task.anchor.samples[0]) / sum(map(len, task.records))
        return train_anchored(copy.deepcopy(start), task, most)
    options = [train_anchored(copy.deepcopy(start), task, np.inf)]
    for inputs_too in (False, True) if can_rescale(start) else ():
        rescaled = copy.deepcopy(start)
        fit_gains(rescaled, task.records, task.error_size, inputs_too)
        option = train_anchored(rescaled, task, np.inf)
        unknowns = 2 * (start.n_y + start.n_u * inputs_too)
        options.append(option._replace(loss=option.loss + PER_UNKNOWN * unknowns))
    return min(options, key=lambda option: np.nan_to_num(option.loss, nan=np.inf))


def _baseline(summary: Summary, task: Task, changed: bool) -> Updated | None:
    """The linear model that reports compare with must learn from the same data."""
    anchor = summary.baseline_anchor
    if summary.baseline is None or anchor is None:
        return None
    start = trainable_copy(summary.baseline)
    task = task._replace(anchor=anchor, error_size=anchor.independent_error)
    try:
        return _of_changed_plant(start, task) if changed else train_anchored(start, task, 0)
    except DataError:  # its warmup may be longer than the model's
        return None
