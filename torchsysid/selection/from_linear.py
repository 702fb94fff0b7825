"""Jobs that put centres, or a tail, on a linear state-space model."""

from typing import Any

import numpy as np

from torchsysid.data.record import IOData
from torchsysid.estimation.approaches import ever_longer, ever_louder
from torchsysid.estimation.centers import Shape, with_centers
from torchsysid.estimation.linear_start import linear_start
from torchsysid.selection import tuning
from torchsysid.selection.candidate import Candidate, Job
from torchsysid.selection.holdout import Holdout
from torchsysid.selection.recipe import Recipe


def job_on(linear: Candidate, recipe: Recipe, holdout: Holdout, seed: int) -> Job:
    """The `recipe` has the order and the dead times of the `linear` candidate.

    The `seed` also draws how the job approaches a strong nonlinearity, if it has channels: from
    the quietest data if there are several levels, through short runs, or directly.
    """
    shape = Shape(recipe.size, recipe.projection, recipe.channels, recipe.tail)
    gradual = recipe.channels and np.random.default_rng(seed).random() < tuning.GRADUAL_ODDS

    def start(fold: int, records: list[IOData]) -> Any:
        model: Any = linear.models[fold]
        levels = ever_louder(records, model.lead_in) if gradual else []
        if levels:
            model = linear_start(model, levels[0], lambda *_: 0.0)
        return with_centers(model, records, shape, np.random.default_rng(seed))

    def approach(records: list[IOData]) -> list[list[IOData]]:
        lead_in = linear.models[0].lead_in
        if not gradual:
            return []
        return ever_louder(records, lead_in) or ever_longer(records, lead_in)

    epochs = tuning.CENTER_EPOCHS[holdout.length] if recipe.size else tuning.TAIL_EPOCHS
    return Job(recipe, epochs, start, approach)
