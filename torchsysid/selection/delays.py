"""The dead time of each input."""

from collections.abc import Sequence

import numpy as np
import torch

from torchsysid.data.lags import Tap
from torchsysid.data.record import IOData
from torchsysid.data.rows import LaggedRows
from torchsysid.data.scaling import Scaling
from torchsysid.support.checks import as_array

ORDER, SPAN = 4, 3  # output lags, and consecutive lags of each input


def dead_times(records: Sequence[IOData], longest: int) -> tuple[int, ...]:
    """For each input, the first lag at which it helps to predict the outputs; 0 if none does.

    A short window of the input's lags, and of their squares, slides to where a least-squares
    model fits best. It then extends towards lag 0 for as long as that is significant.
    """
    n_u, n_y, width = records[0].n_u, records[0].n_y, longest + SPAN
    taps = [Tap(c, lag + 1) for c in range(n_y) for lag in range(min(ORDER, width))]
    past, lagged = list(range(len(taps) + 1)), n_u * width
    taps += [Tap(n_y + i, lag) for i in range(n_u) for lag in range(width)]
    sides = [Scaling.of([getattr(record, side) for record in records]) for side in "yu"]
    units = Scaling(*(torch.cat(parts) for parts in zip(*sides, strict=True)))
    X, Y = map(as_array, LaggedRows(records, taps, units).sample(4000)[:2])
    table = np.hstack([np.ones((len(X), 1)), X, X[:, X.shape[1] - lagged :] ** 2, Y])
    moments = table.T @ table / len(X)

    def columns(i: int, lags: range) -> list[int]:
        return [len(past) + square * lagged + i * width + lag for lag in lags for square in (0, 1)]

    def cost(windows: Sequence[range]) -> float:
        used = past + [c for i, lags in enumerate(windows) for c in columns(i, lags)]
        cross = moments[used, -n_y:]
        solved = np.linalg.solve(moments[np.ix_(used, used)] + 1e-10 * np.eye(len(used)), cross)
        left = np.maximum(moments.diagonal()[-n_y:] - (cross * solved).sum(0), 1e-9)
        return float(len(X) * np.log(left).sum() + (4 + 2 * n_y) * len(used))

    windows = [range(SPAN)] * n_u

    def with_window(i: int, lags: range) -> float:
        return cost([*windows[:i], lags, *windows[i + 1 :]])

    for i in [*range(n_u)] * 2:
        costs = [with_window(i, range(d, d + SPAN)) + 10 * (d > 0) for d in range(longest + 1)]
        start = int(np.argmin(costs)) if min(costs) < with_window(i, range(0)) else 0
        stop = start + SPAN
        windows[i] = min(
            (range(d, stop) for d in range(stop)), key=lambda lags: with_window(i, lags)
        )
    useful = [with_window(i, range(0)) > cost(windows) for i in range(n_u)]
    return tuple(
        min(lags.start, longest) * kept for lags, kept in zip(windows, useful, strict=True)
    )
