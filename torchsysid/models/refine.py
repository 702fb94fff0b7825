"""`refine`: training a fitted model on its free-run error."""

import copy
import os
from typing import Any

import torch

from torchsysid.data.record import Records
from torchsysid.data.screening import screen
from torchsysid.dynamics.disturbance import require_order
from torchsysid.errors import SettingError
from torchsysid.estimation.disturbances import (
    allow_instability,
    is_unstable,
    refit_predictor,
    train_with_disturbances,
)
from torchsysid.estimation.refining import Refining, Trained
from torchsysid.models.base import DynamicModel
from torchsysid.support.checks import require_count, require_positive
from torchsysid.support.module import in_precision_of


def refine[M: DynamicModel](
    model: M,
    data: Records,
    *,
    noise: int | None = None,
    epochs: int | None = None,
    prior: float | None = None,
    validation: Records | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    despike: bool | None = None,
) -> M:
    """Train a copy of a fitted model on its free-run error, by Levenberg-Marquardt.

    The result is whichever is expected to do best on fresh data: the trained model, or the start,
    in which case `info["refined"]` is false. Parameters that do not require gradients stay.

    Args:
        model: Any fitted model, also a `NARX` around a module of your own.
        data: One or several recordings.
        noise: The order of a disturbance model to train with the plant, on the prediction errors:
            1 suits drift and feedback. By default it is as in the model's last training.
        epochs: The most epochs on whole records; by default up to 100, fewer for large problems.
        prior: The strength of the regularisation. By default it is chosen, as `info["prior"]`.
        validation: Data to score in TensorBoard.
        log_dir: Where to write TensorBoard logs.
        despike: Whether sensor faults count as missing; by default as in the model's own `fit`.
    """
    refining = refining_of(model, data, epochs, prior, despike, noise)
    held = None if validation is None else model.match(validation)
    result = labelled(refining, refining.run(held, log_dir))
    result.despike = model.despike if despike is None else despike
    return result


def refining_of(
    model: DynamicModel,
    data: Records,
    epochs: int | None = None,
    prior: float | None = None,
    despike: bool | None = None,
    noise: int | None = None,
) -> Refining:
    """The training that `refine` runs."""
    if not isinstance(model, DynamicModel):
        raise SettingError(f"refine needs a NARX or StateSpace, got {type(model).__name__}.")
    require_count("epochs", epochs)
    require_order(noise)
    require_positive("prior", prior, or_zero=True)
    despike = model.despike if despike is None else despike
    screened = screen(model.match(data), despike).reviewed(model.predict)
    if noise is not None:
        with torch.inference_mode(False):
            model = copy.deepcopy(model)
        train_with_disturbances(model, noise)
        if noise and not model.disturbance.unstable and is_unstable(model, screened.clean):
            allow_instability(model)
    return Refining(model, screened, epochs, prior)


def labelled(refining: Refining, trained: Trained) -> Any:
    """The trained model, in its start's precision and with its `info` filled in."""
    model, screened = trained.plant, refining.screened
    assert isinstance(model, DynamicModel)
    model.trained_on(
        screened.clean,
        epochs=trained.epochs,
        beta=trained.beta.tolist(),
        refined=trained.refined,
        downweighted=trained.downweighted,
        prior=refining.strength,
        simulated_records=refining.simulated_count or model.fit_info.simulated_records,
    )
    refit_predictor(model, screened.clean)
    if not refining.guarded:  # only now is there a model to look at the spikes with
        screened = screened.reviewed(model.predict)
        model.recordings = screened.clean
    model.note(**screened.counts())
    return in_precision_of(refining.start, model.to(refining.start.mean.dtype))
