"""Numbers such as -9999 that a logger wrote in place of a measurement, and nobody declared."""

import re
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.record import IOData, spans
from torchsysid.support.checks import as_array

# What loggers use: one digit repeated, well logs' -999.25, and the ends of the integer types.
_USUAL_MARK = re.compile(r"([1-9])\1{2,}|99925|3276[78]|65535|214748")
ENORMOUS = 1e20  # no plant's signal is this large in any unit; marks such as 1e30 are
APART = 3  # times the span of a channel's other values, by which a usual mark lies outside them
FAR_APART = 20  # the same for any other number, at which an output must also be stuck
STUCK = 3  # samples in a row; shorter runs are left to the search for spikes


def without_marks(record: IOData) -> IOData:
    """The record with its marks as missing samples. A warning names the first row of each."""
    u = _cleared(record.u, record.input_names, is_output=False)
    y = _cleared(record.y, record.output_names, is_output=True)
    return record if u is record.u and y is record.y else record.with_signals(u, y)


def _cleared(signals: Tensor, names: tuple[str, ...], is_output: bool) -> Tensor:
    cleared = signals
    for channel, name in enumerate(names):
        while (mark := _mark(cleared[:, channel], is_output)) is not None:
            rows = (cleared[:, channel] == mark).nonzero()[:, 0]
            warnings.warn(
                f"{name!r} is {mark:g} in {len(rows):,} of its samples, first in sample "
                f"{int(rows[0])}. That is far from its other values, so they count as missing. "
                "If they are real, pass despike=False.",
                stacklevel=2,
            )
            cleared = cleared.clone() if cleared is signals else cleared
            cleared[rows, channel] = torch.nan
    return cleared


def _mark(signal: Tensor, is_output: bool) -> float | None:
    """The channel's least or greatest value, if that is a mark."""
    least, greatest = _extremes(signal)
    if least >= greatest:
        return None
    usual = [value for value in (least, greatest) if _is_usual_mark(value)]
    for value in (least, greatest):
        if value not in usual and not (is_output and _is_stuck(signal, value)):
            continue
        low, high = _extremes(signal, [value, *usual])
        distance = max(low - value, value - high)
        if low < high:
            if distance > (APART if value in usual else FAR_APART) * (high - low):
                return value
        # Beside a single other level it may be the top of a step or a pulse.
        elif low == high and value in usual and not 0 < value < ENORMOUS:
            return value
    return None


def _is_usual_mark(value: float) -> bool:
    if abs(value) < 99:
        return False
    digits = f"{abs(value):.6g}".partition("e")[0].replace(".", "")
    if abs(value) >= ENORMOUS or (digits.rstrip("0") == "1" and value <= -1000):
        return True
    return bool(_USUAL_MARK.fullmatch(digits))


def _is_stuck(signal: Tensor, value: float) -> bool:
    """Whether the signal stays at the value for a while, yet is mostly elsewhere."""
    rows = np.concatenate([np.flatnonzero(block == value) + at for at, block in _blocks(signal)])
    if not STUCK <= len(rows) <= len(signal) / 4:
        return False
    return bool((rows[STUCK - 1 :] - rows[: 1 - STUCK] == STUCK - 1).any())


def _extremes(signal: Tensor, without: Sequence[float] = ()) -> tuple[float, float]:
    """The least and the greatest measured value; inf and -inf if there is none."""
    least, greatest = np.inf, -np.inf
    for _, block in _blocks(signal):
        block = block[~np.isin(block, without)] if without else block
        least = np.fmin.reduce(block, initial=least)
        greatest = np.fmax.reduce(block, initial=greatest)
    return float(least), float(greatest)


def _blocks(signal: Tensor) -> Iterator[tuple[int, np.ndarray]]:
    return ((span.start, as_array(signal[span])) for span in spans(len(signal)))
