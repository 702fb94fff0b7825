"""What second-order training needs to know of a model and its data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call, jacrev, vmap

from torchsysid.data.record import spans
from torchsysid.errors import SettingError
from torchsysid.support import ranks
from torchsysid.support.linalg import gram
from torchsysid.training.loss import RUN, logistic_weight
from torchsysid.training.prior import Prior

SAMPLE = 4096


class Objective(ABC):
    """Standardised residuals of this rank's data, as a function of `parameters`.

    Attributes:
        serial: Whether neighbouring residuals tend to repeat each other, and so count for less.
    """

    parameters: list[Tensor]
    serial = False

    @abstractmethod
    def __len__(self) -> int:
        """The number of rows."""

    @abstractmethod
    def residuals(self) -> Tensor:
        """Measured minus modelled, `(rows, outputs)`; NaN where nothing was measured."""

    @abstractmethod
    def targets(self) -> Tensor:
        """The measurements, shaped and scaled like the residuals."""

    @abstractmethod
    def normal_equations(self, beta: Tensor) -> tuple[Tensor, float]:
        """`[J e]ᵀ W [J e]`, with the model's Jacobian `J` and `logistic_weight` in `W`.

        Returns:
            That matrix, and the decrease in loss promised by the objective's own unknowns. Only
            the last row's copy of `Jᵀ W e` is read.
        """

    def penalty(self, beta: Tensor) -> float:
        """A further cost of the present parameters, which `normal_equations` includes."""
        return 0.0

    def follow(self, step: Tensor | None, fraction: float) -> None:  # noqa: B027
        """Set any unknowns of the objective's own to suit a trial step, or back if it is `None`.

        `fraction` is how much of their own correction they should make.
        """

    @cached_property
    def _sampled(self) -> Tensor:
        counts = ranks.each(len(self))
        index = torch.arange(len(self)) + sum(counts[: ranks.rank()])
        return (index // RUN % -(-sum(counts) // SAMPLE) == 0).nonzero()[:, 0]

    def sample(self, residuals: Tensor) -> Tensor:
        """Evenly spread runs of residuals, the same on every rank."""
        return ranks.joined(residuals[self._sampled])


class ModuleObjective(Objective):
    """Any module's error on rows `(X, Y)`, differentiated by autograd on their device."""

    def __init__(self, net: nn.Module, X: Tensor, Y: Tensor, scale: Tensor | float = 1.0) -> None:
        self.net, self.X, self.Y, self.scale = net, X, Y, scale
        self.named = {name: p for name, p in net.named_parameters() if p.requires_grad}
        self.parameters = list(self.named.values())

    def __len__(self) -> int:
        return len(self.X)

    def targets(self) -> Tensor:
        return (self.Y / self.scale).double()

    def residuals(self) -> Tensor:
        modelled = self.net(self.X).nan_to_num(torch.inf)
        return ((self.Y - modelled) / self.scale).double()

    def normal_equations(self, beta: Tensor) -> tuple[Tensor, float]:
        def row(parameters: dict[str, Tensor], x: Tensor) -> Tensor:
            return functional_call(self.net, parameters, x[None])[0] / self.scale

        errors = self.residuals()[..., None]
        width = sum(p.numel() for p in self.parameters) + 1
        total = errors.new_zeros(width, width)
        for span in spans(len(self), 1 + (1 << 22) // (width * self.Y.shape[1])):
            parts = vmap(jacrev(row), (None, 0))(self.named, self.X[span]).values()
            J = torch.cat([*(p.reshape(*p.shape[:2], -1) for p in parts), errors[span]], 2)
            J = J * logistic_weight(errors[span], beta[:, None], power=0.5)
            total += gram(J.flatten(0, 1).nan_to_num(0.0))
        return total, 0.0


class Stage(NamedTuple):
    """Up to `epochs` steps on an objective that is built when its turn comes."""

    build: Callable[[], Objective]
    epochs: int


@dataclass
class Plan:
    """A whole training run: its stages in order, under one prior.

    Attributes:
        tolerance: A stage ends once steps keep gaining less than this share of the loss.
        stop: Called after each epoch; the run ends if it returns true.
        lenience: A factor on the annealed cut-off β.
    """

    stages: Sequence[Stage]
    prior: Prior | None = None
    tolerance: float = 1e-5
    stop: Callable[[], bool] = lambda: False
    lenience: float = 1.0
    _built: dict[int, Objective] = field(default_factory=dict, repr=False)

    @property
    def epochs(self) -> int:
        """The most epochs that it can take."""
        return sum(stage.epochs for stage in self.stages)

    def objective(self, stage: int = -1) -> Objective:
        """The objective of a stage; by default the last."""
        stage %= len(self.stages)
        if stage not in self._built:
            self._built = {stage: self.stages[stage].build()}
        return self._built[stage]


def trainable(parameters: Iterable[Tensor]) -> list[Tensor]:
    """The parameters that training may change, of which there must be some."""
    free = [parameter for parameter in parameters if parameter.requires_grad]
    if not free:
        raise SettingError(
            "There is nothing to train: no parameter has requires_grad. Call requires_grad_() on "
            "the model, or on the parameters that may change."
        )
    return free


@torch.no_grad()
def assign(parameters: Sequence[Tensor], vector: Tensor) -> None:
    """The inverse of `flatten`, in place."""
    parts = vector.split([p.numel() for p in parameters])
    for parameter, values in zip(parameters, parts, strict=True):
        parameter.copy_(values.view_as(parameter))


def flatten(parameters: Sequence[Tensor]) -> Tensor:
    """The parameters as one float64 vector, without history."""
    return torch.cat([p.detach().reshape(-1) for p in parameters]).double()
