"""Whether a recording was made under feedback, and whether it then had a test signal.

Under feedback the outputs act on the inputs, so a model that fits may be the controller's inverse
and not the plant. Two tests look for that, both on the data alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from torchsysid.data.record import IOData
from torchsysid.support.checks import as_array

SAMPLES = 5000  # the most that are looked at
PAST = 12  # lags that predict a signal from the past; fewer on short records
ROWS_PER_PARAMETER = 4
REACTION = 4  # lags of the outputs that a controller is taken to act on
SIGNIFICANCE = 1e-4  # of Granger's test, for each input
LEAST_SHARE = 0.02  # of an input's unpredictable variance, which the outputs must explain
# Standard deviations of surprise in an input, under which a reaction is too small to bias a fit. A
# shaker's force, say, carries a trace of the structure's motion.
SMOOTH = 0.01
CLOSE = 0.3  # a control law must leave less than this of the input's unpredictable size
EXACT = 0.01  # the same for a law without an integral term
WHITE = 3  # an input is white noise unless its past explains this many times what chance would
JUMPS = 10  # times the median error of a law: a larger RMS error comes from a set point's steps
TIMETABLE = 4  # the most different hold times of an input that is switched by the clock
MOVING = 0.3  # the least share of the samples in which a continuous controller moves
ROUNDING = 1e-6  # standard deviations, below which nothing is left of a signal
REWEIGHTINGS = 12  # of a fit that disregards a minority of large errors
INTEGRAL_ACTION = 1.5  # how much worse the law must fit without its integral term


class Feedback(NamedTuple):
    """An `input` that reacts to the outputs; without a `test_signal`, to nothing else.

    Attributes:
        certain: False if a plant in open loop could give such data too, as one without noise can.
    """

    input: str
    test_signal: bool
    certain: bool = True


def find_feedback(records: Sequence[IOData]) -> list[Feedback]:
    """The inputs that are under feedback."""
    first, total = records[0], min(sum(map(len, records)), SAMPLES)
    past = min(PAST, total // (2 * ROWS_PER_PARAMETER * (first.n_u + first.n_y)))
    if past < REACTION or not first.n_u:
        return []
    rows = _lagged(records, past)
    if len(rows) < ROWS_PER_PARAMETER * past * (first.n_u + first.n_y):
        return []
    y, u = rows[:, : first.n_y], rows[:, first.n_y :]
    found = []
    for index, name in enumerate(first.input_names):
        law = _control_law(name, u[:, index], y)
        if law is not None:
            found.append(law)
        elif _reacts_to_outputs(index, u, y):
            found.append(Feedback(name, test_signal=True))
    return found


def _control_law(name: str, u: np.ndarray, y: np.ndarray) -> Feedback | None:
    """Whether most moves of an input are what a controller makes of the outputs.

    Both are `(rows, ..., lags)`, with the present first. A controller may use the present output.
    """
    # A controller is at a limit, or an input is held, wherever it does not move.
    moving = (u[:, 0] != u[:, 1]) & (u[:, 1] != u[:, 2])
    if moving.mean() < MOVING:
        return None
    u, y_past, y = u[moving], y[moving], y[moving, :, :REACTION]
    unpredictable = _left(u[:, 0], u[:, 1:], robust=True)
    size, change = _typical(unpredictable), u[:, 0] - u[:, 1]
    by_chance = WHITE * u.shape[1] / len(u)
    if size < ROUNDING or unpredictable.var() > (1 - by_chance) * u[:, 0].var():
        return None  # a sum of sines, or white noise

    def judged(left: np.ndarray, certain: bool = True) -> Feedback:
        """The steps of a test signal leave large errors, however few they are."""
        return Feedback(name, bool(left.std() > CLOSE * unpredictable.std()), certain)

    pid = _left(change, y, robust=True)
    pd = _left(change, np.diff(y), robust=True)
    if _typical(pid) < CLOSE * size and _typical(pd) > INTEGRAL_ACTION * _typical(pid):
        return judged(pid)
    # A law without an integral term is also the inverse of a simple plant. Such a plant would show
    # its sensor's noise, whereas a controller passes that on exactly.
    for lag in (0, 1):
        gain = _left(change, y[:, :, lag] - y[:, :, lag + 1], robust=True)
        if _typical(gain) < EXACT * size:
            return judged(gain)
    any_filter = _left(u[:, 0], np.c_[u[:, 1:REACTION], y.reshape(len(y), -1)], robust=True)
    if _typical(any_filter) < CLOSE * size and any_filter.std() > JUMPS * _typical(any_filter):
        return Feedback(name, test_signal=True)
    if _typical(any_filter) < EXACT * size:
        return judged(any_filter, certain=False)
    if any(_roughly_pi(u, y_past[:, output]) for output in range(y.shape[1])):
        return Feedback(name, test_signal=False, certain=False)
    return None


def _roughly_pi(u: np.ndarray, y: np.ndarray) -> bool:
    """The PI law over all lags at once, which rounding or noise in the logged input cannot hide."""
    change = u[:, 0] - u[:, -2]
    proportional = np.c_[y[:, 0] - y[:, -2], y[:, 1] - y[:, -1]]
    pi = _left(change, np.c_[proportional, y[:, :-2].sum(1)]).std()
    p = _left(change, np.diff(y)).std()
    return bool(pi < CLOSE * change.std() and p > INTEGRAL_ACTION * pi)


def _reacts_to_outputs(index: int, u: np.ndarray, y: np.ndarray) -> bool:
    """Granger's test: whether past outputs help to predict an input, beyond the past inputs.

    It is a score test with White's variance, since an input that steps is far from Gaussian.
    """
    from scipy.special import chdtrc

    moves = np.flatnonzero(u[:, index, 0] != u[:, index, 1])
    if len(moves) < MOVING * len(u) and _on_timetable(np.diff(moves)):
        # An output shows how long the input has been held, and so when it will move. Only the
        # new level can be a reaction.
        u, y = u[moves, :, : REACTION + 1], y[moves]
        if len(moves) < ROWS_PER_PARAMETER * REACTION * (u.shape[1] + y.shape[1]):
            return False
    inputs_past = u[:, :, 1:].reshape(len(u), -1)
    outputs_past = y[:, :, 1 : REACTION + 1].reshape(len(y), -1)
    left = _left(np.c_[u[:, index, 0], outputs_past], inputs_past)
    surprise, news = left[:, 0], left[:, 1:]
    if surprise.std() < SMOOTH:
        return False
    share = 1 - _left(surprise, news).var() / surprise.var()
    products = news * surprise[:, None]
    score = products.sum(0)
    statistic = score @ np.linalg.pinv(products.T @ products, hermitian=True) @ score
    return bool(share > LEAST_SHARE and chdtrc(len(score), statistic) < SIGNIFICANCE)


def _on_timetable(holds: np.ndarray) -> bool:
    """Whether nearly all hold times are among a few, or are multiples of the commonest one."""
    if not len(holds):
        return True
    counts = np.bincount(holds)
    among_few = np.sort(counts)[-TIMETABLE:].sum() / len(holds)
    multiples = np.mean(holds % counts.argmax() == 0) if counts.argmax() > 1 else 0
    return bool(max(among_few, multiples) > 0.9)


def _left(target: np.ndarray, regressors: np.ndarray, robust: bool = False) -> np.ndarray:
    """What a fit of a constant and the regressors leaves of the target."""
    A = np.c_[np.ones(len(target)), regressors.reshape(len(target), -1)]

    def residual(weights: np.ndarray) -> np.ndarray:
        weighted = A.T * weights
        ridge = 1e-10 * weights.sum() * np.eye(A.shape[1])
        return target - A @ np.linalg.solve(weighted @ A + ridge, weighted @ target)

    left = residual(np.ones(len(A)))
    for _ in range(REWEIGHTINGS if robust else 0):
        left = residual((1 + (left / (3 * _typical(left) + ROUNDING**2)) ** 2) ** -2)
    return left


def _typical(values: np.ndarray) -> float:
    return float(np.median(np.abs(values)))


def _lagged(records: Sequence[IOData], past: int) -> np.ndarray:
    """Standardised `(rows, outputs and inputs, lags 0 to past)`, where the present is measured."""
    parts: list[np.ndarray] = []
    for record in sorted(records, key=len, reverse=True):
        record = record[: SAMPLES - sum(map(len, parts))]
        if len(record) > past:
            signals = np.hstack([_held(as_array(record.y)), as_array(record.u)])
            parts.append(sliding_window_view(signals, past + 1, 0)[..., ::-1])
    if not parts:
        return np.zeros((0, 0, 0))
    rows = np.concatenate(parts)
    rows[:, np.isnan(rows).all((0, 2))] = 0  # an output that was never measured
    rows = rows[~np.isnan(rows).any((1, 2))]
    if len(rows):
        rows -= rows.mean((0, 2), keepdims=True)
        rows /= rows.std((0, 2), keepdims=True) + 1e-300
    return rows


def _held(y: np.ndarray) -> np.ndarray:
    """With the last measurement in each gap. Interpolating would show the future."""
    times = np.where(np.isnan(y), 0, np.arange(len(y))[:, None])
    return np.take_along_axis(y, np.maximum.accumulate(times), 0)
