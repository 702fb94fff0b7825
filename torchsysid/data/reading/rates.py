"""The rate at which uneven stamps were meant to come, and where they fail to."""

from dataclasses import dataclass

import numpy as np

from torchsysid.data.reading.grid import shortest

LONGEST_HOLE = 3  # missing samples that are filled in an input; more are an outage
OUTAGE = LONGEST_HOLE + 1.5  # usual steps between two stamps, beyond which that is so
GAP = (1.5, 1.9)  # usual steps that show a dropped row: for steady stamps, and for scattered ones
STEADY = 1.2  # the factor within which the local mean step must stay, to be evident
SHORTEST_WINDOW = 32  # steps in that local mean
OVERLAP = 16  # windows that start within the length of one
STANDARD_ERRORS = 6  # of the local mean that fit within `STEADY`, so that chance never exceeds it
NEIGHBOURS = (5, 21)  # steps whose median is the local step: 3 slow ones in a row are a new rate
ROUNDING = 0.015  # of an evident step, given up so that like files get the same round number
ENOUGH = 100_000  # steps to take a quantile of


@dataclass(frozen=True)
class Rate:
    """How a series of stamps is spaced.

    Attributes:
        steps: The differences between successive stamps.
        usual: For each of them, the step at which the logger was then running.
        gaps: Which of them are too long for jitter, and so lack one sample or more.
        evident: The sample time, if one rate holds throughout.
    """

    steps: np.ndarray
    usual: np.ndarray
    gaps: np.ndarray
    evident: float | None

    def within(self, rows: slice) -> Rate:
        """The spacing of some successive stamps."""
        steps = slice(rows.start, rows.stop - 1)
        return Rate(self.steps[steps], self.usual[steps], self.gaps[steps], self.evident)


def rate_of(times: np.ndarray) -> Rate:
    """Examine ascending stamps."""
    steps = np.diff(times)
    if not len(steps):
        return Rate(steps, steps, np.zeros(0, bool), None)
    regular = _without_outages(steps)
    if _is_steady(regular):
        step = _nominal_step(regular)
        usual, evident = np.broadcast_to(step, steps.shape), shortest(step, ROUNDING * step)
    else:
        usual, evident = np.maximum(*(_local_median(steps, size) for size in NEIGHBOURS)), None
    longest = _longest_jitter(_some(steps) / _some(usual))
    return Rate(steps, usual, steps > longest * usual, evident)


def _some(steps: np.ndarray) -> np.ndarray:
    """A fixed draw from very many steps, which does not fall in with any pattern of theirs."""
    if len(steps) <= ENOUGH:
        return steps
    return steps[np.random.default_rng(0).integers(len(steps), size=ENOUGH)]


def _local_median(steps: np.ndarray, size: int) -> np.ndarray:
    from scipy.ndimage import median_filter

    return median_filter(np.pad(steps, size, "reflect"), size)[size:-size]


def _without_outages(steps: np.ndarray) -> np.ndarray:
    """Leave out long steps that stand alone. Several in a row are a slower rate."""
    some = _some(steps)
    typical = max(np.median(some), some.clip(max=np.quantile(some, 0.95, method="lower")).mean())
    long = np.flatnonzero(steps > OUTAGE * typical)
    reach = NEIGHBOURS[0] // 2
    long_nearby = long.searchsorted(long + reach, "right") - long.searchsorted(long - reach)
    return np.delete(steps, long[long_nearby <= reach]) if len(long) else steps


def _is_steady(steps: np.ndarray) -> bool:
    """Whether the mean step stays the same, over windows long enough to average the scatter."""
    if len(steps) < 2:
        return True
    earlier, later = _some(steps[:-1]), _some(steps[1:])
    scatter = np.mean(2 * np.abs(later - earlier) / (later + earlier))
    window = max(SHORTEST_WINDOW, round((STANDARD_ERRORS * scatter / (STEADY - 1)) ** 2))
    window = min(window, (len(steps) + 1) // 2)
    stride = max(window // OVERLAP, 1)  # between the starts of successive windows
    sums = steps[: len(steps) // stride * stride].reshape(-1, stride).sum(1)
    spans = np.convolve(sums, np.ones(window // stride), "valid")
    mean_span = window // stride * stride * steps.mean()
    return bool(mean_span / STEADY <= spans.min() and spans.max() <= mean_span * STEADY)


def _nominal_step(steps: np.ndarray) -> float:
    """The mean step, counting the rows that were dropped, if those can be told from jitter."""
    mean, step = float(steps.mean()), float(np.median(_some(steps)))
    for _ in range(2):
        longest = _longest_jitter(_some(steps) / step)
        if longest == GAP[1]:
            return mean
        dropped = np.rint(steps[steps > longest * step] / step) - 1
        step = float(steps.sum() / (len(steps) + dropped.sum()))
    return step


def _longest_jitter(relative_steps: np.ndarray) -> float:
    """Jitter lengthens a step by as much as it shortens others; dropped rows only lengthen."""
    return float(np.clip(2 - np.quantile(relative_steps, 0.002), *GAP))
