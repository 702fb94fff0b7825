"""Identify the RBFN paper's plant from noisy data, then control the true plant with an MPC.

    python scripts/mpc.py [--plot mpc.png]

The plant has two coupled outputs: y[k+1] = (y2[k], y1[k]) / (1 + y1[k]²) + u[k].
It needs the casadi extra.
"""

import argparse
from typing import Any

import casadi
import numpy as np

import torchsysid as tsi
from torchsysid.data.plants import coupled
from torchsysid.models.base import DynamicModel

NOISE = 0.05  # of the sensors, during the experiment and under control
LIMIT = 1.0  # on the size of each input
SET_POINTS = np.array([[1.0, 0.5], [-0.8, 0.3], [0.5, -0.5], [-1.0, -1.0]])
HOLD = 30  # samples at each set-point


def identify(seed: int = 0, samples: int = 1500, epochs: int = 40) -> DynamicModel:
    """Excite the plant with random inputs, and fit a model to the noisy response."""
    u = np.random.default_rng(seed).uniform(-LIMIT, LIMIT, (samples, 2))
    data = coupled(u, NOISE, seed)
    model = tsi.NARX(tsi.RBFN(n_centers=12, epochs=epochs), tsi.Lags(y=1, u=1)).fit(data)
    return tsi.refine(model, data, epochs=epochs)


def controller(model: DynamicModel, horizon: int = 8, effort: float = 0.3) -> Any:
    """The MPC, as a function from `(state, last input, set-point)` to the input to apply now."""
    step, problem = tsi.export.to_casadi(model), casadi.Opti()
    given = [problem.parameter(n) for n in (step.size1_in("state"), model.n_u, model.n_y)]
    state, last, target = given
    plan, cost = problem.variable(model.n_u, horizon), 0
    for u in casadi.horzsplit(plan):
        y, state = step(state, u)
        cost, last = cost + casadi.sumsqr(y - target) + effort * casadi.sumsqr(u - last), u
    problem.minimize(cost)
    problem.subject_to(problem.bounded(-LIMIT, plan, LIMIT))
    problem.solver("ipopt", {"expand": True, "print_time": False}, {"print_level": 0, "sb": "yes"})
    return problem.to_function("mpc", given, [plan[:, 0]])


def close_loop(model: DynamicModel, targets: np.ndarray, seed: int = 1) -> tsi.IOData:
    """Control the true plant from its noisy sensors. Returns the inputs and the true outputs."""
    mpc, u = controller(model), np.zeros_like(targets)
    for k in range(model.warmup, len(targets)):
        measured = coupled(u[:k], NOISE, seed)
        u[k] = mpc(model.initial_state(measured).numpy(), u[k - 1], targets[k]).full()[:, 0]
    return coupled(u)


def settled_errors(run: tsi.IOData, targets: np.ndarray) -> np.ndarray:
    """The RMS tracking error over the second half of each set-point."""
    errors = (run.y.numpy() - targets).reshape(-1, HOLD, run.n_y)[:, HOLD // 2 :]
    return np.sqrt((errors**2).mean((1, 2)))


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
    parser.add_argument("--plot", metavar="FILE", help="draw the closed loop into this image")
    arguments = parser.parse_args()

    targets = SET_POINTS.repeat(HOLD, 0)
    run = close_loop(identify(arguments.seed), targets, arguments.seed + 1)
    for target, error in zip(SET_POINTS, settled_errors(run, targets), strict=True):
        print(f"set-point {target[0]:5.1f} {target[1]:5.1f}   settled RMS error {error:.3f}")
    if arguments.plot:
        plot(run, targets, arguments.plot)


if __name__ == "__main__":
    main()
