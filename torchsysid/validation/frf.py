"""`frf`: the frequency response that recordings show, without a model."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.feedback import find_feedback
from torchsysid.data.record import IOData, Records, as_records
from torchsysid.errors import DataError, SettingError
from torchsysid.linear.frf.aperiodic import aperiodic_estimate
from torchsysid.linear.frf.estimate import Estimate
from torchsysid.linear.frf.period import SHORTEST_PERIOD, find_period, settled_periods
from torchsysid.linear.frf.periodic import periodic_estimate
from torchsysid.support.checks import as_array, require_count


@dataclass(frozen=True, repr=False, eq=False)
class FrequencyResponse:
    """A measured frequency response. For a nonlinear plant, it is the best linear approximation.

    Attributes:
        frequencies: Ascending, in Hz; in cycles per sample if there is no `dt`.
        response: Complex `(frequencies, n_y, n_u)`; NaN where an input is not excited.
        standard_error: The RMS distance of `response` from the truth, in the complex plane.
        coherence: `(frequencies, n_y)`, the share of each output's power that is a linear response
            to the inputs.
        noise: For a periodic input, the part of the standard error that is due to noise.
        distortion: Likewise, the part due to nonlinear distortion; NaN where the lines are too few
            to tell. The squares of the two add up to that of the standard error.
        period: Of the input, in samples. If it has none, this and the two parts are `None`.
        settled: Whether the transient had died out in the periods that were used.
        samples: How many were used.
    """

    frequencies: Tensor
    response: Tensor
    standard_error: Tensor
    coherence: Tensor
    noise: Tensor | None
    distortion: Tensor | None
    period: int | None
    settled: bool
    samples: int
    dt: float | None
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]

    def __repr__(self) -> str:
        low, high = self.frequencies[0], self.frequencies[-1]
        return (
            f"FrequencyResponse({len(self.frequencies)} frequencies from {low:.4g} to {high:.4g} "
            f"{frequency_unit(self.dt)}, inputs={list(self.input_names)}, "
            f"outputs={list(self.output_names)}, period={self.period}, samples={self.samples})"
        )


def frequency_unit(dt: float | None) -> str:
    """The unit of frequencies under this sample time."""
    return "Hz" if dt else "cycles per sample"


def frf(data: Records, *, period: int | None = None) -> FrequencyResponse:
    """Measure the frequency response, with its coherence and its standard error.

    Args:
        data: One or several recordings of a plant in open loop. Samples may be missing.
        period: Of the input, in samples; 0 treats it as not periodic. By default it is found.
    """
    records = as_records(data)
    measured = measure_response(records, period)
    if not measured.settled:
        warnings.warn(
            "The transient lasts into the last two periods, and counts as noise. "
            "Record more periods to tell noise from distortion.",
            stacklevel=2,
        )
    loops = [] if measured.period else find_feedback(records)
    if controlled := [loop.input for loop in loops if loop.certain]:
        warnings.warn(
            f"The outputs act back on {controlled}, so disturbances bias this response beyond its "
            "standard error. Add a periodic test signal, or use the response of identify's model.",
            stacklevel=2,
        )
    return measured


def measure_response(records: Sequence[IOData], period: int | None = None) -> FrequencyResponse:
    """`frf` of records with the same channels, without its warnings."""
    require_count("period", period, least=0)
    first, dt = records[0], next((record.dt for record in records if record.dt), None)
    signals = [np.c_[as_array(record.u), as_array(record.y)] for record in records]
    spreads = _spreads(signals, first.input_names + first.output_names)
    moving = np.flatnonzero(spreads[: first.n_u])
    if not len(moving):
        raise DataError("A frequency response needs an input that moves, and this data has none.")

    # Channels of unit size keep the estimate the same in any units.
    channels = np.r_[moving, first.n_u + np.arange(first.n_y)]
    n_u, scales = len(moving), np.where(spreads > 0, spreads, 1)[channels]
    signals = [record[:, channels] / scales for record in signals]
    if period is None:
        period = find_period([record[:, :n_u] for record in signals])
    estimate = _periodic(signals, n_u, int(period)) if period else aperiodic_estimate(signals, n_u)

    def in_units(values: np.ndarray) -> Tensor:
        full = np.full((len(values), first.n_y, first.n_u), np.nan, values.dtype)
        full[..., moving] = values * (scales[n_u:, None] / scales[:n_u])
        return torch.from_numpy(full)

    return FrequencyResponse(
        frequencies=torch.from_numpy(estimate.cycles / (dt or 1.0)),
        response=in_units(estimate.response),
        standard_error=in_units(estimate.standard_error),
        coherence=torch.from_numpy(estimate.coherence),
        noise=None if estimate.noise is None else in_units(estimate.noise),
        distortion=None if estimate.distortion is None else in_units(estimate.distortion),
        period=int(period) if period else None,
        settled=estimate.settled,
        samples=estimate.samples,
        dt=dt,
        input_names=first.input_names,
        output_names=first.output_names,
    )


def _spreads(signals: Sequence[np.ndarray], names: Sequence[str]) -> np.ndarray:
    """Each channel's widest range in a record."""
    ranges = [np.fmax.reduce(record) - np.fmin.reduce(record) for record in signals]
    spreads = np.fmax.reduce(ranges)
    for name, spread in zip(names, spreads, strict=True):
        if np.isnan(spread):
            raise DataError(f"Nothing was measured of {name!r}. Leave it out with data.select.")
    return spreads


def _periodic(signals: Sequence[np.ndarray], n_u: int, period: int) -> Estimate:
    shortest = min(map(len, signals))
    if not SHORTEST_PERIOD <= period <= shortest // 2:
        raise SettingError(
            f"period must be at least {SHORTEST_PERIOD} samples, and fit twice into each record; "
            f"got {period} for {shortest} samples. For a single period, pass period=0."
        )
    return periodic_estimate([settled_periods(record, n_u, period) for record in signals], n_u)
