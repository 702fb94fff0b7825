import os
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import torchsysid as tsi
from torchsysid.data import plants

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "scripts" / "train.py"
# The Silverbox set-up, on a shorter record.
SHORT = """silverbox --data.path plant.csv --data.inputs [valve] --data.outputs [level]
    --data.train [0,801] --data.tests '{fresh: [801, null]}' --model.rbfn.epochs 20"""


def arguments(line):
    config, *rest = shlex.split(line)
    return ["--config", str(ROOT / "configs" / f"{config}.yaml"), *rest]


def saved(version=0):
    return tsi.load(f"runs/lightning_logs/version_{version}/model.pt")


@pytest.fixture
def data(tanh_plant, tmp_path, monkeypatch):
    data = tanh_plant(1200)
    pd.DataFrame({"level": data.y[:, 0], "valve": data.u[:, 0]}).to_csv(tmp_path / "plant.csv")
    monkeypatch.chdir(tmp_path)
    return tsi.read("plant.csv", inputs=["valve"], outputs=["level"])


@pytest.fixture
def expected(data):
    return tsi.NARX(tsi.RBFN(n_centers=12, epochs=20), tsi.Lags(2, [0, 1, 2])).fit(data[:801])


@pytest.fixture
def train(data, monkeypatch, capsys):
    def run(line, *subcommand):
        monkeypatch.setattr(sys, "argv", ["train.py", *subcommand, *arguments(line)])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_papers_example(train):
    train("rbfn_paper", "fit")
    data = plants.coupled()
    assert tsi.rmse(data.y[1:], saved().predict(data)).max() < 0.001
    assert list(Path("runs").rglob("events.*"))


def test_a_csv_file_gives_the_model_of_fit_and_prints_its_scores(train, data, expected):
    printed = train(SHORT)
    assert_close(saved().predict(data), expected.predict(data))
    score = tsi.rmse(data.y[851:], expected.simulate(data[801:], data.y[801:851])).item()
    assert f"fresh        free-run RMSE  level {score:.4g}" in printed


def test_validation_and_refinement(train, data, free_run_nrmse):
    printed = train("csv --data.path plant.csv --refine true --model.rbfn.n_centers 4")
    assert "refined" in saved().info and free_run_nrmse(saved(), data[1000:]) < 0.03
    assert "validation   free-run" in printed and list(Path("runs").rglob("best.ckpt"))


@pytest.mark.parametrize("line", ["csv --data.path plant.csv --data.train [0,60]", "rbfn_paper"])
def test_the_latest_checkpoint_is_of_the_last_epoch(train, line):
    train(line + " --model.rbfn.prior 0 --trainer.max_epochs 60")
    path = "runs/lightning_logs/version_0/checkpoints/latest.ckpt"
    assert torch.load(path, weights_only=True)["epoch"] == saved().info["epochs"] - 1


def test_a_resumed_run_remembers_its_best_epoch(train, data):
    line = "csv --data.path plant.csv --data.train [0,60] --model.rbfn.prior 0"
    train(line)
    train(line + " --ckpt_path runs/lightning_logs/version_0/checkpoints/best.ckpt")
    assert saved(0).info["epochs"] == saved(1).info["epochs"] < 300
    assert saved(0).predict(data).equal(saved(1).predict(data))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("silverbox", "--data.path"),
        ("silverbox --data.path plant.csv", "V[12]"),
        ("csv --data.path plant.csv --data.train [0,5000]", "1200"),
        ("rbfn_paper --ckpt_path absent.ckpt", "no checkpoint"),
    ],
)
def test_mistakes_end_in_one_line(train, line, cause):
    with pytest.raises(SystemExit, match=f"error: .*{cause}"):
        train(line)


KILLER = """
import os, lightning

class Killer(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.current_epoch == 9:
            os._exit(9)
"""


def with_this_folder():
    folders = [os.getcwd(), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(folders)}


def test_a_killed_run_resumes_to_the_same_model(train, data, expected):
    Path("killer.py").write_text(KILLER)
    command = [sys.executable, SCRIPT, *arguments(SHORT), "--trainer.callbacks+=killer.Killer"]
    assert subprocess.run(command, env=with_this_folder(), timeout=600).returncode == 9
    train(SHORT + " --ckpt_path runs/lightning_logs/version_0/checkpoints/latest.ckpt")
    assert_close(saved(1).predict(data), expected.predict(data), rtol=0, atol=1e-9)


def test_sigterm_gives_status_143(data):
    Path("killer.py").write_text(KILLER.replace("os._exit(9)", "os.kill(os.getpid(), 15)"))
    command = [sys.executable, SCRIPT, *arguments(SHORT), "--trainer.callbacks+=killer.Killer"]
    assert subprocess.run(command, env=with_this_folder(), timeout=600).returncode == 143


def test_two_ddp_processes_give_the_same_model(data, expected, run_python, loopback):
    flags = " --trainer.devices 2 --trainer.strategy ddp --data.validation [801,1000]"
    assert run_python(SCRIPT, *arguments(SHORT + flags)).stdout.count("Saved") == 1
    assert_close(saved().predict(data), expected.predict(data), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("config", "kind"), [("iv4", tsi.IV4LSSVM), ("statespace", tsi.StateSpace)]
)
def test_a_config_names_any_model(train, data, config, kind, free_run_nrmse):
    printed = train(f"{config} --data.path plant.csv")
    assert type(saved()) is kind and free_run_nrmse(saved(), data[1000:]) < 0.03
    assert "test         free-run" in printed


@pytest.mark.parametrize(
    "config", ["statespace --model.kind.epochs 14", "iv4 --refine true", "statespace --noise 1"]
)
def test_free_run_training_resumes_to_the_same_model(train, data, config):
    line = f"{config} --data.path plant.csv --data.train [0,400]"
    train(line)
    train(line + " --trainer.max_epochs 3")
    train(line + " --ckpt_path runs/lightning_logs/version_1/checkpoints/latest.ckpt")
    assert saved(2).predict(data).equal(saved(0).predict(data))
    assert saved(1).info["epochs"] == 3 < saved(2).info["epochs"]


def test_the_refinement_after_a_regression_has_checkpoints(train, data):
    train(SHORT + " --refine true")
    train(SHORT + " --ckpt_path runs/lightning_logs/version_0/refine/latest.ckpt")
    assert saved(1).info["refined"] and saved(1).predict(data).equal(saved(0).predict(data))
