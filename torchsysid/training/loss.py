"""The logistic loss (RBFN paper, eq. 12) and the schedule of its cut-off β."""

import torch
from torch import Tensor

from torchsysid.data.scaling import robust_std
from torchsysid.support.module import FittedModule

CUTOFF = 2.4  # robust standard deviations; keeps 95% efficiency under Gaussian noise
SMALLEST_BETA = 1e-14
RUN = 32  # consecutive errors that are looked at together
SQUARED = 1e12  # a β at which the loss is the squared error, in effect


def logistic_loss(errors: Tensor, beta: Tensor | float) -> Tensor:
    """`β/2 ln(1 + e²/β)` for each error, and 0 where it is missing (NaN)."""
    known = torch.where(errors.isnan(), 0.0, errors)
    return beta / 2 * (known.square() / beta).log1p()


def beta_floor(errors: Tensor) -> Tensor:
    """The least β, per output, that does not abandon good samples."""
    return (CUTOFF * robust_std(errors, 0.7)).square().clamp_min(SMALLEST_BETA)


def lasting_floor(errors: Tensor) -> Tensor:
    """The least β that keeps errors which persist: they are the model's fault, not a sensor's."""
    if len(errors) < RUN:
        return errors.new_zeros(errors.shape[1])
    runs = errors[: len(errors) // RUN * RUN].unflatten(0, (-1, RUN))
    # `nanmedian` also finds indices, which torch refuses on CUDA in its deterministic mode.
    medians = runs.square().nanquantile(0.5, dim=1, interpolation="lower")
    return 20 * medians.clamp(max=1).nanmean(0).nan_to_num(0.0)


class Annealing(FittedModule):
    """`β = max(k / epoch ** power, floor)`, with `k` twice the largest initial error.

    Args:
        power: 1 is the classic schedule; second-order training converges faster and uses 2.
        robust: If false, β stays so large that the loss is the squared error.

    Attributes:
        start: `k`, per output. An outlier counts as at most 1, or ten robust standard deviations.
        beta: The present value, per output.
    """

    start: Tensor
    beta: Tensor

    def __init__(self, power: int = 1, robust: bool = True) -> None:
        super().__init__()
        self.power, self.robust = power, robust
        self.facts = {"clock": 0, "settled": False}
        for name in ("start", "beta"):
            self.put(name, torch.ones(1, dtype=torch.float64))

    def advance(self, errors: Tensor, hurry: bool = False, serial: bool = False) -> Tensor:
        """Move on by one epoch, or by several if in a `hurry`, given a sample of the errors.

        `serial` says that they come from a free run, in stretches of `RUN`.
        """
        floor = beta_floor(errors) if self.robust else torch.full_like(errors[0], SQUARED)
        floor = floor.maximum(lasting_floor(errors)) if serial else floor
        if not self.facts["clock"]:
            limit = (10 * floor.sqrt() / CUTOFF).clamp_min(1)
            largest = errors.nan_to_num(0.0).abs().amax(0).minimum(limit)
            self.start = (2 * largest).maximum(floor)
        self.facts["clock"] += 1 + hurry * self.facts["clock"]
        scheduled = self.start / float(self.facts["clock"]) ** self.power
        self.facts["settled"] = bool((scheduled <= floor).all())
        self.beta = scheduled.maximum(floor)
        return self.beta
