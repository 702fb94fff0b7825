import numpy as np
import pytest
import torch

import torchsysid as tsi
from torchsysid.errors import DataError, SettingError
from torchsysid.validation import bands
from torchsysid.validation.calibration import BLOCKS, _leave_blocks_out
from torchsysid.validation.sensitivity import sensitivities, stand_in_for

LAGS = {
    "output_error": tsi.Lags(y=2, u=[0]),
    "coupled": tsi.Lags(y=1, u=1),
    "disturbed": tsi.Lags(y=1, u=1),
}
MODELS = {
    "rbfn": lambda lags: tsi.NARX(tsi.RBFN(n_centers=8, epochs=25), lags),
    "lssvm": lambda lags: tsi.NARX(tsi.LSSVM(max_rank=80), lags),
    "state space": lambda lags: tsi.StateSpace(2, 6, epochs=10),
}


def width(model, u, y0=None):
    _, lower, upper = bands(model, u, y0)
    return upper - lower


def covered(model, test):
    _, lower, upper = bands(model, test.u, test.y[:50])
    return float(((lower <= test.y[50:]) & (test.y[50:] <= upper)).double().mean())


@pytest.mark.parametrize(
    ("plant", "kind"),
    [*((plant, kind) for plant in LAGS for kind in ("rbfn", "lssvm")), ("coupled", "state space")],
)
def test_a_90_percent_band_covers_85_to_95_percent(make, plant, kind):
    plant, lags = getattr(make, plant), LAGS[plant]
    assert 0.85 <= covered(MODELS[kind](lags).fit(plant(2000, 0)), plant(6000, 1)) <= 0.95


@pytest.mark.parametrize("level", [0.5, 0.9, 0.98])
def test_width_is_that_of_the_noise_for_a_correct_model(make, linear, level):
    test = make.first_order(500, 1)
    simulated, lower, upper = bands(linear, test, test.y[:50], level)
    normal = torch.distributions.Normal(0, 0.05).icdf(torch.tensor((1 + level) / 2))
    assert float((upper - simulated).median()) == pytest.approx(float(normal), rel=0.1)
    assert torch.equal(simulated, linear.simulate(test.u, test.y[:50]))
    torch.testing.assert_close(upper - simulated, simulated - lower)


def test_widens_under_extrapolation(make):
    model = MODELS["rbfn"](LAGS["disturbed"]).fit(make.disturbed(2000, 0))
    near, far = (make.disturbed(1000, 1, size) for size in (1, 2.5))
    usual, wide = (width(model, data.u, data.y[:50]).median() for data in (near, far))
    errors = far.y[50:] - model.simulate(far.u, far.y[:50])
    assert wide > 2 * usual
    assert covered(model, far) > (errors.abs() < usual / 2).double().mean() + 0.2


def test_larger_held_out_errors_widen_it(make):
    train, u = make.first_order(500, 0), np.zeros(20)
    plain, told = make.arx(train), make.arx(train)
    told.note(held_out_rmse=[4 * 0.05])
    assert 3 < (width(told, u) / width(plain, u)).mean() < 4.5


def test_sensitivities_match_autograd(make):
    data = make.coupled(300, 0)
    model = tsi.NARX(tsi.RBFN(n_centers=3, epochs=0), LAGS["coupled"]).fit(data)
    stand_in, *_ = stand_in_for(model, [data])
    state = model.initial_state(data[:1]).numpy()
    [(J, _)] = sensitivities(stand_in, model.output_spread, state, data.u[1:20].numpy())
    last = model.simulate(data.u[:20], data.y[:1], compiled=False)[-1, 1]
    reference = torch.autograd.grad(last, list(model.regressor.free_parameters().values()))
    np.testing.assert_allclose(J[-1, 1], torch.cat([g.flatten() for g in reference]), atol=1e-9)


def test_leaving_blocks_out_equals_refitting_a_linear_model():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(80, 6)), rng.normal(size=80)
    errors = y - X @ np.linalg.lstsq(X, y)[0]
    _, unseen, _ = _leave_blocks_out(X[:, None], errors[:, None], np.zeros(6), 1.0)
    for block in np.array_split(np.arange(80), BLOCKS):
        rest = np.delete(np.arange(80), block)
        refitted = y[block] - X[block] @ np.linalg.lstsq(X[rest], y[rest])[0]
        np.testing.assert_allclose(unseen[block, 0], refitted, atol=1e-8)


def test_does_not_depend_on_units(make):
    data = make.coupled(600, 0)
    other = tsi.IOData(u=data.u * 1e-3, y=350 + data.y * 1e4)
    one, two = (bands(make.arx(d), d.u[:99], d.y[:9]) for d in (data, other))
    torch.testing.assert_close((two.upper - 350) / 1e4, one.upper, atol=1e-4, rtol=0)


def test_refuses_bad_arguments(linear):
    with pytest.raises(SettingError, match="between 0 and 1"):
        bands(linear, np.zeros(9), level=90)
    with pytest.raises(DataError, match="one record"):
        bands(linear, np.zeros((2, 9, 1)))
