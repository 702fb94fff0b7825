import numpy as np
import pytest
import torch
from sklearn.svm import SVR
from torch import nn
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid.data import plants
from torchsysid.errors import DataError, NotFittedError, SettingError
from torchsysid.training.objective import ModuleObjective

pytestmark = pytest.mark.usefixtures("seeded_torch")


def transitions(data):
    return torch.cat([data.y[:-1], data.u[:-1]], 1), data.y[1:]


X, Y = transitions(plants.coupled())


def gaussians(X, centers, widths):
    return torch.exp(-(X[..., None, :] - centers).square().sum(-1) / (2 * widths**2))


def test_the_layer_is_the_papers_equation_2_plus_a_bias():
    net = tsi.RBFN(4, 2, 7)
    with torch.no_grad():
        net.widths.uniform_(0.5, 2), net.bias.normal_()
    assert dict(net.named_parameters()).keys() == {"centers", "widths", "weights", "bias"}
    points = X.view(7, 43, 4)
    assert_close(net(points), gaussians(points, net.centers, net.widths) @ net.weights + net.bias)
    assert net(X[0]).shape == (2,) and net(X[:0]).shape == (0, 2)
    with pytest.raises(DataError, match=r"\(\.\.\., 4\)"):
        net(X.T)


def test_the_layer_trains_inside_a_float32_network():
    network = nn.Sequential(nn.Linear(4, 3), tsi.RBFN(3, 5, 6), nn.Linear(5, 2))
    network(X.float()).square().sum().backward()
    assert all(p.grad.abs().sum() > 0 for p in network.parameters())


def test_the_layer_is_accurate_in_float32_far_from_the_origin():
    net = tsi.RBFN(4, 2, 7).float()
    with torch.no_grad():
        net.centers += 1000
    points = (X + 1000).float()
    expected = gaussians(points, net.centers, net.widths) @ net.weights
    assert_close(net(points), expected, rtol=0, atol=1e-4)


def test_from_svr_is_libsvm_on_the_first_output_and_least_squares_on_the_second():
    net = tsi.RBFN.from_svr(X, Y, C=1, epsilon=0.2, width=1.25)
    svr = SVR(C=1, epsilon=0.2, gamma=0.5 / 1.25**2, tol=1e-9).fit(X, Y[:, 0])
    beta, support = torch.tensor(svr.dual_coef_[0]), X[svr.support_]
    quadratic = beta @ gaussians(support, support, 1.25) @ beta / 2
    objective = quadratic - beta @ Y[svr.support_, 0] + 0.2 * beta.abs().sum()
    assert net.info["objective"] == pytest.approx(float(objective), rel=1e-6)
    assert net(X)[:, 0].detach().numpy() == pytest.approx(svr.predict(X), abs=1e-4)
    assert len(net.centers) <= 15 and (net.widths == 1.25).all()

    A = torch.cat([gaussians(X, net.centers, 1.25), torch.ones(len(X), 1)], 1).detach()
    least = tsi.rmse(Y[:, 1:], A @ torch.linalg.lstsq(A, Y[:, 1:]).solution)
    assert least <= tsi.rmse(Y, net(X))[1] < 0.05


@pytest.mark.parametrize(
    "settings",
    [{}, {"C": 1, "epsilon": 0.2, "width": 1.25, "scale": False}],
    ids=["defaults", "paper"],
)
def test_default_training_beats_the_paper_tenfold(settings):
    net = tsi.RBFN(n_centers=15, **settings).fit(X, Y)
    assert len(net.centers) <= 15 and tsi.rmse(Y, net(X)).max() <= 0.001


def test_outliers_do_not_spoil_the_fit():
    rng = np.random.default_rng(0)
    X, Y = transitions(plants.coupled(rng.uniform(-1, 1, (1601, 2))))
    noisy = Y[:800].numpy() + rng.normal(0, 0.02, (800, 2))
    wrong = (
        (rng.random((800, 2)) < 0.1) * rng.choice([-1, 1], (800, 2)) * rng.uniform(1, 4, (800, 2))
    )

    def error(targets, robust=True):
        net = tsi.RBFN(n_centers=15, epochs=60, robust=robust).fit(X[:800], targets)
        return tsi.rmse(Y[800:], net(X[800:])).mean()

    robust = error(noisy + wrong)
    assert robust < 2 * error(noisy) and robust < error(noisy + wrong, robust=False) / 3


@pytest.mark.parametrize("build", [lambda **k: tsi.RBFN(epochs=20, scale=False, **k), tsi.SVR])
def test_an_output_far_below_epsilon(build):
    assert tsi.nrmse(1e-4 * Y, build().fit(X, 1e-4 * Y)(X)).max() < 0.1
    with pytest.raises(SettingError, match="ε"):
        build(epsilon=0.2).fit(X, 1e-4 * Y)


def test_from_svr_names_an_epsilon_that_leaves_no_centres():
    with pytest.raises(SettingError, match="ε"):
        tsi.RBFN.from_svr(X, 1e-4 * Y, C=1, epsilon=0.2, width=1.25)


@pytest.mark.parametrize("build", [lambda: tsi.RBFN(n_centers=5, epochs=10), tsi.SVR, tsi.LSSVM])
def test_every_regressor_checks_its_data_and_needs_no_units(build):
    with pytest.raises(NotFittedError):
        build()(X)
    with pytest.raises(DataError, match="transposed"):
        build().fit(X.T, Y)
    with pytest.raises(DataError, match="nan in column 0, row 0"):
        build().fit(X, Y * torch.nan)
    points = torch.from_numpy(np.random.default_rng(0).normal(size=(100, 2)))
    units, targets = torch.tensor([1e5, 1e-3]), points.sin()
    other = build().fit(points * units + 350, targets * units)(points * units + 350) / units
    assert_close(other, build().fit(points, targets)(points), rtol=0, atol=1e-3)


@pytest.mark.parametrize("compiled", [True, False])
def test_the_normal_equations_equal_those_from_autograd(compiled):
    net, beta = tsi.RBFN(n_centers=3, projection=3).initialize(X, Y), Y.new_tensor([0.01, 0.1])
    points, targets = X[:20], Y[:20].clone()
    targets[4, 1] = torch.nan
    generic = ModuleObjective(net, points, targets, net.y_scale)
    objective = net.objective(points, targets) if compiled else generic
    errors = (targets - net(points)) / net.y_scale
    slopes = torch.autograd.grad(
        -errors.flatten(), objective.parameters, torch.eye(40).double(), is_grads_batched=True
    )
    J = torch.cat([*(part.flatten(1) for part in slopes), errors.view(40, 1)], 1)
    J = (J * (1 + errors**2 / beta).rsqrt().view(40, 1)).nan_to_num(0.0)
    assert_close(objective.residuals(), errors, equal_nan=True)
    assert_close(objective.normal_equations(beta)[0][-1], (J.T @ J)[-1])
    assert_close(objective.normal_equations(beta)[0][:-1, :-1], (J.T @ J)[:-1, :-1])
