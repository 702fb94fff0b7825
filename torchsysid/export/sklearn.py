"""The regressors as scikit-learn estimators."""

from typing import Any, ClassVar, Self

import numpy as np
import torch

from torchsysid.export.extras import needs
from torchsysid.kernels import Kernel
from torchsysid.regressors.lssvm import LSSVM
from torchsysid.regressors.rbfn import RBFN
from torchsysid.regressors.svr import SVR

with needs("scikit-learn", "sklearn"):
    from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
    from sklearn.utils.validation import check_is_fitted, validate_data


class _Estimator(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Passes its parameters to a fresh regressor at each `fit`, and keeps it as `regressor_`."""

    _regressor: ClassVar[Any]

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to `(samples, features)` and `(samples,)` or `(samples, outputs)`."""
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True)
        self.regressor_ = self._regressor(**self.get_params(deep=False)).fit(X, y)
        self._output_shape = y.shape[1:]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The fitted function at the rows of `X`, shaped like the `y` of `fit`."""
        check_is_fitted(self, "regressor_")
        with torch.no_grad():
            Y = self.regressor_(validate_data(self, X, reset=False))
        return Y.numpy(force=True).reshape(len(Y), *self._output_shape)


class RBFNRegressor(_Estimator):
    """`tsi.RBFN`, with the same parameters."""

    _regressor = RBFN

    def __init__(
        self,
        n_centers: int | None = None,
        *,
        skip: bool = True,
        projection: bool | int = True,
        tail: int = 0,
        scale: bool = True,
        C: float | None = None,
        epsilon: float | None = None,
        width: float | None = None,
        optimizer: Any = "lm",
        lr: float | None = None,
        epochs: int | None = None,
        robust: bool = True,
        prior: float = 1.0,
        seed: int = 0,
    ) -> None:
        self.n_centers, self.skip, self.projection, self.scale = n_centers, skip, projection, scale
        self.C, self.epsilon, self.width = C, epsilon, width
        self.optimizer, self.lr, self.epochs = optimizer, lr, epochs
        self.tail, self.robust, self.prior, self.seed = tail, robust, prior, seed


class SVRRegressor(_Estimator):
    """`tsi.SVR`, with the same parameters."""

    _regressor = SVR

    def __init__(
        self,
        kernel: Kernel | None = None,
        C: float | None = None,
        epsilon: float | None = None,
        *,
        tol: float | None = None,
    ) -> None:
        self.kernel, self.C, self.epsilon, self.tol = kernel, C, epsilon, tol


class LSSVMRegressor(_Estimator):
    """`tsi.LSSVM`, with the same parameters.

    `gamma` is the LS-SVM papers' γ: larger means less regularisation. It is not the kernel
    parameter that scikit-learn's own estimators call `gamma`.
    """

    _regressor = LSSVM

    def __init__(
        self,
        kernel: Kernel | None = None,
        gamma: float | None = None,
        *,
        bias: bool = True,
        solver: str = "auto",
        max_rank: int | None = None,
    ) -> None:
        self.kernel, self.gamma, self.bias = kernel, gamma, bias
        self.solver, self.max_rank = solver, max_rank
