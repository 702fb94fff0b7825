"""What a torch user would write by hand."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import torchsysid as tsi


class DenseIV4:
    """The IV paper's Algorithm 1 with its example's kernel, on dense Gram matrices."""

    def __init__(self, data: tsi.IOData) -> None:
        u, y = data.u[:, 0], data.y[:, 0]
        X = self.centers = torch.stack([y[1:-1], y[:-2], u[2:]], 1)
        identity = torch.eye(len(X), dtype=X.dtype, device=X.device)
        self.alpha = torch.linalg.solve(self._gram(X) + identity / 3500, y[2:])
        run = torch.cat([y[:2], self.simulate(data.u, data.y[:2])])
        self.centers = torch.stack([run[1:-1], run[:-2], u[2:]], 1)
        self.alpha = torch.linalg.solve(self._gram(X) + identity / 500, y[2:])

    def _gram(self, X: Tensor) -> Tensor:
        a, b, c = self.centers.T
        f, g = (-((X[:, 1:2] - b) ** 2) / 9).exp(), (-((X[:, 2:] - c) ** 2) / 0.25).exp()
        return X[:, :1] * a + f + g

    def simulate(self, u: Tensor, y0: Tensor) -> Tensor:
        y = list(y0[:, 0].to(self.alpha))
        for now in u[len(y0) :, 0].to(self.alpha):
            y.append(self._gram(torch.stack([y[-1], y[-2], now])[None])[0] @ self.alpha)
        return torch.stack(y[len(y0) :])


def gaussians(X: Tensor, centers: Tensor, widths: Tensor) -> Tensor:
    return (-(X[:, None] - centers).square().sum(2) / (2 * widths**2)).exp()


def adam(start: tsi.RBFN, X: Tensor, Y: Tensor, lr: float, goal: float) -> Tensor:
    """Train a bare RBFN until each output's RMSE is at most `goal`; return its outputs."""
    held = start.centers, start.widths, start.weights, start.bias
    centers, widths, weights, bias = leaves = [p.detach().clone().requires_grad_() for p in held]
    optimizer = torch.optim.Adam(leaves, lr)
    for _ in range(5000):
        outputs = gaussians(X, centers, widths) @ weights + bias
        errors = (outputs - Y).square().mean(0)
        if errors.max() <= goal**2:
            break
        optimizer.zero_grad()
        errors.sum().backward()
        optimizer.step()
    return outputs


def stepper(model: tsi.NARX) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """`step` of an RBFN on `Lags(y=2, u=2)`, with no checks."""
    net: Any = model.flat()
    (shift, scale), (level, gain) = net.inputs, net.outputs

    def step(state: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        v = (state - shift) / scale
        atoms = gaussians(v @ net.projection, net.centers, net.widths)
        y = (net.bias + v @ net.linear + atoms @ net.weights) * gain + level
        return y, torch.cat([y, state[:, :1], u, state[:, 2:3]], 1)

    return step


def rollout(model: tsi.NARX, u: Tensor, y0: Tensor) -> Tensor:
    """The free run of such a model through `(batch, time, 1)` inputs."""
    step, state, outputs = stepper(model), model.initial_state(u[:, :2], y0), []
    for now in u[:, 2:].unbind(1):
        y, state = step(state, now)
        outputs.append(y)
    return torch.stack(outputs, 1)
