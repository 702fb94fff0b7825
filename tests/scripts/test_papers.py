"""Short runs of the two paper scripts."""

import re
import runpy
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def table(monkeypatch, capsys, tmp_path):
    def run(name, *options):
        monkeypatch.setattr(sys, "argv", [name, "--out", str(tmp_path), *options])
        runpy.run_path(str(SCRIPTS / f"{name}.py"), run_name="__main__")
        assert (tmp_path / f"{name}.png").stat().st_size > 10_000
        rows = re.findall(r"^(.+?)  +([-\d. ]+)$", capsys.readouterr().out, re.MULTILINE)
        return {label: [float(cell) for cell in cells.split()] for label, cells in rows}

    return run


def test_iv_paper(table):
    rows = table("iv_paper", "--runs", "10")
    for name in ("LS-SVM", "IV4-LS-SVM"):
        (rho, _, bfr, _), published = rows[name], rows[f"{name}, published"]
        assert rho == pytest.approx(published[0], abs=0.02)  # three standard errors of ten runs
        assert bfr == pytest.approx(published[2], abs=2)
    assert rows["IV4, refined"][2] > rows["IV4-LS-SVM"][2] + 1.5


def test_rbfn_paper(table):
    rows = table("rbfn_paper", "--epochs", "100", "--samples", "200", "--runs", "1")
    ours, converged = rows["torchsysid, repeated rows merged"], rows["libsvm, tolerance 1e-09"]
    assert ours[1] == pytest.approx(converged[1], rel=1e-6)
    assert rows["gradient descent, 100 epochs"][1] < rows["SVR and LSR start"][1]
    assert rows["10% off by 1 to 4"][0] < rows["10% off by 1 to 4, squared error"][0]
