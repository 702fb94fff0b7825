"""A test of a trained model on the stretches of its training data in another order.

A model can fit a short record along one narrow path, and lose its way under any other input: it
is locally unstable, or has a second equilibrium. A stable plant forgets how a stretch was entered,
so the measurements in the second half of each stretch still hold after shuffling.

A harder input, mirrored, held twice as long and a little larger, has no measurements to compare
with. It shows whether a model runs away at the edges of its data.
"""

from collections.abc import Sequence

import numpy as np
import torch

from torchsysid.data.pieces import cut
from torchsysid.data.record import IOData
from torchsysid.dynamics.plant import Plant
from torchsysid.dynamics.runs import free_run
from torchsysid.metrics import rms
from torchsysid.support import ranks
from torchsysid.support.checks import as_array

SAMPLES = 5000  # of shuffled stretches
PARTS = 6  # a stretch is this fraction of a record,
LONGEST = 200  # and at most so many samples
LOST = 3.0  # standard deviations, at which errors are clipped
TOLERATED = 1.15  # times the start's error; a start flatters itself by fitting the noise
AMPLIFIED = 1.1  # the harder input's range over the recorded one
FURTHER, MARGIN = 1.5, 0.1  # a run may leave the measured range by FURTHER × the start's + MARGIN


class ShuffledRuns:
    """Compares models with the `start` that they were trained from."""

    def __init__(self, start: Plant, records: Sequence[IOData]) -> None:
        pieces, rng = cut(records, start.lead_in), np.random.default_rng(0)
        lengths = np.array([len(piece) for piece in pieces])
        first, self.scale = pieces[lengths.argmax()], start.output_spread
        # The run begins with a whole piece as it was recorded, from its measured state.
        inputs, outputs = [first.u], [as_array(first.y)]
        while sum(map(len, inputs[1:])) < SAMPLES:
            index = rng.choice(len(pieces), p=lengths / lengths.sum())
            length = int(np.clip(lengths[index] // PARTS, min(20, lengths[index]), LONGEST))
            at = rng.integers(lengths[index] - length + 1)
            stretch = pieces[index][at : at + length]
            inputs.append(stretch.u)
            outputs.append(as_array(stretch.y).copy())
            outputs[-1][: length // 2] = np.nan
        n = max(start.warmup, min(len(first) // 4, 20))
        self.u, self.y0, self.y = torch.cat(inputs), first.y[:n], np.concatenate(outputs)[n:]
        low, high = self.u.amin(0), self.u.amax(0)
        recent = self.u[-SAMPLES:]
        both_ways = torch.cat([recent, low + high - recent])
        self.harder = (low + high) / 2 + AMPLIFIED * (both_ways - (low + high) / 2)
        self.harder = self.harder.repeat_interleave(2, 0)
        self.harder[:n] = self.u[:n]
        self.range = np.fmin.reduce(self.y), np.fmax.reduce(self.y)
        self.start_scores = self._scores(start)

    @np.errstate(invalid="ignore")
    def _scores(self, model: Plant) -> tuple[float, float]:
        """The error after shuffling, and how far the harder run leaves the measured range."""
        run = free_run(model, self.harder, self.y0)
        errors = self.y - free_run(model, self.u, self.y0)
        return self._size(errors), self._size(run - run.clip(*self.range))

    def _size(self, gaps: np.ndarray) -> float:
        return max(ranks.each(float(rms((gaps / self.scale).clip(-LOST, LOST), empty=0).mean())))

    def passes(self, model: Plant) -> bool:
        """Whether the model does about as well as the start, or better."""
        if model.disturbance.with_plant:  # then a start that follows the disturbances seems better
            return True
        (error, escape), (start_error, start_escape) = self._scores(model), self.start_scores
        # A start whose gain is too low stays in range for that reason alone.
        corrected = max(start_error - error, 0)
        in_range = escape <= FURTHER * start_escape + MARGIN + corrected
        return in_range and error <= TOLERATED * start_error
