"""A flexible model of a run's error in terms of the inputs (Ljung's model error model).

Each family of features stands for one way in which a plant can be wrong.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import lfilter

TIME_CONSTANTS = (0, 2, 6, 20, 60)  # of the lags that the curves pass through, in samples
KNOTS = np.linspace(-1.5, 1.5, 5)  # of those curves, in standard deviations
KNOT_WIDTH = 0.6
FREQUENCIES = np.geomspace(0.04, 3, 28)  # of the modes, in radians per sample
DAMPING = 0.08  # of each; their peaks then just overlap
FARTHEST = 3  # standard deviations, at which an output is clipped before its powers are taken
DELAYS = 64  # of each input, in samples
PRIOR_SIZES = np.geomspace(1e-3, 1e3, 61)  # of a family's part in the error, over the noise
PLAUSIBLE = 1.0  # -2 log likelihood above the least, which is one standard error


def feature_families(inputs: np.ndarray, outputs: np.ndarray) -> list[np.ndarray]:
    """`(T, ·)` arrays, from the standardised inputs and modelled outputs of a run."""
    inputs = np.vstack([inputs[:1], inputs[:-1]])  # a controller's present move follows the error
    curves = _curves(inputs, outputs)
    poles = [np.exp(-1 / samples) if samples else 0.0 for samples in TIME_CONSTANTS]
    lagged = [lfilter([1 - pole], [1, -pole], curves, axis=0) for pole in poles]
    clipped = outputs.clip(-FARTHEST, FARTHEST)
    modes = [_modes(drive) for drive in (inputs, clipped**2, clipped**3)]
    return [*lagged, *modes, _delayed(inputs)]


def _curves(inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """For a wrong gain or a missed nonlinearity: each signal, bumps along it, and products."""
    signals = np.c_[outputs, inputs]
    bumps = np.exp(-np.square((signals[..., None] - KNOTS) / KNOT_WIDTH) / 2)
    products = outputs[:, :, None] * inputs[:, None] / 2
    curves = np.c_[signals, bumps.reshape(len(signals), -1), products.reshape(len(signals), -1)]
    return curves - curves.mean(0)


def _modes(drive: np.ndarray) -> np.ndarray:
    """For a missed resonance that the inputs excite, or a spring that is not linear."""
    moves = np.diff(drive, axis=0, prepend=drive[:1])
    poles = np.exp(FREQUENCIES * (1j - DAMPING))
    ringing = np.hstack([lfilter([1], [1, -pole], moves, axis=0) for pole in poles])
    modes = np.c_[ringing.real, ringing.imag]
    return modes / (modes.std(0) + 1e-3)


def _delayed(inputs: np.ndarray) -> np.ndarray:
    """For a wrong dead time."""
    padded = np.pad(inputs, ((DELAYS - 1, 0), (0, 0)), "edge")
    return sliding_window_view(padded, DELAYS, 0).reshape(len(inputs), -1)


def explained_size(features: np.ndarray, whitened: np.ndarray, errors: np.ndarray) -> float:
    """The root mean square of `features @ w`, where `errors = whitened @ w + white noise`.

    The weights `w` have a Gaussian prior. Its size is the largest that the errors make plausible,
    so data that could hide a large error does not give a small result.
    """
    unit = np.sqrt(np.square(features).sum(1).mean())
    if not (unit and errors.any()):
        return 0.0
    strengths, axes = np.linalg.eigh(whitened.T @ whitened / unit**2)
    strengths, pull = strengths.clip(0), errors @ whitened @ axes / unit
    priors = PRIOR_SIZES[:, None] ** 2
    variances = 1 / (strengths + 1 / priors)  # of the weights, over that of the noise
    noise = np.maximum(errors @ errors - variances @ pull**2, 1e-300) / len(errors)
    costs = len(errors) * np.log(noise) + np.log1p(strengths * priors).sum(1)
    chosen = np.flatnonzero(costs <= costs.min() + PLAUSIBLE)[-1]
    along = features @ axes / unit
    found = np.square(along @ (variances[chosen] * pull)).mean()
    undecided = noise[chosen] * np.square(along).mean(0) @ variances[chosen]
    return float(np.sqrt(found + undecided))
