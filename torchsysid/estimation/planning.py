"""How a plant is trained on its free-run error: the prior, the stages and the stability guard."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from torchsysid.data.pieces import LONGEST, cut
from torchsysid.data.record import IOData
from torchsysid.dynamics.plant import Plant
from torchsysid.dynamics.stability import LinearPart
from torchsysid.estimation.criterion import FreeRunCriterion
from torchsysid.estimation.disturbances import start_disturbances
from torchsysid.estimation.prediction_error import criterion_for
from torchsysid.support import ranks
from torchsysid.training.objective import Plan, Stage, assign, flatten

UNSTABLE = 1.001  # a pole's modulus; less may be an integrator
SHRUNK = 0.95  # where the poles of an unstable start that strays are moved to
WORK = 4e11  # samples × parameters² that default training spends, at most
FEWEST_EPOCHS, MOST_EPOCHS = 10, 100
TOLERANCE = 1e-4  # the share of the loss that a step must remove to count as progress
LINEAR_TOLERANCE = 1e-3  # the same for a linear core, whose start has all but converged

# Stages of short runs.
PIECES = 64
SHORTEST = 8  # samples of a run
GROWTH = 4  # of that length from one stage to the next
STAGE_EPOCHS = 6

# A run strays if, in standard deviations, so large errors make up so great a share.
LARGE, LARGE_SHARE = 1.5, 0.3
HUGE, HUGE_SHARE = 100, 0.1


@torch.no_grad()
def free_run_plan(
    plant: Plant,
    measured: Sequence[IOData],
    clean: Sequence[IOData],
    epochs: int | None = None,
    strength: float = 1.0,
) -> Plan:
    """Lay out the free-run training of a plant.

    Args:
        plant: What is trained, in place. Laying out its prior may already change it.
        measured: The data.
        clean: The same data with its spikes marked as missing.
        epochs: As in `refine`.
        strength: Of the prior.
    """
    _stabilize_if_straying(plant, clean)
    prior = plant.parameter_prior(clean, strength)
    fixed = prior.precision.isinf()
    if fixed.any():
        parameters = plant.transition().parameters
        assign(parameters, torch.where(fixed, prior.mean, flatten(parameters)))
    start_disturbances(plant, clean)
    longest = max(ranks.each(max(map(len, measured))))
    # A linear part that starts unstable may be needed, and is left free.
    linear = _guarded_part(plant)
    keep_stable = bool(
        linear and linear.trainable and not linear.has_poles_beyond(UNSTABLE + 0.1 / longest)
    )

    def criterion(length: int, samples: int | None) -> FreeRunCriterion:
        pieces = (cut(records, plant.lead_in, length, samples) for records in (measured, clean))
        return criterion_for(plant, next(pieces), next(pieces), prior.directions, keep_stable)

    if epochs is None:
        samples = sum(ranks.each(sum(map(len, measured))))
        affordable = WORK / (samples * plant.n_y * len(prior.precision) ** 2)
        epochs = int(min(max(affordable, FEWEST_EPOCHS), MOST_EPOCHS))

    # A run that strays has useless gradients: shorten it until it does not, then grow it back.
    first, first_stage = criterion(LONGEST, None), Stage(partial(criterion, LONGEST, None), epochs)
    later: list[Stage] = []
    length = min(LONGEST, longest)
    while length > SHORTEST and _strays(first):
        later.insert(0, first_stage)
        length = max(length // GROWTH, SHORTEST)
        first_stage = Stage(partial(criterion, length, min(PIECES * length, LONGEST)), STAGE_EPOCHS)
        first = criterion(length, min(PIECES * length, LONGEST))
    converged_start = first.transition.has_normal_matrix and not plant.disturbance.with_plant
    tolerance = LINEAR_TOLERANCE if converged_start else TOLERANCE
    return Plan([Stage(lambda: first, first_stage.epochs), *later], prior, tolerance)


def _guarded_part(plant: Plant) -> LinearPart | None:
    """The linear part, if keeping it stable keeps the plant so, and the plant should be."""
    guarded = plant.stable_if_linear_part_is and not plant.disturbance.unstable
    return plant.transition().linear_part if guarded else None


def _stabilize_if_straying(plant: Plant, records: Sequence[IOData]) -> None:
    linear = _guarded_part(plant)
    if linear and linear.movable and linear.has_poles_beyond(UNSTABLE):
        pieces = cut(records, plant.lead_in, LONGEST, LONGEST)
        if _strays(FreeRunCriterion(plant, pieces)):
            plant.stabilize(SHRUNK)


def _strays(criterion: FreeRunCriterion) -> bool:
    """Whether a run overflows, or does worse than the mean would over much of its length."""
    size = criterion.residuals().abs()
    counts = torch.stack([(size > LARGE).sum(), (size > HUGE).sum(), (size >= 0).sum()])
    large, huge, known = ranks.total(counts).tolist()
    overflowed = any(ranks.each(criterion.overflowed))
    return large > LARGE_SHARE * known or huge > HUGE_SHARE * known or overflowed


def concluded(plan: Plan) -> FreeRunCriterion:
    """A trained plan's last criterion, once its plant is as stable as it was meant to be."""
    criterion = plan.objective()
    assert isinstance(criterion, FreeRunCriterion)
    if criterion.keep_stable:
        criterion.plant.enforce_stability()
    return criterion


def train_logged(plant: Plant, plan: Plan, **options: Any) -> dict[str, Any]:
    """Run a plan under Lightning, with the plant's names and units in the logs."""
    from torchsysid.training.runner import train

    options["units"] = plant.error_scaling()
    return train(plant, plan, plan.epochs, names=plant.output_names, optimizer="lm", **options)
