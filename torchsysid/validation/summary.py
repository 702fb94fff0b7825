"""What a model remembers of its training data, so that nothing is ever fitted to a test record."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.lags import Lags
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.narx import NARX
from torchsysid.errors import SysIdError
from torchsysid.regressors.base import Regressor
from torchsysid.regressors.rbfn import RBFN
from torchsysid.support import ranks
from torchsysid.support.codec import decode, encode
from torchsysid.validation.baseline import linear_baseline
from torchsysid.validation.calibration import Calibration, calibrate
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
    """

    region: Region | None
    baseline: NARX | None
    calibration: Calibration | None
    stand_in: Regressor | None
    problems: dict[str, str]


def summarize(model: DynamicModel) -> None:
    """Fill `model.summary` from the training data, unless that is done or the data is gone."""
    if model.summary.facts or not model.recordings:
        return
    records, parts = model.recordings, dict[str, Mapping[str, Any]]()
    facts: dict[str, Any] = {"problems": {}, "wide": []}

    @contextmanager
    def attempt(name: str) -> Iterator[None]:
        try:
            with torch.inference_mode(False), torch.no_grad(), np.errstate(all="ignore"):
                yield
        except Exception as error:  # a model must remain fit to save, whatever is wrong with it
            facts["problems"][name] = str(error)
            if not isinstance(error, SysIdError):
                warnings.warn(f"Unexpected {error!r} while summarising the {name}.", stacklevel=4)

    baseline = None
    with ranks.alone():
        with attempt("region"):
            parts["region"] = Region.of(model, records)._asdict()
        with attempt("baseline"):
            baseline = linear_baseline(model, records)
            parts["baseline"], facts["lags"] = baseline.state_dict(), encode(baseline.lags)
        with attempt("calibration"):
            calibration, stand_in = calibrate(model, records, baseline)
            parts["calibration"] = calibration._asdict()
            parts["stand_in"] = stand_in.state_dict() if stand_in else {}

    for part, entries in parts.items():
        for key, entry in entries.items():
            name, value = f"{part}/{key.replace('.', '/')}", torch.as_tensor(entry)
            if value.dtype == torch.float64:  # kept as integers, which model.float() leaves alone
                facts["wide"].append(name)
                value = value.view(torch.int64)
            model.summary.put(name, value.to(model.mean.device))
    model.summary.facts = facts


def summary_of(model: DynamicModel) -> Summary:
    """The model's summary, on the CPU and in float64; it is made on first need."""
    summarize(model)
    facts = model.summary.facts
    if not facts:
        problems = dict.fromkeys(("region", "baseline", "calibration"), UNKNOWN)
        return Summary(None, None, None, None, problems)

    parts: dict[str, dict[str, Tensor]] = {}
    for name, value in model.summary.named_buffers():
        part, *path = name.split("/")
        value = value.cpu().view(torch.float64) if name in facts["wide"] else value.cpu()
        parts.setdefault(part, {})[".".join(path)] = value

    def arrays(part: str, kind: Any) -> Any:
        return kind(**{k: v.numpy() for k, v in parts[part].items()}) if part in parts else None

    def module(part: str, blank: Any) -> Any:
        blank.load_state_dict(parts[part])
        return blank

    with torch.inference_mode(False):
        lags = decode(facts.get("lags"), [Lags])
        return Summary(
            arrays("region", Region),
            module("baseline", NARX(RBFN(n_centers=0, epochs=0), lags)) if lags else None,
            arrays("calibration", Calibration),
            module("stand_in", Regressor()) if "stand_in" in parts else None,
            facts["problems"],
        )
