"""From standardised data to a stable linear model: subspace starts, then the output error."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from torchsysid.data.gaps import bridged
from torchsysid.errors import DataError
from torchsysid.linear import modal
from torchsysid.linear.modal import System
from torchsysid.linear.output_error import Fit, Piece
from torchsysid.linear.pruning import pruned
from torchsysid.linear.spectra import band_edge
from torchsysid.linear.subspace import Past, Subspace

MAX_ORDER = 100
VALUES_PER_PARAMETER = 5  # independent ones; with fewer, modes follow the errors of this record
LOW_ORDER = 8  # up to it, several cheap starts are compared; above it, modes are exchanged
USUAL_LAGS = 12  # of a subspace start at a low order
MOST_REGRESSORS = 480  # of one, unless the order needs more
ROWS_PER_REGRESSOR = 4  # with fewer, a start fits the noise
WORTH_STRETCHING = 1.5  # a smaller stretch changes little, and is biased under feedback
SPARE = 1.25  # times the order, that a fit may have while its weak modes are not yet dropped

TRIAL_STEPS, STEPS = 3, 20  # of Levenberg-Marquardt: before a choice, and after it
TOLERANCE = 1e-3  # the share of the loss that a step must remove
HOPELESS = 4  # times the best start's loss
ROUNDS, ROUND_GAIN = 6, 0.01  # of adding modes, and the share of the loss that each must remove
SLOWEST = 0.1  # over the longest piece; a slower pole could not be told from an integrator


def fit_linear(pieces: Sequence[Piece], order: int, or_less: bool = False) -> Fit:
    """A whitened fit of this order; with `or_less`, of the order that the data supports."""
    if order <= LOW_ORDER and not or_less:
        starts = [_started(system, pieces) for system in subspace_starts(pieces, order)]
        least = min(fit.loss for fit in starts)
        trials = [_improved(fit, TRIAL_STEPS) for fit in starts if fit.loss <= HOPELESS * least]
        return _improved(min(trials, key=lambda fit: fit.loss), STEPS).whitened()

    most, least = (min(order, _affordable_order(pieces)), 1) if or_less else (order, order)
    subspace = long_subspace(pieces, least)
    first = _started(subspace.system(min(max(subspace.order, least), _with_spare(most))), pieces)
    fit = _reduced(first, most, least)
    for _ in range(ROUNDS):
        subspace = long_subspace(fit.missed(), 1)
        room = _with_spare(most) - fit.system.order
        if not subspace.order:
            break
        trial = _reduced(_joined(fit, subspace.system(min(subspace.order, room))), most, least)
        fit, gain = min(fit, trial, key=lambda fit: fit.loss), 1 - trial.loss / fit.loss
        if gain < ROUND_GAIN:
            break
    return _without_spare_modes(fit, least).whitened()


def _affordable_order(pieces: Sequence[Piece]) -> int:
    """Samples of an oversampled record repeat each other: only those of its band count."""
    signals, n_y = _signals(pieces), pieces[0].y.shape[1]
    values = n_y * sum(map(len, signals)) * band_edge(signals, n_y) / np.pi
    parameters_per_state = signals[0].shape[1]
    return max(int(values / (VALUES_PER_PARAMETER * parameters_per_state)), 1)


def _without_spare_modes(fit: Fit, least: int) -> Fit:
    """Some modes only show to be spare once the others have converged."""
    while fit.system.order > least:
        smaller = pruned(fit, fit.system.order, least)
        if smaller.system.order == fit.system.order:
            break
        fit = _improved(smaller, STEPS)
    return fit


def subspace_starts(
    pieces: Sequence[Piece], order: int, unbiased: bool = False
) -> Iterator[System]:
    """From a short, a usual and a long past; and from a stretched one, unless `unbiased`."""
    signals, n_y = _signals(pieces), pieces[0].y.shape[1]
    least, most = _lag_range(pieces, order)
    usual = min(max(2 * least + 2, USUAL_LAGS), most)
    choices = sorted({least, usual, min(3 * usual, most)})
    past = Past(signals, n_y, choices[-1], 1.0)
    for lags in choices:
        yield Subspace(past, lags).system(order)
    stretch = 1.0 if unbiased else _stretch(signals, n_y, usual)
    if stretch > 1:
        yield Subspace(Past(signals, n_y, usual, stretch), usual).system(order)


def long_subspace(pieces: Sequence[Piece], order: int) -> Subspace:
    """From the longest past that the data affords, for a model of at least this order."""
    signals, n_y = _signals(pieces), pieces[0].y.shape[1]
    _, lags = _lag_range(pieces, order)
    return Subspace(Past(signals, n_y, lags, _stretch(signals, n_y, lags)), lags)


def _signals(pieces: Sequence[Piece]) -> list[np.ndarray]:
    """`[y, u]`, without the constant and without gaps."""
    return [np.nan_to_num(bridged(np.c_[y, u[:, :-1]])) for u, y in pieces]


def _lag_range(pieces: Sequence[Piece], order: int) -> tuple[int, int]:
    """The fewest lags that can hold the order, and the most that the data supports."""
    lengths, n_y = [len(piece.u) for piece in pieces], pieces[0].y.shape[1]
    least, channels = math.ceil(order / n_y) + 1, n_y + pieces[0].u.shape[1] - 1
    if max(lengths) < 2 * least + order + 4:
        raise DataError(
            f"A model of order {order} needs {2 * least + order + 4} consecutive samples, got "
            f"{max(lengths)}. Lower the order."
        )
    supported = min(max(lengths) // 4, sum(lengths) // (ROWS_PER_REGRESSOR * channels))
    return least, max(min(supported, max(MOST_REGRESSORS // channels, 2 * least)), least)


def _stretch(signals: Sequence[np.ndarray], n_y: int, lags: int) -> float:
    """It moves the band's edge to a quarter of the rate, but leaves two thirds of the rows."""
    wanted = 1 / math.tan(band_edge(signals, n_y) / 2)
    affordable = max(map(len, signals)) / 3 / Past.reach(lags, 2.0) * 2
    stretch = min(wanted, affordable)
    return stretch if stretch > WORTH_STRETCHING else 1.0


def _with_spare(order: int) -> int:
    return math.ceil(SPARE * order) + 2


def _radius(pieces: Sequence[Piece]) -> float:
    return 1 - SLOWEST / max(len(piece.u) for piece in pieces)


def _stable_modes(system: System, radius: float) -> System:
    """In modal form. An unstable pole is mirrored, which keeps the width of its resonance."""
    system = modal.in_sections(system, modal.mode_basis(system.A)[0])
    rows = modal.block_rows(system.A)
    rows /= np.maximum(modal.radii(rows), 1)[:, None] ** 2
    return system._replace(A=modal.block_diagonal(rows * modal.shrinkage(rows, radius)))


def _started(system: System, pieces: Sequence[Piece]) -> Fit:
    at_rest = np.zeros((len(pieces), system.order))
    return _with_gains(Fit(_stable_modes(system, _radius(pieces)), at_rest, pieces))


def _joined(fit: Fit, extra: System) -> Fit:
    """With further modes beside its own."""
    both = fit.system.plus(_stable_modes(extra, _radius(fit.pieces)))
    basis, _ = modal.mode_basis(both.A)  # an odd order has put the new sections out of step
    starts = np.linalg.lstsq(basis, np.pad(fit.starts, ((0, 0), (0, extra.order))).T)[0].T
    return _with_gains(Fit(modal.in_sections(both, basis), starts, fit.pieces))


def _with_gains(fit: Fit) -> Fit:
    return fit.whitened().with_fitted_gains()


def _improved(fit: Fit, steps: int) -> Fit:
    return fit.whitened().improved(steps, TOLERANCE, _radius(fit.pieces))


def _reduced(fit: Fit, most: int, least: int) -> Fit:
    """Trained, and pruned to an order from `least` to `most`."""
    fit = _improved(pruned(fit, _with_spare(most), least), TRIAL_STEPS)
    fit = pruned(fit, most, least)
    if fit.system.order < least:  # a complex pair went where only one state had to
        (n_y, n_u), pole = fit.system.D.shape, np.zeros((1, 1))
        fit = _joined(fit, System(pole, np.ones((1, n_u)), np.zeros((n_y, 1)), 0 * fit.system.D))
    return _improved(fit, STEPS)
