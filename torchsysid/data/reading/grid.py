"""The even grid that time stamps lie on, apart from rounding, jitter and dropped rows."""

import math
from dataclasses import dataclass

import numpy as np

from torchsysid.errors import DataError

JITTER = 0.4  # the most that one step may be off, in sample times
TYPICAL_JITTER = 0.15  # the same, as a root mean square
DRIFT, WINDOW = 0.04, 64  # the most that the mean of so many steps may be off
RESTART = 5  # after a gap of this many steps, sampling may resume at any phase


class StepConflict(DataError):
    """The caller's `dt` does not suit the stamps."""


@dataclass(frozen=True)
class Grid:
    """Where the rows lie in time.

    Attributes:
        dt: The sample time.
        samples: Each row's sample number, if any samples were dropped.
        remark: What the caller should know about how the stamps were explained.
    """

    dt: float | None
    samples: np.ndarray | None = None
    remark: str | None = None


def fit_grid(steps: np.ndarray, dt: float | None) -> Grid | None:
    """Find the grid that the stamps lie on. There is none if they have to be resampled.

    Args:
        steps: The differences between successive stamps.
        dt: The sample time, if the caller knows it.

    Raises:
        StepConflict: The stamps are even, and `dt` is not their step.
    """
    if not len(steps):
        return Grid(dt)
    low, high, mean = steps.min(), steps.max(), steps.mean()
    if low < 0:
        return None
    mean_step = shortest(mean, (high - low) / len(steps))
    if low > 0 and high - low <= DRIFT * mean:
        if dt and not agrees(dt, mean_step, len(steps)):
            raise StepConflict(
                f"dt={dt:g} contradicts the time column, which steps by {mean_step:g}. Leave dt "
                "out, or give the column's unit with time_unit=. A record's resample method "
                "changes its rate."
            )
        return Grid(dt or mean_step)

    tick = _rounding_tick(steps)
    longer = (mean - low) / tick if tick else 0.0  # the share of the longer steps
    if tick and _is_rounded(low / tick, longer, len(steps), dt and dt / tick):
        return Grid(dt or mean_step)
    grid = _with_gaps(steps, dt) if low > 0 else None
    if grid is None or grid.dt is None or (dt and not agrees(dt, grid.dt, len(steps))):
        return None
    remark = None
    if not dt and grid.samples is not None and longer > 0.25 and longer * len(steps) > 4:
        remark = f"If no rows were dropped and the stamps are rounded, pass dt={mean:.6g}."
    return Grid(dt or grid.dt, grid.samples, remark)


def agrees(dt: float, step: float, count: int) -> bool:
    """Whether `count` steps of either length end within a sample of each other."""
    return math.isclose(dt, step, rel_tol=1e-3 + 1 / (count + 20))


def _rounding_tick(steps: np.ndarray) -> float | None:
    """The resolution of the stamps, if they may be an even grid's, written with too few digits.

    Rounding to a tick leaves two sizes of step, a tick apart, so mixed that the stamps stay
    near a straight line.
    """
    low = steps.min()
    tick = steps.max() - low
    tolerance = 0.01 * steps.min(initial=tick, where=steps > 0)  # one outage is not a tick
    if not tick or abs(low - tick * round(low / tick)) >= tolerance:
        return None
    two_sizes = np.abs(np.abs(steps - low - tick / 2) - tick / 2).max() < tolerance
    return tick if two_sizes and np.ptp(np.cumsum(steps - steps.mean())) < 2 * tick else None


def _is_rounded(low: float, longer: float, count: int, dt: float | None) -> bool:
    """Whether `count` steps of `low` ticks, with a share that is a tick `longer`, are rounded.

    Steps of no tick and one could also be repeated rows, and steps of one and two could also
    be dropped samples. There `dt`, in ticks, decides; without it, rows count as dropped unless
    most steps are the longer ones.
    """
    if dt:
        return abs(dt - low - longer) <= 1e-3 * dt + 1 / count and abs(dt - 1) > 1e-3 * dt
    if low > (1.5 if longer * count > 1.5 else 2.5):
        return True
    return low > 0 and longer > 0.55 and longer * count > 4


def _with_gaps(steps: np.ndarray, dt: float | None) -> Grid | None:
    """Count each step in sample times, allowing for jitter."""
    some = steps[:: len(steps) // 5000 | 1]
    step = float(np.quantile(some, 0.25, method="lower"))
    for _ in range(2):
        step = some[np.abs(some - step) < step / 2].mean()
    if dt and abs(step / dt - 1) < JITTER:
        step = dt
    if (np.abs(some / step - 1.5) < 0.5 - JITTER - DRIFT).any():
        return None  # halfway between one sample and two, which spares the passes below
    errors = steps / step
    counts = np.maximum(np.rint(errors), 1)
    errors -= counts
    gaps = np.flatnonzero(counts > 1)
    restarts = gaps[counts[gaps] >= RESTART]
    if len(restarts) > max(len(steps) / RESTART, 1) or (restarts[2:] - restarts[:-2] == 2).any():
        return None  # so many long steps, or three in a row, are the logger's habit
    errors[restarts] = 0
    measured = counts.sum() - counts[restarts].sum()
    bias = errors.sum() / measured
    errors -= bias
    step *= 1 + bias
    counts[restarts] = np.rint(steps[restarts] / step)

    worst = max(errors.max(), -errors.min())
    if worst > JITTER or _is_irregular(errors, gaps, counts):
        return None
    step = shortest(step, 2 * worst * step * math.sqrt(len(restarts) + 1) / measured)
    return Grid(step, np.r_[0, np.cumsum(counts)] if len(gaps) else None)


def _is_irregular(errors: np.ndarray, gaps: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the steps scatter too much for jitter, or change to another rate."""
    if np.einsum("i,i", errors, errors) > len(errors) * TYPICAL_JITTER**2:
        return True
    means = errors[: len(errors) // WINDOW * WINDOW].reshape(-1, WINDOW).mean(1)
    if (np.abs(means) > DRIFT).any():
        return True
    run = 4 + len(errors).bit_length()  # so many equal gaps in a row are a slower rate
    first, last = gaps[:-run], gaps[run:]
    slower = first[(last - first == run) & (counts[first] == counts[last])]
    return any(not np.ptp(counts[at : at + run]) for at in slower)


def shortest(value: float, tolerance: float) -> float:
    """The number with the fewest digits that lies within `tolerance` of `value`."""
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return next(c for c in candidates if abs(c - value) <= tolerance + 1e-13 * value)
