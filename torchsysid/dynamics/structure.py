"""The settings on which the meaning of a dynamic model's fitted tensors depends."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchsysid.data.lags import tap_names
from torchsysid.support.codec import encode
from torchsysid.support.module import FittedModule, package_class


def structure_of(model: FittedModule, facts: Mapping[str, Any]) -> dict[str, Any]:
    """Those that `model` has, for the channels in `facts`. Equivalent settings come out equal."""
    structure: dict[str, Any] = {
        "class": package_class(model),
        "regressor": package_class(model.get_submodule("regressor")),
    }
    if not facts:  # there is no fit
        return structure
    outputs, inputs = facts["outputs"], facts["inputs"]
    for name in ("order", "scale", "integrator"):
        if hasattr(model, name):
            structure[name] = encode(getattr(model, name))
    lags = getattr(model, "lags", None)
    if lags is not None:
        structure["lags"] = tap_names(lags.taps(outputs, inputs), outputs + inputs)
    delay = getattr(model, "delay", None)
    if delay is not None:
        delays = [delay] * len(inputs) if np.ndim(delay) == 0 else delay
        structure["delays"] = [int(samples) for samples in delays]
    return structure
