"""The frequency response from an input that does not repeat."""

from collections.abc import Sequence

import numpy as np

from torchsysid.data.gaps import bridged
from torchsysid.errors import DataError
from torchsysid.linear.frf.estimate import MOST_FILLED, Estimate, coherence, mean_power_nearby
from torchsysid.linear.frf.local import local_estimate, narrowest_band

MOST_GAPS = 8  # that are modelled as the start of a new stretch; the shorter ones are bridged
MOST_STRETCHES = 32  # each adds parameters to every band, and so widens the narrowest
COHERENCE_REACH = 8  # lines on each side, over which the input's power is averaged


def aperiodic_estimate(records: Sequence[np.ndarray], n_u: int) -> Estimate:
    """From `(samples, inputs + outputs)` arrays, with NaN for missing samples.

    Their stretches are laid end to end, and an impulse at each joint accounts for the jump in
    the plant's state. All then share one grid of frequencies.
    """
    stretches = sorted(_stretches(records), key=len, reverse=True)[:MOST_STRETCHES]
    lengths = [len(stretch) for stretch in stretches]
    samples, needed = sum(lengths), 2 * narrowest_band(n_u + max(len(stretches), 1)) + 1
    if samples < needed:
        raise DataError(
            f"A frequency response needs at least {needed} samples with all channels measured, "
            f"got {samples}. Pass a longer record, or fewer channels with data.select."
        )
    missing = np.isnan(np.concatenate(stretches)).mean(0)
    if missing.max() > MOST_FILLED:
        raise DataError(
            f"{missing.max():.0%} of a channel's samples are missing, in many short gaps; a "
            f"frequency response allows {MOST_FILLED:.0%}. If it is sampled more slowly, keep "
            "only its samples, as in data[::5], or leave it out with data.select."
        )

    filled = [bridged(stretch) for stretch in stretches]
    signals = np.concatenate([stretch - stretch.mean(0) for stretch in filled])
    lines = np.arange(1, (samples + 1) // 2)  # the spectrum is real at 0 and at half the rate
    cycles = lines / samples
    spectra = np.fft.rfft(signals, axis=0)[lines]
    U, Y = spectra[:, :n_u], spectra[:, n_u:]
    impulses = np.exp(-2j * np.pi * np.outer(cycles, np.cumsum([0, *lengths[:-1]])))
    response, variance, noise = local_estimate(lines, np.c_[U, impulses], Y, n_u)

    bridging_bias = np.abs(response) * (missing[n_u:, None] + missing[:n_u])
    explained = mean_power_nearby(response, U[None], np.arange(len(lines)), COHERENCE_REACH)
    error = np.sqrt(variance + bridging_bias**2)
    return Estimate(cycles, response, error, coherence(explained, noise), samples)


def _stretches(records: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The records, cut at their longest gaps. Each part begins and ends with a complete sample."""
    complete = [np.flatnonzero(~np.isnan(record).any(1)) for record in records]
    steps = np.sort(np.concatenate([np.diff(rows) for rows in complete]))[::-1]
    longest_bridged = steps[MOST_GAPS] if len(steps) > MOST_GAPS else 1
    stretches = []
    for record, rows in zip(records, complete, strict=True):
        parts = np.split(rows, np.flatnonzero(np.diff(rows) > longest_bridged) + 1)
        stretches += [record[part[0] : part[-1] + 1] for part in parts if len(part) > 1]
    return stretches
