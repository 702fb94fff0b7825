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
    size, transition = plant.n_parameters, plant.transition()
    chained, gram = transition.couplings * size, plant.n_y * size**2
    if transition.has_normal_matrix and not plant.disturbance.with_plant:
        chained, gram = 0, (transition.live * (plant.n_u + tuning.FILTERED_EXTRA)) ** 2
    each_sample = tuning.SAMPLE_WORK + chained * tuning.RECURSION_WORK + gram * tuning.GRAM_WORK
    work = tuning.EPOCH_WORK + size**3 * tuning.SOLVE_WORK + samples * each_sample
    return work * tuning.WHITENING_FACTOR if plant.disturbance.with_plant else work
