"""Whether the plant has changed since training, and from which sample.

A change is an offset, or another gain or speed, from some sample on. Its size and its start are
fitted to the run's errors by generalised least squares. It counts if it is beyond chance, given the
colour of the errors that it leaves, and larger than the error that the model always had.
"""

from typing import NamedTuple

import numpy as np

from torchsysid.estimation.sensitivities import input_slopes, white_size, whitened_columns
from torchsysid.linear.arma import Arma
from torchsysid.linear.arma_fit import fit_arma
from torchsysid.metrics import rms
from torchsysid.models.base import DynamicModel
from torchsysid.support.checks import as_array
from torchsysid.validation.evidence import Run
from torchsysid.validation.summary import Summary
from torchsysid.validation.uncertainty import RunUncertainty, lingering

OFFSET, GAIN, SPEED, INPUT_GAINS = range(4)  # the positions of a change's terms
DEPENDENT = 1e-8  # the share of a sum of squares under which a term adds nothing to the others
ONSETS = 200  # evenly spread samples at which a change may start
SHORTEST = 30  # measured samples that a change must last, and a share of all of them:
LEAST_SHARE = 0.1
COLOUR_SAMPLES = 4096  # to which the errors' colour is fitted
# -2 log likelihood that a change must gain: so much, and so much more for each of its terms.
THRESHOLD, PER_TERM = 25.0, 3.0
LATER = 12.0  # the same, for a start within the data over one before it
FAMILIAR = 0.01  # standard deviations that a recent input may have lain outside the training region
# How large a change must be, as a root mean square:
NEGLIGIBLE = 0.03  # of the output's spread in training
OVER_MISFIT = 1.5  # times the part of the model's usual error that is not white
OVER_UNCERTAINTY = 2.0  # times what the uncertainty of the parameters and the first state does
OVER_INNOVATION = 0.6  # once whitened, times the whitened training error; with a disturbance model


class Change(NamedTuple):
    """The plant's `output` differs from the model's from about a `sample` of a `record` on.

    Attributes:
        sample: 0, in record 0, if it differs from the start of the data.
        size: The difference's root mean square, over the output's spread in training.
        gain: The plant's response over the model's, from there on.
    """

    output: str
    record: int
    sample: int
    size: float
    gain: float


class _Fit(NamedTuple):
    """The best `onset`, the terms' `weights` from there on, and the `evidence` for them."""

    onset: int
    weights: np.ndarray
    evidence: float


def find_changes(
    model: DynamicModel, summary: Summary, run: Run, uncertainty: RunUncertainty
) -> list[Change]:
    """For each output that has changed."""
    errors, terms = run.errors, _terms(model, run)
    if summary.region is not None:  # an error in extrapolating is no change
        errors[lingering(summary.region.excess(run.u).max(1, initial=0)) > FAMILIAR] = np.nan
    errors[~np.isfinite(terms).all(2)] = np.nan
    terms[np.isnan(errors)] = 0
    misfit = usual_misfit(model, summary, errors)
    least = np.maximum(OVER_MISFIT * misfit, OVER_UNCERTAINTY * np.hypot(*uncertainty))
    if not model.disturbance.unstable:  # whose errors are those of predictions, and far smaller
        least = np.maximum(least, NEGLIGIBLE * model.output_spread)
    changes = []
    for o, name in enumerate(model.output_names):
        known = ~np.isnan(errors[:, o])
        if known.sum() < 2 * SHORTEST or not errors[known, o].any():
            continue
        onset, weights, evidence = _fit_change(terms[:, o], errors[:, o])
        if evidence < THRESHOLD + PER_TERM * len(weights):
            continue
        after = onset + np.flatnonzero(known[onset:])
        difference = terms[after, o] @ weights
        if model.disturbance.with_plant:  # an offset is then a part of the disturbance
            difference -= difference.mean()
        if rms(difference) > least[o] and _stands_out(model, summary, difference, after, o):
            response = terms[after, o, GAIN] - terms[after, o, GAIN].mean()
            gain = 1 + response @ difference / (response @ response)
            size = rms(difference) / model.output_spread[o]
            changes.append(Change(name, *run.locate(onset), float(size), float(gain)))
    return changes


def usual_misfit(model: DynamicModel, summary: Summary, errors: np.ndarray) -> np.ndarray:
    """Per output, the part of the model's usual error that is neither noise nor disturbance.

    Args:
        model: A calibrated one.
        summary: Of its training data.
        errors: Of its run on new data, which show the size of the white noise.
    """
    assert summary.calibration is not None
    usual, noise = summary.calibration.fresh_error, white_size(errors)
    if model.disturbance.with_plant and summary.anchor is not None:
        usual = summary.calibration.noise
        noise = summary.anchor.error_size * np.sqrt(model.disturbance.arma().variance())
    return np.sqrt(np.fmax(usual**2 - noise**2, 0))


def _stands_out(
    model: DynamicModel, summary: Summary, difference: np.ndarray, rows: np.ndarray, output: int
) -> bool:
    """Whether it is more than a misfit that the disturbance model may have taken up in training."""
    if not model.disturbance.with_plant or summary.anchor is None:
        return True
    signals = np.full((rows[-1] + 1, model.n_y), np.nan)
    signals[rows, output] = difference
    whitened = rms(model.disturbance.whitened(signals))[output]
    return bool(whitened > OVER_INNOVATION * summary.anchor.error_size[output])


def _terms(model: DynamicModel, run: Run) -> np.ndarray:
    """`(T, n_y, ·)`: what an offset, and another gain, speed and gain of each input, would add."""
    terms = np.full((*run.simulated.shape, INPUT_GAINS + model.n_u), np.nan)
    for rows, stretch in run.rows():
        response = run.simulated[rows] - model.output_level
        terms[rows, :, OFFSET] = model.output_spread
        terms[rows, :, GAIN] = response
        terms[rows, :, SPEED] = np.diff(response, axis=0, prepend=response[:1])
        moves = stretch.u - as_array(model.mean[model.n_y :])
        terms[rows, :, INPUT_GAINS:] = input_slopes(model, stretch, moves)
    return terms


def _fit_change(terms: np.ndarray, errors: np.ndarray) -> _Fit:
    """The likeliest change. The errors have an ARMA model of their own with it, and without it."""
    known, columns = ~np.isnan(errors), np.c_[terms, np.nan_to_num(errors)]
    onset, weights, _ = _best_onset(columns, known)
    left = errors.copy()
    left[onset:] -= terms[onset:] @ weights
    onset, weights, with_change = _best_onset(_whitened_like(left, columns), known)
    without = np.square(_whitened_like(errors, columns[:, -1:])).sum()
    return _Fit(onset, weights, float(known.sum() * np.log(without / with_change)))


def _whitened_like(errors: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The columns, through the filter that whitens the `errors`."""
    known = ~np.isnan(errors)
    span = np.flatnonzero(known)[-COLOUR_SAMPLES:]
    arma = Arma.from_reflections(fit_arma([errors[span[0] : span[-1] + 1, None]], 1))
    return whitened_columns(arma, known, columns)


def _best_onset(columns: np.ndarray, known: np.ndarray) -> tuple[int, np.ndarray, float]:
    """Least squares of the last column on the others, which are zero before an onset.

    Returns:
        The best onset, its weights, and the sum of squares that they leave.
    """
    measured = np.flatnonzero(known)
    latest = len(measured) - max(SHORTEST, int(LEAST_SHARE * len(measured)))
    onsets = np.unique(np.r_[0, measured[np.linspace(1, latest, ONSETS).astype(int)]])
    blocks = np.array([block.T @ block for block in np.split(columns, onsets[1:])])
    sums = blocks[::-1].cumsum(0)[::-1]
    gram, pull, total = sums[:, :-1, :-1], sums[:, :-1, -1:], sums[0, -1, -1]
    weights = np.linalg.pinv(gram, DEPENDENT, hermitian=True) @ pull
    left = np.maximum(total - (weights * pull).sum((1, 2)), DEPENDENT * total)
    best = int(np.argmin(len(measured) * np.log(left) + LATER * (onsets > 0)))
    return int(onsets[best]), weights[best, :, 0], float(left[best])
