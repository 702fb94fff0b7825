"""Training on the free-run error."""

import copy
import os
from typing import TypeVar

import torch
from torch import Tensor

from torchsysid.data.record import Records
from torchsysid.data.spikes import despike
from torchsysid.dynamics.freerun import FreeRunError, cut
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.narx import NARX, count_missing
from torchsysid.dynamics.planning import concluded, free_run_plan, train_logged
from torchsysid.regressors.expansion import Expansion
from torchsysid.support import ranks
from torchsysid.support.checks import require_count, require_positive
from torchsysid.training.loss import logistic_loss

M = TypeVar("M", bound=DynamicModel)


def refine(
    model: M,
    data: Records,
    *,
    epochs: int | None = None,
    prior: float = 1.0,
    validation: Records | None = None,
    log_dir: str | os.PathLike[str] | None = None,
) -> M:
    """Train a copy of a fitted model on its free-run error, by Levenberg-Marquardt.

    The result is never worse than the start, both judged by the logistic loss at the final β.
    `info["refined"]` is false if the start was the better one.

    Args:
        model: A `NARX` with a built-in regressor, an `IV4LSSVM` or a `StateSpace`.
        data: One or several recordings.
        epochs: The most epochs on whole records; by default up to 100, fewer for large problems.
        prior: The strength of the pull towards a tame model. Raise it for short records.
        validation: Data to score in TensorBoard.
        log_dir: Where to write TensorBoard logs.
    """
    require_count("epochs", epochs)
    require_positive("prior", prior, or_zero=True)
    model.flat()
    records = model.match(data)
    screened = [despike(record) for record in records]
    guides = [record for record, _ in screened]
    with torch.inference_mode(False):
        start, trained = (copy.deepcopy(model).double().requires_grad_() for _ in range(2))
    plan = free_run_plan(trained, records, guides, epochs, prior)
    held = validation and FreeRunError(trained, cut(model.match(validation), model.lead_in))
    info = train_logged(trained, plan, validation=held, log_dir=log_dir)

    beta = trained.mean.new_tensor(info["beta"])
    after = _settled(concluded(plan), beta)
    pieces, clean = cut(records, model.lead_in), cut(guides, model.lead_in)
    before = _settled(FreeRunError(start, pieces, clean), beta)
    better = _loss(after, beta) <= _loss(before, beta)
    result, errors = (trained, after) if better else (start, before)
    if isinstance(result, NARX) and isinstance(result.regressor, Expansion):
        result.regressor.center_terms(result.rows(guides).preview.X.to(beta))
    return result.trained_on(
        guides,
        **info,
        refined=better,
        missing=sum(ranks.each(sum(map(count_missing, records)))),
        spikes=sum(ranks.each(sum(count for _, count in screened))),
        downweighted=int(ranks.total((errors.square() > beta).any(1).sum())),
    ).to(model.mean.dtype)


def _settled(objective: FreeRunError, beta: Tensor) -> Tensor:
    """The residuals once the initial states, and nothing else, have been fitted."""
    best = objective.residuals()
    for _ in range(2):
        matrix, _ = objective.normal_equations(beta)
        objective.follow(0 * matrix[-1, :-1], 1.0)
        errors = objective.residuals()
        if _loss(errors, beta) >= _loss(best, beta):
            break
        best = errors
    return best


def _loss(errors: Tensor, beta: Tensor) -> float:
    return float(ranks.total(logistic_loss(errors, beta).sum()))
