import runpy
from pathlib import Path
from types import SimpleNamespace

mpc = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "scripts" / "mpc.py"))


def test_the_true_plant_tracks_its_set_points():
    targets = mpc.SET_POINTS.repeat(mpc.HOLD, 0)
    run = mpc.close_loop(mpc.identify(), targets)
    assert mpc.settled_errors(run, targets).max() < mpc.NOISE
    assert run.u.abs().max() < mpc.LIMIT + 1e-6
