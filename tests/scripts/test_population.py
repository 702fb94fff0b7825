import json
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.signal import lfilter

import torchsysid as tsi

FOLDER = Path(__file__).parents[2] / "scripts" / "population"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)


@pytest.mark.parametrize("seed", range(19))
def test_each_kind_and_experiment_repeats_and_its_equations_explain_it(seed):
    from draws import Draw
    from truth import reference_error

    draw = Draw(seed)
    np.testing.assert_array_equal(draw.train.y, Draw(seed).train.y)
    assert 1 <= draw.train.n_u <= 6 and 1 <= draw.train.n_y <= 3
    assert reference_error(draw) < (0.2 if draw.experiment.disturbance else 0.02)


def test_the_true_error_is_the_open_loop_one():
    from draws import Draw
    from truth import model_error

    draw = Draw(27)
    (_, feed_delay), p = draw.plant.delays, draw.plant.parameters
    pole = np.exp(-1 / p["lag"])
    u = np.random.default_rng(0).uniform(-1, 1, (3000, draw.train.n_u))
    drive = u[:, 0] + lfilter([0] * feed_delay + [p["feed"]], [1], u[:, 1])
    y = lfilter([0, 1 - pole], [1, -pole], drive)[:, None]
    lags = tsi.Lags(y=1, u={"u1": [1], "u2": [feed_delay + 1]})
    for gain, expected in ((1, 0), (1.2, 0.2)):
        model = tsi.NARX(tsi.RBFN(n_centers=0, epochs=0), lags).fit(draw.data(u, gain * y))
        assert model_error(draw, model) == pytest.approx(expected, abs=0.01)


def test_the_command_keeps_results_and_compares_versions(run_python, tmp_path):
    arguments = "--seeds", 41, "--workers", 1, "--out", tmp_path, "--baseline", sys.executable
    done = run_python(FOLDER, *arguments)
    (result,) = (json.loads(path.read_text()) for path in tmp_path.glob("*/41.json"))
    assert result["error"] < 0.1 and done.stderr.count("a few steps") == 1
    assert "| a few steps | 1 | 1 | 0 | 0 | 1 |" in done.stdout
