"""Missing samples: counting them, and drawing straight lines across them."""

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.record import BLOCK, IOData, spans
from torchsysid.support.checks import as_array

SHORTEST_RUN = 8  # measured samples between gaps, on average, that regression rows need


def count_missing(record: IOData) -> int:
    """The number of samples at which some channel is missing."""
    if not (record.u.sum() + record.y.sum()).isnan():
        return 0
    parts = (torch.cat([record.u[span], record.y[span]], 1) for span in spans(len(record)))
    return sum(int(part.isnan().any(1).sum()) for part in parts)


def bridged(signal: np.ndarray) -> np.ndarray:
    """One channel, or each column of several, with straight lines across its gaps."""
    missing = np.isnan(signal)
    if not missing.any() or missing.all():
        return signal
    if signal.ndim == 2:
        return np.stack([bridged(channel) for channel in signal.T], 1)
    return np.interp(np.arange(len(signal)), np.flatnonzero(~missing), signal[~missing])


def bridged_tensor(signal: Tensor) -> Tensor:
    """`bridged` for a tensor."""
    if not signal.isnan().any():
        return signal
    return torch.from_numpy(bridged(as_array(signal))).to(signal)


def usual_spacing(signal: np.ndarray) -> int:
    """The median number of samples from one measurement of a channel to the next."""
    measured = np.flatnonzero(~np.isnan(signal))
    return int(np.median(np.diff(measured))) if len(measured) > 1 else 1


def slowest_spacing(record: IOData) -> int:
    """The `usual_spacing` of the slowest output, judged by the start of a very long record."""
    y = record.y[:BLOCK]
    return max(map(usual_spacing, as_array(y).T)) if y.sum().isnan() else 1


def skips_samples(record: IOData) -> bool:
    """Whether an output skips samples as a rule, judged by the start of a very long record."""
    y = record.y[:BLOCK]
    return bool(y.sum().isnan()) and any(map(_skips_samples, as_array(y).T))


def _skips_samples(signal: np.ndarray) -> bool:
    """Whether a channel is slow, or loses samples too often to leave rows of successive ones."""
    steps = np.diff(np.flatnonzero(~np.isnan(signal)))
    return SHORTEST_RUN * int(np.count_nonzero(steps > 1)) > len(steps)


def with_slow_outputs_bridged(record: IOData) -> IOData:
    """The record with each output that skips samples as a rule interpolated, where it has data.

    Regression rows need consecutive samples. Rows made from this record are only approximate, so
    they may start a fit, but must not finish it.
    """
    if not skips_samples(record):
        return record
    y = as_array(record.y).copy()
    for channel in y.T:
        if _skips_samples(channel):
            spacing = usual_spacing(channel)
            # An outage, or the time before the first measurement, stays missing.
            near = np.convolve(~np.isnan(channel), np.ones(4 * spacing + 1))
            near = near[2 * spacing : 2 * spacing + len(channel)] > 0
            channel[near] = bridged(channel)[near]
    return record.with_signals(record.u, torch.from_numpy(y).to(record.y))
