"""What a model remembers of its training data, so that nothing is ever fitted to a test record."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchsysid.data.lags import Lags
from torchsysid.dynamics.transition import Transition
from torchsysid.errors import DataError, SysIdError
from torchsysid.estimation.anchor import Anchor
from torchsysid.linear.fitting import LOW_ORDER
from torchsysid.models.base import DynamicModel
from torchsysid.models.narx import NARX
from torchsysid.models.statespace import StateSpace
from torchsysid.regressors.rbfn import RBFN
from torchsysid.support import ranks
from torchsysid.support.codec import decode, encode
from torchsysid.validation.baseline import fit_baseline
from torchsysid.validation.calibration import Calibrated, Calibration, calibrate
from torchsysid.validation.experiment import Experiment
from torchsysid.validation.region import Region

UNKNOWN = "The model holds no summary of its training data, which only fit and refine leave."
MOST_ANCHORED = 1024  # parameters; the anchor of so many takes 8 MB


@dataclass(frozen=True)
class Summary:
    """Each part is `None` if it could not be made, and `problems` then says why, by its name.

    Attributes:
        region: What the training data covers.
        baseline: A linear model of the training data.
        calibration: The size of the model's errors.
        stand_in: The transition whose parameters the calibration describes.
        experiment: What the training data could show. Files of format 1 do not hold it.
        anchor: All of the uncertainty of the stand-in's parameters, which `update` starts from.
        baseline_anchor: The same for the baseline. Files of format 1 hold neither.
    """

    region: Region | None
    baseline: DynamicModel | None
    calibration: Calibration | None
    stand_in: Transition | None
    experiment: Experiment | None
    problems: dict[str, str]
    anchor: Anchor | None = None
    baseline_anchor: Anchor | None = None


def keep_baseline(model: DynamicModel, linear: DynamicModel) -> None:
    """Make a linear model of the same training data the one that reports compare with."""
    model.summary.keep("baseline", linear.state_dict(), model.mean.device)
    model.summary.baseline = encode(linear)


def keep_calibration(model: DynamicModel, calibrated: Calibrated) -> None:
    """Store what the bands and `update` need."""
    calibration, stand_in, anchor = calibrated
    model.summary.keep("calibration", calibration._asdict(), model.mean.device)
    model.summary.keep("stand_in", stand_in.state_dict() if stand_in else {}, model.mean.device)
    keep_anchor(model, "anchor", anchor)


def keep_anchor(model: DynamicModel, group: str, anchor: Anchor | None) -> None:
    """Store the model's `"anchor"` or its `"baseline_anchor"`, unless it is too large."""
    if anchor is not None and anchor.root.shape[1] <= MOST_ANCHORED:
        model.summary.keep(group, anchor._asdict(), model.mean.device)


def summarize(model: DynamicModel) -> None:
    """Fill `model.summary` from the training data, unless that is done or the data is gone."""
    stored, records, device, problems = model.summary, model.recordings, model.mean.device, {}
    if stored.problems is not None or not records:
        return

    @contextmanager
    def attempt(name: str) -> Iterator[None]:
        try:
            with torch.inference_mode(False), torch.no_grad(), np.errstate(all="ignore"):
                yield
        except Exception as error:  # a model must remain fit to save, whatever is wrong with it
            problems[name] = str(error)
            if not isinstance(error, SysIdError):
                warnings.warn(f"Unexpected {error!r} while summarising the {name}.", stacklevel=4)

    with ranks.alone():
        with attempt("region"):
            stored.keep("region", Region.of(model, records)._asdict(), device)
        with attempt("experiment"):
            stored.experiment = Experiment.of(records)
        with attempt("baseline"):
            if stored.baseline is None:
                keep_baseline(
                    model, model if _is_own_baseline(model) else fit_baseline(model, records)
                )
        with attempt("calibration"):
            linear = _baseline(model)
            keep_calibration(model, calibrate(model, records, linear))
            if linear is not None:
                with suppress(SysIdError):  # `update` then leaves the baseline as it is
                    keep_anchor(model, "baseline_anchor", calibrate(linear, records, None).anchor)
    stored.problems = problems


def summary_of(model: DynamicModel) -> Summary:
    """The model's summary, on the CPU and in float64; it is made on first need."""
    summarize(model)
    stored = model.summary
    if stored.problems is None:
        problems = dict.fromkeys(("region", "baseline", "calibration"), UNKNOWN)
        return Summary(None, None, None, None, None, problems)

    def arrays(group: str, kind: Any) -> Any:
        entries = stored.kept(group)
        return kind(**{key: value.numpy() for key, value in entries.items()}) if entries else None

    stand_in = stored.kept("stand_in")
    with torch.inference_mode(False):
        return Summary(
            arrays("region", Region),
            _baseline(model),
            arrays("calibration", Calibration),
            model.restored_transition(stand_in) if stand_in else None,
            Experiment.from_lists(stored.experiment) if stored.experiment else None,
            stored.problems,
            arrays("anchor", Anchor),
            arrays("baseline_anchor", Anchor),
        )


def linear_baseline(model: DynamicModel) -> DynamicModel:
    """The linear model of the same training data, which the model's reports compare it with."""
    summary = summary_of(model)
    if summary.baseline is None:
        raise DataError(summary.problems["baseline"])
    return summary.baseline.to(model.mean.device)


def _is_own_baseline(model: DynamicModel) -> bool:
    """A linear model of a high order would only be fitted a second time."""
    return model.wiring().live > LOW_ORDER and model.transition().is_linear


def _baseline(model: DynamicModel) -> DynamicModel | None:
    if model.summary.baseline is None:
        return None
    linear = decode(model.summary.baseline, [NARX, StateSpace, RBFN, Lags])
    linear.load_state_dict(model.summary.kept("baseline"))
    return linear
