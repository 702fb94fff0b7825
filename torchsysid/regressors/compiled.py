"""The flat form and its derivatives at one point, for compiled loops to inline."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from torchsysid.regressors.flat import PARAMETERS, AtomKind, Flat
from torchsysid.support.checks import as_array
from torchsysid.support.jit import inline, jit
from torchsysid.training.loss import logistic_weight


class Packed(NamedTuple):
    """A `Flat` as arrays. Matrices are transposed, so that inner loops run along their rows."""

    inputs: np.ndarray  # rows: shift, 1 / scale
    outputs: np.ndarray  # rows: shift, scale, bias
    linear: np.ndarray
    weights: np.ndarray
    centers: np.ndarray
    shapes: np.ndarray  # rows: 1 / width², 1 / width (0 for a polynomial), a polynomial's offset
    projection: np.ndarray
    groups: np.ndarray  # a row for each: first, count, start, size, degree, kind


# The rows of the scratch array that `evaluate` fills and `differentiate` reads:
#   X, V, Z    the features as given, standardised, and projected
#   DISTANCE   for each atom, |z - center|² or a polynomial's base, z·center + offset
#   ATOM       each atom's value; SLOPE is a polynomial's base to the power of degree - 1
#   F          the outputs; DZ and DX are one output's gradients in Z and in X
#   GAIN       the factor that all of that output's derivatives through an atom share
X, V, Z, ATOM, SLOPE, DISTANCE, F, DZ, DX, GAIN = range(10)

POLYNOMIAL = int(AtomKind.POLYNOMIAL)

LN2 = math.log(2)
SERIES = tuple(LN2**n / math.factorial(n) for n in range(13))  # of 2 ** r around 0


def pack(flat: Flat) -> Packed:
    """Copy a flat form to the host."""
    shift, scale, y_shift, y_scale = map(as_array, (*flat.inputs, *flat.outputs))
    widths = as_array(flat.widths)
    inverse_widths, offsets = 1 / widths, np.zeros(len(widths))
    for group in flat.groups:
        if group.kind == AtomKind.POLYNOMIAL:
            offsets[group.atoms] = group.offset
            inverse_widths[group.atoms] = 0.0  # which makes the derivative in its widths zero
    groups = [(g.first, g.count, g.start, g.size, g.degree, g.kind) for g in flat.groups]
    return Packed(
        np.array([shift, 1 / scale]),
        np.array([y_shift, y_scale, as_array(flat.bias)]),
        as_array(flat.linear).T.copy(),
        as_array(flat.weights).T.copy(),
        as_array(flat.centers).T.copy(),
        np.array([widths**-2, inverse_widths, offsets]),
        as_array(flat.projection).T.copy(),
        np.array(groups, dtype=np.int64).reshape(-1, 6),
    )


def scratch(net: Packed) -> np.ndarray:
    """Working memory for one loop."""
    return np.zeros((10, max(*net.linear.shape, *net.weights.shape, len(net.projection))))


def layout(flat: Flat, free: Collection[str]) -> np.ndarray:
    """Where each of `PARAMETERS` starts in a Jacobian row (-1 if fixed), then the row's length."""
    starts, at = [], 0
    for name in PARAMETERS:
        starts.append(at if name in free else -1)
        at += getattr(flat, name).numel() if name in free else 0
    return np.array([*starts, at], dtype=np.int64)


@inline
def _exp2(x: float) -> float:
    """`2 ** x` for x ≤ 0, to rounding, and 0 below -150. Unlike a call to libm, it vectorises."""
    whole = np.floor((x if x > -150 else -150.0) + 0.5)
    r, c = x - whole, SERIES
    s = r * r
    low = c[0] + c[1] * r + s * (c[2] + c[3] * r)
    middle = c[4] + c[5] * r + s * (c[6] + c[7] * r)
    high = c[8] + c[9] * r + s * (c[10] + c[11] * r + s * c[12])
    power = np.int64((np.int64(whole) + 1023) << 52).view(np.float64)
    return 0.0 if x < -150 else power * (low + s * s * (middle + s * s * high))


@inline
def evaluate(net: Packed, work: np.ndarray) -> None:
    """Read the features from `work[X]` and leave the outputs in `work[F]`."""
    inputs, outputs, linear, weights, centers, shapes, projection, groups = net
    n_out, n_in = linear.shape
    for j in range(n_in):
        work[V, j] = (work[X, j] - inputs[0, j]) * inputs[1, j]
    for q in range(len(projection)):
        z = 0.0
        for j in range(n_in):
            z += projection[q, j] * work[V, j]
        work[Z, q] = z
    for g in range(len(groups)):
        # Unsigned indices spare the test for negative ones, which would stop vectorisation.
        first, stop = np.uint64(groups[g, 0]), np.uint64(groups[g, 0] + groups[g, 1])
        start, size, degree = groups[g, 2], groups[g, 3], groups[g, 4]
        polynomial = groups[g, 5] == POLYNOMIAL
        for i in range(first, stop):
            work[DISTANCE, i] = shapes[2, i]
        for q in range(size):
            z = work[Z, start + q]
            if polynomial:
                for i in range(first, stop):
                    work[DISTANCE, i] += z * centers[q, i]
            else:
                for i in range(first, stop):
                    work[DISTANCE, i] += (z - centers[q, i]) ** 2
        if polynomial:
            for i in range(first, stop):
                work[SLOPE, i] = 1.0
            for _ in range(degree - 1):
                for i in range(first, stop):
                    work[SLOPE, i] *= work[DISTANCE, i]
            for i in range(first, stop):
                work[ATOM, i] = work[SLOPE, i] * work[DISTANCE, i]
        else:
            for i in range(first, stop):
                work[ATOM, i] = _exp2(-0.5 / LN2 * shapes[0, i] * work[DISTANCE, i])
    for o in range(n_out):
        total = outputs[2, o]
        for j in range(n_in):
            total += linear[o, j] * work[V, j]
        for i in range(weights.shape[1]):
            total += weights[o, i] * work[ATOM, i]
        work[F, o] = outputs[0, o] + outputs[1, o] * total


@inline
def differentiate(
    net: Packed, work: np.ndarray, o: int, starts: np.ndarray, J: np.ndarray, row: int
) -> None:
    """After `evaluate`, differentiate output `o`.

    The gradient in the features goes to `work[DX]`, and that in the free parameters is added
    to `J[row]`.
    """
    inputs, outputs, linear, weights, centers, shapes, projection, groups = net
    n_out, n_in = linear.shape
    gain = outputs[1, o]
    for q in range(len(projection)):
        work[DZ, q] = 0.0
    for g in range(len(groups)):
        first, stop = np.uint64(groups[g, 0]), np.uint64(groups[g, 0] + groups[g, 1])
        start, size, degree = groups[g, 2], groups[g, 3], groups[g, 4]
        polynomial = groups[g, 5] == POLYNOMIAL
        for i in range(first, stop):
            slope = degree * work[SLOPE, i] if polynomial else work[ATOM, i] * shapes[0, i]
            work[GAIN, i] = gain * weights[o, i] * slope
        for q in range(size):
            # In z, an atom changes along `center - z` if Gaussian, and along `center` if not.
            z = work[Z, start + q]
            origin = 0.0 if polynomial else z
            total = 0.0
            for i in range(first, stop):
                total += work[GAIN, i] * (centers[q, i] - origin)
            work[DZ, start + q] += total
            if starts[3] >= 0:
                # In its centre, it changes along `z - center` if Gaussian, and along `z` if not.
                column, stride = np.uint64(starts[3] + q), np.uint64(len(centers))
                if polynomial:
                    for i in range(first, stop):
                        J[row, column + i * stride] += work[GAIN, i] * z
                else:
                    for i in range(first, stop):
                        J[row, column + i * stride] += work[GAIN, i] * (z - centers[q, i])
    for j in range(n_in):
        work[DX, j] = gain * linear[o, j]
    for q in range(len(projection)):
        for j in range(n_in):
            work[DX, j] += projection[q, j] * work[DZ, q]
    for j in range(n_in):
        work[DX, j] *= inputs[1, j]

    if starts[0] >= 0:
        J[row, starts[0] + o] += gain
    if starts[1] >= 0:
        for j in range(n_in):
            J[row, np.uint64(starts[1] + j * n_out + o)] += gain * work[V, j]
    if starts[2] >= 0:
        for k in range(weights.shape[1]):
            J[row, np.uint64(starts[2] + k * n_out + o)] += gain * work[ATOM, k]
    if starts[4] >= 0:
        for k in range(weights.shape[1]):
            J[row, np.uint64(starts[4] + k)] += work[GAIN, k] * work[DISTANCE, k] * shapes[1, k]
    if starts[5] >= 0:
        for q in range(len(projection)):
            for j in range(n_in):
                J[row, np.uint64(starts[5] + j * len(projection) + q)] += work[V, j] * work[DZ, q]


_logistic_weight = inline(logistic_weight)


@inline
def apply_logistic_weight(J: np.ndarray, row: int, error: float, beta: float) -> None:
    """Append the residual to a Jacobian row and scale both by the root of its logistic weight."""
    J[row, J.shape[1] - 1] = error
    root = _logistic_weight(error, beta, 0.5)
    for p in range(J.shape[1]):
        J[row, p] = root * J[row, p] if root > 0 else 0.0


@jit
def apply_logistic_weights(J: np.ndarray, beta: np.ndarray) -> None:
    """The same for rows that end in their residuals already, and take the outputs in turn."""
    for row in range(len(J)):
        apply_logistic_weight(J, row, J[row, -1], beta[row % len(beta)])


@jit
def static_pass(
    net: Packed,
    work: np.ndarray,
    points: np.ndarray,
    errors: np.ndarray,
    starts: np.ndarray,
    beta: np.ndarray,
    J: np.ndarray,
) -> None:
    """Turn the targets in `errors` into residuals and, unless it is empty, fill and weight `J`."""
    n_out = errors.shape[1]
    for k in range(len(points)):
        for j in range(points.shape[1]):
            work[X, j] = points[k, j]
        evaluate(net, work)
        for o in range(n_out):
            errors[k, o] -= np.inf if np.isnan(work[F, o]) else work[F, o]
            if len(J):
                row = k * n_out + o
                for p in range(J.shape[1]):
                    J[row, p] = 0.0
                differentiate(net, work, o, starts, J, row)
                apply_logistic_weight(J, row, errors[k, o], beta[o])


def chunk_rows(parameters: int, outputs: int) -> int:
    """Samples per Jacobian chunk: it should stay in the cache, yet outweigh its Gram matrix."""
    return max((1 << 17) // (parameters + 1), 2 * parameters) // outputs + 1
