"""Telling jitter in the stamps from jitter in the sampling.

A device may sample evenly while a computer stamps each row on its arrival. Interpolating between
such stamps would only add their error to the signals.
"""

from collections.abc import Sequence

import numpy as np

from torchsysid.data.reading.grid import Grid, agrees, shortest
from torchsysid.data.reading.rates import rate_of

WINDOW = 64  # rows over which the phase of the device's clock is averaged
COHERENT = 0.3  # the least length of that mean phasor; jitter of 30% of a step leaves 0.5
SMOOTH = 0.8  # the least correlation of an output's successive samples, for it to show timing
FOLLOWS = 0.5  # halfway between an output that ignores the jitter, 0, and one that follows it, 1
STANDARD_ERRORS = 3  # by which an output must stay below that
ENOUGH = 20_000  # rows to judge by


def grid_behind(times: np.ndarray, outputs: Sequence[np.ndarray], dt: float | None) -> Grid | None:
    """The even grid that the rows were sampled on, if the outputs show that only stamps jitter."""
    head = times[:ENOUGH]
    step = rate_of(head).evident if len(head) > WINDOW else None
    if step is None or (ticks := _ticks(head, step)) is None:
        return None
    verdicts = [_ignores_jitter(y[:ENOUGH], *ticks) for y in outputs]
    if True not in verdicts or False in verdicts:
        return None
    if (ticks := _ticks(times, step)) is None:
        return None
    samples = ticks[0]
    step = shortest((times[-1] - times[0]) / samples[-1], step / samples[-1])
    if dt and not agrees(dt, step, len(times)):
        return None
    remark = "The outputs show that only the stamps jitter, so each row was kept as one sample."
    return Grid(dt or step, samples if samples[-1] >= len(samples) else None, remark)


def _ticks(times: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray] | None:
    """Each row's tick of a clock with about this step, and how far its stamp is from that tick."""
    from scipy.ndimage import uniform_filter1d

    phasors = uniform_filter1d(np.exp(2j * np.pi * times / step), WINDOW)
    if np.abs(phasors).mean() < COHERENT:
        return None
    positions = times / step - np.unwrap(np.angle(phasors)) / (2 * np.pi)
    ticks = np.rint(positions)
    return (ticks - ticks[0], positions - ticks) if np.diff(ticks).min() > 0 else None


def _ignores_jitter(y: np.ndarray, ticks: np.ndarray, jitter: np.ndarray) -> bool | None:
    """Whether an output was sampled at the ticks rather than at the stamps; None if unclear.

    A sample that is taken late is off by the delay times the output's slope. That would show in
    the second differences, so those are regressed on the ones that the jitter predicts.
    """
    usable = (ticks[2:] - ticks[:-2] == 2) & ~np.isnan(y[2:] + y[1:-1] + y[:-2])
    later, earlier = y[2:][usable], y[1:-1][usable]
    if (
        usable.sum() < WINDOW
        or not np.mean((later - earlier) ** 2) < 2 * (1 - SMOOTH) * later.var()
    ):
        return None
    observed = np.diff(y, 2)[usable]
    predicted = ((y[2:] - y[:-2]) / 2 * np.diff(jitter, 2))[usable]
    energy = predicted @ predicted
    if not energy:
        return None
    share = observed @ predicted / energy
    error = np.linalg.norm(predicted * (observed - share * predicted)) / energy
    return bool(share < FOLLOWS) if abs(share - FOLLOWS) > STANDARD_ERRORS * error else None
