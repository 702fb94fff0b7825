"""How a model is trained on its free-run error: the prior, the stages and the guards."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchsysid.data.record import IOData
from torchsysid.dynamics.freerun import LONGEST, FreeRunError, cut
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.narx import NARX
from torchsysid.dynamics.stability import excess, stabilize, trim_poles
from torchsysid.dynamics.statespace import StateSpace
from torchsysid.regressors.expansion import Expansion
from torchsysid.regressors.rbfn import RBFN
from torchsysid.support import ranks
from torchsysid.training.objective import Plan, Stage, assign, flatten
from torchsysid.training.prior import Prior

MAX_RANK = 300  # of a kernel model under training
PIECES = 64  # the most pieces in a stage of short runs
WORK = 4e11  # samples × parameters² that default training spends, at most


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
    free = model.regressor.free()  # type: ignore[operator]
    movable = isinstance(model.regressor, RBFN) and "linear" in free and "bias" in free
    if movable and _poles_beyond(model, 1.001):
        trial = FreeRunError(model, cut(guides, model.lead_in, LONGEST, LONGEST))
        if _strays(trial):
            stabilize(model, 0.95)
    prior = prior_of(model, guides, strength)
    if (fixed := prior.precision.isinf()).any():
        parameters = list(model.regressor.free().values())  # type: ignore[operator]
        assign(parameters, torch.where(fixed, prior.mean, flatten(parameters)))
    longest = max(ranks.each(max(map(len, records))))
    # Only Gaussian atoms are bounded, and a linear part that starts unstable may be needed.
    guarded = prior.directions is None and "linear" in free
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
    if "weights" not in regressor.free():
        affine = flatten(list(regressor.free().values()))
        return Prior(
            affine, torch.full_like(affine, 1e-6), torch.zeros_like(affine).long(), strength
        )
    directions, terms = _condensed(regressor, model.typical_features(records))
    inverse = torch.linalg.pinv(directions, rtol=1e-14)
    rho = inverse @ flatten(list(regressor.free().values()))
    sizes = torch.zeros_like(rho).index_add_(0, terms, rho.square())[terms]
    precision = torch.where(terms > 0, 1 / sizes.clamp_min(0.1), 1e-6)
    return Prior(
        torch.zeros_like(directions[:, 0]), precision, terms, strength, directions, inverse
    )


def _condensed(regressor: Expansion, X: Tensor) -> tuple[Tensor, Tensor]:
    """`condense`, except that a frozen bias or linear term stays, and gets no direction."""
    frozen = {name: p.clone() for name, p in regressor.named_parameters() if not p.requires_grad}
    directions, terms = regressor.requires_grad_().condense(X, MAX_RANK)
    moves = torch.cat(
        [torch.full((p.numel(),), n not in frozen) for n, p in regressor.free().items()]
    )
    for name, value in frozen.items():
        regressor.get_parameter(name).requires_grad_(False).copy_(value)
    used = directions[moves].any(0)
    return directions[moves][:, used], terms[used]


def _poles_beyond(model: DynamicModel, radius: float) -> bool:
    return excess(model.loop(), radius)[0].size > 0


def _strays(objective: FreeRunError) -> bool:
    """Whether a run overflows, or does worse than the mean would over much of its length."""
    size = objective.residuals().abs()
    counts = torch.stack([(size > 1.5).sum(), (size > 100).sum(), (size >= 0).sum()])
    large, huge, known = ranks.total(counts).tolist()
    return large > 0.3 * known or huge > 0.1 * known or any(ranks.each(objective.overflowed))


def concluded(plan: Plan) -> FreeRunError:
    """The last objective, after removing the trace of instability that its penalty lets pass."""
    objective = plan.objective()
    assert isinstance(objective, FreeRunError)
    if objective.guarded and isinstance(objective.model, StateSpace):
        trim_poles(objective.model)
    return objective


def train_logged(model: DynamicModel, plan: Plan, **options: Any) -> dict[str, Any]:
    """Run a plan under Lightning, with the model's names and units in the logs."""
    from torchsysid.training.runner import train

    options["units"] = model.error_scaling()
    return train(model, plan, plan.epochs, names=model.output_names, optimizer="lm", **options)
