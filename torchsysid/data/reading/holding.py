"""For how long a logged value lasts: values on change, commands, and outages."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from torchsysid.data.reading.rates import LONGEST_HOLE, OUTAGE, rate_of
from torchsysid.data.reading.signals import Samples, Signal
from torchsysid.errors import DataError

SHORTEST_STRETCH = 10  # filled cells for each run of empty ones; with fewer, nothing can be fitted
SLOWER = 1.5  # times the outputs' step, from which an input of its own stamps may be on change
MUCH_SLOWER = 5  # times that step, from which only a timer's regularity counts as a rate
MOST = 0.7  # of the steps between entries, which make a rate if they are alike
TIMER, JITTERY = 0.1, 0.5  # how far those may be from their median: on a timer, and at all
FEWEST_STEPS = 4  # that can show a rate
SAME_CYCLE, NEARLY_ALL = 0.1, 0.9  # stamps so many steps apart, in so many rows, are of one scan
RELATED = 0.5  # the correlation of successive values that a logger leaves if it follows a signal
ORDER = 3  # of the ARX model that tests a held input against an output
EXPLAINED = 0.8  # of the variance of the output's innovations, which that input must account for
ENOUGH = 20_000  # rows for that test


def held_names(signals: Sequence[Signal], infer: bool, notes: list[str]) -> set[str]:
    """The channels to hold: those that the caller named, and inputs that are plainly on change."""
    held = {signal.choice.name for signal in signals if signal.choice.hold}
    for signal in signals if infer else ():
        if not signal.choice.is_input or signal.choice.hold:
            continue
        if signal.empty is not None and signal.empty.any():
            on_change = _cells_are_on_change(signal, signal.empty, signals, notes)
        else:
            on_change = _stamps_are_on_change(signal, signals)
        if on_change:
            held.add(signal.choice.name)
            notes.append(
                f"{signal.choice.name!r} seems to be logged only when it changes, so each value "
                "was held until the next. Pass hold=False if it is missing in between."
            )
    return held


def _cells_are_on_change(
    signal: Signal, empty: np.ndarray, signals: Sequence[Signal], notes: list[str]
) -> bool:
    """Judge an input that has empty cells."""
    name, (times, values) = signal.choice.name, signal.entries()
    repeats = bool((np.diff(values) == 0).any())
    runs = np.count_nonzero(empty[1:] & ~empty[:-1])
    if empty.sum() <= LONGEST_HOLE or len(values) >= SHORTEST_STRETCH * runs:
        if not repeats and empty.sum() > LONGEST_HOLE:
            notes.append(
                f"{empty.sum():,} empty cells of {name!r} were read as missing. If it is logged "
                f"only when it changes, pass hold={name!r}."
            )
        return False
    if repeats:
        raise _undecided(name, "is often empty, but also has the same value twice in a row")
    if _has_rate(np.flatnonzero(~empty), TIMER) or _has_rate(times, TIMER):
        outputs = [s for s in signals if not s.choice.is_input and s.times is signal.times]
        rows = Samples(0, 1, min(len(empty), ENOUGH))
        steps = rows.latest(np.flatnonzero(~empty), values)
        if not any(_explains(steps, output.values[: rows.count]) for output in outputs):
            raise _undecided(name, "is filled in at regular intervals, as by a slower sensor")
    return True


def _stamps_are_on_change(signal: Signal, signals: Sequence[Signal]) -> bool:
    """Judge an input that has stamps of its own, as a tag or in another file."""
    outputs = [other for other in signals if not other.choice.is_input] or signals
    fastest = max(outputs, key=lambda other: len(other.times))
    if fastest.times is signal.times or len(fastest.times) < 2:
        return False
    own_step = np.median(np.diff(signal.times)) if len(signal.times) > 1 else np.inf
    slowness = own_step / np.median(np.diff(fastest.times))
    if slowness < SLOWER or _has_rate(signal.times, TIMER):
        return False
    repeats = bool((np.diff(signal.values) == 0).any())
    if _has_rate(signal.times, JITTERY) and (repeats or slowness < MUCH_SLOWER):
        return False
    if not repeats:
        return True
    raise _undecided(signal.choice.name, "has no steady rate, and the same value twice in a row")


def _undecided(name: str, evidence: str) -> DataError:
    return DataError(
        f"the input {name!r} {evidence}. Pass hold={name!r} if it keeps each value until the "
        "next, or hold=False if it is missing in between."
    )


def _has_rate(times: np.ndarray, tolerance: float) -> bool:
    steps = np.diff(times)
    if len(steps) < FEWEST_STEPS:
        return False
    return bool(np.mean(np.abs(steps / np.median(steps) - 1) <= tolerance) >= MOST)


def _explains(u: np.ndarray, y: np.ndarray) -> bool:
    """Whether a held input accounts for most of what an output's own past cannot predict.

    A step test on a timer fills cells at regular intervals, and so does a slower sensor. But
    the plant would have followed the moves that such a sensor misses.
    """
    if len(y) <= ORDER:
        return False
    lagged = np.hstack([sliding_window_view(signal, ORDER + 1) for signal in (u, y)])
    lagged = lagged[~np.isnan(lagged).any(1)]
    if len(lagged) < 4 * lagged.shape[1]:
        return False
    lagged = lagged - lagged.mean(0)
    present = lagged[:, -1]

    def unexplained(regressors: np.ndarray) -> float:
        return float(np.var(present - regressors @ np.linalg.lstsq(regressors, present)[0]))

    return unexplained(lagged[:, :-1]) < (1 - EXPLAINED) * unexplained(lagged[:, ORDER + 1 : -1])


def applies_from_its_stamps(signal: Signal, signals: Sequence[Signal]) -> bool:
    """Whether each value of a sampled input lasts until the next, as in an even record.

    It does if it was logged in the same cycles as an output, or if successive values are
    unrelated, as commands are. Otherwise a logger sampled it by itself, and it changed at some
    time between two stamps: holding it would put it behind its own effect.
    """
    outputs = [other for other in signals if not other.choice.is_input] or signals
    for output in outputs:
        if output.times is signal.times or min(len(output.times), len(signal.times)) < 2:
            return True
        fast, slow = sorted((signal.times, output.times), key=lambda t: (t[-1] - t[0]) / len(t))
        rows = np.interp(slow, fast, np.arange(len(fast)))
        if np.mean(np.abs(rows - np.rint(rows)) <= SAME_CYCLE) >= NEARLY_ALL:
            return True
    values = signal.values[~np.isnan(signal.values)]
    return len(values) < 2 or bool(np.mean(np.diff(values) ** 2) > 2 * (1 - RELATED) * values.var())


def outages(signals: Sequence[Signal], held: set[str], dt: float) -> np.ndarray:
    """When the logger of one file's signals was off, as rows of a start and an end.

    It was off where it wrote nothing for longer than a hole, at the rate of the fastest channel
    that is not held. If all are held, silence means no change, unless the rows come at a rate.
    """
    sampled = [signal.entries()[0] for signal in signals if signal.choice.name not in held]
    if sampled:
        fastest = max(sampled, key=len)
        written = np.unique(np.concatenate([signal.entries()[0] for signal in signals]))
    else:
        fastest = written = np.unique(np.concatenate([signal.times for signal in signals]))
    if len(fastest) < 2 or not (sampled or _has_rate(written, TIMER)):
        return np.empty((0, 2))
    usual = np.interp(written[:-1], fastest[:-1], rate_of(fastest).usual)
    off = np.diff(written) > OUTAGE * np.maximum(usual, dt)
    return np.c_[written[:-1] + usual, written[1:]][off]
