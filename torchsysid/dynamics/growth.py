"""Starting points for a state-space model: first a linear one, then centres on top of it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.gaps import bridged
from torchsysid.data.record import IOData
from torchsysid.data.scaling import Scaling
from torchsysid.dynamics.freerun import FreeRunError, cut
from torchsysid.dynamics.rehearsal import rehearse
from torchsysid.dynamics.scenarios import FIT, SHORT, scenarios
from torchsysid.dynamics.statespace import StateSpace
from torchsysid.errors import DataError
from torchsysid.regressors.flat import PARAMETERS
from torchsysid.regressors.rbfn import network
from torchsysid.regressors.start import active_directions, choose_atoms, tame
from torchsysid.solvers.lsr import ridge
from torchsysid.linear.smoother import smooth
from torchsysid.linear.subspace import subspace
from torchsysid.support import ranks
from torchsysid.support.checks import as_array
from torchsysid.support.threads import spread, workers

SAMPLES, HORIZON = 8192, 2048  # of the data on which starts are compared
AGREEMENT = 0.03  # standard deviations

# Trains a model in place for some epochs, and returns its error.
Trainer = Callable[[StateSpace, int], float]


def best_start(template: StateSpace, records: Sequence[IOData]) -> tuple[StateSpace, list[IOData]]:
    """The best of several briefly trained starts, and any made-up records that keep it tame."""
    blank = StateSpace(**template.settings()).bind(records).cpu()
    # Every rank finds the same start, from the same excerpt of everyone's data.
    own = [IOData(u=p.u.cpu(), y=p.y.cpu()) for p in cut(records, blank.lead_in, HORIZON, SAMPLES)]
    pieces = [piece for share in ranks.each(own) for piece in share]

    def train(model: StateSpace, epochs: int) -> float:
        return rehearse(model, pieces, epochs, template.prior).rmse()

    def foresee(model: StateSpace, epochs: int) -> float:
        """Train on the first part of each piece, so that fitted noise shows in the rest."""
        early = [piece[: len(piece) - (len(piece) - model.lead_in) // 4] for piece in pieces]
        rehearse(model, early, epochs, template.prior)
        return FreeRunError(model, pieces).rmse()

    lessons: list[IOData] = []
    with workers(), ranks.alone():
        best = linear_model(blank, pieces, train)
        if template.n_centers:
            sizes = [1, 2, 3, 1, 2, 1] if blank.n_u + blank.n_y <= 2 else [1, 2, 3, 4, 6, 8]
            sizes = [template.projection or size for size in sizes]

            def start(attempt: int) -> StateSpace:
                rng = np.random.default_rng([template.seed, attempt])
                return with_centers(best, pieces, template.n_centers, sizes[attempt], rng)

            field = list(spread(start, range(len(sizes))))
            if sum(map(len, pieces)) > SHORT or not blank.n_u:
                best = race(field, foresee, (15, 30))
            else:
                best, lessons = _consensus(field, train, pieces)
    last = ranks.rank() == len(ranks.each(None)) - 1
    names, device = (blank.input_names, blank.output_names), records[0].y.device
    return best.to(device), [r.rename(*names).to(device) for r in lessons if last]


def _consensus(
    field: list[StateSpace], train: Trainer, pieces: Sequence[IOData]
) -> tuple[StateSpace, list[IOData]]:
    """The most typical of the models that fit well and, if they disagree, their average runs."""
    errors = np.array(list(spread(lambda model: train(model, 40), field)))
    good = [model for model, e in zip(field, errors, strict=True) if e <= FIT * errors.min()]
    window, rng = min(50, max(map(len, pieces)) // 4), np.random.default_rng(0)
    lessons, distances = scenarios(good, pieces, window, 6, rng)
    disagree = np.median(distances) > len(lessons) * AGREEMENT**2
    return good[int(distances.argmin())], lessons if disagree else []


def race(field: Sequence[StateSpace], train: Trainer, rounds: Sequence[int]) -> StateSpace:
    """Train all models for a few epochs, drop the worse ones, and repeat."""
    for epochs in rounds:
        errors = list(spread(lambda model, epochs=epochs: train(model, epochs), field))  # type: ignore[misc]
        field = [field[i] for i in np.argsort(errors, kind="stable")[: -(-len(field) // 4)]]
    return field[0]


@torch.no_grad()
def linear_model(blank: StateSpace, records: Sequence[IOData], train: Trainer) -> StateSpace:
    """The best of a few subspace models, after training on the free-run error."""
    order, n_y = blank.order, blank.n_y
    pieces = _pieces(blank, records)
    signals = [np.hstack(_standardised(blank, piece)) for piece in pieces]
    signals = [np.nan_to_num(bridged(s)) for s in signals]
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
        _balance(model, pieces)
    best = race(field, train, (4, 15))
    _balance(best, pieces)
    return best


def _pieces(model: StateSpace, records: Sequence[IOData]) -> list[IOData]:
    return cut(records, model.lead_in, HORIZON, SAMPLES)


def _standardised(model: StateSpace, piece: IOData) -> list[np.ndarray]:
    """The aligned outputs and inputs."""
    signals = np.hstack(model.aligned(piece.u, piece.y)[::-1])
    return np.hsplit((signals - as_array(model.mean)) / as_array(model.std), [model.n_y])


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


def _balance(model: StateSpace, pieces: Sequence[IOData]) -> None:
    """Whiten a linear model's states, and scale each state equation by its typical increment."""
    n, loop, paths = model.order, model.loop(), []
    for state, piece in zip(as_array(model.starting_states(pieces)), pieces, strict=True):
        paths.append(
            loop.run(state[None], as_array(piece.u[None, model.lead_in :]), True).path[0, :, :n]
        )
    path = torch.from_numpy(np.concatenate(paths))
    moves = torch.from_numpy(np.concatenate([np.diff(one, axis=0) for one in paths]))
    centre = path.mean(0)
    variances, axes = torch.linalg.eigh((path - centre).T @ (path - centre) / len(path))
    whiten = axes / variances.clamp_min(1e-8 * variances[-1] + 1e-12).sqrt()
    slopes, level = _affine(model)
    plane = torch.eye(n).to(whiten)
    if model.integrator:  # its axis is the direction that the dynamics care least about
        plane = torch.linalg.svd(torch.linalg.solve(whiten, (slopes[:n, :n] - plane) @ whiten)).U
    free = (whiten := whiten @ plane)[:, : n - model.integrator]
    rotation = torch.linalg.eigh((moves @ free).T @ (moves @ free)).eigenvectors
    forward = torch.cat([free @ rotation, whiten[:, len(rotation) :]], 1)
    speeds = (moves @ forward).square().mean(0)  # new state = (state - centre) @ forward

    level = level + centre @ slopes[:n]
    slopes[:n] = torch.linalg.solve(forward, slopes[:n])
    level[:n], slopes[:, :n] = (level[:n] - centre) @ forward, slopes[:, :n] @ forward
    if model.integrator and n > 1:  # shift it by the other states, so that the inputs miss it
        shear = torch.eye(n).to(slopes)
        shear[:-1, -1] = -torch.linalg.pinv(slopes[n:, : n - 1]) @ slopes[n:, n - 1]
        slopes[:n] = torch.linalg.solve(shear, slopes[:n])
        level[:n], slopes[:, :n] = level[:n] @ shear, slopes[:, :n] @ shear
    scale = torch.cat([speeds.clamp(1e-8, 1).sqrt(), level.new_ones(model.n_y)])
    _become_linear(model, slopes, level, scale)
    model.expect_whitened().calibrate(pieces)


@torch.no_grad()
def with_centers(
    linear: StateSpace, records: Sequence[IOData], count: int, size: int, rng: np.random.Generator
) -> StateSpace:
    """A copy of a linear model with centres where its equations fit the data worst.

    Args:
        linear: From `linear_model`.
        records: The training data, without spikes.
        count: The most centres.
        size: Of the projection.
        rng: Varies how far the smoother trusts the linear model, and which samples are used.
    """
    V, target = _unexplained(linear, records, trust=10 ** rng.uniform(-2, 0.3))
    chosen = torch.from_numpy(rng.permutation(len(V))[:2500])
    V, target = V[chosen], tame(target[chosen])
    V[:, linear.order - 1] *= not linear.integrator
    projection = active_directions(V, target, min(size, V.shape[1]))
    projection[linear.order - 1] *= not linear.integrator
    Z = V @ projection
    atoms = choose_atoms(Z, target, count, V, factors=(rng.choice([0.4, 0.7, 1.0]),))
    W, _ = ridge(torch.cat([atoms(Z), V], 1), target, 1e-4)

    # Small weights leave the linear model's fit nearly intact, yet give the centres a gradient.
    model, old = copy.deepcopy(linear), linear.regressor.flat()
    weights = 0.01 * W[: len(atoms.centers)]
    flat = network(atoms.centers / atoms.width, 1.0, weights, old.bias - atoms(Z).mean(0) @ weights)
    shared = {"inputs": old.inputs, "outputs": old.outputs, "linear": old.linear}
    model.regressor.adopt(replace(flat, projection=projection / atoms.width, **shared), PARAMETERS)  # type: ignore[arg-type]
    return model


def _unexplained(
    model: StateSpace, records: Sequence[IOData], trust: float
) -> tuple[Tensor, Tensor]:
    """Smoothed `[x, u]`, and the scaled errors that the linear equations make along them."""
    n, scale = model.order, as_array(model.regressor.y_scale)
    slopes, level = map(as_array, _affine(model))
    A, C, points, targets = slopes[:n, :n].T, slopes[:n, n:].T, [], []
    for piece in _pieces(model, records):
        y, u = _standardised(model, piece)
        drive = u @ slopes[n:] + level
        x = smooth(A, C, drive[:, :n], y - drive[:, n:], trust / scale[:n])
        points.append(np.c_[x[:-1], u])
        targets.append(np.nan_to_num(np.c_[x[1:], y] - x[:-1] @ slopes[:n] - drive) / scale)
    return torch.from_numpy(np.concatenate(points)), torch.from_numpy(np.concatenate(targets))
