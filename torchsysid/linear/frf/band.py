"""A local model of the spectra in a narrow band of frequencies.

There `D(x) Y = Σ N_i(x) U_i + noise`, where `x` runs from -1 to 1 across the band, and `D` and each
`N_i` are quadratics with `D(0) = 1`. The response to input `i` is `N_i / D`. Leakage is the
response to an impulse at the start of a record, so such impulses are further columns of `U`.

With `D = 1` this is the local polynomial method, and otherwise the local rational method.
"""

from typing import NamedTuple

import numpy as np

DEGREE = 2  # of each polynomial; the denominator's then holds two modes
TERMS = DEGREE + 1
RIDGE = 1e-12  # on the scaled normal equations, so that a band without excitation has a solution
REWEIGHTINGS = 2  # Sanathanan-Koerner steps, which bring Levy's fit near the optimum
NEWTON_STEPS = 3  # Gauss-Newton steps after those, which remove the bias that noise leaves
LIKELIHOOD_STEPS = 8  # each is cheap, as the normal equations stay the same
POLE_CHARGE = 8.0  # of log likelihood; poles that only follow the noise seldom gain as much
TRIAL_MARGIN = 3.0  # the gain of a linearised fit from which poles are worth iterating on
FITTED_AT_ONCE = 1 << 16  # bands × lines × parameters, which then stay in the processor's cache


class Bands(NamedTuple):
    """Spectra in bands of equally many lines.

    Attributes:
        powers: `1, x, x²`, as `(bands, lines, TERMS)`.
        U: `(bands, lines, columns)`: the `n_u` inputs, then the impulses.
        Y: `(bands, lines, outputs)`.
    """

    powers: np.ndarray
    U: np.ndarray
    Y: np.ndarray
    n_u: int


class BandFit(NamedTuple):
    """The best local model of each band and output.

    Attributes:
        cost: Its negative log likelihood, corrected for the parameters: `(bands, outputs)`.
        response: `(bands, outputs, lines, inputs)`, and `variance` is that of its error.
        noise: The variance of what the model leaves of `Y`, `(bands, outputs, lines)`.
    """

    cost: np.ndarray
    response: np.ndarray
    variance: np.ndarray
    noise: np.ndarray


def parameter_count(columns: int) -> int:
    """The complex parameters of one output's rational model."""
    return TERMS * columns + DEGREE


def fit_bands(bands: Bands, wanted: np.ndarray) -> BandFit:
    """Polynomials, or a rational model where that is clearly more likely.

    Poles are only tried where the `(bands, outputs)` mask `wanted` is set.
    """
    powers, U, Y, n_u = bands
    regressors = (U[..., None] * powers[:, :, None]).reshape(*U.shape[:2], -1)
    inverse = _inverse_gram(regressors)
    best = _polynomial_fit(bands, regressors, inverse)
    gain = _gain_from_poles(bands, regressors, inverse)
    trials = np.argwhere(wanted & (gain > TRIAL_MARGIN))
    count = max(FITTED_AT_ONCE // regressors[0].size, 1)
    for start in range(0, len(trials), count):
        band, output = trials[start : start + count].T
        rational = _rational_fit(_Problem(powers[band], regressors[band], Y[band, :, output], n_u))
        better = rational.cost < best.cost[band, output]
        for whole, part in zip(best, rational, strict=True):
            whole[band[better], output[better]] = part[better]
    return best


def _polynomial_fit(bands: Bands, regressors: np.ndarray, inverse: np.ndarray) -> BandFit:
    """All outputs share the regressors, and so one solution of the normal equations."""
    powers, _, Y, n_u = bands
    count, lines, outputs = Y.shape
    coefficients = inverse @ (_adjoint(regressors) @ Y)
    residuals = Y - regressors @ coefficients
    noise = _noise_variance(residuals, Y, regressors.shape[-1])
    numerators = coefficients[:, : TERMS * n_u].mT.reshape(count, outputs, n_u, TERMS)
    response = powers[:, None] @ numerators.mT
    unit_variance = _propagated(powers[:, None], inverse, _numerator_positions(n_u))
    variance = noise[..., None, None] * unit_variance[:, None]
    return BandFit(lines * np.log(noise), response, variance, noise[..., None].repeat(lines, -1))


def _gain_from_poles(bands: Bands, regressors: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    """About how much log likelihood a denominator adds, by Levy's fit: `(bands, outputs)`."""
    powers, _, Y, _ = bands
    count, lines, outputs = Y.shape
    weighted = (Y[..., None] * powers[:, :, None]).reshape(count, lines, -1)
    left = weighted - regressors @ (inverse @ (_adjoint(regressors) @ weighted))
    left = left.reshape(count, lines, outputs, TERMS).swapaxes(1, 2)
    plain, shifted = left[..., :1], left[..., 1:]
    slopes = -_inverse_gram(shifted) @ (_adjoint(shifted) @ plain)
    denominator = 1 + powers[:, None, :, 1:] @ slopes
    with_poles = _power(plain + shifted @ slopes).sum((2, 3)) / _power(denominator).mean((2, 3))
    return lines * np.log(_power(plain).sum((2, 3)) / with_poles)


class _Rational(NamedTuple):
    """The numerators' coefficients, then the denominator's, and what they give at each line."""

    coefficients: np.ndarray
    inverse_gram: np.ndarray
    denominator: np.ndarray
    modelled: np.ndarray


class _Problem(NamedTuple):
    """Fitting `N / D` to each `(lines,)` row of `Y`, with the numerators' `regressors`."""

    powers: np.ndarray
    regressors: np.ndarray
    Y: np.ndarray
    n_u: int

    def model(self, coefficients: np.ndarray, inverse_gram: np.ndarray) -> _Rational:
        """From `(rows, parameters, 1)` coefficients."""
        denominator = 1 + (self.powers[..., 1:] @ coefficients[:, -DEGREE:])[..., 0]
        modelled = (self.regressors @ coefficients[:, :-DEGREE])[..., 0] / denominator
        return _Rational(coefficients, inverse_gram, denominator, modelled)

    def linearised_fit(self, denominator: np.ndarray, modelled: np.ndarray) -> _Rational:
        """Least squares, with `N / D` linearised around a denominator and a modelled `Y`."""
        by_denominator = -modelled[..., None] * self.powers[..., 1:]
        jacobian = np.concatenate([self.regressors, by_denominator], -1)
        jacobian *= (1 / denominator)[..., None]
        target = self.Y - modelled + modelled / denominator
        inverse = _inverse_gram(jacobian)
        return self.model(inverse @ (_adjoint(jacobian) @ target[..., None]), inverse)

    def likelihood_step(self, levy: _Rational, last: _Rational) -> _Rational:
        """Towards the least `Σ |D Y - N|² / σ² - log |D|²`. Levy's fit lacks the second term."""
        variance = _power(last.denominator * (self.Y - last.modelled)).mean(1)
        slope = (self.powers[..., 1:] / last.denominator[..., None]).sum(1).conj()
        shift = levy.inverse_gram[..., -DEGREE:] @ (variance[:, None] * slope)[..., None]
        return self.model(levy.coefficients + shift, levy.inverse_gram)

    def noise(self, model: _Rational, colour: np.ndarray) -> np.ndarray:
        """The factor on `colour` that gives the variance of the noise at each line."""
        whitening, parameters = colour**-0.5, model.coefficients.shape[1]
        return _noise_variance(
            (self.Y - model.modelled) * whitening, self.Y * whitening, parameters
        )

    def restricted_cost(self, model: _Rational, colour: np.ndarray) -> np.ndarray:
        """The negative log likelihood with the parameters integrated out (REML).

        The plain one favours a flat colour, because the fit absorbs the noise at a sharp peak.
        """
        spare = self.Y.shape[1] - model.coefficients.shape[1]
        volume = np.linalg.slogdet(model.inverse_gram).logabsdet
        cost = spare * np.log(self.noise(model, colour)) + np.log(colour).sum(1) - volume
        return np.nan_to_num(cost, nan=np.inf)

    def assessed(self, model: _Rational, colour: np.ndarray) -> BandFit:
        """If the noise's variance is proportional to `colour`."""
        (count, lines), size, n_u = self.Y.shape, model.coefficients.shape[1], self.n_u
        noise = self.noise(model, colour)
        cost = lines * np.log(noise) + np.log(colour).sum(1) + POLE_CHARGE

        basis = self.powers / model.denominator[..., None]
        numerators = model.coefficients[:, : TERMS * n_u].reshape(count, n_u, TERMS)
        response = basis @ numerators.mT
        by_numerator = basis[:, None].repeat(n_u, 1)
        by_denominator = -response.mT[..., None] * basis[:, None, :, 1:]
        gradient = np.concatenate([by_numerator, by_denominator], -1)
        shared = np.tile(np.arange(size - DEGREE, size), (n_u, 1))
        positions = np.c_[_numerator_positions(n_u), shared]
        variance = noise[:, None, None] * _propagated(gradient, model.inverse_gram, positions)
        return BandFit(cost, response, variance, noise[:, None] * colour)


def _rational_fit(problem: _Problem) -> BandFit:
    """The more likely of two: with noise that passes through the poles, or is added after them.

    A disturbing force and nonlinear distortion are of the first kind, and a sensor's noise of the
    second. The arrays have no axis for the outputs.
    """
    Y, flat = problem.Y, np.ones(problem.Y.shape)
    levy = problem.linearised_fit(flat, Y)

    disturbed = levy
    for _ in range(LIKELIHOOD_STEPS):
        disturbed = problem.likelihood_step(levy, disturbed)

    noisy = levy
    for _ in range(REWEIGHTINGS):
        noisy = problem.linearised_fit(noisy.denominator, Y)
    for _ in range(NEWTON_STEPS):
        noisy = problem.linearised_fit(noisy.denominator, noisy.modelled)

    colour = 1 / _power(disturbed.denominator)
    is_noisy = problem.restricted_cost(noisy, flat) < problem.restricted_cost(disturbed, colour)
    for kept, other in zip((*disturbed, colour), (*noisy, flat), strict=True):
        kept[is_noisy] = other[is_noisy]
    return problem.assessed(disturbed, colour)


def _numerator_positions(n_u: int) -> np.ndarray:
    """Where each input's coefficients lie among the parameters, `(inputs, TERMS)`."""
    return np.arange(TERMS * n_u).reshape(n_u, TERMS)


def _propagated(gradient: np.ndarray, covariance: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The variance `(bands, lines, inputs)` of each input's response.

    Its `(bands, inputs, lines, n)` gradient is in the parameters at the `(inputs, n)` positions.
    """
    own = covariance[:, positions[:, :, None], positions[:, None, :]]
    return np.abs(((gradient @ own) * gradient.conj()).sum(-1)).mT


def _noise_variance(residuals: np.ndarray, Y: np.ndarray, parameters: int) -> np.ndarray:
    """Over the lines, which are axis 1. It is never less than the ridge can resolve."""
    unbiased = _power(residuals).sum(1) / (residuals.shape[1] - parameters)
    return unbiased + RIDGE * _power(Y).sum(1) + np.finfo(float).tiny


def _inverse_gram(regressors: np.ndarray) -> np.ndarray:
    """`(Kᴴ K)⁻¹` for a stack of matrices `K`."""
    gram = _adjoint(regressors) @ regressors
    norms = np.sqrt(np.diagonal(gram, axis1=-2, axis2=-1).real)
    norms = np.where(norms > 0, norms, 1)
    scales = norms[..., :, None] * norms[..., None, :]
    return np.linalg.inv(gram / scales + RIDGE * np.eye(gram.shape[-1])) / scales


def _adjoint(matrices: np.ndarray) -> np.ndarray:
    return matrices.conj().mT


def _power(values: np.ndarray) -> np.ndarray:
    return values.real**2 + values.imag**2
