"""`torchsysid export --estimator`."""

import onnx
import pytest

import torchsysid as tsi
from torchsysid.cli import main

from .zoo import case


@pytest.fixture
def export(tmp_path):
    tsi.save(case("rbfn").model, tmp_path / "model.pt")
    return lambda *flags: main(["export", f"{tmp_path}/model.pt", f"--out={tmp_path}/out", *flags])


def test_c_is_that_of_the_estimator(export, tmp_path):
    assert export("--format=c", "--estimator", "--time-constant=2.5") == 0
    for path in tsi.export.to_c(case("rbfn").model.estimator(2.5), tmp_path / "expected"):
        assert (tmp_path / "out" / path.name).read_text() == path.read_text()


def test_onnx_has_a_file_for_each_method(export, tmp_path):
    assert export("--format=onnx", "--estimator") == 0
    graphs = {path.name: onnx.load(path).graph for path in (tmp_path / "out").glob("*.onnx")}
    inputs = {name: [port.name for port in graph.input] for name, graph in graphs.items()}
    assert inputs == {"model.onnx": ["state", "u"], "model_update.onnx": ["state", "u", "y"]}


def test_a_time_constant_needs_the_estimator(export, capsys):
    assert export("--format=c", "--time-constant=2.5") != 0
    assert "--estimator" in capsys.readouterr().err
