"""Placing time stamps on an even grid."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from torchsysid.errors import DataError

JITTER = 0.4  # the most that one step may be off, in sample times
TYPICAL_JITTER = 0.15  # the same, as a root mean square
DRIFT, WINDOW = 0.04, 64  # the most that the mean of so many steps may be off
RESTART = 5  # after a gap of this many steps, sampling may resume at any phase
SPARSEST, SMALL = 20, 10**6  # a record longer than SMALL needs a row for every SPARSEST samples


@dataclass(frozen=True)
class Grid:
    """Where the rows lie in time.

    Attributes:
        dt: The sample time.
        samples: Each row's sample number, from the oldest row on, if any samples were dropped.
        newest_first: Whether the file lists its rows from the newest to the oldest.
    """

    dt: float | None
    samples: np.ndarray | None = None
    newest_first: bool = False

    def equals(self, other: "Grid") -> bool:
        """Whether both grids put every row at the same time."""
        if self.newest_first != other.newest_first:
            return False
        if self.samples is None or other.samples is None:
            return self.dt == other.dt and self.samples is other.samples
        return self.dt == other.dt and np.array_equal(self.samples, other.samples)

    def spread(self, signals: list[np.ndarray], rows: int) -> np.ndarray:
        """The signals side by side, as `(samples, channels)`, with NaN in the gaps."""
        if self.newest_first:
            signals = [values[::-1] for values in signals]
        if self.samples is None:
            return np.stack(signals, axis=1) if signals else np.empty((rows, 0))
        full = np.full((self.samples[-1] + 1, len(signals)), np.nan)
        for channel, values in zip(full.T, signals, strict=True):
            channel[self.samples] = values
        return full


def is_descending(steps: np.ndarray) -> bool:
    """Whether time steps back more often than forward."""
    return bool(np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0))


def fit_grid(steps: np.ndarray, rows: pd.Index, dt: float | None) -> Grid:
    """Find the grid that the stamps lie on.

    Args:
        steps: The differences between successive stamps.
        rows: The stamps' row numbers.
        dt: The sample time, if the caller knows it.
    """
    if not len(steps):
        return Grid(dt)
    ends = rows[1:]
    low, high, mean = steps.min(), steps.max(), steps.mean()
    if low < 0:
        at = (steps < 0).argmax()
        raise DataError(
            f"time runs backwards at row {ends[at]}, by {-steps[at]:g}. Sort the rows or split "
            "the file. At midnight add the date, and at a clock change pass timezone=."
        )
    if low > 0 and high - low <= DRIFT * mean:
        grid = Grid(_shortest(mean, (high - low) / len(steps)))
    elif _is_rounded(steps, ends, dt):
        return Grid(dt or _shortest(mean, (high - low) / len(steps)))
    else:
        grid = _with_gaps(steps, ends, dt)
    if dt and grid.dt and not math.isclose(dt, grid.dt, rel_tol=1e-3 + 1 / (len(steps) + 20)):
        raise DataError(
            f"dt={dt:g} contradicts the time column, which steps by {grid.dt:g}. "
            "Leave dt out, or give the column's unit with time_unit=."
        )
    return Grid(dt or grid.dt, grid.samples)


def _is_rounded(steps: np.ndarray, ends: pd.Index, dt: float | None) -> bool:
    """Whether the stamps are an even grid's, written with too few digits.

    Rounding to a tick leaves two sizes of step, a tick apart, so mixed that the stamps stay
    near a straight line. Steps of no tick and one could also be repeated rows, and steps of
    one and two could also be dropped samples; there `dt` decides.
    """
    low, mean = steps.min(), steps.mean()
    tick = steps.max() - low
    rounded = bool(tick) and abs(low / tick - round(low / tick)) < 0.01
    if rounded:
        share = (mean - low) / tick  # of the longer steps
        rounded = (
            np.abs(np.abs(steps - low - tick / 2) - tick / 2).max() < 0.01 * tick
            and np.ptp(np.cumsum(steps - mean)) < 2 * tick
        )
    if rounded and dt:
        if abs(dt - mean) <= 1e-3 * dt + tick / len(steps) and abs(dt - tick) > 1e-3 * dt:
            return True
    elif rounded and low > (1.5 if share * len(steps) > 1.5 else 2.5) * tick:
        return True
    elif rounded and low > 0 and share > 0.25 and share * len(steps) > 4:
        if share > 0.55:
            return True
        raise DataError(
            f"time steps alternate between {low:g} and {low + tick:g} from row {ends[0]}. Pass "
            f"dt={mean:.6g} if the stamps are rounded, or dt={low:g} if samples were dropped."
        )
    if low == 0:
        coarse = rounded and share < 0.9
        raise DataError(
            f"row {ends[steps.argmin()]} repeats the time of the row before. Delete repeated "
            f"rows, or if the stamps are rounded pass dt={f' (about {mean:.3g})' * bool(coarse)}."
        )
    return False


def _with_gaps(steps: np.ndarray, ends: pd.Index, dt: float | None) -> Grid:
    """Count each step in sample times, allowing for jitter."""
    some = steps[:: len(steps) // 5000 | 1]
    step = float(np.quantile(some, 0.25, method="lower"))
    for _ in range(2):
        step = some[np.abs(some - step) < step / 2].mean()
    if dt and abs(step / dt - 1) < JITTER:
        step = dt
    errors = steps / step
    counts = np.maximum(np.rint(errors), 1)
    errors -= counts
    gaps = np.flatnonzero(counts > 1)
    restarts = gaps[counts[gaps] >= RESTART]
    errors[restarts] = 0
    measured = counts.sum() - counts[restarts].sum()
    bias = errors.sum() / measured
    errors -= bias
    step *= 1 + bias
    counts[restarts] = np.rint(steps[restarts] / step)

    worst = max(errors.max(), -errors.min())
    if (at := _irregular(errors, worst, gaps, counts)) is not None:
        raise DataError(
            f"time is irregular at row {ends[at]}: a step of {steps[at]:g} where the usual one "
            f"is {step:g}. Resample or split the file, or pass time=False to ignore the stamps."
        )
    if counts.sum() > max(SPARSEST * len(steps), SMALL):
        at = int(steps.argmax())
        raise DataError(
            f"time jumps by {steps[at]:g} at row {ends[at]}, a gap of {counts[at] - 1:.0f} "
            f"samples in a file of {len(steps) + 1}. Correct the stamp, or split the file there."
        )
    step = _shortest(step, 2 * worst * step * math.sqrt(len(restarts) + 1) / measured)
    if not len(gaps):
        return Grid(step)
    samples = np.zeros(len(steps) + 1, np.int64)
    np.cumsum(counts, dtype=np.int64, out=samples[1:])
    return Grid(step, samples)


def _irregular(
    errors: np.ndarray, worst: float, gaps: np.ndarray, counts: np.ndarray
) -> int | None:
    """The first step that neither jitter nor dropped samples explain, if there is one."""
    if worst > JITTER or np.einsum("i,i", errors, errors) > len(errors) * TYPICAL_JITTER**2:
        return int((np.abs(errors) >= min(worst, JITTER)).argmax())
    means = errors[: len(errors) // WINDOW * WINDOW].reshape(-1, WINDOW).mean(1)
    if (np.abs(means) > DRIFT).any():  # another rate: find where the errors change sides
        return min(int(np.abs(np.cumsum(errors)).argmax()) + 1, len(errors) - 1)
    run = 4 + len(errors).bit_length()  # so many equal gaps in a row are a slower rate
    first, last = gaps[:-run], gaps[run:]
    slower = first[(last - first == run) & (counts[first] == counts[last])]
    return next((int(at) for at in slower if not np.ptp(counts[at : at + run])), None)


def _shortest(value: float, tolerance: float) -> float:
    """The number with the fewest digits that the stamps cannot tell from `value`."""
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return next(c for c in candidates if abs(c - value) <= tolerance + 1e-13 * value)
