"""The RBFN's polynomial tail, on static maps."""

import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid.errors import SettingError
from torchsysid.regressors import resizing
from torchsysid.regressors.tail import gaussians, tail_degree
from torchsysid.training.objective import ModuleObjective

X = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (300, 2)))


def cubic(X):
    along = X @ X.new_tensor([[1.0], [0.5]])
    return along + along**3


@pytest.fixture(scope="module")
def net():
    """Tests must not change it."""
    return tsi.RBFN(n_centers=3, tail=3, epochs=30).fit(X, cubic(X) + 0.1 * (3 * X[:, :1]).sin())


def test_a_tail_follows_a_cubic_beyond_the_data_and_gaussians_do_not():
    tail, plain = (
        tsi.RBFN(n_centers=n, tail=degree, epochs=40).fit(X, cubic(X))
        for n, degree in [(0, 3), (8, 0)]
    )
    assert tsi.nrmse(cubic(3 * X), tail(3 * X)) < 0.01
    assert tsi.nrmse(cubic(3 * X), plain(3 * X)) > 0.3


def test_the_network_is_gaussians_plus_powers_at_points_of_any_batch_shape(net):
    points = X.view(10, 30, 2)
    v = (points - net.x_shift) / net.x_scale
    z, (centers, squares, cubes) = v @ net.projection, net.centers.split([3, 2, 2])
    bells = torch.exp(-(z[..., None, :] - centers).square().sum(-1) / (2 * net.widths[:3] ** 2))
    atoms = torch.cat([bells, (z @ squares.T) ** 2, (z @ cubes.T) ** 3], -1)
    expected = net.y_shift + net.y_scale * (net.bias + v @ net.linear + atoms @ net.weights)
    assert_close(net(points), expected)
    assert_close(net(X[0]), expected[0, 0])


def test_the_compiled_normal_equations_equal_those_from_autograd(net):
    points, targets, beta = X[:30], cubic(X[:30]), X.new_tensor([0.1])
    found = net.objective(points, targets).normal_equations(beta)[0]
    expected = ModuleObjective(net, points, targets, net.y_scale).normal_equations(beta)[0]
    assert_close(found, expected)


def test_a_constant_feature_does_not_blow_the_tail_up():
    points = torch.cat([X[:, :1], torch.full_like(X[:, :1], 0.1)], 1)
    net = tsi.RBFN(n_centers=0, projection=False, tail=3, epochs=10).fit(points, cubic(points))
    assert_close(net(points + points.new_tensor([0, 1e-6])), net(points), rtol=0, atol=1e-4)
    assert net.centers.abs().max() < 10


def test_float32_does_not_depend_on_the_length_of_the_projection():
    net = tsi.RBFN(n_centers=0, tail=3, epochs=10).fit(X, cubic(X))
    expected = net(X)
    with torch.no_grad():  # the same map
        net.projection /= 100
        net.centers *= 100
    assert_close(net.float()(X), expected.float(), rtol=0, atol=1e-4)


def test_growing_keeps_the_map_and_pruning_keeps_the_tail(net):
    other, V = copy.deepcopy(net), (X - net.x_shift) / net.x_scale
    with torch.no_grad():
        resizing.add_centers(other, 6, V, torch.ones_like(V[:, 0]), np.random.default_rng(0))
        assert gaussians(other.form()) == 6
        assert_close(other(X), net(X))
        resizing.remove_centers(other, 3, V, torch.ones_like(V[0]))
    assert (gaussians(other.form()), tail_degree(other.form())) == (3, 3)
    assert_close(other(3 * X), net(3 * X), rtol=0, atol=1e-2)


def test_it_is_saved_with_its_setting(net, tmp_path):
    tsi.save(net, tmp_path / "net.pt")
    loaded = tsi.load(tmp_path / "net.pt")
    assert loaded.tail == 3 and loaded(3 * X).equal(net(3 * X))


def test_the_tail_does_not_count_among_a_narxs_centres(tanh_plant):
    model = tsi.NARX(tsi.RBFN(n_centers=3, tail=3, epochs=0), tsi.Lags(2, 2)).fit(tanh_plant())
    assert model.with_settings_of_fit(1.0, True).regressor.n_centers == 3


@pytest.mark.parametrize("degree", [-1, 1, 6, 2.5])
def test_a_degree_out_of_range_is_refused(degree):
    for build in (tsi.RBFN, lambda tail: tsi.StateSpace(2, tail=tail)):
        with pytest.raises(SettingError, match="tail"):
            build(tail=degree)
