"""Levenberg-Marquardt as a torch optimiser."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsysid.support.linalg import require_memory
from torchsysid.training.objective import assign, flatten, trainable

ATTEMPTS = 12


class Quadratic(NamedTuple):
    """The local model `loss - descent·s + ½ sᵀ curvature s` of a loss, for a step `s`.

    Attributes:
        evaluate: Returns the loss once the parameters have made a step. Its arguments are those
            of `Objective.follow`.
        directions: If given, the parameters move by `directions @ s`.
        spare: The further decrease that `evaluate` promises at a `fraction` of 1.
    """

    loss: float
    descent: Tensor
    curvature: Tensor
    evaluate: Callable[[Tensor, float], float]
    directions: Tensor | None = None
    spare: float = 0.0


class LevenbergMarquardt(torch.optim.Optimizer):
    """Damped Gauss-Newton steps; the damping is part of the optimiser's state.

    Args:
        params: The parameters, as one group. Those that need no gradient are left out.
        damping: The first damping, relative to the curvature's diagonal.
    """

    # torch wraps this method in a guard that imports its whole compiler, which takes seconds.
    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)

    def __init__(self, params: Iterable[Tensor], damping: float = 1e-2) -> None:
        groups: Any = list(params) or [{"params": []}]  # so that `trainable` explains the fault
        super().__init__(groups, {"damping": float(damping), "gain": 0.0})
        held = self.param_groups[0]["params"] = trainable(self.param_groups[0]["params"])
        size = sum(p.numel() for p in held)
        what = f"Levenberg-Marquardt on {size:,} parameters"
        require_memory(24 * size**2, held[0].device, what, 'Use optimizer="adam".')

    @property
    def gain(self) -> float:
        """The share of the loss that the last step removed; 0 if it found no better point."""
        return self.param_groups[0]["gain"]

    def step(self, closure: Callable[[], Quadratic]) -> Any:  # type: ignore[override]
        """Raise the damping until a step lowers the loss that `closure` describes."""
        group = self.param_groups[0]
        with torch.no_grad():
            local = closure()
            origin = flatten(group["params"])
            diagonal = local.curvature.diagonal()
            # Pure Marquardt scaling would let parameters with no present effect run wild.
            metric = diagonal.clamp_min(diagonal.median().clamp_min(1e-12 * diagonal.max()))
            damping, growth = group["damping"], 2.0
            for attempt in range(ATTEMPTS):
                factor, failed = torch.linalg.cholesky_ex(
                    local.curvature + (damping * metric).diag()
                )
                if not failed:
                    step = torch.cholesky_solve(local.descent[:, None], factor)[:, 0]
                    change = step if local.directions is None else local.directions @ step
                    assign(group["params"], origin + change)
                    fraction = 0.5**attempt
                    loss = local.evaluate(step, fraction)
                    if loss < local.loss:
                        promised = float(step @ (local.descent + damping * metric * step)) / 2
                        promised += local.spare * fraction * (2 - fraction)
                        ratio = min((local.loss - loss) / max(promised, 1e-300), 1.0)
                        group["damping"] = max(damping * max(0.2, 1 - (2 * ratio - 1) ** 3), 1e-15)
                        group["gain"] = 1 - loss / local.loss
                        return loss
                damping, growth = damping * growth, min(2 * growth, 32)
            assign(group["params"], origin)
            group["gain"] = 0.0
            return local.loss
