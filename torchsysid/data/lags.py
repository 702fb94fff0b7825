"""Which past samples a model looks at."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from torchsysid.errors import SettingError

LagSpec = int | Sequence[int] | Mapping[str, int | Sequence[int]]


class Tap(NamedTuple):
    """One regressor: a channel (outputs are counted first, then inputs), `lag` samples ago."""

    channel: int
    lag: int


@dataclass(frozen=True)
class Lags:
    """The regressors of a NARX model.

    An integer n is lags 1..n. A list is exactly those lags, and 0 is allowed for `u`. A dict by
    channel name sets each channel; a channel that it leaves out is not used.
    """

    y: LagSpec = 0
    u: LagSpec = 0

    def __post_init__(self) -> None:
        for side, least in (("y", 1), ("u", 0)):
            spec = getattr(self, side)
            if isinstance(spec, Mapping):
                spec = {name: _expand(lags, side, least) for name, lags in spec.items()}
            else:
                spec = _expand(spec, side, least)
            object.__setattr__(self, side, spec)

    @property
    def largest(self) -> int:
        """The largest lag of any channel."""
        specs: list[Any] = [self.y, self.u]
        lists = [lags for s in specs for lags in (s.values() if isinstance(s, Mapping) else [s])]
        return max((lag for lags in lists for lag in lags), default=0)

    def taps(self, outputs: Sequence[str], inputs: Sequence[str]) -> list[Tap]:
        """The regressors in order: outputs, then inputs, each with its lags ascending."""
        per_channel = _per_channel(self.y, outputs, "y") + _per_channel(self.u, inputs, "u")
        taps = [Tap(channel, lag) for channel, lags in enumerate(per_channel) for lag in lags]
        if not taps:
            raise SettingError(f"{self} selects no regressor. Try Lags(y=2, u=2).")
        return taps


def tap_names(taps: Sequence[Tap], channels: Sequence[str]) -> list[str]:
    """Names such as `level[k-1]` and `valve[k]`."""
    return [f"{channels[channel]}[k{f'-{lag}' if lag else ''}]" for channel, lag in taps]


def _expand(spec: Any, side: str, least: int) -> tuple[int, ...]:
    if isinstance(spec, Integral) and int(spec) >= 0:
        return tuple(range(1, int(spec) + 1))
    lags: list[Any] = list(spec) if isinstance(spec, Iterable) else [None]
    if all(isinstance(lag, Integral) and int(lag) >= least for lag in lags):
        return tuple(sorted(set(map(int, lags))))
    raise SettingError(
        f"Lags of {side} must be a count or a list of integers of at least {least}, got {spec!r}."
    )


def _per_channel(spec: Any, names: Sequence[str], side: str) -> list[tuple[int, ...]]:
    if not isinstance(spec, Mapping):
        return [spec] * len(names)
    if unknown := [name for name in spec if name not in names]:
        raise SettingError(f"Lags of {side} name {unknown}, but the channels are {list(names)}.")
    return [spec.get(name, ()) for name in names]
