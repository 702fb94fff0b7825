"""The logistic loss, its weight and the annealing of its cut-off β (RBFN paper, section IV)."""

from typing import Any

import torch
from torch import Tensor

from torchsysid.data.scaling import robust_std
from torchsysid.support.module import FittedModule

CUTOFF = 2.4  # robust standard deviations; keeps 95% efficiency under Gaussian noise
SMALLEST_BETA = 1e-14  # keeps e²/β finite when a fit is exact
RUN = 32  # consecutive errors that are looked at together
SQUARED = 1e12  # a β at which the loss is the squared error, in effect
OUTLIER = 10  # robust standard deviations; a larger error does not raise the first β any further
PERSISTENT = 20  # β over the square of a persistent error, which then keeps 95% of its weight


def logistic_loss(errors: Tensor, beta: Tensor | float) -> Tensor:
    """Eq. 12: `ρ(e; β) = β/2 ln(1 + e²/β)` for each error, and 0 where it is missing (NaN)."""
    known = torch.where(errors.isnan(), 0.0, errors)
    return beta / 2 * (known.square() / beta).log1p()


def logistic_weight(errors: Any, beta: Any, power: float = 1.0) -> Any:
    """Eq. 16: the loss's slope is `φ(e; β) = w e`, with the weight `w = 1 / (1 + e²/β)`.

    Least squares with these weights has the gradient of the logistic loss. It is plain
    arithmetic, so that it serves tensors, arrays and compiled code alike.

    Args:
        errors: `e`.
        beta: `β`, the squared error at which the weight is a half.
        power: Of the weight. Rows of a least-squares problem are scaled by its root, 0.5.
    """
    return (1 + errors * errors / beta) ** -power


def beta_floor(errors: Tensor) -> Tensor:
    """The least β, per output, that does not abandon good samples."""
    return (CUTOFF * robust_std(errors, 0.7)).square().clamp_min(SMALLEST_BETA)


def persistent_error_floor(errors: Tensor) -> Tensor:
    """The least β that keeps errors which persist: they are the model's fault, not a sensor's."""
    if len(errors) < RUN:
        return errors.new_zeros(errors.shape[1])
    runs = errors[: len(errors) // RUN * RUN].unflatten(0, (-1, RUN))
    # `nanmedian` also finds indices, which torch refuses on CUDA in its deterministic mode.
    medians = runs.square().nanquantile(0.5, dim=1, interpolation="lower")
    return PERSISTENT * medians.clamp(max=1).nanmean(0).nan_to_num(0.0)


class Annealing(FittedModule):
    """`β = max(k / epoch ** power, floor)`, with `k` twice the largest initial error.

    Args:
        power: 1 is the classic schedule; second-order training converges faster and uses 2.
        robust: If false, β stays so large that the loss is the squared error.

    Attributes:
        start: `k`, per output. An outlier counts as at most 1, or ten robust standard deviations.
        beta: The present value, per output.
        epoch: The schedule's own count, the paper's `h`; 0 until the first `advance`.
        at_floor: Whether β has come down to its floor for every output.
    """

    start: Tensor
    beta: Tensor

    def __init__(self, power: int = 1, robust: bool = True) -> None:
        super().__init__()
        self.power, self.robust = power, robust
        self.epoch = 0
        self.at_floor = False
        for name in ("start", "beta"):
            self.put(name, torch.ones(1, dtype=torch.float64))

    def export_facts(self) -> dict[str, Any]:
        return {"clock": self.epoch, "settled": self.at_floor}

    def import_facts(self, facts: dict[str, Any]) -> None:
        self.epoch, self.at_floor = facts["clock"], facts["settled"]

    def advance(self, errors: Tensor, stalled: bool = False, serial: bool = False) -> Tensor:
        """Move on by one epoch, and return the new β.

        Args:
            errors: A sample of the present errors, `(rows, outputs)`.
            stalled: Whether training gains nothing at the present β. The count of epochs then
                doubles, so that none are spent waiting for the schedule.
            serial: Whether the errors come from a free run, in stretches of `RUN`.
        """
        floor = beta_floor(errors) if self.robust else torch.full_like(errors[0], SQUARED)
        if serial:
            floor = floor.maximum(persistent_error_floor(errors))
        if self.epoch == 0:
            limit = (OUTLIER * floor.sqrt() / CUTOFF).clamp_min(1)
            largest = errors.nan_to_num(0.0).abs().amax(0).minimum(limit)
            self.start = (2 * largest).maximum(floor)
        if stalled:
            self.epoch *= 2
        self.epoch += 1
        scheduled = self.start / float(self.epoch) ** self.power
        self.at_floor = bool((scheduled <= floor).all())
        self.beta = scheduled.maximum(floor)
        return self.beta
