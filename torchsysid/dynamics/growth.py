"""Starting points for a state-space model: first a linear one, then centres on top of it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.record import IOData
from torchsysid.data.scaling import Scaling
from torchsysid.data.spikes import bridged, despike
from torchsysid.dynamics.freerun import FreeRunError, cut
from torchsysid.dynamics.refine import free_run_plan
from torchsysid.dynamics.statespace import StateSpace
from torchsysid.errors import DataError
from torchsysid.regressors.flat import PARAMETERS
from torchsysid.regressors.rbfn import network
from torchsysid.regressors.start import active_directions, choose_atoms, tame
from torchsysid.solvers.lsr import ridge
from torchsysid.solvers.smoother import smooth
from torchsysid.solvers.subspace import subspace
from torchsysid.support import ranks
from torchsysid.support.checks import as_array
from torchsysid.support.threads import spread, workers
from torchsysid.training.descent import descend

SAMPLES, HORIZON = 8192, 2048  # of the data on which starts are compared


def best_start(template: StateSpace, records: Sequence[IOData]) -> StateSpace:
    """Train several starts briefly, and keep the one that fits best."""
    guides = [despike(record)[0] for record in records]
    # Every rank finds the same start, from the same excerpt of everyone's data.
    excerpt = [piece for share in ranks.each(_excerpt(guides)) for piece in share]
    blank = StateSpace(**template.settings()).bind(guides).cpu()
    with workers(), ranks.alone():
        best = linear_model(blank, excerpt)
        if template.n_centers:
            sizes = [template.projection] * 6 if template.projection else [1, 2, 3, 1, 2, 1]
            field = [
                with_centers(best, excerpt, template.n_centers, size, (template.seed, attempt))
                for attempt, size in enumerate(sizes)
            ]
            best = race(field, excerpt, (12, 25), template.prior)
    return best.to(records[0].y.device)


def _excerpt(records: Sequence[IOData]) -> list[IOData]:
    pieces = cut(records, 0, 2 * HORIZON, 2 * SAMPLES)
    return [IOData(u=piece.u.cpu(), y=piece.y.cpu()) for piece in pieces]


def race(
    field: Sequence[StateSpace],
    records: Sequence[IOData],
    rounds: Sequence[int],
    strength: float = 1.0,
    stop: Callable[[], bool] = lambda: False,
) -> StateSpace:
    """Train all models for a few epochs, drop the worse ones, and repeat."""

    def lap(model: StateSpace) -> float:
        plan = free_run_plan(model, records, records, epochs, strength, HORIZON, SAMPLES)
        descend(plan, stop)
        model.calibrate(records)
        return _error(plan.objective(len(plan.stages) - 1))  # type: ignore[arg-type]

    for epochs in rounds:  # noqa: B007
        order = np.argsort(list(spread(lap, field)), kind="stable")
        field = [field[i] for i in order[: max(len(field) // 3, 2)]]
    return field[0]


def _error(objective: FreeRunError) -> float:
    return float(objective.residuals().square().nanmean(0).sqrt().nanmean())


@torch.no_grad()
def linear_model(
    blank: StateSpace, records: Sequence[IOData], stop: Callable[[], bool] = lambda: False
) -> StateSpace:
    """The best of a few subspace models, after training on the free-run error."""
    order, n_y, units = blank.order, blank.n_y, Scaling(blank.mean, blank.std)
    pieces = cut(records, 0, 2 * HORIZON, 2 * SAMPLES)
    signals = [as_array(units.apply(torch.cat([piece.y, piece.u], 1))) for piece in pieces]
    signals = [np.nan_to_num(np.stack([bridged(channel) for channel in s.T], 1)) for s in signals]
    longest, total = max(map(len, signals)), sum(map(len, signals))
    least = -(-order // n_y) + 1
    if longest < 2 * least + order + 4:
        raise DataError(
            f"A model of order {order} needs {2 * least + order + 4} consecutive samples, got "
            f"{longest}. Lower the order."
        )
    most = max(min(longest // 4, total // (4 * (n_y + 2 * blank.n_u)), 160 // n_y), least)
    count = min(max(2 * least + 2, 12), most)
    spaced = np.cumsum(np.geomspace(1, max(min(longest / 8 / count, 40), 1), count).round()) - 1
    choices = [range(least), range(count), range(min(3 * count, most)), spaced.astype(int)]

    field = []
    for offsets in dict.fromkeys(map(tuple, choices)):
        usable = [s for s in signals if len(s) > 2 * offsets[-1] + 2]
        M = torch.from_numpy(subspace(usable, n_y, order, np.array(offsets), 1 - 0.1 / longest))
        field.append(model := copy.deepcopy(blank))
        _become_linear(model, M[:-1], M[-1], torch.ones_like(M[-1]))
    best = race(field, records, (8, 20), stop=stop)
    _balance(best, records)
    return best.calibrate(records)


def _become_linear(model: StateSpace, slopes: Tensor, level: Tensor, scale: Tensor) -> None:
    empty = network(slopes[:0, :0], 1.0, slopes[:0], level / scale)
    flat = replace(
        empty,
        inputs=Scaling.identity(len(slopes), slopes),
        outputs=Scaling(0 * scale, scale),
        linear=slopes / scale,
        projection=slopes[:, :0],
    )
    model.regressor.adopt(flat, PARAMETERS)


def _affine(model: StateSpace) -> tuple[Tensor, Tensor]:
    net = model.regressor
    return net.linear.detach() * net.y_scale, net.bias.detach() * net.y_scale


def _balance(model: StateSpace, records: Sequence[IOData]) -> None:
    """Whiten a linear model's states, and scale each state equation by its typical increment."""
    n, pieces = model.order, cut(records, 0, HORIZON, SAMPLES)
    loop, starts = model.loop(), as_array(model.starting_states(pieces))
    runs = [
        loop.run(x[None], as_array(p.u[None]), True) for x, p in zip(starts, pieces, strict=True)
    ]
    path = torch.from_numpy(np.concatenate([run.path[0] for run in runs]))
    moves = torch.from_numpy(np.concatenate([np.diff(run.path[0], axis=0) for run in runs]))
    centre = path.mean(0)
    variances, axes = torch.linalg.eigh((path - centre).T @ (path - centre) / len(path))
    whiten = axes / variances.clamp_min(1e-8 * variances[-1] + 1e-12).sqrt()
    speeds, rotation = torch.linalg.eigh((moves @ whiten).T @ (moves @ whiten) / len(moves))
    forward = whiten @ rotation  # new state = (state - centre) @ forward

    slopes, level = _affine(model)
    level = level + centre @ slopes[:n]
    slopes[:n] = torch.linalg.solve(forward, slopes[:n])
    level[:n], slopes[:, :n] = (level[:n] - centre) @ forward, slopes[:, :n] @ forward
    scale = torch.cat([speeds.clamp(1e-8, 1).sqrt(), level.new_ones(model.n_y)])
    _become_linear(model, slopes, level, scale)
    model.put("examples", centre.new_zeros(1, n))
    model.put("precision", torch.eye(n).to(centre))


@torch.no_grad()
def with_centers(
    linear: StateSpace, records: Sequence[IOData], count: int, size: int, seed: tuple[int, int]
) -> StateSpace:
    """A copy of a linear model with centres where its equations fit the data worst.

    Args:
        linear: From `linear_model`.
        records: The training data, without spikes.
        count: The most centres.
        size: Of the projection.
        seed: The user's seed and the attempt's number; attempts differ in how they smooth.
    """
    rng = np.random.default_rng(seed)
    trust = (0.1, 1.0, 0.01)[seed[1] // 2 % 3] * 2 ** rng.uniform(-1, 1)
    V, target = _unexplained(linear, records, trust)
    chosen = torch.from_numpy(rng.permutation(len(V))[:2500])
    V, target = V[chosen], tame(target[chosen])
    projection = active_directions(V, target, min(size, V.shape[1]))
    Z = V @ projection
    atoms = choose_atoms(Z, target, count, V, factors=(0.25, 0.5, 1.0))
    W, level = ridge(torch.cat([atoms(Z), V], 1), target, 1e-4)

    # Small weights leave the linear model's fit nearly intact, yet give the centres a gradient.
    model, old = copy.deepcopy(linear), linear.regressor.flat()
    flat = network(*atoms, 0.01 * W[: len(atoms.centers)], old.bias)
    flat = replace(
        flat, inputs=old.inputs, outputs=old.outputs, projection=projection, linear=old.linear
    )
    flat = replace(flat, bias=old.bias - atoms(Z).mean(0) @ flat.weights)
    model.regressor.adopt(flat, PARAMETERS)
    return model


def _unexplained(
    model: StateSpace, records: Sequence[IOData], trust: float
) -> tuple[Tensor, Tensor]:
    """Smoothed `[x, u]`, and the scaled errors that the linear equations make along them."""
    n, units, scale = model.order, Scaling(model.mean, model.std), as_array(model.regressor.y_scale)
    slopes, level = map(as_array, _affine(model))
    points, targets = [], []
    for piece in cut(records, 0, HORIZON, SAMPLES):
        y, u = np.hsplit(as_array(units.apply(torch.cat([piece.y, piece.u], 1))), [model.n_y])
        drive = u @ slopes[n:] + level
        x = smooth(
            slopes[:n, :n].T, slopes[:n, n:].T, drive[:, :n], y - drive[:, n:], trust / scale[:n]
        )
        points.append(np.c_[x[:-1], u])
        targets.append(np.nan_to_num(np.c_[x[1:], y] - x[:-1] @ slopes[:n] - drive) / scale)
    return torch.from_numpy(np.concatenate(points)), torch.from_numpy(np.concatenate(targets))
