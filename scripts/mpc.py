"""Identify the RBFN paper's plant from noisy data, then control the true plant with an MPC.

    python scripts/mpc.py [--plot mpc.png]

The plant has two coupled outputs: y[k+1] = (y2[k], y1[k]) / (1 + y1[k]²) + u[k] + load[k].
The load steps while the loop runs, and the controller is not told. It needs the casadi extra.
"""

import argparse
from typing import Any

import casadi
import numpy as np
import torch

import torchsysid as tsi
from torchsysid.data.plants import coupled
from torchsysid.models.base import DynamicModel
from torchsysid.models.estimator import Estimator

NOISE = 0.05  # of the sensors, during the experiment and under control
LIMIT = 1.0  # on the size of each input
SET_POINTS = np.array([[1.0, 0.5], [-0.3, 0.3], [0.5, -0.5], [-1.0, -1.0]])
HOLD = 100  # samples at each set-point
LOAD, LOAD_FROM = np.array([0.3, -0.2]), 120  # added to the inputs, from this sample on


def identify(seed: int = 0, samples: int = 1500, epochs: int = 40) -> DynamicModel:
    """Excite the plant with random inputs, and fit a model to the noisy response."""
    u = np.random.default_rng(seed).uniform(-LIMIT, LIMIT, (samples, 2))
    data = coupled(u, NOISE, seed)
    model = tsi.NARX(tsi.RBFN(n_centers=12, epochs=epochs), tsi.Lags(y=1, u=1)).fit(data)
    return tsi.refine(model, data, epochs=epochs)


def controller(estimator: Estimator, horizon: int = 8, effort: float = 0.3) -> Any:
    """The MPC, as a function from `(state, last input, set-point)` to the input to apply now."""
    step, problem, model = tsi.export.to_casadi(estimator), casadi.Opti(), estimator.model
    given = [problem.parameter(n) for n in (estimator.n_states, model.n_u, model.n_y)]
    state, last, target = given
    plan, cost = problem.variable(model.n_u, horizon), 0
    for u in casadi.horzsplit(plan):
        y, state = step(state, u)
        cost, last = cost + casadi.sumsqr(y - target) + effort * casadi.sumsqr(u - last), u
    problem.minimize(cost)
    problem.subject_to(problem.bounded(-LIMIT, plan, LIMIT))
    problem.solver("ipopt", {"expand": True, "print_time": False}, {"print_level": 0, "sb": "yes"})
    return problem.to_function("mpc", given, [plan[:, 0]])


@torch.no_grad()
def close_loop(estimator: Estimator, targets: np.ndarray, seed: int = 1) -> tsi.IOData:
    """Control the true plant from its noisy sensors. Returns the inputs and the true outputs."""
    mpc, u, first = controller(estimator), np.zeros_like(targets), estimator.model.warmup
    load = np.outer(np.arange(len(u)) >= LOAD_FROM, LOAD)
    state = estimator.initial_state(coupled(u[:first], NOISE, seed))
    for k in range(first, len(u)):
        u[k] = mpc(state.numpy(), u[k - 1], targets[k]).full()[:, 0]
        measured = coupled((u + load)[: k + 1], NOISE, seed).y[k]
        state = estimator.update(state, u[k], measured)
    return tsi.IOData(u=u, y=coupled(u + load).y)


def settled_errors(run: tsi.IOData, targets: np.ndarray) -> np.ndarray:
    """The tracking errors over the last 40% of each set-point, `(set-points, samples, outputs)`."""
    return (run.y.numpy() - targets).reshape(-1, HOLD, run.n_y)[:, HOLD * 6 // 10 :]


def plot(run: tsi.IOData, targets: np.ndarray, path: str) -> None:
    """Draw the outputs against their set-points, above the inputs."""
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    top.plot(run.y.numpy(), label=run.output_names)
    top.plot(targets, "k:", drawstyle="steps-post")
    bottom.plot(run.u.numpy(), label=run.input_names, drawstyle="steps-post")
    bottom.set_xlabel("sample")
    top.legend()
    bottom.legend()
    figure.savefig(path)


def main() -> None:
    """Run the example and print the tracking errors."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0, help="for the experiment and the noise")
    parser.add_argument("--time-constant", type=float, help="in samples; inf shows the offset")
    parser.add_argument("--plot", metavar="FILE", help="draw the closed loop into this image")
    arguments = parser.parse_args()

    targets = SET_POINTS.repeat(HOLD, 0)
    estimator = identify(arguments.seed).estimator(arguments.time_constant)
    run = close_loop(estimator, targets, arguments.seed + 1)
    for target, errors in zip(SET_POINTS, settled_errors(run, targets), strict=True):
        offset, rms = np.abs(errors.mean(0)).max(), np.sqrt(np.mean(errors**2))
        print(f"set-point {target[0]:5.1f} {target[1]:5.1f}   offset {offset:.3f}   RMS {rms:.3f}")
    if arguments.plot:
        plot(run, targets, arguments.plot)


if __name__ == "__main__":
    main()
