"""What a model remembers of its training data, so that nothing is ever fitted to a test record."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.lags import Lags
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.narx import NARX
from torchsysid.dynamics.statespace import StateSpace
from torchsysid.errors import SysIdError
from torchsysid.regressors.base import Regressor
from torchsysid.regressors.rbfn import RBFN
from torchsysid.support import ranks
from torchsysid.support.codec import decode, encode
from torchsysid.validation.baseline import linear_baseline
from torchsysid.validation.calibration import Calibration, calibrate
from torchsysid.validation.experiment import Experiment
from torchsysid.validation.region import Region

UNKNOWN = "The model holds no summary of its training data, which only fit and refine leave."


@dataclass(frozen=True)
class Summary:
    """Each part is `None` if it could not be made, and `problems` then says why, by its name.

    Attributes:
        region: What the training data covers.
        baseline: A linear model of the training data.
        calibration: The size of the model's errors.
        stand_in: The regressor whose parameters the calibration describes.
        experiment: What the training data could show. Files of format 1 do not hold it.
    """

    region: Region | None
    baseline: DynamicModel | None
    calibration: Calibration | None
    stand_in: Regressor | None
    experiment: Experiment | None
    problems: dict[str, str]


def keep_baseline(model: DynamicModel, linear: DynamicModel) -> None:
    """Make a linear model of the same training data the one that reports compare with."""
    _keep(model, "baseline", linear.state_dict())
    model.summary.facts["baseline"] = encode(linear)


def summarize(model: DynamicModel) -> None:
    """Fill `model.summary` from the training data, unless that is done or the data is gone."""
    facts, records, problems = model.summary.facts, model.recordings, {}
    if "problems" in facts or not records:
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
            _keep(model, "region", Region.of(model, records)._asdict())
        with attempt("experiment"):
            facts["experiment"] = Experiment.of(records)
        with attempt("baseline"):
            if "baseline" not in facts:
                keep_baseline(model, linear_baseline(model, records))
        with attempt("calibration"):
            calibration, stand_in = calibrate(model, records, _baseline(model))
            _keep(model, "calibration", calibration._asdict())
            _keep(model, "stand_in", stand_in.state_dict() if stand_in else {})
    facts["problems"] = problems


def summary_of(model: DynamicModel) -> Summary:
    """The model's summary, on the CPU and in float64; it is made on first need."""
    summarize(model)
    facts = model.summary.facts
    if "problems" not in facts:
        problems = dict.fromkeys(("region", "baseline", "calibration"), UNKNOWN)
        return Summary(None, None, None, None, None, problems)

    def arrays(part: str, kind: Any) -> Any:
        entries = _kept(model, part)
        return kind(**{key: value.numpy() for key, value in entries.items()}) if entries else None

    return Summary(
        arrays("region", Region),
        _baseline(model),
        arrays("calibration", Calibration),
        _loaded(Regressor, _kept(model, "stand_in")),
        Experiment.from_lists(facts["experiment"]) if "experiment" in facts else None,
        facts["problems"],
    )


def _baseline(model: DynamicModel) -> DynamicModel | None:
    facts = model.summary.facts

    def blank() -> DynamicModel:
        if "lags" in facts:  # format 1
            return NARX(RBFN(n_centers=0, epochs=0), decode(facts["lags"], [Lags]))
        return decode(facts["baseline"], [NARX, StateSpace, RBFN, Lags])

    return _loaded(blank, _kept(model, "baseline"))


def _loaded(blank: Callable[[], Any], state: dict[str, Tensor]) -> Any:
    if not state:
        return None
    with torch.inference_mode(False):
        module = blank()
        module.load_state_dict(state)
    return module


def _keep(model: DynamicModel, part: str, entries: Mapping[str, Any]) -> None:
    """Store arrays as buffers of the summary, so that they are saved with the model."""
    for key, entry in entries.items():
        name, value = f"{part}/{key.replace('.', '/')}", torch.as_tensor(entry)
        if value.dtype == torch.float64:  # kept as integers, which model.float() leaves alone
            model.summary.facts.setdefault("wide", []).append(name)
            value = value.view(torch.int64)
        model.summary.put(name, value.to(model.mean.device))


def _kept(model: DynamicModel, part: str) -> dict[str, Tensor]:
    """The inverse of `_keep`."""
    entries = {}
    for name, value in model.summary.named_buffers():
        owner, *path = name.split("/")
        if owner == part:
            wide = name in model.summary.facts.get("wide", ())
            entries[".".join(path)] = value.cpu().view(torch.float64) if wide else value.cpu()
    return entries
