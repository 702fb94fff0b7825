"""How large and how slow the disturbance is that a plant was trained with."""

from typing import NamedTuple

import numpy as np

from torchsysid.metrics import rms
from torchsysid.models.base import DynamicModel
from torchsysid.validation.evidence import Run
from torchsysid.validation.summary import Summary

SLOWEST_POLE = 1 - 1e-9  # keeps a time constant finite


class DisturbanceSize(NamedTuple):
    """What is left of one output beside the plant's response, noise included, in its own units.

    Attributes:
        training: Its root mean square on the training data, if that is known.
        testing: The same on this data.
        innovation: That of the part which its own past does not foretell, on this data.
        time_constant: Of the disturbance model's slowest pole, in samples.
    """

    output: str
    training: float
    testing: float
    innovation: float
    time_constant: float


def disturbance_sizes(model: DynamicModel, summary: Summary, run: Run) -> list[DisturbanceSize]:
    """For each output; none if the plant was trained without a disturbance model."""
    if not model.disturbance.with_plant:
        return []
    training = summary.calibration.noise if summary.calibration else np.full(model.n_y, np.nan)
    poles = [np.roots(np.r_[1, -ar]) for ar in model.disturbance.arma().ar]
    radii = np.array([np.abs(own).max(initial=0) for own in poles])
    time_constants = -1 / np.log(radii.clip(max=SLOWEST_POLE))
    rows = np.c_[training, rms(run.errors), rms(run.whitened), time_constants].tolist()
    return [DisturbanceSize(name, *row) for name, row in zip(model.output_names, rows, strict=True)]
