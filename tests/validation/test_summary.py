import subprocess
import sys

import numpy as np
import pytest
import torch

import torchsysid as tsi
from torchsysid.errors import SolverError
from torchsysid.kernels import Additive, Hammerstein, Polynomial
from torchsysid.validation import bands
from torchsysid.validation.summary import summary_of

LAGS = tsi.Lags(y=2, u=[0])
KINDS = {
    "rbfn": lambda data: tsi.NARX(tsi.RBFN(n_centers=4, epochs=3), LAGS).fit(data),
    "bare rbfn": lambda data: tsi.NARX(
        tsi.RBFN(n_centers=4, skip=False, projection=False, epochs=3), LAGS, scale=False
    ).fit(data),
    "arx": lambda data: tsi.NARX(tsi.RBFN(n_centers=0), LAGS).fit(data),
    "lssvm": lambda data: tsi.NARX(tsi.LSSVM(), LAGS).fit(data),
    "polynomial": lambda data: tsi.NARX(tsi.LSSVM(Polynomial(2), 1), LAGS).fit(data),
    "hammerstein": lambda data: tsi.NARX(tsi.LSSVM(Hammerstein()), LAGS).fit(data),
    "svr": lambda data: tsi.NARX(tsi.SVR(), LAGS).fit(data),
    "iv4": lambda data: tsi.IV4LSSVM(Additive(0.7), LAGS, 1e3, 1e3).fit(data),
    "refined": lambda data: tsi.refine(KINDS["iv4"](data), data, epochs=2),
    "state space": lambda data: tsi.StateSpace(2, 3, projection=1, epochs=2).fit(data),
    "dead time": lambda data: tsi.StateSpace(2, 0, delay=2, epochs=2).fit(data),
    "identified": lambda data: tsi.identify(data, effort=0.05),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model_gets_all_of_it(make, kind):
    summary = summary_of(KINDS[kind](make.output_error(300, 0)))
    assert summary.problems == {}
    assert None not in (summary.region, summary.baseline, summary.stand_in)
    assert summary.calibration.root.size and np.isfinite(summary.calibration.root).all()


def test_a_bug_in_it_is_shown_and_does_not_cost_the_model(make, tmp_path, monkeypatch):
    monkeypatch.setattr("torchsysid.validation.summary.calibrate", lambda *_: {}["key"])
    with pytest.warns(UserWarning, match="Unexpected KeyError"):
        tsi.save(make.arx(make.first_order(200, 0)), tmp_path / "model.pt")
    assert list(summary_of(tsi.load(tmp_path / "model.pt")).problems) == ["calibration"]


def test_survives_saving(make, additive, tmp_path):
    test = make.output_error(300, 1)
    tsi.save(additive, tmp_path / "model.pt")
    loaded = tsi.load(tmp_path / "model.pt")
    assert not loaded.recordings
    assert tsi.validate(loaded, test).to_dict() == tsi.validate(additive, test).to_dict()


def test_file_does_not_grow_with_the_training_record(make, tmp_path):
    sizes = []
    for samples in (1000, 50_000):
        tsi.save(make.arx(make.first_order(samples, 0)), tmp_path / "model.pt")
        sizes.append((tmp_path / "model.pt").stat().st_size)
    assert sizes[1] < 1.05 * sizes[0] < 40_000


def test_does_not_depend_on_the_test_record_or_change_the_model(make):
    train = make.first_order(400, 0)
    one, two = make.arx(train), make.arx(train)
    before, rng = one.simulate(train.u), torch.get_rng_state()
    tsi.validate(one, make.first_order(200, 1))
    tsi.validate(two, make.first_order(300, 2, pole=0.1))
    assert all(map(torch.equal, one.state_dict().values(), two.state_dict().values(), strict=True))
    assert torch.equal(one.simulate(train.u), before)
    assert torch.equal(torch.get_rng_state(), rng)


def test_is_made_afresh_after_a_new_fit(make):
    model = make.arx(make.first_order(400, 0))
    quiet = summary_of(model).calibration.noise
    model.fit(make.first_order(400, 0, noise=0.5))
    assert summary_of(model).calibration.noise > 5 * quiet


def test_keeps_its_precision_in_a_float32_model(make):
    model = make.arx(make.first_order(400, 0))
    before = summary_of(model).calibration.root
    assert np.array_equal(summary_of(model.float()).calibration.root, before)
    assert bands(model, np.zeros(9)).upper.dtype == torch.float32


def test_a_model_that_diverges_on_its_training_data_is_saved(make, tmp_path):
    model = make.arx(make.first_order(400, 0))
    model.regressor.linear.data[0] *= 3
    tsi.save(model, tmp_path / "model.pt")
    with pytest.raises(SolverError, match="diverges on its own training data"):
        bands(tsi.load(tmp_path / "model.pt"), np.zeros(9), np.zeros(1))


def test_the_baseline_finds_the_true_linear_plant_despite_noise(make):
    model = make.arx(make.first_order(3000, 0, noise=0.3))
    clean = make.first_order(500, 1, noise=0)
    errors = [
        tsi.rmse(clean.y[50:], m.simulate(clean.u, clean.y[:50]))
        for m in (tsi.linear_baseline(model), model)
    ]
    assert errors[0] < 0.04 < 0.1 < errors[1]


def test_loading_and_saving_import_no_heavy_library(linear, tmp_path):
    tsi.save(linear, path := tmp_path / "model.pt")
    program = f"""
import sys, numpy as np, torchsysid as tsi
model = tsi.load({str(path)!r})
y = model.simulate(u := np.sin(np.arange(200.0) ** 2))
assert not {{"matplotlib", "pandas", "lightning", "torchsysid.validation"}} & set(sys.modules)
tsi.save(model.fit(tsi.IOData(u=u, y=y)), {str(path)!r})
assert model.summary.problems == dict()
assert not {{"matplotlib", "pandas", "lightning"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
