"""The frequency response at the lines that a periodic input excites.

Noise differs from period to period. Nonlinear distortion repeats with the input, but unlike the
linear response it is no smooth function of frequency, and it differs from record to record.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchsysid.errors import DataError
from torchsysid.linear.frf.estimate import Estimate, coherence, mean_power_nearby
from torchsysid.linear.frf.local import LocalEstimate, local_estimate, narrowest_band
from torchsysid.linear.frf.period import Periods

EXCITED = 1e-3  # of the power of an input's strongest line, from which a line counts
ABOVE_NOISE = 30.0  # times the power of the input's own noise, likewise
NOISE_SAMPLES = 16  # differences between periods that give the noise at a line, with its neighbours
DENSE = 4  # lines from one excited line to the next, up to which local models can follow a plant
# Times the local models' misfit, from which periods differ by a transient. It is this large
# because a local model absorbs most of the noise at a sharp peak.
RINGING = 200.0
SEPARABLE = 1e-2  # the least singular value of the scaled inputs at a line that tells them apart


class _Spectra(NamedTuple):
    """Of the inputs and then the outputs, at every line between 0 and half the sampling rate.

    Attributes:
        means: Over the periods of each record, `(records, lines, channels)`.
        deviations: `(all periods, lines, channels)`, scaled so that their mean square is the
            variance of the noise in one period.
        counts: The periods of each record.
    """

    means: np.ndarray
    deviations: np.ndarray
    counts: np.ndarray


def periodic_estimate(records: Sequence[Periods], n_u: int) -> Estimate:
    """From the periods of each record, with the inputs as the first `n_u` channels."""
    period, settled = records[0].signals.shape[1], all(record.settled for record in records)
    spectra = _spectra(records, period)
    excited = _excited(spectra, n_u)
    lines = np.flatnonzero(excited.any(1))
    if not len(lines):
        raise DataError(
            f"The input excites no frequency that repeats after {period} samples. "
            "Pass another period=, or period=0 if it is not periodic."
        )
    # With this weight, each record's noise has the variance of one period's.
    weighted = (spectra.means[:, lines] * np.sqrt(spectra.counts)[:, None, None]).swapaxes(0, 1)
    U, Y = weighted[..., :n_u], weighted[..., n_u:]

    direct, local = _line_by_line(U, Y, excited[lines]), _across_lines(lines, U, Y)
    separable = ~np.isnan(direct.response[:, 0][excited[lines]])
    if local is None and not separable.any():
        raise DataError(
            f"The {n_u} inputs excite the same few frequencies, so their effects cannot be told "
            f"apart. Pass {n_u} records with different phases, or give each input its own lines."
        )
    total = direct.noise if local is None else local.noise  # of the noise and the distortion
    noise = _noise(spectra, (local or direct).response, lines)
    response, sensitivity = direct.response, direct.variance
    if local is not None:
        ringing = (noise > RINGING * total).any()
        if ringing:  # the periods differ by a transient, which the local models take out
            noise, settled = np.minimum(noise, total), False
        if ringing or not separable.all():
            response, sensitivity = local.response, local.variance / total[..., None]

    distortion = np.maximum(total - noise, 0)
    unexplained = noise + np.nan_to_num(distortion)
    periods = spectra.counts.mean()
    explained = np.square(np.abs(np.nan_to_num(response) @ U.mT)).mean(-1) / periods
    return Estimate(
        cycles=(lines + 1) / period,
        response=response,
        standard_error=np.sqrt(sensitivity * unexplained[..., None]),
        coherence=coherence(explained, noise + np.nan_to_num(distortion) / periods),
        samples=int(spectra.counts.sum()) * period,
        noise=np.sqrt(sensitivity * noise[..., None]),
        distortion=np.sqrt(sensitivity * distortion[..., None]),
        settled=settled,
    )


def _spectra(records: Sequence[Periods], period: int) -> _Spectra:
    each = [np.fft.rfft(record.signals, axis=1)[:, 1 : (period + 1) // 2] for record in records]
    deviations = [(own - own.mean(0)) * np.sqrt(len(own) / (len(own) - 1)) for own in each]
    means, counts = [own.mean(0) for own in each], [len(own) for own in each]
    return _Spectra(np.array(means), np.concatenate(deviations), np.array(counts))


def _excited(spectra: _Spectra, n_u: int) -> np.ndarray:
    """Whether each input excites each line in some record, `(lines, inputs)`."""
    power = np.square(np.abs(spectra.means[..., :n_u])).max(0)
    noise = np.median(np.square(np.abs(spectra.deviations[..., :n_u])).mean(0), 0)
    return (power > EXCITED * power.max(0)) & (power > ABOVE_NOISE * noise / spectra.counts.min())


def _line_by_line(U: np.ndarray, Y: np.ndarray, excited: np.ndarray) -> LocalEstimate:
    """Least squares over the records at each line, from `(lines, records, channels)` spectra.

    The `variance` is that under noise of variance 1. An input is NaN where it is not excited or
    cannot be told from the others, and so is the noise if no record is left over to show it.
    """
    U = U * excited[:, None]
    sizes = np.where(excited, np.linalg.norm(U, axis=1), 1)
    inverse = np.linalg.pinv(U / sizes[:, None], rcond=SEPARABLE) / sizes[..., None]
    response = inverse @ Y
    resolution = np.diagonal(inverse @ U, axis1=1, axis2=2).real  # 1 for an input that is fixed
    spare = U.shape[1] - resolution.sum(1).round()
    left = np.square(np.abs(Y - U @ response)).sum(1)
    noise = left / np.where(spare > 0, spare, np.nan)[:, None]
    unknown = np.where(resolution > 1 - SEPARABLE, 0, np.nan)[:, None]
    variance = np.square(np.abs(inverse)).sum(-1)[:, None]
    return LocalEstimate(response.mT + unknown, variance + unknown, noise)


def _across_lines(lines: np.ndarray, U: np.ndarray, Y: np.ndarray) -> LocalEstimate | None:
    """Local models of all records together; `None` if the lines are too few or too far apart."""
    count, records, n_u = U.shape
    impulses = np.tile(np.eye(records), (count, 1, 1))  # for each record's transient
    U = np.concatenate([U, impulses], -1)
    narrowest = narrowest_band(U.shape[-1])
    if (
        count * records < narrowest
        or count < narrowest_band(1)
        or np.median(np.diff(lines)) > DENSE * n_u
    ):
        return None
    rows = count * records
    estimate = local_estimate(lines.repeat(records), U.reshape(rows, -1), Y.reshape(rows, -1), n_u)
    return LocalEstimate(*(values[::records] for values in estimate))


def _noise(spectra: _Spectra, response: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """The variance of `Y - response U` from period to period, `(lines, outputs)`."""
    outputs = np.tile(np.eye(response.shape[1]), (len(lines), 1, 1))
    differences = int(spectra.counts.sum()) - len(spectra.counts)
    reach = NOISE_SAMPLES // (2 * differences)
    gains = np.concatenate([-np.nan_to_num(response), outputs], -1)
    return mean_power_nearby(gains, spectra.deviations, lines, reach)
