"""The cost of training, in nominal seconds on one core. It needs no clock."""

import math
from collections.abc import Sequence

import numpy as np

from torchsysid.data.record import IOData
from torchsysid.dynamics.plant import Plant
from torchsysid.selection import tuning


def budget_for(records: Sequence[IOData]) -> float:
    """What the search and the final fit may spend."""
    values = sum(map(len, records)) * records[0].n_y
    return float(np.interp(math.log10(values), tuning.BUDGET_AT, tuning.BUDGET))


def epoch_work(plant: Plant, samples: int) -> float:
    """Of one free-run epoch."""
    size, wiring = plant.n_parameters, plant.wiring()
    chained = wiring.n_results * (wiring.live + tuning.RECURSION_EXTRA) * size
    gram = plant.n_y * size**2
    each_sample = tuning.SAMPLE_WORK + chained * tuning.RECURSION_WORK + gram * tuning.GRAM_WORK
    work = tuning.EPOCH_WORK + size**3 * tuning.SOLVE_WORK + samples * each_sample
    return work * tuning.WHITENING_FACTOR if plant.disturbance.with_plant else work
