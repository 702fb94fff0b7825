import math
import runpy
from pathlib import Path
from types import SimpleNamespace

mpc = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "scripts" / "mpc.py"))


def test_the_true_plant_has_no_offset_under_a_load():
    targets, model = mpc.SET_POINTS.repeat(mpc.HOLD, 0), mpc.identify()
    run = mpc.close_loop(model.estimator(), targets)
    errors = mpc.settled_errors(run, targets)
    assert abs(errors.mean(1)).max() < mpc.NOISE / 2
    assert errors.std() < 2 * mpc.NOISE
    assert run.u.abs().max() < mpc.LIMIT + 1e-6

    without_bias = mpc.close_loop(model.estimator(math.inf), targets[: 2 * mpc.HOLD])
    assert abs(mpc.settled_errors(without_bias, targets[: 2 * mpc.HOLD]).mean(1)).max() > 0.1
