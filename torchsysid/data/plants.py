"""Simulated plants, for examples and tests."""

import numpy as np
from numpy.typing import ArrayLike

from torchsysid.data.record import IOData


def coupled(u: ArrayLike | None = None, noise: float = 0.0, seed: int = 0) -> IOData:
    """The two-input, two-output plant of the RBFN paper (eq. 18), started at zero.

        y[k+1] = (y2[k], y1[k]) / (1 + y1[k]²) + u[k]

    Args:
        u: The inputs, `(T, 2)`. The default is the paper's circle, for its 301 transitions.
        noise: The standard deviation of the measurement noise.
        seed: For that noise.
    """
    angle = 2 * np.pi * np.arange(302) / 100
    inputs = np.stack([np.cos(angle), np.sin(angle)], 1) if u is None else np.asarray(u, float)
    y = np.zeros_like(inputs)
    for k in range(len(y) - 1):
        y[k + 1] = y[k, ::-1] / (1 + y[k, 0] ** 2) + inputs[k]
    return IOData(u=inputs, y=y + noise * np.random.default_rng(seed).normal(size=y.shape))


def output_error(samples: int = 1200, snr_db: float = 7.0, seed: int = 0) -> tuple[IOData, IOData]:
    """The plant of the IV paper (eq. 35), as measured and without its noise.

    χ[k] = -0.7 χ[k-1] + f(χ[k-2]) + g(u[k]),    y[k] = χ[k] + white noise
    """
    rng = np.random.default_rng(seed)
    u = rng.uniform(-0.5, 0.5, samples)
    chi = [0.0, 0.0]
    for drive in output_error_g(u).tolist():
        chi.append(-0.7 * chi[-1] - 0.2 * max(chi[-2], 0.0) ** 2 + drive)
    clean = np.array(chi[2:])
    noise = np.sqrt(np.mean(clean**2) / 10 ** (snr_db / 10)) * rng.normal(size=samples)
    return IOData(u=u, y=clean + noise), IOData(u=u, y=clean)


def output_error_f(x: np.ndarray) -> np.ndarray:
    """The nonlinearity in `output_error`'s feedback."""
    return -0.2 * np.maximum(x, 0) ** 2


def output_error_g(x: np.ndarray) -> np.ndarray:
    """The nonlinearity at `output_error`'s input."""
    return -x + 2 * x**2 + np.cos(10 * x)


def bouc_wen(samples: int = 8192, force: float = 50.0, seed: int = 0) -> IOData:
    """A mass on a spring with a hysteretic restoring force `z`, under band-limited noise.

        2 y'' + 10 y' + 5e4 y + z = u,    z' = 5e4 y' - 1e3 (0.8 |y'| z - 1.1 y' |z|)

    It is sampled at 750 Hz; `force` is the input's RMS, in newtons, between 5 and 150 Hz.
    """
    rate, substeps = 750, 20
    rng = np.random.default_rng(seed)
    hertz = np.fft.rfftfreq(samples * substeps, 1 / (rate * substeps))
    u = np.fft.irfft(((hertz >= 5) & (hertz <= 150)) * np.exp(2j * np.pi * rng.random(len(hertz))))
    u *= force / u.std()
    h, y, v, z, path = 1 / (rate * substeps), 0.0, 0.0, 0.0, []
    for push in u.tolist():
        path.append(y)
        v += h * (push - 10 * v - 5e4 * y - z) / 2
        y += h * v
        z += h * (5e4 * v - 1e3 * (0.8 * abs(v) * z - 1.1 * v * abs(z)))
    return IOData(u=u[::substeps], y=path[::substeps], dt=1 / rate)
