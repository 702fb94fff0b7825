"""From the linear engine's fit to a plant, in modal form or with a dense `A`."""

import copy
from collections.abc import Callable, Sequence

import numpy as np
import torch

from torchsysid.data.gaps import bridged
from torchsysid.data.pieces import cut
from torchsysid.data.record import IOData
from torchsysid.dynamics.plant import HiddenStatePlant, NetworkPlant
from torchsysid.estimation.balancing import balanced
from torchsysid.estimation.disturbances import allow_instability
from torchsysid.estimation.halving import best_of
from torchsysid.estimation.resizing import network_of
from torchsysid.linear.arma import Arma
from torchsysid.linear.fitting import LOW_ORDER, fit_linear, subspace_starts
from torchsysid.linear.modal import System
from torchsysid.linear.output_error import Fit, Piece
from torchsysid.regressors.modal import ModalNetwork
from torchsysid.regressors.rbfn import RBFN
from torchsysid.regressors.resizing import affine_part, make_affine
from torchsysid.support.checks import as_array

# Trains in place for some epochs, and returns the error.
type Training[P] = Callable[[P, int], float]

# The longest piece, and the samples of all pieces, that a start is made from. Weak and lightly
# damped modes need many more than a few poles do.
FEW_MODES, MANY_MODES = (2048, 8192), (32_768, 131_072)
ROUNDS = (4, 15)  # epochs before each cut of the worse starts of an unstable plant
EPOCHS = 15  # on the plant's own criterion, if the engine's is not the same

# A filter on all channels that takes out a drift, and leaves a linear plant's response as it is.
PREFILTER_POLE, PREFILTER_ZERO = 0.99, 0.5


def excerpt(plant: HiddenStatePlant, records: Sequence[IOData]) -> list[IOData]:
    """The pieces that a start of the plant's order is made from."""
    return cut(records, plant.lead_in, *(FEW_MODES if plant.order <= LOW_ORDER else MANY_MODES))


def standardised(plant: HiddenStatePlant, piece: IOData) -> Piece:
    """With each input delayed by its dead time."""
    u, y = plant.aligned(piece.u, piece.y)
    mean, std, n_y = as_array(plant.mean), as_array(plant.std), plant.n_y
    return Piece(np.c_[(u - mean[n_y:]) / std[n_y:], np.ones(len(u))], (y - mean[:n_y]) / std[:n_y])


@torch.no_grad()
def linear_start[P: NetworkPlant](
    blank: P, records: Sequence[IOData], train: Training[P], or_less: bool = False
) -> P:
    """A stable linear model. With `or_less`, the data may call for a lower order."""
    pieces = excerpt(blank, records)
    signals = [standardised(blank, piece) for piece in pieces]
    if blank.disturbance.with_plant:  # or else states would be spent on the disturbances
        system = _without_level(
            fit_linear([*map(_prefiltered, signals)], blank.order, or_less).system
        )
        fit = Fit(system, np.zeros((len(pieces), system.order)), signals).whitened()
        plant = _modal(blank, fit.system).learn_states(pieces)
    else:
        fit = fit_linear(signals, blank.order, or_less)
        plant = _modal(blank, fit.system).learn_states(pieces, fit.starts)
    if plant.integrator:
        plant = dense(plant, pieces)
    if plant.integrator or plant.disturbance.with_plant:
        train(plant, EPOCHS)
    return plant


@torch.no_grad()
def unstable_start[P: NetworkPlant](blank: P, records: Sequence[IOData], train: Training[P]) -> P:
    """A linear model that may be unstable. It is trained with the measurements fed back."""
    pieces, starts = excerpt(blank, records), []
    signals = [_prefiltered(standardised(blank, piece)) for piece in pieces]
    for A, B, C, D in [*subspace_starts(signals, blank.order, unbiased=True)][-2:]:
        matrix = torch.from_numpy(np.block([[A, B], [C, D]]).T)
        start = copy.deepcopy(blank)
        start.regressor = make_affine(RBFN(), matrix[:-1], matrix[-1], torch.ones_like(matrix[-1]))
        allow_instability(start)
        _balance(start, pieces)
        starts += _with_each_disturbance(start)
    return best_of(starts, train, ROUNDS)


@torch.no_grad()
def dense[P: NetworkPlant](linear: P, records: Sequence[IOData]) -> P:
    """A copy of a linear model whose RBFN has a result for every equation, with whitened states."""
    plant = copy.deepcopy(linear)
    if isinstance(plant.regressor, ModalNetwork):
        slopes, level = affine_part(plant.regressor)
        plant.regressor = make_affine(RBFN(), slopes, level, torch.ones_like(level))
    if not plant.disturbance.unstable:  # which would lose its trained gain
        _balance(plant, cut(records, plant.lead_in, *FEW_MODES))
    return plant


def _modal[P: NetworkPlant](blank: P, system: System) -> P:
    plant = blank.with_order(system.order)
    plant.regressor = ModalNetwork().set_core(system)
    return plant


def _prefiltered(piece: Piece) -> Piece:
    signals = np.nan_to_num(bridged(np.c_[piece.y, piece.u[:, :-1]]))
    each = np.ones((signals.shape[1], 1))
    filtered = Arma(PREFILTER_POLE * each, PREFILTER_ZERO * each).innovations(signals)
    y, u = np.hsplit(filtered, [piece.y.shape[1]])
    return Piece(np.c_[u, piece.u[:, -1]], y)


def _without_level(system: System) -> System:
    """The prefilter has hidden the level, and the standardised signals' own is zero."""
    real_inputs = np.arange(system.B.shape[1]) < system.B.shape[1] - 1
    return system._replace(B=system.B * real_inputs, D=system.D * real_inputs)


def _with_each_disturbance[P: NetworkPlant](plant: P) -> list[P]:
    """Copies with white noise and with a drift. Beside a gain, each has a minimum of its own."""
    copies = []
    for pole in (PREFILTER_ZERO, PREFILTER_POLE):
        reflections = np.zeros(plant.disturbance.reflections.shape)
        reflections[:, :, 0] = np.arctanh([pole, PREFILTER_ZERO])
        copies.append(copy.deepcopy(plant))
        copies[-1].disturbance.set(reflections=reflections)
    return copies


def _balance(plant: NetworkPlant, pieces: Sequence[IOData]) -> None:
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
