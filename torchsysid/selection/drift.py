"""Whether what a model misses is a disturbance, or more of the plant.

Either makes the errors coloured. But an error of the model comes from the inputs: it fades about as
fast as the model's own output forgets them, and it comes in bursts. A drift outlasts that, and
coloured noise is the same at all times.
"""

import numpy as np

from torchsysid.metrics import rms
from torchsysid.selection import tuning
from torchsysid.selection.candidate import Candidate
from torchsysid.selection.holdout import Holdout


def shows_drift(candidate: Candidate, holdout: Holdout) -> bool:
    """Whether some output's errors persist."""
    return bool(_persistence(candidate, holdout).max() > tuning.PERSISTENT)


def shows_disturbances(plain: Candidate, whitened: Candidate, holdout: Holdout) -> bool:
    """A closer look, at a candidate and at the same after training with a disturbance model."""
    if not whitened.models:
        return False
    if _persistence(whitened, holdout).mean() > tuning.PERSISTENT:
        return True
    triples = zip(plain.models, whitened.models, holdout.folds, strict=True)
    before = [
        holdout.long_run_errors(a, fold, b.disturbance.arma().innovations) for a, b, fold in triples
    ]
    predicts_better = whitened.rmse.mean() < rms(np.concatenate(before), empty=0).mean()
    coloured = whitened.rmse.mean() < tuning.COLOURED * plain.rmse.mean()
    kurtosis = (rms(whitened.errors**2) / rms(whitened.errors) ** 2) ** 2
    return bool(predicts_better and coloured and kurtosis.mean() < tuning.GAUSSIAN)


def _persistence(candidate: Candidate, holdout: Holdout) -> np.ndarray:
    """For each output, the errors' correlation at lags where the model's run has none left."""
    blocks = [block for fold in holdout.folds for block in fold.held]
    errors = np.concatenate(
        [*map(holdout.long_run_errors, candidate.models, holdout.folds, strict=True)]
    )
    modelled = holdout.held_outputs / holdout.scale - errors
    edges = np.cumsum([stop - start for _, start, stop in blocks])[:-1]
    lags = int(tuning.LONGEST_LAG * len(errors))
    of_run, of_errors = (_autocorrelation(signal, edges, lags) for signal in (modelled, errors))
    found = np.zeros(errors.shape[1])
    for output in range(len(found)):
        forgotten = np.flatnonzero(of_run[:, output] < tuning.FORGOTTEN)
        if len(forgotten):
            first = max(forgotten[0], tuning.SHORTEST_LAG)
            later = of_errors[first : 2 * first, output]
            if 2 * first <= lags and np.isfinite(later).any():
                found[output] = np.nanmean(later)
    return found


def _autocorrelation(signal: np.ndarray, edges: np.ndarray, lags: int) -> np.ndarray:
    """`(lags, outputs)`, over the pairs of measured samples that lie in one block."""
    from scipy.fft import irfft, rfft

    def products(values: np.ndarray) -> np.ndarray:
        size = len(signal) + lags
        spectra = (np.abs(rfft(block, size, axis=0)) ** 2 for block in np.split(values, edges))
        return irfft(sum(spectra), size, axis=0)[:lags]

    measured = ~np.isnan(signal)
    centred = np.where(measured, signal - np.nansum(signal, 0) / measured.sum(0).clip(1), 0.0)
    pairs = products(measured.astype(float)).round()
    return (
        np.where(pairs > 0, products(centred) / pairs.clip(1), np.nan)
        / rms(np.where(measured, centred, np.nan)) ** 2
    )
