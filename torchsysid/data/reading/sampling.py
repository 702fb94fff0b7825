"""From logs, each with its own stamps, to one evenly sampled record."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from torchsysid.data.reading.extent import new_grid, refuse_jump
from torchsysid.data.reading.grid import Grid, fit_grid
from torchsysid.data.reading.holding import applies_from_its_stamps, held_names, outages
from torchsysid.data.reading.jitter import grid_behind
from torchsysid.data.reading.logs import Log
from torchsysid.data.reading.rates import LONGEST_HOLE, Rate, rate_of
from torchsysid.data.reading.repeats import with_distinct_stamps
from torchsysid.data.reading.request import Request
from torchsysid.data.reading.signals import Measurements, Samples, Signal, with_holes_filled
from torchsysid.data.reading.table import listed
from torchsysid.data.reading.timing import Clock
from torchsysid.data.resampling import require_small_grid
from torchsysid.errors import DataError


@dataclass(frozen=True)
class Sampled:
    """Each channel's samples by its name, and their sample time."""

    channels: dict[str, np.ndarray]
    dt: float | None


def sample(logs: Sequence[Log], request: Request, notes: list[str]) -> Sampled:
    """Put the channels on one grid: the one that their rows lie on, or else a new one."""
    logs = [
        with_distinct_stamps(log, log.clock, request.dt, notes) if log.clock else log
        for log in logs
    ]
    clocks = _on_one_origin([log.clock for log in logs if log.clock])
    if not clocks:
        return _on_own_grid(logs[0], Grid(request.dt), request, notes)
    grid = _own_grid(logs[0], clocks[0], request.dt) if len(logs) == 1 else None
    if grid is None:
        return _on_new_grid(logs, clocks, request, notes)
    if grid.samples is not None:
        refuse_jump(clocks, grid.samples[-1], request.dt)
    return _on_own_grid(logs[0], grid, request, notes)


def _own_grid(log: Log, clock: Clock, dt: float | None) -> Grid | None:
    """The even grid that a table's rows were sampled on, if they were."""
    outputs = [channel.values for channel in log.channels if not channel.choice.is_input]
    return fit_grid(np.diff(clock.times), dt) or grid_behind(clock.times, outputs, dt)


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
        notes.append(_account(done, channels, signals, filled, grid.remark))
    elif grid.remark:
        notes.append(f"{grid.remark} There are {samples.count:,}, at dt={grid.dt:g}.")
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
    samples = new_grid(signals, sampled, clocks, request.dt)

    channels, filled, interpolated = {}, [], []
    for signal in signals:
        name = signal.choice.name
        if name in held:
            place = samples.step_means if signal.choice.is_input else samples.latest
            channels[name] = place(*signal.entries())
        elif signal.choice.is_input:
            lasts = applies_from_its_stamps(signal, signals)
            channels[name], new = samples.input_means(sampled[name], held=lasts)
            filled.append(new)
            if not lasts:
                interpolated.append(name)
        else:
            channels[name] = samples.measured(*sampled[name])
    _clear_outages(channels, signals, held, samples)

    if len(logs) > 1:
        done = "The channels have stamps of their own, and were put on the time that all cover:"
    else:
        steps = rates[id(clocks[0].times)].steps
        done = f"The stamps step by {steps.min():g} to {steps.max():g}, so the rows were resampled:"
    done += f" {samples.count:,} samples at dt={samples.dt:g}."
    remark = None
    if interpolated:
        remark = (
            f"Between stamps, {listed(interpolated)} was interpolated; name it in hold= if each "
            "value applies from its stamp on."
        )
    notes.append(_account(done, channels, signals, filled, remark))
    return Sampled(channels, samples.dt)


def _measurements(signal: Signal, rate_of_rows: Rate) -> Measurements:
    """An input in every row, since it lasts until the next; an output where it was measured."""
    if signal.choice.is_input or (known := ~np.isnan(signal.values)).all():
        return Measurements(signal.times, signal.values, rate_of_rows)
    return Measurements(signal.times[known], signal.values[known], rate_of(signal.times[known]))


def _infers_hold(request: Request) -> bool:
    return request.hold is None or bool(request.columns("hold"))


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
    remark: str | None = None,
) -> str:
    """One line that says what was done, what was filled in, and what is missing."""
    sentences = [done]
    if count := len(np.unique(np.concatenate([[], *filled]))):
        sentences.append(
            f"Inputs were filled in at {count:,} of them, in holes of up to {LONGEST_HOLE} steps."
        )
    for side, is_input in (("Inputs", True), ("Outputs", False)):
        own = [channels[s.choice.name] for s in signals if s.choice.is_input == is_input]
        if own and (count := int(np.any([np.isnan(x) for x in own], axis=0).sum())):
            sentences.append(f"{side} are missing at {count:,}.")
    return " ".join([*sentences, remark or ""]).strip()
