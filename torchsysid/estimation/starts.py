"""Starting points for an RBFN on a hidden state: a linear model, then centres on top of it."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.feedback import find_feedback
from torchsysid.data.gaps import bridged
from torchsysid.data.pieces import cut
from torchsysid.data.record import IOData
from torchsysid.dynamics.plant import HiddenStatePlant
from torchsysid.errors import DataError
from torchsysid.estimation.balancing import balanced
from torchsysid.estimation.brief import train_briefly
from torchsysid.estimation.distilling import SHORT, Average, well_fitted
from torchsysid.estimation.disturbances import allow_instability, is_unstable
from torchsysid.estimation.prediction_error import criterion_for
from torchsysid.estimation.resizing import network_of, usable_features
from torchsysid.linear.arma import Arma
from torchsysid.linear.smoother import smooth
from torchsysid.linear.subspace import subspace
from torchsysid.regressors.resizing import affine_part, make_affine, put_first_centers
from torchsysid.regressors.start import active_directions, choose_atoms, clip_outliers
from torchsysid.solvers.lsr import ridge
from torchsysid.support import ranks
from torchsysid.support.checks import as_array
from torchsysid.support.threads import spread, workers

P = TypeVar("P", bound=HiddenStatePlant)
Training = Callable[[P, int], float]  # trains in place for some epochs, and returns the error

SAMPLES, HORIZON = 8192, 2048  # of the data on which starts are compared
LINEAR_ROUNDS, NONLINEAR_ROUNDS = (4, 15), (15, 30)  # epochs before each cut of the worse starts
SURVIVING = 4  # one start in so many goes on to the next round
# The projections of the six nonlinear starts, for one input and output, and for more.
FEW_CHANNELS, MANY_CHANNELS = (1, 2, 3, 1, 2, 1), (1, 2, 3, 4, 6, 8)

# A filter on all channels that takes out a drift, and leaves a linear plant's response as it is.
PREFILTER_POLE, PREFILTER_ZERO = 0.99, 0.5
NEARLY_UNSTABLE = 0.98  # a pole's modulus
UNSTABLE_EPOCHS = 5
UNSTABLE_GAIN = 0.99  # of the stable model's error, which an unstable one must be under

MEMBER_EPOCHS = 40  # of each start that may go into an average
SIMULATED = 6  # records of that average
AGREEMENT = 0.03  # standard deviations, within which starts need no averaging

CENTER_ROWS = 2500  # on which the first centres are placed
WIDTH_FACTORS = (0.4, 0.7, 1.0)  # on the spread of the points; each start draws one
FIRST_WEIGHTS = 0.01  # of their best values: the linear fit stays, yet the centres get a gradient


def best_start(
    blank: P,
    records: Sequence[IOData],
    centers: int,
    projection: int | None,
    strength: float,
    seed: int,
) -> tuple[P, list[IOData]]:
    """The best of several briefly trained starts, and any simulated records to train it on too.

    Args:
        blank: A plant on the CPU that has its channels, but no equations yet.
        records: The training data, without spikes.
        centers: The most centres, and `projection` their number of directions if it is set.
        strength: Of the prior.
        seed: For the starts.
    """
    # Every rank finds the same start, from the same excerpt of everyone's data.
    own = [IOData(u=p.u.cpu(), y=p.y.cpu()) for p in _excerpt(blank, records)]
    pieces = [piece for share in ranks.each(own) for piece in share]

    def train(plant: P, epochs: int) -> float:
        return train_briefly(plant, pieces, epochs, strength).rmse()

    def train_on_part(plant: P, epochs: int) -> float:
        """On the first three quarters of each piece, so that fitted noise shows in the rest."""
        early = [piece[: len(piece) - (len(piece) - plant.lead_in) // 4] for piece in pieces]
        train_briefly(plant, early, epochs, strength)
        return criterion_for(plant, pieces).rmse()

    with workers(), ranks.alone():
        linear = linear_start(blank, pieces, train)
        if blank.disturbance.with_plant and _may_be_unstable(linear, pieces):
            linear = _unstable_if_better(linear, blank, pieces, train)
        if not centers:
            return linear, []
        sizes = FEW_CHANNELS if blank.n_u + blank.n_y <= 2 else MANY_CHANNELS

        def start(attempt: int) -> P:
            rng = np.random.default_rng([seed, attempt])
            return with_centers(linear, pieces, centers, projection or sizes[attempt], rng)

        starts = list(spread(start, range(len(sizes))))
        if sum(map(len, pieces)) > SHORT or not blank.n_u or blank.disturbance.with_plant:
            return _best_of(starts, train_on_part, NONLINEAR_ROUNDS), []
        return _most_typical(starts, train, pieces)


def _may_be_unstable(stable: P, pieces: Sequence[IOData]) -> bool:
    """An unstable plant is recorded under feedback, and pushes a stable fit to the unit circle."""
    linear = stable.transition().linear_part
    return bool(linear and linear.has_poles_beyond(NEARLY_UNSTABLE)) or bool(find_feedback(pieces))


def _unstable_if_better(linear: P, blank: P, pieces: Sequence[IOData], train: Training) -> P:
    """The stable model, or one that is free of that constraint."""
    free = linear_start(blank, pieces, train, unstable=True)
    errors = [train(plant, UNSTABLE_EPOCHS) for plant in (linear, free)]
    return free if is_unstable(free, pieces) and errors[1] < UNSTABLE_GAIN * errors[0] else linear


def _most_typical(
    starts: list[P], train: Training, pieces: Sequence[IOData]
) -> tuple[P, list[IOData]]:
    """The start that is nearest to their average and, if they disagree, that average's runs."""
    errors = list(spread(lambda plant: train(plant, MEMBER_EPOCHS), starts))
    members = [starts[i] for i in well_fitted(errors)]
    window = min(50, max(map(len, pieces)) // 4)
    average = Average.of(members, pieces, window, SIMULATED, np.random.default_rng(0))
    disagree = np.median(average.distances) > len(average.records) * AGREEMENT**2
    return members[average.most_typical], average.records if disagree else []


def _best_of(starts: Sequence[P], train: Training, rounds: Sequence[int]) -> P:
    """Successive halving: train all for a few epochs, drop the worse ones, and repeat."""
    for epochs in rounds:
        errors = list(spread(partial(_trained, train, epochs), starts))
        kept = np.argsort(errors, kind="stable")[: math.ceil(len(starts) / SURVIVING)]
        starts = [starts[i] for i in kept]
    return starts[0]


def _trained(train: Training, epochs: int, plant: P) -> float:
    return train(plant, epochs)


@torch.no_grad()
def linear_start(blank: P, records: Sequence[IOData], train: Training, unstable: bool = False) -> P:
    """The best of a few subspace models, after some training. They are stable unless `unstable`."""
    pieces = _excerpt(blank, records)
    signals = [np.nan_to_num(bridged(np.hstack(_standardised(blank, piece)))) for piece in pieces]
    if blank.disturbance.with_plant:  # or else states would be spent on the disturbances
        signals = [_prefiltered(signal) for signal in signals]
    radius = 1 - 0.1 / max(map(len, signals))  # a slower pole could not be told from an integrator
    radius, starts = np.inf if unstable else radius, []
    horizons = _horizons(blank, list(map(len, signals)))
    if unstable:  # then there is feedback, which biases the widely spaced one
        horizons = [offsets for offsets in horizons if offsets[-1] < len(offsets)][-2:]
    for offsets in horizons:
        usable = [signal for signal in signals if len(signal) > 2 * offsets[-1] + 2]
        M = torch.from_numpy(subspace(usable, blank.n_y, blank.order, np.array(offsets), radius))
        if blank.disturbance.with_plant:
            M[-1] = 0  # the filter has hidden the level, and the signals' own is zero
        start = copy.deepcopy(blank)
        make_affine(network_of(start), M[:-1], M[-1], torch.ones_like(M[-1]))
        if unstable:
            allow_instability(start)
        _balance(start, pieces)
        starts += _with_each_disturbance(start) if unstable else [start]
    best = _best_of(starts, train, LINEAR_ROUNDS)
    if not unstable:  # which would lose its trained gain
        _balance(best, pieces)
    return best


def _with_each_disturbance(plant: P) -> list[P]:
    """Copies with white noise and with a drift. Beside a gain, each has a minimum of its own."""
    copies = []
    for pole in (PREFILTER_ZERO, PREFILTER_POLE):
        reflections = np.zeros(plant.disturbance.reflections.shape)
        reflections[:, :, 0] = np.arctanh([pole, PREFILTER_ZERO])
        copies.append(copy.deepcopy(plant))
        copies[-1].disturbance.set(reflections=reflections)
    return copies


def _prefiltered(signals: np.ndarray) -> np.ndarray:
    each = np.ones((signals.shape[1], 1))
    return Arma(PREFILTER_POLE * each, PREFILTER_ZERO * each).innovations(signals)


def _horizons(plant: HiddenStatePlant, lengths: list[int]) -> list[tuple[int, ...]]:
    """The future samples that subspace models predict: short, usual, long and widely spaced."""
    order, n_y, longest = plant.order, plant.n_y, max(lengths)
    least = math.ceil(order / n_y) + 1
    if longest < 2 * least + order + 4:
        raise DataError(
            f"A model of order {order} needs {2 * least + order + 4} consecutive samples, got "
            f"{longest}. Lower the order."
        )
    supported = min(longest // 4, sum(lengths) // (4 * (n_y + 2 * plant.n_u)), 160 // n_y)
    most = max(supported, least)
    usual = min(max(2 * least + 2, 12), most)
    widest_step = max(min(longest / 8 / usual, 40), 1)
    spaced = (np.cumsum(np.geomspace(1, widest_step, usual).round()) - 1).astype(int)
    choices = [range(least), range(usual), range(min(3 * usual, most)), spaced]
    return list(dict.fromkeys(map(tuple, choices)))


def _balance(plant: HiddenStatePlant, pieces: Sequence[IOData]) -> None:
    transition, paths = plant.transition(), []
    for state, piece in zip(as_array(plant.starting_states(pieces)), pieces, strict=True):
        u, y = (as_array(signal[None, plant.lead_in :]) for signal in (piece.u, piece.y))
        run = transition.run(state[None], u, True, plant.disturbance.correction(y))
        paths.append(run.path[0, :, : plant.order])
    net = network_of(plant)
    make_affine(net, *balanced(*affine_part(net), paths, plant.integrator))
    if plant.disturbance.unstable:  # its gain was for the old states
        allow_instability(plant)
    plant.forget_states().learn_states(pieces)


@torch.no_grad()
def with_centers(
    linear: P, records: Sequence[IOData], count: int, size: int, rng: np.random.Generator
) -> P:
    """A copy of a linear model with centres where its equations fit the data worst.

    Args:
        linear: From `linear_start`.
        records: The training data, without spikes.
        count: The most centres.
        size: Of the projection.
        rng: Varies how far the smoother trusts the linear model, and which samples are used.
    """
    V, target = _equation_errors(linear, records, trust=10 ** rng.uniform(-2, 0.3))
    chosen, usable = (
        torch.from_numpy(rng.permutation(len(V))[:CENTER_ROWS]),
        usable_features(linear),
    )
    V, target = V[chosen] * usable, clip_outliers(target[chosen])
    projection = active_directions(V, target, min(size, V.shape[1]))
    projection *= usable[:, None]
    Z = V @ projection
    atoms = choose_atoms(Z, target, count, V, factors=(rng.choice(WIDTH_FACTORS),))
    weights = ridge(torch.cat([atoms(Z), V], 1), target, 1e-4)[0][: len(atoms.centers)]
    plant = copy.deepcopy(linear)
    put_first_centers(network_of(plant), projection, atoms, FIRST_WEIGHTS * weights, V)
    return plant


def _equation_errors(
    plant: HiddenStatePlant, records: Sequence[IOData], trust: float
) -> tuple[Tensor, Tensor]:
    """Smoothed `[x, u]`, and the scaled errors that the linear equations make along them."""
    net, n = network_of(plant), plant.order
    slopes, level = map(as_array, affine_part(net))
    A, C, scale = slopes[:n, :n].T, slopes[:n, n:].T, as_array(net.y_scale)
    points, errors = [], []
    for piece in _excerpt(plant, records):
        y, u = _standardised(plant, piece)
        drive = u @ slopes[n:] + level
        x = smooth(A, C, drive[:, :n], y - drive[:, n:], trust / scale[:n])
        points.append(np.c_[x[:-1], u])
        errors.append(np.nan_to_num(np.c_[x[1:], y] - x[:-1] @ slopes[:n] - drive) / scale)
    return torch.from_numpy(np.concatenate(points)), torch.from_numpy(np.concatenate(errors))


def _excerpt(plant: HiddenStatePlant, records: Sequence[IOData]) -> list[IOData]:
    return cut(records, plant.lead_in, HORIZON, SAMPLES)


def _standardised(plant: HiddenStatePlant, piece: IOData) -> list[np.ndarray]:
    """The aligned outputs and inputs."""
    u, y = plant.aligned(piece.u, piece.y)
    return np.hsplit((np.hstack([y, u]) - as_array(plant.mean)) / as_array(plant.std), [plant.n_y])
