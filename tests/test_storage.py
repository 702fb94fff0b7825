import copy
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid.errors import ModelFileError, SettingError
from torchsysid.kernels import Additive, Gaussian, Hammerstein, Kernel

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def saved(fitted_kind, tmp_path):
    tsi.save(fitted_kind("rbfn"), tmp_path / "model.pt")
    return tmp_path / "model.pt"


def rewrite(path, header=(), **arrays):
    with np.load(path) as archive:
        content = dict(archive)
    text = json.dumps(json.loads(content["header"].tobytes()) | dict(header))
    content |= {"header": np.frombuffer(text.encode(), np.uint8)} | arrays
    with path.open("wb") as file:
        np.savez(file, **{name: array for name, array in content.items() if array is not None})


def test_every_model_comes_back_the_same(each_kind, each_model, tanh_plant, tmp_path):
    tsi.save(each_model, tmp_path / "new" / "model.pt")
    model, data = each_kind.load(tmp_path / "new" / "model.pt"), tanh_plant(80, 1)
    assert type(model) is type(each_model) and model.info == each_model.info
    assert_close(model.state_dict(), each_model.state_dict(), rtol=0, atol=0)
    assert model.predict(data, 3).equal(each_model.predict(data, 3))


LOAD_AND_SIMULATE = """
import sys, torch, torchsysid as tsi
for path in sys.argv[1:]:
    u, y0, expected = torch.load(path + ".run")
    y = tsi.load(path).simulate(u, y0)
    assert y.dtype == expected.dtype and y.equal(expected), path
assert not {"lightning", "pandas", "matplotlib"} & set(sys.modules)
"""


def test_a_new_process_gives_identical_bits(fitted_kind, tanh_plant, tmp_path, run_python):
    models = [
        fitted_kind(name)
        for name in ("rbfn", "lssvm", "svr", "iv4", "statespace", "modal", "refined")
    ]
    models.append(copy.deepcopy(models[1]).float())
    data, paths = tanh_plant(seed=1), [tmp_path / f"{i}.pt" for i in range(len(models))]
    for model, path in zip(models, paths, strict=True):
        tsi.save(model, path)
        torch.save((data.u, data.y[:5], model.simulate(data, data.y[:5])), f"{path}.run")
    run_python("-c", LOAD_AND_SIMULATE, *paths)


@pytest.mark.parametrize("name", ["rbfn", "iv4", "statespace"])
def test_files_of_format_1_keep_their_meaning(name):
    """Each was saved with the run that it gave then; never regenerate them."""
    run = json.loads((FIXTURES / "format1_runs.json").read_text())
    y = tsi.load(FIXTURES / f"format1_{name}.pt").simulate(run["u"], run["y0"])
    assert y[:, 0].tolist() == pytest.approx(run[name], abs=1e-7)


@pytest.mark.parametrize(
    "regressor",
    [
        tsi.RBFN(n_centers=np.int64(3), skip=np.True_, epochs=3),
        tsi.RBFN(n_centers=3, optimizer=torch.optim.Adam, epochs=3),
        tsi.LSSVM(Additive(1.0), 10, bias=False),
        tsi.LSSVM(2 * Additive() + 0.5 * Hammerstein(1.0), 10),
        tsi.SVR(2 * Gaussian(1.0, columns=[1])),
    ],
)
def test_regressors_keep_their_outputs_and_settings(regressor, tmp_path):
    X = np.random.default_rng(0).normal(size=(50, 2))
    tsi.save(regressor.fit(X, np.sin(X)), tmp_path / "net.pt")
    loaded = tsi.load(tmp_path / "net.pt")
    assert loaded(X).equal(regressor(X))
    assert loaded.settings() | {"optimizer": 0} == regressor.settings() | {"optimizer": 0}


def test_names_stay_text_and_a_loaded_model_can_be_refitted(tanh_plant, tmp_path):
    data = tanh_plant().rename(["class"], ['"); niveau é\n'])
    model = tsi.NARX(tsi.LSSVM(Hammerstein(1.0), 10), tsi.Lags(y=2, u={"class": [1]})).fit(data)
    tsi.save(model, tmp_path / "model.pt")
    loaded = tsi.load(tmp_path / "model.pt")
    assert loaded.output_names == data.output_names
    assert loaded.fit(data).predict(data).equal(model.predict(data))


def test_a_module_of_ones_own_takes_the_saved_dtype(saved, tanh_plant, tmp_path):
    def build():
        return nn.Sequential(nn.Dropout(), nn.Linear(4, 1))

    model, data = tsi.NARX(build().double(), tsi.Lags(2, 2), scale=False), tanh_plant(30)
    expected = model.predict(data)
    tsi.save(model, tmp_path / "own.pt")
    assert tsi.load(tmp_path / "own.pt", build()).predict(data).equal(expected)
    with pytest.raises(ModelFileError, match="Pass one"):
        tsi.load(tmp_path / "own.pt")
    with pytest.raises(ModelFileError, match="Leave out"):
        tsi.load(saved, build())


def test_what_could_not_be_loaded_is_not_saved(saved):
    class Own(Kernel):
        def expand(self, features, feedback=0):
            return (Gaussian(1.0),)

    before = saved.read_bytes()
    for model in (nn.Linear(1, 1), tsi.LSSVM(Gaussian(1.0) + Own(), 1).fit([0, 1], [0, 1])):
        with pytest.raises(SettingError, match="state_dict"):
            tsi.save(model, saved)
    assert saved.read_bytes() == before


def test_damaged_and_absent_files(saved):
    whole = saved.read_bytes()
    at = whole.index(tsi.load(saved).regressor.weights.detach().numpy().tobytes())
    flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
    for content in (b"", b"u,y\n1,2\n", whole[: len(whole) // 2], whole[:-1], flipped):
        saved.write_bytes(content)
        with pytest.raises(ModelFileError, match="damaged"):
            tsi.load(saved)
    with pytest.raises(FileNotFoundError, match="no model file"):
        tsi.load(saved.with_name("absent.pt"))


@pytest.mark.parametrize(
    "change",
    [
        {"header": {"format": "other"}},
        {"header": {"model": None}},
        {"header": {"model": {"class": "Path"}}},
        {"header": {"model": {"class": "Lags"}}},
        {"mean": None},
        {"features": np.array([0, 1, 2, 10**6])},
        {"regressor.widths": np.ones(1)},
    ],
)
def test_files_that_describe_no_valid_model(saved, change):
    rewrite(saved, **change)
    with pytest.raises(ModelFileError):
        tsi.load(saved)


def test_a_newer_format_asks_for_an_upgrade(saved):
    rewrite(saved, {"version": 3})
    with pytest.raises(ModelFileError, match=r"version 3.*Upgrade"):
        tsi.load(saved)


def test_loading_never_unpickles(saved, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    rewrite(saved, mean=np.array([Marker()]))
    torch.save(Marker(), tmp_path / "torch.pt")
    (tmp_path / "pickle.pt").write_bytes(pickle.dumps(Marker()))
    for name in ("model.pt", "torch.pt", "pickle.pt"):
        with pytest.raises(ModelFileError):
            tsi.load(tmp_path / name)
    assert not (tmp_path / "unpickled").exists()


def test_an_interrupted_save_leaves_the_previous_file(saved, fitted_kind, monkeypatch):
    def interrupted(file, **_):
        file.write(b"half")
        raise KeyboardInterrupt

    before = saved.read_bytes()
    monkeypatch.setattr(np, "savez", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tsi.save(fitted_kind("lssvm"), saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]
