"""Training on the free-run error, with the regularisation that the data calls for."""

import copy
import math
import os
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchsysid.data.record import IOData, Records
from torchsysid.data.rest import resting_samples, with_longer_rest
from torchsysid.data.screening import Screened, screen
from torchsysid.dynamics.freerun import FreeRunError, cut
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.narx import NARX
from torchsysid.dynamics.planning import concluded, free_run_plan, train_logged
from torchsysid.dynamics.shuffled import ShuffledRuns
from torchsysid.regressors.expansion import Expansion
from torchsysid.support import ranks
from torchsysid.support.checks import require_count, require_positive
from torchsysid.support.threads import workers
from torchsysid.training.descent import descend, noise_level
from torchsysid.training.loss import logistic_loss
from torchsysid.training.objective import flatten, trainable

M = TypeVar("M", bound=DynamicModel)

STRENGTHS = (1.0, 3.0, 9.0, 27.0, 81.0)  # of the prior; at the last, most networks turn linear
AMPLE = 60  # measured values for each parameter, from which no model can go astray
# What each effective parameter adds to the log loss, times the number of values. Akaike's 2 holds
# for a linear model; a network that also places its centres fits more noise than that.
CHARGE = 4.0
OPTIMISM = 0.08  # the charge from which a stronger prior is worth trying
START_CHARGE = CHARGE - 2  # so training must gain Akaike's 2 even over a start from other data


class Trained(NamedTuple):
    """A model after training, with its `errors` on the data, their cut-off and its `epochs`.

    Attributes:
        effective: The number of parameters that the data determines, and not the prior.
    """

    model: Any
    errors: Tensor
    beta: Tensor
    effective: float
    epochs: int


def refine(
    model: M,
    data: Records,
    *,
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
        model: A `NARX` with a built-in regressor, an `IV4LSSVM` or a `StateSpace`.
        data: One or several recordings.
        epochs: The most epochs on whole records; by default up to 100, fewer for large problems.
        prior: The strength of the regularisation. By default it is chosen, as `info["prior"]`.
        validation: Data to score in TensorBoard.
        log_dir: Where to write TensorBoard logs.
        despike: Whether sensor faults count as missing; by default as in the model's own `fit`.
    """
    require_count("epochs", epochs)
    require_positive("prior", prior, or_zero=True)
    model.require_compilable("refine")
    trainable(model.parameters())
    despike = model.despike if despike is None else despike
    screened = screen(model.match(data), despike).reviewed(model.predict)

    logs = {"validation": validation, "log_dir": log_dir}
    strength = STRENGTHS[0] if prior is None else prior
    values = sum(_values(record.y) for record in screened.clean)
    if sum(ranks.each(values)) >= AMPLE * sum(p.numel() for p in model.parameters()):
        trained = first = train_copy(model, screened, epochs, strength, **logs)
        reliable = True
    else:
        with workers():
            check = ShuffledRuns(model, screened.clean)
            trained = first = train_copy(model, screened, epochs, strength)
            reliable = check.passes(first.model)
            overfits = CHARGE * first.effective > OPTIMISM * sum(ranks.each(values))
            if prior is None and (overfits or not reliable):
                tried = _stronger_priors(
                    model, screened, epochs, check, first if reliable else None
                )
                if tried:
                    strength, reliable = _best_strength(tried), True
                    trained = tried[strength]
        if log_dir is not None:  # the logs show the one training that counts
            trained = train_copy(model, screened, epochs, strength, **logs)

    start = untrained_copy(model, screened, trained)
    before = _expected_loss(start.errors, trained.beta, START_CHARGE * first.effective)
    after = _expected_loss(trained.errors, trained.beta, CHARGE * trained.effective)
    refined = reliable and after <= before
    result = labelled(trained if refined else start, screened, refined)
    result.despike = despike
    return result.trained_on(screened.clean, prior=strength, **screened.counts()).to(
        model.mean.dtype
    )


def train_copy(
    model: DynamicModel, screened: Screened, epochs: int | None, strength: float, **logs: Any
) -> Trained:
    """Train a float64 copy. With `validation=` and `log_dir=`, a Trainer runs the epochs."""
    twin = _double(model)
    plan = free_run_plan(twin, *_training_data(screened), epochs, strength)
    if logs:
        held = logs["validation"] and cut(model.match(logs["validation"]), model.lead_in)
        logs["validation"] = held and FreeRunError(twin, held)
        info = train_logged(twin, plan, **logs)
    else:
        info = descend(plan)
    beta, objective = twin.mean.new_tensor(info["beta"]), concluded(plan)
    errors, normal = _settled(objective, beta)
    assert plan.prior is not None
    noise = noise_level(objective, objective.sample(errors), beta)
    effective = plan.prior.effective(flatten(objective.parameters), normal, noise)
    return Trained(twin, errors, beta, effective, info["epochs"])


def untrained_copy(model: DynamicModel, screened: Screened, like: Trained) -> Trained:
    """A float64 copy as it is, to compare with a trained one."""
    twin = _double(model)
    pieces, clean = (cut(records, model.lead_in) for records in _training_data(screened))
    errors, _ = _settled(FreeRunError(twin, pieces, clean), like.beta)
    return like._replace(model=twin, errors=errors)


def labelled(outcome: Trained, screened: Screened, refined: bool) -> Any:
    """The model, with its terms centred and its `info` filled in."""
    model = outcome.model
    if isinstance(model, NARX) and isinstance(model.regressor, Expansion):
        model.regressor.center_terms(model.typical_features(screened.clean))
    model.info.update(
        epochs=outcome.epochs,
        beta=outcome.beta.tolist(),
        refined=refined,
        downweighted=int(ranks.total((outcome.errors.square() > outcome.beta).any(1).sum())),
    )
    return model


def total_loss(errors: Tensor, beta: Tensor) -> float:
    """The logistic loss on all ranks."""
    return float(ranks.total(logistic_loss(errors, beta).sum()))


def _stronger_priors(
    model: DynamicModel,
    screened: Screened,
    epochs: int | None,
    check: ShuffledRuns,
    weakest: Trained | None,
) -> dict[float, Trained]:
    """By strength, the results that pass the check, until two in a row are no better."""
    tried = {STRENGTHS[0]: weakest} if weakest else {}
    for step, strength in enumerate(STRENGTHS[1:], 1):
        trained = train_copy(model, screened, epochs, strength)
        if check.passes(trained.model):
            tried[strength] = trained
        if tried and STRENGTHS.index(_best_strength(tried)) <= step - 2:
            break
    return tried


def _best_strength(tried: dict[float, Trained]) -> float:
    beta = torch.stack([trained.beta for trained in tried.values()]).amin(0)
    return min(
        tried, key=lambda s: _expected_loss(tried[s].errors, beta, CHARGE * tried[s].effective)
    )


def _expected_loss(errors: Tensor, beta: Tensor, charge: float) -> float:
    """The logarithm of the loss that fresh data would have: that on this data, plus a charge."""
    return math.log(total_loss(errors, beta) + 1e-300) + charge / max(
        sum(ranks.each(_values(errors))), 1
    )


def _values(signal: Tensor) -> int:
    return int((~signal.isnan()).sum())


def _training_data(screened: Screened) -> tuple[list[IOData], list[IOData]]:
    """The records with their spikes, which the loss down-weights, and without them."""
    rests = [resting_samples(record) for record in screened.clean]
    return (
        list(map(with_longer_rest, screened.measured, rests)),
        list(map(with_longer_rest, screened.clean, rests)),
    )


def _double(model: M) -> M:
    with torch.inference_mode(False):
        return copy.deepcopy(model).double()


def _settled(objective: FreeRunError, beta: Tensor) -> tuple[Tensor, Tensor]:
    """The residuals once only the initial states have been fitted, and the normal equations."""
    best = objective.residuals()
    for _ in range(2):
        matrix, _ = objective.normal_equations(beta)
        objective.follow(0 * matrix[-1, :-1], 1.0)
        errors = objective.residuals()
        if total_loss(errors, beta) >= total_loss(best, beta):
            break
        best = errors
    return best, ranks.total(matrix)
