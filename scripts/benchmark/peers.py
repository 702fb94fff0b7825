"""The other tools, each set up as its own documentation does, and imported on first use."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from harness import Peer
from inputs import Surface, array
from scipy.signal import dlsim, lfilter

import torchsysid as tsi


def kernel_ridge(problem: Surface, gamma: float, /, **kernel: Any) -> Peer:
    def prepare() -> Callable[[], Any]:
        from sklearn.kernel_ridge import KernelRidge

        return lambda: KernelRidge(1 / gamma, **kernel).fit(problem.X, problem.y)

    return Peer("`KernelRidge`", "sklearn", prepare)


def nystroem(problem: Surface, gamma: float, width: float, rank: int) -> Peer:
    def prepare() -> Callable[[], Any]:
        from sklearn.kernel_approximation import Nystroem
        from sklearn.linear_model import Ridge
        from sklearn.pipeline import make_pipeline

        features = Nystroem(gamma=0.5 / width**2, n_components=rank, random_state=0)
        model = make_pipeline(features, Ridge(1 / gamma, copy_X=False))
        return lambda: model.fit(problem.X, problem.y)

    return Peer("`Nystroem` + `Ridge`", "sklearn", prepare)


def libsvm(problem: Surface, width: float, **settings: Any) -> Peer:
    def prepare() -> Callable[[], Any]:
        from sklearn.svm import SVR

        model = SVR(gamma=0.5 / width**2, cache_size=2000, **settings)
        return lambda: model.fit(problem.X, problem.y)

    return Peer("libsvm", "sklearn", prepare)


def perceptron(problem: Surface) -> Peer:
    def prepare() -> Callable[[], Any]:
        import warnings

        from sklearn.neural_network import MLPRegressor

        warnings.filterwarnings("ignore", module="sklearn")  # about the limit on iterations
        model = MLPRegressor(
            hidden_layer_sizes=20, activation="tanh", solver="lbfgs", max_iter=500, random_state=0
        )
        return lambda: model.fit(problem.X, problem.y)

    return Peer("`MLPRegressor`, L-BFGS", "sklearn", prepare)


def gaussian_process(problem: Surface) -> Peer:
    """An exact GP with a width for each column, after 50 Adam steps on its evidence."""

    def fit() -> Callable[[np.ndarray], Any]:
        import gpytorch as gp

        X, y = torch.tensor(problem.X), torch.tensor(problem.y)

        class Model(gp.models.ExactGP):
            def forward(self, x: torch.Tensor) -> Any:
                return gp.distributions.MultivariateNormal(self.level(x), self.kernel(x))

        model = Model(X, y, gp.likelihoods.GaussianLikelihood())
        model.level = gp.means.ConstantMean()
        model.kernel = gp.kernels.ScaleKernel(gp.kernels.RBFKernel(ard_num_dims=X.shape[1]))
        evidence = gp.mlls.ExactMarginalLogLikelihood(model.double().likelihood, model)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        for _ in range(50):
            optimizer.zero_grad()
            (-evidence(model(X), y)).backward()
            optimizer.step()
        return lambda points: model.eval()(torch.tensor(points)).mean

    return Peer("GPyTorch", "gpytorch", lambda: fit)


class Frols:
    """SysIdentPy's polynomial NARX model, behind torchsysid's verbs."""

    def __init__(self, data: tsi.IOData, lags: int, degree: int, terms: int) -> None:
        from sysidentpy.basis_function import Polynomial
        from sysidentpy.model_structure_selection import FROLS
        from sysidentpy.parameter_estimation import LeastSquares

        self.lags, inputs = lags, [list(range(1, lags + 1))] * data.n_u
        self.model = FROLS(
            ylag=lags,
            xlag=inputs if data.n_u > 1 else lags,
            n_terms=terms,
            order_selection=False,
            estimator=LeastSquares(),
            basis_function=Polynomial(degree),
        )
        self.model.fit(X=array(data.u), y=array(data.y))

    @classmethod
    def peer(cls, data: tsi.IOData, lags: int, degree: int, terms: int) -> Peer:
        return Peer("SysIdentPy", "sysidentpy", lambda: lambda: cls(data, lags, degree, terms))

    @np.errstate(all="ignore")  # a run may diverge
    def simulate(self, u: Any, y0: Any) -> np.ndarray:
        start = len(y0) - self.lags
        return self.model.predict(X=array(u)[start:], y=array(y0)[start:])[self.lags :]

    def predict(self, data: tsi.IOData) -> np.ndarray:
        return self.model.predict(X=array(data.u), y=array(data.y), steps_ahead=1)[self.lags :]


class JaxModel:
    """jax-sysid's linear model or, given `hidden` units, its residual recurrent network.

    The network starts from the fitted linear model. Each fit compiles its loss anew.
    """

    def __init__(self, data: tsi.IOData, order: int, hidden: int, evaluations: int) -> None:
        import jax
        from jax_sysid.models import LinearModel, Model

        jax.config.update("jax_enable_x64", True)
        u, y = array(data.u), array(data.y)
        self.u, self.y = (SimpleNamespace(mean=v.mean(0), std=v.std(0)) for v in (u, y))
        u, y = (u - self.u.mean) / self.u.std, (y - self.y.mean) / self.y.std
        self.model = LinearModel(order, data.n_y, data.n_u, feedthrough=True)
        self._train(u, y, min(evaluations, 300))
        if not hidden:
            return

        def layer(x: Any, u: Any, A: Any, B: Any, Wx: Any, Wu: Any, b: Any, W: Any, c: Any) -> Any:
            return A @ x + B @ u + W @ jax.numpy.tanh(Wx @ x + Wu @ u + b) + c

        states = np.asarray(self.model.predict(self.model.x0, u)[1]).std(0) + 1e-9
        A, B, C, D = map(np.asarray, self.model.ssdata())
        rng, parameters = np.random.default_rng(0), []
        for M, N in ((A * states / states[:, None], B / states[:, None]), (C * states, D)):
            inner = [0.3 * rng.normal(size=(hidden, *n)) for n in ([order], [data.n_u], [])]
            parameters += [M, N, *inner, np.zeros((len(M), hidden)), np.zeros(len(M))]
        maps = (
            lambda x, u, params: layer(x, u, *params[:7]),
            lambda x, u, params: layer(x, u, *params[7:]),
        )
        self.model = Model(order, data.n_y, data.n_u, *map(jax.jit, maps))
        self.model.init(params=parameters)
        self._train(u, y, evaluations)

    def _train(self, u: np.ndarray, y: np.ndarray, evaluations: int) -> None:
        self.model.loss(rho_x0=1e-8, rho_th=1e-8)
        self.model.optimization(adam_epochs=0, lbfgs_epochs=evaluations, iprint=-1, memory=50)
        with redirect_stdout(io.StringIO()):
            self.model.fit(y, u)

    @classmethod
    def peer(cls, data: tsi.IOData, order: int, hidden: int, evaluations: int) -> Peer:
        return Peer("jax-sysid", "jax_sysid", lambda: lambda: cls(data, order, hidden, evaluations))

    def run(self, u: Any) -> np.ndarray:
        """The free run from the zero state."""
        y = self.model.predict(np.zeros(self.model.nx), (array(u) - self.u.mean) / self.u.std)[0]
        return np.asarray(y) * self.y.std + self.y.mean

    def simulate(self, u: Any, y0: Any) -> np.ndarray:
        u0 = (array(u)[: len(y0)] - self.u.mean) / self.u.std
        with redirect_stdout(io.StringIO()):
            x0 = self.model.learn_x0(u0, (array(y0) - self.y.mean) / self.y.std, verbosity=False)
        y = self.model.predict(x0, (array(u) - self.u.mean) / self.u.std)[0]
        return np.asarray(y)[len(y0) :] * self.y.std + self.y.mean


class Sippy:
    """SIPPY's transfer function from one input to one output."""

    def __init__(self, data: tsi.IOData, method: str, **settings: Any) -> None:
        from sippy_unipi import system_identification

        with redirect_stdout(io.StringIO()):
            fit = system_identification(
                array(data.y)[:, 0], array(data.u)[:, 0], method, **settings
            )
        self.numerator, self.denominator = fit.G.num[0][0], fit.G.den[0][0]

    def simulate(self, u: Any, y0: Any) -> np.ndarray:
        """The free run from rest."""
        delay = np.zeros(len(self.denominator) - len(self.numerator))
        return lfilter(np.r_[delay, self.numerator], self.denominator, array(u))[len(y0) :]


class N4sid:
    """The state-space model of nfoursid's N4SID."""

    def __init__(self, data: tsi.IOData, order: int) -> None:
        import pandas as pd
        from nfoursid.nfoursid import NFourSID

        outputs, inputs = list(data.output_names), list(data.input_names)
        table = pd.DataFrame(np.c_[array(data.y), array(data.u)], columns=outputs + inputs)
        method = NFourSID(table, outputs, inputs, num_block_rows=max(order, 20))
        method.subspace_identification()
        self.system = method.system_identification(rank=order)[0]

    @classmethod
    def peer(cls, data: tsi.IOData, order: int) -> Peer:
        return Peer("nfoursid", "nfoursid", lambda: lambda: cls(data, order))

    def simulate(self, u: Any, y0: Any) -> np.ndarray:
        """The free run from rest."""
        system = self.system
        return dlsim((system.a, system.b, system.c, system.d, 1), array(u))[1][len(y0) :]
