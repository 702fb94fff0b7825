"""Runs of a plant on random inputs from all over a range: a record of what it does there."""

import numpy as np
import torch

from torchsysid.data.record import IOData
from torchsysid.dynamics.operating import steady_state
from torchsysid.dynamics.plant import Plant
from torchsysid.errors import SolverError
from torchsysid.support.checks import as_array

HOLDS = (1, 3, 3, 10, 10, 30, 30, 100)  # samples between the steps of each run's inputs
RUNS, LENGTH = 16, 160
SHORTEST = 4  # samples that must be left of a run that is cut off


def probe_runs(plant: Plant, low: np.ndarray, high: np.ndarray) -> list[IOData]:
    """Always the same for one plant, and the range `low` to `high` of its outputs and inputs."""
    rng, n_y, transition = np.random.default_rng(0), plant.n_y, plant.transition()
    width, length = (high - low)[:n_y], plant.lead_in + LENGTH
    runs = []
    # Each input's first levels are evenly spread, so that slow plants visit their whole range too.
    firsts = rng.permuted(np.linspace(low[n_y:], high[n_y:], RUNS), axis=0)
    for hold, first in zip(np.resize(HOLDS, RUNS), firsts, strict=True):
        levels = np.vstack([first, rng.uniform(low[n_y:], high[n_y:], (length, plant.n_u))])
        u = levels[(np.arange(length) - plant.lead_in).clip(0) // hold]
        y = transition.run(_first_state(plant, first, rng)[None], u[None]).y[0]
        inside = (np.abs(y - y[0]) <= width).all(1)  # an integrator or an unstable plant runs off
        count = int(np.logical_and.accumulate(inside).sum())
        if count >= plant.lead_in + SHORTEST:
            runs.append(IOData(u=torch.from_numpy(u[:count]), y=torch.from_numpy(y[:count])))
    return runs


def _first_state(plant: Plant, u: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The steady state; or a typical one, if there is none or no input to move the plant."""
    if plant.n_u:
        try:
            return as_array(steady_state(plant, plant.mean.new_tensor(u)).state)
        except SolverError:
            pass
    level, spread = map(as_array, plant.state_scaling())
    return level + spread * rng.normal()
