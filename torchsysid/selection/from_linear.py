"""Jobs that put centres, or a tail, on a linear state-space model."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch

from torchsysid.data.record import IOData
from torchsysid.data.scaling import Scaling
from torchsysid.errors import SysIdError
from torchsysid.estimation.approaches import ever_longer, ever_louder
from torchsysid.estimation.brief import train_briefly
from torchsysid.estimation.centers import with_centers
from torchsysid.estimation.linear_start import linear_start
from torchsysid.selection import tuning
from torchsysid.selection.candidate import Candidate, Job
from torchsysid.selection.holdout import Holdout
from torchsysid.selection.recipe import Recipe
from torchsysid.support.checks import as_array


def job_on(linear: Candidate, recipe: Recipe, holdout: Holdout, gradual: bool, seed: int) -> Job:
    """The `recipe` has the order and the dead times of the `linear` candidate.

    A `gradual` job first trains on the quieter data if there is any, and else on short runs.
    """

    def start(fold: int, records: list[IOData]) -> Any:
        model: Any = linear.models[fold]
        return with_centers(model, records, recipe.shape, np.random.default_rng(seed))

    def approach(records: list[IOData]) -> list[list[IOData]]:
        lead_in = linear.models[0].lead_in
        if not gradual:
            return []
        return ever_louder(records, lead_in) or ever_longer(records, lead_in)

    epochs = tuning.CENTER_EPOCHS[holdout.length] if recipe.size else tuning.TAIL_EPOCHS
    return Job(recipe, epochs, start, approach)


def on_quietest_data(linear: Candidate, holdout: Holdout, orders: Sequence[int]) -> Candidate:
    """The candidate's models, fitted anew to the quietest data; itself if that shows no more.

    At high levels, distortion hides weak modes and is mistaken for others. Of the rising `orders`,
    the first is taken whose error over that of the last is small beside the distortion.
    """
    levels = [ever_louder(fold.train, linear.models[0].lead_in) for fold in holdout.folds]
    if not all(levels):
        return linear

    def fitted(order: int) -> tuple[Candidate, float]:
        try:
            pairs = zip(linear.models, levels, strict=True)
            fits = [_refitted(model, order, quietest) for model, (quietest, *_) in pairs]
        except SysIdError, np.linalg.LinAlgError, torch.linalg.LinAlgError:
            return linear, np.inf
        models, errors = zip(*fits, strict=True)
        return Candidate(replace(linear.recipe, order=order), 0.0, [*models]), fmean(errors)

    highest, least_error = fitted(orders[-1])
    distortion = linear.rmse.mean()
    if not least_error < distortion:  # the plant was as good as idle
        return linear
    enough = np.hypot(least_error, tuning.NEGLIGIBLE * distortion)
    return next((c for c, error in map(fitted, orders[:-1]) if error < enough), highest)


def _refitted(model: Any, order: int, records: list[IOData]) -> tuple[Any, float]:
    """A linear model of the records, and its error relative to their own spread."""
    model = linear_start(model.with_order(order), records, lambda *_: 0.0)
    criterion = train_briefly(model, records, tuning.QUIET_EPOCHS, 1.0)
    spread = as_array(Scaling.of([record.y for record in records]).scale) / model.output_spread
    return model, criterion.rmse() / float(spread.mean())
