"""The step, the start and the length of the grid that uneven channels are put on."""

from collections.abc import Sequence

import numpy as np

from torchsysid.data.reading.grid import StepConflict, fit_grid
from torchsysid.data.reading.rates import GAP
from torchsysid.data.reading.signals import ON_GRID, Measurements, Samples, Signal
from torchsysid.data.reading.timing import Clock
from torchsysid.data.resampling import require_small_grid
from torchsysid.errors import DataError

SPARSEST, SMALL = 20, 10**6  # a record longer than SMALL needs a row for every SPARSEST samples


def new_grid(
    signals: list[Signal],
    sampled: dict[str, Measurements],
    clocks: Sequence[Clock],
    given_dt: float | None,
) -> Samples:
    """The grid over the time that all signals cover.

    Args:
        signals: All channels.
        sampled: Those that are not held, by name.
        clocks: The times of each table's or tag's rows.
        given_dt: The caller's sample time. Without it, one must be evident.
    """
    dt = given_dt or _evident_step(signals, sampled, is_one_table=len(clocks) == 1)
    smallest = min(np.diff(clock.times).min(initial=np.inf) for clock in clocks)
    if given_dt and dt < smallest * (1 - ON_GRID):
        raise StepConflict(
            f"dt={dt:g} is finer than the smallest step of the stamps, {smallest:g}. Choose a "
            "longer one, or give the column's unit with time_unit=."
        )
    start, end = _common_time(signals, sampled, dt)
    count = np.floor((end - start) / dt + ON_GRID) + 1
    if count < 2:
        raise StepConflict(
            f"dt={dt:g} is longer than the {end - start:g} that the channels cover together. "
            "Choose a shorter one, or give the column's unit with time_unit=."
        )
    refuse_jump(clocks, count, given_dt)
    require_small_grid(count, len(signals), sum(len(clock.times) for clock in clocks))
    return Samples(start, dt, int(count))


def _evident_step(
    signals: list[Signal], sampled: dict[str, Measurements], is_one_table: bool
) -> float:
    """The step of a table's rows, or else that of the fastest output."""
    outputs = [s.choice.name for s in signals if not s.choice.is_input and s.choice.name in sampled]
    names = outputs if outputs and not is_one_table else list(sampled)
    names = [name for name in names if len(sampled[name].times) > 1]
    if not names:
        raise DataError(
            "no channel has a rate of its own. Pass dt=, the sample time to put them on."
        )
    name = min(names, key=lambda name: np.median(sampled[name].rate.usual[::100]))
    rate = sampled[name].rate
    grid = None if is_one_table else fit_grid(rate.steps, None)
    if step := grid.dt if grid else rate.evident:
        return step
    raise DataError(
        f"the rate of {name!r} changes: its stamps step by {rate.steps.min():g} to "
        f"{rate.steps.max():g}, and by {np.median(rate.steps):g} at the median. Pass dt=, the "
        "sample time to resample to."
    )


def _common_time(
    signals: list[Signal], sampled: dict[str, Measurements], dt: float
) -> tuple[float, float]:
    """The first and the last time that all channels cover. A held value never runs out."""
    starts, ends = {}, {}
    last_stamp = max(signal.times[-1] for signal in signals)
    for signal in signals:
        name = signal.choice.name
        starts[name] = signal.times[np.isnan(signal.values).argmin()]
        ends[name] = signal.times[-1]
        if name not in sampled:
            ends[name] = last_stamp
        elif signal.choice.is_input:
            own_step = sampled[name].rate.usual[-1:].sum()
            if own_step > GAP[0] * dt:  # a slower input's last value lasts for its own step
                ends[name] = min(ends[name] + own_step - dt, last_stamp)
    late, early = max(starts, key=lambda name: starts[name]), min(ends, key=lambda name: ends[name])
    if starts[late] > ends[early]:
        raise DataError(
            f"the channels have no time in common: {early!r} ends {starts[late] - ends[early]:g} "
            f"before {late!r} starts. Check that the stamps are of one clock and in one unit."
        )
    return float(starts[late]), float(ends[early])


def refuse_jump(clocks: Sequence[Clock], count: float, dt: float | None) -> None:
    """Refuse a long grid that is nearly empty, unless the caller's `dt` is what makes it long."""
    rows = sum(len(clock.times) for clock in clocks)
    if count <= max(SPARSEST * rows, SMALL):
        return
    clock = max(clocks, key=lambda clock: np.diff(clock.times).max(initial=0))
    steps = np.diff(clock.times)
    if not dt or steps.max() > steps.sum() / 2:
        raise DataError(
            f"time jumps by {steps.max():g} at row {clock.rows[steps.argmax() + 1]}, which makes "
            f"{count:.3g} samples of {rows:,} rows. Correct the stamp, or split the file there."
        )
