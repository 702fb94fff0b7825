"""Training on the free-run error."""

import copy
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.record import IOData, Records
from torchsysid.data.scaling import Scaling
from torchsysid.data.spikes import despike
from torchsysid.dynamics.freerun import HEAD, LONGEST, FreeRunError, cut
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.narx import NARX, count_missing
from torchsysid.dynamics.observer import error_sizes
from torchsysid.dynamics.stability import excess, stabilize, trim_poles
from torchsysid.dynamics.statespace import StateSpace
from torchsysid.regressors.expansion import Expansion
from torchsysid.regressors.rbfn import RBFN
from torchsysid.support import ranks
from torchsysid.support.checks import as_array, require_count, require_positive
from torchsysid.training.descent import descend
from torchsysid.training.loss import logistic_loss
from torchsysid.training.objective import Plan, Stage, assign, flatten
from torchsysid.training.prior import Prior

M = TypeVar("M", bound=DynamicModel)

MAX_RANK = 300  # of a kernel model under training
PIECES = 64  # the most pieces in a stage of short runs
PROBES = 32
DRIFT = 20  # how many times its local size an error must be to count as a drift
WORK = 4e11  # samples × parameters² that default training spends, at most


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
    info = _train(trained, plan, validation=held, log_dir=log_dir)

    beta = trained.mean.new_tensor(info["beta"])
    after = _settled(_concluded(plan), beta)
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


def rehearse(
    model: DynamicModel,
    records: Sequence[IOData],
    epochs: int,
    strength: float,
    stop: Callable[[], bool] = lambda: False,
    log_dir: str | os.PathLike[str] | None = None,
) -> FreeRunError:
    """Train in place on data without spikes, and return the last objective.

    A Trainer is only involved if there are logs to write.
    """
    plan = free_run_plan(model, records, records, epochs, strength)
    if len(plan.stages) == 1:
        plan = Plan(
            [Stage(partial(_with_probes, plan.objective()), epochs)], plan.prior, plan.tolerance
        )  # type: ignore[arg-type]
    plan.stop = stop
    if log_dir is None:
        descend(plan)
    else:
        _train(model, plan, log_dir=log_dir)
    objective = _concluded(plan)
    if isinstance(model, StateSpace):
        model.calibrate(objective.pieces, objective.states)
    return objective


def _with_probes(objective: FreeRunError) -> FreeRunError:
    """If the error is a slow drift, add short runs, and make them count as much as the long ones.

    A drift says little about the quick response, and a free initial state would absorb some of
    it, which the state cannot do in use.
    """
    model, pieces = objective.model, objective.pieces
    whole, local = error_sizes(as_array(objective.residuals()))
    if not (drifts := whole > DRIFT * (local + 1e-9)).any():
        return objective
    probes = cut(pieces, model.lead_in, HEAD, PROBES * HEAD)
    directions = None if objective.directions is None else torch.from_numpy(objective.directions)
    result = FreeRunError(model, [*pieces, *probes], None, directions, objective.guarded)
    brief = error_sizes(as_array(result.residuals()[len(objective) :]))[0]
    result.emphasis = np.where(drifts, np.fmax(whole / (brief + 1e-9), 1), 1)
    return result


def _concluded(plan: Plan) -> FreeRunError:
    """The last objective, after removing the trace of instability that its penalty lets pass."""
    objective = plan.objective()
    assert isinstance(objective, FreeRunError)
    if objective.guarded and isinstance(objective.model, StateSpace):
        trim_poles(objective.model)
    return objective


def _train(model: DynamicModel, plan: Plan, **options: Any) -> dict[str, Any]:
    from torchsysid.training.runner import train

    options["units"] = Scaling(torch.zeros_like(model.std), model.std).pick(slice(model.n_y))
    return train(model, plan, plan.epochs, names=model.output_names, optimizer="lm", **options)


@torch.no_grad()
def free_run_plan(
    model: DynamicModel,
    records: Sequence[IOData],
    guides: Sequence[IOData],
    epochs: int | None = None,
    strength: float = 1.0,
) -> Plan:
    """Lay out the free-run training of `model`; a kernel model is condensed for it first.

    Args:
        model: The model, which is trained in place.
        records: The data.
        guides: The same data with its spikes marked as missing.
        epochs: As in `refine`.
        strength: Of the prior.
    """
    if isinstance(model.regressor, RBFN) and _poles_beyond(model, 1.001):
        trial = FreeRunError(model, cut(guides, model.lead_in, LONGEST, LONGEST))
        if _strays(trial):
            stabilize(model, 0.95)
    prior = prior_of(model, guides, strength)
    if (fixed := prior.precision.isinf()).any():
        parameters = list(model.regressor.free().values())  # type: ignore[operator]
        assign(parameters, torch.where(fixed, prior.mean, flatten(parameters)))
    longest = max(ranks.each(max(map(len, records))))
    # Only Gaussian atoms are bounded, and a linear part that starts unstable may be needed.
    guarded = prior.directions is None and "linear" in model.regressor.free()  # type: ignore[operator]
    guarded = guarded and not _poles_beyond(model, 1.001 + 0.1 / longest)

    def objective(length: int, count: int | None) -> FreeRunError:
        pieces, clean = (cut(data, model.lead_in, length, count) for data in (records, guides))
        return FreeRunError(model, pieces, clean, prior.directions, guarded)

    # A run that strays has useless gradients: shorten it until it does not, then grow it back.
    stages: list[Stage] = []
    length = min(LONGEST, longest)
    first = objective(LONGEST, None)
    while length > 8 and _strays(first):
        stages.insert(0, Stage(partial(objective, length, min(PIECES * length, LONGEST)), 6))
        length = max(length // 4, 8)
        first = objective(length, min(PIECES * length, LONGEST))
    if epochs is None:
        total = sum(ranks.each(sum(map(len, records))))
        epochs = int(min(max(WORK / (total * model.n_y * len(prior.precision) ** 2), 10), 100))
    if stages:
        stages[-1] = Stage(partial(objective, LONGEST, None), epochs)
    return Plan([Stage(lambda: first, 6 if stages else epochs), *stages], prior, 1e-4)


def prior_of(model: DynamicModel, records: Sequence[IOData], strength: float) -> Prior:
    """The belief that a model is trained under; a kernel model is condensed to suit it."""
    regressor = model.regressor
    if isinstance(model, StateSpace):
        return model.belief(strength)
    if isinstance(regressor, RBFN):
        return regressor.belief(strength)
    assert isinstance(model, NARX) and isinstance(regressor, Expansion)
    directions, terms = regressor.condense(model.rows(records).preview.X.to(model.mean), MAX_RANK)
    inverse = torch.linalg.pinv(directions, rtol=1e-14)
    rho = inverse @ flatten(list(regressor.free().values()))
    sizes = torch.zeros_like(rho).index_add_(0, terms, rho.square())[terms]
    precision = torch.where(terms > 0, 1 / sizes.clamp_min(0.1), 1e-6)
    return Prior(
        torch.zeros_like(directions[:, 0]), precision, terms, strength, directions, inverse
    )


def _poles_beyond(model: DynamicModel, radius: float) -> bool:
    return excess(model.loop(), radius)[0].size > 0


def _strays(objective: FreeRunError) -> bool:
    """Whether a run overflows, or does worse than the mean would over much of its length."""
    size = objective.residuals().abs()
    counts = torch.stack([(size > 1.5).sum(), (size > 100).sum(), (size >= 0).sum()])
    large, huge, known = ranks.total(counts).tolist()
    return large > 0.3 * known or huge > 0.1 * known or any(ranks.each(objective.overflowed))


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
