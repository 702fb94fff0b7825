"""The dead time of each input."""

from collections.abc import Sequence

import numpy as np
import torch

from torchsysid.data.gaps import with_slow_outputs_bridged
from torchsysid.data.lags import Tap
from torchsysid.data.record import IOData
from torchsysid.data.rows import LaggedRows, lagged
from torchsysid.data.scaling import Scaling
from torchsysid.support.checks import as_array
from torchsysid.validation.correlation import Signal, cross_correlation

ORDER, SPAN = 4, 3  # output lags, and consecutive lags of each input
ROWS = 4000  # that the windows are compared on
NEAR_LAGS, NEAR_COLUMNS = 200, 600  # the most lags that are all tried: of one input, and of all
LONGEST = 1000  # dead time; the model keeps as many past inputs in its state
AROUND_PEAK = 15  # lags before a peak of the correlation at which the effect may begin
DELAY_CHARGE = 10  # in -2 log likelihood, for having tried many dead times


def dead_times(
    records: Sequence[IOData], limit: int | None = None, controlled: Sequence[bool] = ()
) -> tuple[int, ...]:
    """For each input, the first lag at which it helps to predict the outputs; 0 if none does.

    A short window of the input's lags, and of their squares, slides to where a least-squares
    model fits best. It then extends towards lag 0 for as long as that is significant. The window
    tries every short lag, and long ones where the correlation has a peak. The present value of a
    `controlled` input is never used: it follows from the output, and not the other way round.
    """
    records = [with_slow_outputs_bridged(record) for record in records]
    longest, n_u = max(records, key=len), records[0].n_u
    limit = LONGEST if limit is None else min(limit, LONGEST)
    near = min(len(longest) // 10, NEAR_COLUMNS // n_u, NEAR_LAGS, limit)
    earliest = [int(closed) for closed in controlled] or [0] * n_u
    starts = [list(range(first, max(near, first) + 1)) for first in earliest]
    for own, peak in zip(starts, _correlation_peaks(longest[: 5 * ROWS]), strict=True):
        if near < peak <= limit:
            own += range(max(peak - AROUND_PEAK, near + 1), peak + 1)

    fit = _WindowFit(records, [sorted({s + k for s in own for k in range(SPAN)}) for own in starts])
    windows = [range(first, first + SPAN) for first in earliest]

    def with_window(i: int, lags: range) -> float:
        return fit.cost([*windows[:i], lags, *windows[i + 1 :]])

    for i in [*range(n_u)] * 2:
        costs = {
            d: with_window(i, range(d, d + SPAN)) + (DELAY_CHARGE if d > earliest[i] else 0)
            for d in starts[i]
        }
        start = min(costs, key=costs.__getitem__)
        stop = (start if costs[start] < with_window(i, range(0)) else earliest[i]) + SPAN
        extended = [range(d, stop) for d in range(stop) if {*range(d, stop)} <= fit.lags[i]]
        windows[i] = min(extended, key=lambda lags: with_window(i, lags))
    useful = [with_window(i, range(0)) > fit.cost(windows) for i in range(n_u)]
    return tuple(
        min(windows[i].start, starts[i][-1]) if useful[i] else earliest[i] for i in range(n_u)
    )


class _WindowFit:
    """Least squares from the past outputs and from any choice among some `lags` of each input."""

    def __init__(self, records: Sequence[IOData], lags: list[list[int]]) -> None:
        self.n_y, self.lags = records[0].n_y, [set(own) for own in lags]
        order = min(ORDER, max(map(len, lags)))
        outputs = [Tap(c, lag + 1) for c in range(self.n_y) for lag in range(order)]
        inputs = [Tap(self.n_y + i, lag) for i, own in enumerate(lags) for lag in own]
        sides = [Scaling.of([getattr(record, side) for record in records]) for side in "yu"]
        units = Scaling(*(torch.cat(parts) for parts in zip(*sides, strict=True)))
        X, Y = map(as_array, LaggedRows(records, outputs + inputs, units).sample(ROWS)[:2])
        table = np.hstack([np.ones((len(X), 1)), X, X[:, len(outputs) :] ** 2, Y])
        self.rows, self.moments = len(X), table.T @ table / len(X)
        self.always = list(range(1 + len(outputs)))
        self.columns = {
            tap: (len(self.always) + at, len(self.always) + len(inputs) + at)
            for at, tap in enumerate(inputs)
        }

    def cost(self, windows: Sequence[range]) -> float:
        """-2 log likelihood, plus a charge for each column, with these lags of each input."""
        n_y, moments = self.n_y, self.moments
        taps = [Tap(n_y + i, lag) for i, lags in enumerate(windows) for lag in lags]
        used = self.always + [column for tap in taps for column in self.columns[tap]]
        cross = moments[used, -n_y:]
        solved = np.linalg.solve(moments[np.ix_(used, used)] + 1e-10 * np.eye(len(used)), cross)
        left = np.maximum(moments.diagonal()[-n_y:] - (cross * solved).sum(0), 1e-9)
        return float(self.rows * np.log(left).sum() + (4 + 2 * n_y) * len(used))


def _correlation_peaks(record: IOData) -> list[int]:
    """For each input, the lag at which its news goes most with an output's; 0 if at none.

    News is what the signal's own past does not predict. Without the rest, a peak is sharp.
    """
    outputs = [Signal(_innovation(record, channel)) for channel in range(record.n_y)]
    peaks = []
    for channel in range(record.n_y, record.n_y + record.n_u):
        u = Signal(_innovation(record, channel))
        tests = [cross_correlation(y, form) for y in outputs for form in (u, u.squared())]
        found = [test for test in tests if test and test.significant]
        strongest = max(found, key=lambda test: np.abs(test.values).max(), default=None)
        peaks.append(strongest.strongest if strongest else 0)
    return peaks


def _innovation(record: IOData, channel: int) -> np.ndarray:
    """The residual of an autoregression, NaN where a sample that it needs is missing."""
    taps = [Tap(channel, lag) for lag in range(ORDER + 1)]
    rows = as_array(lagged(record, taps, slice(ORDER, len(record))))
    complete = ~np.isnan(rows).any(1)
    if complete.any():
        rows = rows - rows[complete].mean(0)
        return rows[:, 0] - rows[:, 1:] @ np.linalg.lstsq(rows[complete, 1:], rows[complete, 0])[0]
    return rows[:, 0] * np.nan
