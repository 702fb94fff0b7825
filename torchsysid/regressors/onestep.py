"""A built-in regressor's error on rows, with a compiled Jacobian."""

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.record import spans
from torchsysid.regressors.base import Regressor
from torchsysid.regressors.compiled import chunk_rows, layout, pack, scratch, static_pass
from torchsysid.support.checks import as_array
from torchsysid.support.threads import spread
from torchsysid.training.objective import Objective


class OneStep(Objective):
    """The error of `net(X)` against `Y`, on the CPU."""

    def __init__(self, net: Regressor, X: Tensor, Y: Tensor) -> None:
        self.net, self.X, self.Y = net, as_array(X), as_array(net.flat().outputs.apply(Y))
        self.parameters = list(net.free_parameters().values())
        self.starts = layout(net.flat(), net.free_parameters())

    def __len__(self) -> int:
        return len(self.X)

    def targets(self) -> Tensor:
        return torch.from_numpy(self.Y) + self.net.y_shift / self.net.y_scale

    def residuals(self) -> Tensor:
        errors = self.Y.copy()
        self._pass(errors, np.ones(0), 4096)
        return torch.from_numpy(errors)

    def normal_equations(self, beta: Tensor) -> tuple[Tensor, float]:
        chunk = chunk_rows(self.starts[-1], self.Y.shape[1])
        size = min(4 * chunk, max(-(-len(self) // 4), chunk))  # enough blocks to share out
        return torch.from_numpy(self._pass(self.Y.copy(), as_array(beta), size)), 0.0

    def _pass(self, errors: np.ndarray, beta: np.ndarray, size: int) -> np.ndarray:
        """Subtract the model from `errors`; given a `beta`, also sum the normal equations."""
        net = pack(self.net.flat())
        net.outputs[:2] = [[0], [1]]
        width = self.starts[-1] + 1 if len(beta) else 0

        def block(span: slice) -> np.ndarray:
            total, work = np.zeros((width, width)), scratch(net)
            for part in spans(span.stop, chunk_rows(width, errors.shape[1]), span.start):
                J = np.empty((errors[part].size if width else 0, width))
                static_pass(net, work, self.X[part], errors[part], self.starts, beta, J)
                total += J.T @ J
            return total

        return sum(spread(block, spans(len(self), size)), np.zeros((width, width)))
