"""Small plants and models that the validation tests share."""

import numpy as np
import pytest
from scipy.signal import lfilter

import torchsysid as tsi
from torchsysid.data import plants
from torchsysid.kernels import Additive, Linear


class Plants:
    @staticmethod
    def first_order(samples, seed, pole=0.8, noise=0.05):
        """`y[k] = pole y[k-1] + 0.5 u[k-1]`, with a static gain of 2.5, and white noise on top."""
        rng = np.random.default_rng(seed)
        u = rng.uniform(-1, 1, samples)
        return tsi.IOData(u=u, y=lfilter([0, 0.5], [1, -pole], u) + rng.normal(0, noise, samples))

    @staticmethod
    def output_error(samples, seed):
        return plants.output_error(samples, 20, seed)[0]

    @staticmethod
    def coupled(samples, seed, size=1.0):
        u = np.random.default_rng(seed).uniform(-size, size, (samples, 2))
        return plants.coupled(u, 0.05, seed + 100)

    @staticmethod
    def disturbed(samples, seed, size=1.0):
        """A saturating actuator, with noise that enters before the dynamics."""
        rng = np.random.default_rng(seed)
        u = rng.uniform(-size, size, samples // 5).repeat(5)
        drive = 0.3 * np.tanh(1.5 * u) + rng.normal(0, 0.02, samples)
        return tsi.IOData(u=u, y=lfilter([0, 1], [1, -0.8], drive))

    @staticmethod
    def arx(data, lags=None):
        return tsi.NARX(tsi.LSSVM(Linear(), 1e6), lags or tsi.Lags(y=1, u=1)).fit(data)


@pytest.fixture(scope="session")
def make():
    return Plants


@pytest.fixture(scope="session")
def linear():
    return tsi.refine(Plants.arx(data := Plants.first_order(1500, 0)), data)


@pytest.fixture(scope="session")
def additive():
    model = tsi.IV4LSSVM(Additive(0.7), tsi.Lags(y=2, u=[0]), gamma=1e4, gamma_ls=1e4)
    return model.fit(Plants.output_error(1500, 0))
