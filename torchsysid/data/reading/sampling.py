"""From logs, each with its own stamps, to one evenly sampled record."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from torchsysid.data.reading.grid import Grid, StepConflict, fit_grid
from torchsysid.data.reading.holding import held_names, outages
from torchsysid.data.reading.logs import Log
from torchsysid.data.reading.rates import GAP, LONGEST_HOLE, Rate, rate_of
from torchsysid.data.reading.repeats import with_distinct_stamps
from torchsysid.data.reading.request import Request
from torchsysid.data.reading.signals import ON_GRID, Samples, Signal, with_holes_filled
from torchsysid.data.reading.timing import Clock
from torchsysid.data.resampling import require_small_grid
from torchsysid.errors import DataError

SPARSEST, SMALL = 20, 10**6  # a record longer than SMALL needs a row for every SPARSEST samples
SAME_CYCLE, MOST = 0.1, 0.9  # stamps so many steps apart, in such a share of rows, are of one scan


@dataclass(frozen=True)
class Sampled:
    """Each channel's samples by its name, and their sample time."""

    channels: dict[str, np.ndarray]
    dt: float | None


class Measurements(NamedTuple):
    """A channel that is sampled rather than held: its values, and how their times are spaced."""

    times: np.ndarray
    values: np.ndarray
    rate: Rate


def sample(logs: Sequence[Log], request: Request, notes: list[str]) -> Sampled:
    """Put the channels on one grid: the one that their rows lie on, or else a new one."""
    logs = [
        with_distinct_stamps(log, log.clock, request.dt, notes) if log.clock else log
        for log in logs
    ]
    clocks = _on_one_origin([log.clock for log in logs if log.clock])
    if not clocks:
        return _on_own_grid(logs[0], Grid(request.dt), request, notes)
    if len(logs) == 1 and (grid := fit_grid(np.diff(clocks[0].times), request.dt)):
        if grid.samples is not None:
            _refuse_jump(clocks, grid.samples[-1], request.dt)
        return _on_own_grid(logs[0], grid, request, notes)
    return _on_new_grid(logs, clocks, request, notes)


def _on_one_origin(clocks: list[Clock]) -> list[Clock]:
    if len(kinds := {clock.kind for clock in clocks}) > 1:
        raise DataError(
            f"the stamps are {' and '.join(sorted(kinds))}, which cannot be compared. Give all "
            "files the same kind; for dates without a zone, pass timezone=."
        )
    return clocks[:1] + [
        replace(clock, times=clock.times + float(clock.origin - clocks[0].origin))
        for clock in clocks[1:]
    ]


def _signals(log: Log, times: np.ndarray) -> list[Signal]:
    return [Signal(c.choice, log.source, times, c.values, c.empty) for c in log.channels]


def _on_own_grid(log: Log, grid: Grid, request: Request, notes: list[str]) -> Sampled:
    """Each row is a sample. Time is counted in samples, so that values stay as they are."""
    rows = len(log.channels[0].values)
    positions = np.arange(float(rows)) if grid.samples is None else grid.samples
    samples = Samples(0, 1, int(positions[-1]) + 1)
    require_small_grid(samples.count, len(log.channels), rows)
    signals = _signals(log, positions)
    held = held_names(signals, _infers_hold(request), notes)

    channels, filled = {}, []
    for signal in signals:
        name = signal.choice.name
        if name in held:
            channels[name] = samples.latest(*signal.entries())
        elif grid.samples is None:
            channels[name] = signal.values
        elif signal.choice.is_input:
            steps = np.diff(positions)
            rate = Rate(steps, np.broadcast_to(1.0, steps.shape), steps > 1, 1.0)
            times, values, new = with_holes_filled(positions, signal.values, rate, 1)
            channels[name] = samples.latest(times, values)
            filled.append(new)
        else:
            channels[name] = np.full(samples.count, np.nan)
            channels[name][positions.astype(np.int64)] = signal.values
    _clear_outages(channels, signals, held, samples)
    if grid.samples is not None:
        dropped = samples.count - rows
        done = f"The stamps skip {dropped:,} of {samples.count:,} samples at dt={grid.dt:g}."
        notes.append(_account(done, channels, signals, filled, grid.doubt))
    return Sampled(channels, grid.dt)


def _on_new_grid(
    logs: Sequence[Log], clocks: list[Clock], request: Request, notes: list[str]
) -> Sampled:
    """Inputs keep their mean over each step, and outputs are interpolated."""
    signals = [s for log, c in zip(logs, clocks, strict=True) for s in _signals(log, c.times)]
    held = held_names(signals, _infers_hold(request), notes)
    rates = {id(clock.times): rate_of(clock.times) for clock in clocks}
    sampled = {
        signal.choice.name: _measurements(signal, rates[id(signal.times)])
        for signal in signals
        if signal.choice.name not in held
    }
    dt = request.dt or _evident_step(signals, sampled, is_one_table=len(logs) == 1)
    smallest = min(rate.steps.min(initial=np.inf) for rate in rates.values())
    if dt < smallest * (1 - ON_GRID) and request.dt:
        raise StepConflict(
            f"dt={dt:g} is finer than the smallest step of the stamps, {smallest:g}. Choose a "
            "longer one, or give the column's unit with time_unit=."
        )
    start, end = _common_time(signals, sampled, dt)
    count = np.floor((end - start) / dt + ON_GRID) + 1
    _refuse_jump(clocks, count, request.dt)
    require_small_grid(count, len(signals), sum(len(clock.times) for clock in clocks))
    if count < 2:
        raise StepConflict(
            f"dt={dt:g} is longer than the {end - start:g} that the channels cover together. "
            "Choose a shorter one, or give the column's unit with time_unit=."
        )
    samples = Samples(start, dt, int(count))

    channels, filled = {}, []
    for signal in signals:
        name = signal.choice.name
        if name in held:
            place = samples.step_means if signal.choice.is_input else samples.latest
            channels[name] = place(*signal.entries())
        elif signal.choice.is_input:
            times, values, new = with_holes_filled(*sampled[name], dt)
            place = samples.step_means if _is_in_step(signal, signals) else samples.line_means
            channels[name] = place(times, values)
            filled.append(new[(start <= new) & (new <= end)])
        else:
            channels[name] = samples.measured(*sampled[name])
    _clear_outages(channels, signals, held, samples)

    if len(logs) > 1:
        done = "The channels have stamps of their own, and were put on the time that all cover:"
    else:
        longest = rates[id(clocks[0].times)].steps.max()
        done = f"The stamps step by {smallest:g} to {longest:g}, so the rows were resampled:"
    done += f" {samples.count:,} samples at dt={dt:g}."
    notes.append(_account(done, channels, signals, filled))
    return Sampled(channels, dt)


def _measurements(signal: Signal, rate_of_rows: Rate) -> Measurements:
    """An input in every row, since it lasts until the next; an output where it was measured."""
    if signal.choice.is_input or (known := ~np.isnan(signal.values)).all():
        return Measurements(signal.times, signal.values, rate_of_rows)
    return Measurements(signal.times[known], signal.values[known], rate_of(signal.times[known]))


def _is_in_step(signal: Signal, signals: list[Signal]) -> bool:
    """Whether an input was logged in the same cycles as an output.

    Then a value applies from its stamp on, as in an even record. An input that was sampled by
    itself changed at some time between two stamps; holding it would put it behind its effect.
    """
    outputs = [other for other in signals if not other.choice.is_input] or signals
    for output in outputs:
        if output.times is signal.times or min(len(output.times), len(signal.times)) < 2:
            return True
        slow, fast = sorted((signal.times, output.times), key=lambda t: (t[0] - t[-1]) / len(t))
        rows = np.interp(slow, fast, np.arange(len(fast)))
        if np.mean(np.abs(rows - np.rint(rows)) <= SAME_CYCLE) >= MOST:
            return True
    return False


def _infers_hold(request: Request) -> bool:
    return request.hold is None or bool(request.columns("hold"))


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


def _refuse_jump(clocks: list[Clock], count: float, dt: float | None) -> None:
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


def _clear_outages(
    channels: dict[str, np.ndarray], signals: list[Signal], held: set[str], samples: Samples
) -> None:
    """No value lasts through a time when its logger was off."""
    for source in {signal.source for signal in signals}:
        own = [signal for signal in signals if signal.source == source]
        fastest = max(own, key=lambda signal: len(signal.times))
        lasting = [
            signal.choice
            for signal in own
            if signal.choice.name in held
            or (signal.choice.is_input and signal.times is not fastest.times)
        ]
        if not lasting:
            continue
        edges = outages(own, held, samples.dt).ravel()
        times = np.r_[min(samples.start, fastest.times[0], *edges[:1]), edges]
        blanking = np.resize([0, np.nan], len(times))
        for choice in lasting:
            place = samples.step_means if choice.is_input else samples.latest
            channels[choice.name] += place(times, blanking)


def _account(
    done: str,
    channels: dict[str, np.ndarray],
    signals: list[Signal],
    filled: list[np.ndarray],
    doubt: str | None = None,
) -> str:
    """One line that says what was done, what was filled in, and what is missing."""
    sentences = [done]
    if count := len(np.unique(np.concatenate([[], *filled]))):
        sentences.append(
            f"Inputs were filled in at {count:,} of them, in holes of up to {LONGEST_HOLE} steps."
        )
    for side, is_input in (("Inputs", True), ("Outputs", False)):
        own = [channels[s.choice.name] for s in signals if s.choice.is_input == is_input]
        if own and (count := int(np.isnan(sum(own)).sum())):
            sentences.append(f"{side} are missing at {count:,}.")
    return " ".join([*sentences, doubt or ""]).strip()
