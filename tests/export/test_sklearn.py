import inspect

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import torchsysid as tsi
from torchsysid.export import LSSVMRegressor, RBFNRegressor, SVRRegressor
from torchsysid.kernels import Gaussian

X = np.random.default_rng(0).uniform(-2, 2, (150, 2))
Y = np.stack([np.sin(2 * X[:, 0]) + X[:, 1], X.prod(1)], 1)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "estimator", [RBFNRegressor(3, epochs=1), SVRRegressor(), LSSVMRegressor(Gaussian(3.0), 10.0)]
)
def test_passes_check_estimator(estimator):
    check_estimator(estimator)


@pytest.mark.parametrize(
    ("estimator", "parameter", "poor", "good"),
    [
        (RBFNRegressor(epochs=5), "rbfnregressor__n_centers", 1, 12),
        (SVRRegressor(), "svrregressor__C", 1e-3, 10),
        (LSSVMRegressor(gamma=100), "lssvmregressor__kernel", Gaussian(0.01), Gaussian(1.0)),
    ],
)
def test_grid_search_over_a_pipeline(estimator, parameter, poor, good):
    pipeline = make_pipeline(StandardScaler(), estimator)
    search = GridSearchCV(pipeline, {parameter: [poor, good]}, cv=2, error_score="raise").fit(X, Y)
    assert search.best_params_ == {parameter: good}
    assert search.score(X, Y) > 0.95


@pytest.mark.parametrize(
    ("estimator", "regressor"),
    [(RBFNRegressor, tsi.RBFN), (SVRRegressor, tsi.SVR), (LSSVMRegressor, tsi.LSSVM)],
)
def test_has_the_regressors_parameters_and_defaults(estimator, regressor):
    parameters = inspect.signature(regressor).parameters.values()
    expected = {p.name: p.default for p in parameters if not p.name.endswith("_features")}
    assert estimator().get_params() == expected


def test_predicts_what_the_regressor_does_in_the_shape_of_y():
    expected = tsi.SVR().fit(X, Y[:, 0])(X).detach().numpy()
    assert np.array_equal(SVRRegressor().fit(X, Y[:, :1]).predict(X), expected)
    assert np.array_equal(SVRRegressor().fit(X, Y[:, 0]).predict(X), expected[:, 0])
