import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid.errors import SettingError
from torchsysid.kernels import Gaussian, Linear
from torchsysid.regressors import custom

LAGS = tsi.Lags(y=2, u=2)
pytestmark = pytest.mark.usefixtures("seeded_torch")


def test_regressors_come_in_the_documented_order_and_can_be_picked_by_name(tanh_plant):
    kernel = Linear(columns=["level[k-1]", "level[k-2]"]) + Gaussian(1.0, columns=["valve[k-1]"])
    model = tsi.NARX(tsi.LSSVM(kernel, 1e6), tsi.Lags(y=2, u=[1, 0]), scale=False)
    model.fit(tanh_plant(noise=0))
    assert model.regressor_names == ["level[k-1]", "level[k-2]", "valve[k]", "valve[k-1]"]
    assert model.regressor.coefficients(0)[:, 0].tolist() == pytest.approx([0.9, -0.3], abs=1e-3)


@pytest.mark.parametrize("layer", [lambda: nn.Linear(3, 1).double(), lambda: tsi.RBFN(3, 1, 5)])
def test_a_ready_module_is_simulated_as_it_is(layer, tanh_plant):
    net, data = layer(), tanh_plant(30)
    y = data.y[:3, 0].tolist()
    for k in range(3, 30):
        row = torch.tensor([y[k - 1], y[k - 3], data.u[k]], dtype=torch.float64)
        y.append(net(row).item())
    model = tsi.NARX(net, tsi.Lags(y=[1, 3], u=[0]), scale=False)
    assert model.simulate(data.u, data.y[:3])[:, 0].tolist() == pytest.approx(y[3:])


@pytest.mark.parametrize(
    "layer", [lambda: nn.Linear(3, 1), lambda: nn.Linear(4, 2), lambda: tsi.RBFN(1, 1, 5)]
)
def test_a_module_of_the_wrong_size_is_refused(layer, tanh_plant):
    model, data = tsi.NARX(layer(), LAGS, scale=False), tanh_plant(50)
    with pytest.raises(SettingError, match=r"\(\.\.\., 4\) features to \(\.\.\., 1\)"):
        model.simulate(data.u, data.y[:2])
    with pytest.raises(tsi.SysIdError, match="features"):
        model.fit(data)


def test_a_lazy_float32_network_is_trained(tanh_plant, free_run_nrmse):
    net = nn.Sequential(nn.LazyLinear(5), nn.Tanh(), nn.Linear(5, 1))
    model = tsi.NARX(net, LAGS).fit(tanh_plant())
    assert free_run_nrmse(model, tanh_plant(seed=1)) < 0.05


def test_a_network_with_dropout_is_trained_by_adam(tanh_plant, free_run_nrmse, monkeypatch):
    monkeypatch.setattr(custom, "STEPS", 600)
    net = nn.Sequential(nn.Linear(4, 32), nn.Dropout(0.02), nn.Linear(32, 1))
    state, data = torch.get_rng_state(), tanh_plant(seed=1)
    model = tsi.NARX(net, LAGS).fit(tanh_plant(1000))
    assert free_run_nrmse(model, data) < 0.1
    assert model.predict(data).equal(model.predict(data))
    assert torch.get_rng_state().equal(state)


def test_a_module_with_its_own_fit_is_given_the_rows(tanh_plant):
    class LeastSquares(nn.Module):
        def fit(self, X, Y):
            self.slopes = torch.linalg.lstsq(X, Y).solution

        def forward(self, X):
            return X @ self.slopes

    data = tanh_plant()
    own = tsi.NARX(LeastSquares(), LAGS).fit(data)
    built_in = tsi.NARX(tsi.LSSVM(Linear(), 1e9, bias=False), LAGS).fit(data)
    assert_close(own.predict(data, 3), built_in.predict(data, 3))


def test_an_interrupted_fit_leaves_the_weights(tanh_plant):
    class Interrupted(nn.Linear):
        calls = 0

        def forward(self, X):
            self.calls += 1
            if self.calls == 12:
                raise KeyboardInterrupt
            return super().forward(X)

    net = Interrupted(4, 1)
    before = net.weight.detach().clone()
    with pytest.raises(KeyboardInterrupt):
        tsi.NARX(net, LAGS).fit(tanh_plant())
    assert net.weight.equal(before)


def test_a_wide_batch_equals_single_runs(fitted_kind):
    model = fitted_kind("svr")
    u = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (4000, 6, 1)))
    with torch.no_grad():
        assert_close(model.simulate(u, u[:, :2])[-1], model.simulate(u[-1], u[-1, :2]))
