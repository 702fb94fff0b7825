"""`torchsysid update`."""

import numpy as np
import pytest

import torchsysid as tsi
from torchsysid.cli import main

from .test_update import fit, fitted, record, weaker


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tsi.save(fitted("rbfn"), "model.pt")
    data = record(300, 1, curve=weaker)
    np.savetxt("today.csv", np.c_[data.u, data.y], delimiter=",", header="u,y", comments="")
    return tmp_path


def test_it_writes_a_model_of_the_changed_plant(folder, capsys):
    assert main(["update", "model.pt", "today.csv", "--out", "new"]) == 0
    assert "has changed" in capsys.readouterr().out
    assert fit(tsi.load("new/model.pt"), curve=weaker) > 95

    assert main(["update", "new", "today.csv", "--out", "newer.pt"]) == 0
    printed = capsys.readouterr()
    assert "as it was" in printed.out and "counts twice" in printed.err
    assert tsi.load("newer.pt").info["updates"] == 2


@pytest.mark.parametrize("out", ["model.pt", "today.csv", "."])
def test_it_never_replaces_its_inputs(folder, out):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert main(["update", "model.pt", "today.csv", "--out", out, "--overwrite"]) == 1
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
