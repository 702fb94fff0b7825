"""Known linear plants, and their responses by SciPy."""

import numpy as np
from scipy.linalg import block_diag
from scipy.signal import dlsim

from torchsysid.linear.modal import System
from torchsysid.linear.output_error import Piece


def resonance(radius, angle):
    """The section with the poles `radius * exp(±j angle)`."""
    cos, sin = np.cos(angle), np.sin(angle)
    return radius * np.array([[cos, sin], [-sin, cos]])


def system_of(*sections, n_u=1, n_y=1):
    """With gains of 0.5 to 1.5 in size, so that every mode shows, and with no level."""
    A, rng = block_diag(*sections), np.random.default_rng(0)

    def gains(*shape):
        return rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)

    B, D = (np.pad(gains(rows, n_u), ((0, 0), (0, 1))) for rows in (len(A), n_y))
    return System(A, B, gains(n_y, len(A)), D)


def response(system, u, first=None):
    return dlsim((*system, 1), u, x0=first)[1]


def piece_of(system, samples, noise=0.0, seed=0):
    """Under a white input, from a random state. `noise` is relative to each output's spread."""
    rng = np.random.default_rng(seed)
    u = np.c_[rng.normal(size=(samples, system.B.shape[1] - 1)), np.ones(samples)]
    y = response(system, u, rng.normal(size=system.order))
    return Piece(u, y + noise * y.std(0) * rng.normal(size=y.shape))


def impulse_error(found, true, samples=200):
    """The relative error of the impulse responses from all real inputs."""

    def markov(system):
        A, B, C, D = system
        later = [C @ np.linalg.matrix_power(A, k) @ B for k in range(samples)]
        return np.array([D, *later])[..., :-1]

    return np.linalg.norm(markov(found) - markov(true)) / np.linalg.norm(markov(true))
