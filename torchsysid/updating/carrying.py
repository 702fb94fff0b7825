"""The summary of an updated model: the old one, with what the new data adds to it."""

import copy
from collections.abc import Sequence

import numpy as np

from torchsysid.data.record import IOData
from torchsysid.estimation.updating import Updated
from torchsysid.models.base import DynamicModel
from torchsysid.validation.calibration import Calibrated, error_scale, sketch
from torchsysid.validation.experiment import Experiment
from torchsysid.validation.summary import Summary, keep_anchor, keep_baseline, keep_calibration


def carry_summary(
    updated: Updated,
    old: Summary,
    baseline: Updated | None,
    records: Sequence[IOData],
    changed: bool,
) -> None:
    """Fill the updated model's summary.

    Args:
        updated: The model.
        old: Its summary before the update.
        baseline: The linear model, if that could be updated too.
        records: The new data.
        changed: Whether the plant had changed, so that the model now rests on the new data.
    """
    model = updated.plant
    assert isinstance(model, DynamicModel) and old.calibration is not None
    stored = model.summary
    stored.problems = dict(old.problems)
    if old.region is not None:
        stored.keep("region", old.region.including(records)._asdict(), model.mean.device)
    if old.experiment is not None:
        stored.experiment = _combined(old.experiment, Experiment.of(records), changed)

    if baseline is not None:
        assert isinstance(baseline.plant, DynamicModel)
        keep_baseline(model, baseline.plant)
        keep_anchor(model, "baseline_anchor", baseline.anchor)
    elif old.baseline is not None:
        keep_baseline(model, old.baseline)
        keep_anchor(model, "baseline_anchor", old.baseline_anchor)

    # A short record may be quieter than the whole range is, so it never narrows the noise.
    noise, seen = old.calibration.noise, error_scale(updated.errors, model.output_spread)
    if changed:
        noise = np.fmax(noise, seen)
    calibration = old.calibration._replace(noise=noise, root=sketch(updated.anchor.root))
    stand_in = copy.deepcopy(model).requires_grad_().transition()
    keep_calibration(model, Calibrated(calibration, stand_in, updated.anchor))


def _combined(old: Experiment, new: Experiment, changed: bool) -> Experiment:
    """The better excitation of each input. Feedback in the new data counts if it was followed."""
    pairs = zip(old.excitation, new.excitation, strict=True)
    excitation = [max(pair, key=lambda each: each.levels) for pair in pairs]
    feedback = dict.fromkeys([*old.feedback, *(new.feedback if changed else [])])
    return Experiment(excitation, list(feedback))
