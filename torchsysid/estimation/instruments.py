"""Free runs as instruments: signals that follow the outputs, but hold none of their noise."""

from collections.abc import Sequence

import numpy as np
import torch

from torchsysid.data.record import IOData, spans
from torchsysid.dynamics.plant import Plant
from torchsysid.dynamics.runs import guarded_run
from torchsysid.support import ranks
from torchsysid.support.checks import as_array

RUNAWAY = 20  # standard deviations from the mean at which a simulation has diverged


def simulated_records(
    plant: Plant, records: Sequence[IOData], limit: float = RUNAWAY
) -> list[IOData] | None:
    """The records with the plant's free run as their outputs; `None` if that diverges."""
    transition, results, bounded = plant.transition(), [], True
    bounds = plant.output_level, limit * plant.output_spread
    for record in records:
        result = record.with_blank_outputs()
        result.y.copy_(record.y)
        results.append(result)
        for stretch in record.stretches():
            if stretch.stop - stretch.start <= plant.lead_in:
                continue
            state = as_array(plant.starting_states([record[stretch]]))
            for span in spans(stretch.stop, start=stretch.start + plant.lead_in):
                y, state, _ = guarded_run(
                    transition, state, as_array(record.u[None, span]), *bounds
                )
                result.y[span] = torch.from_numpy(y[0])
                bounded = bounded and bool(np.isfinite(y).all())
    return results if all(ranks.each(bounded)) else None
