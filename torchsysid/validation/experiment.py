"""What a recording's inputs can show of a plant: how they moved, and whether a loop was closed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchsysid.data.feedback import Feedback, find_feedback
from torchsysid.data.record import IOData, spans
from torchsysid.support.checks import as_array

RESOLUTION = 12  # values within this fraction of an input's range are one level
COVERED = 0.98  # of the samples; the rest may be on their way from one level to another
SAMPLED = 4096  # values of each block of a record, from which the levels are counted
SWITCHINGS = 6  # from which an input that is only ever 0 or 1 counts as a switch


class Excitation(NamedTuple):
    """How one input moved.

    Attributes:
        levels: How many it took, up to about 12; 1 if it never moved.
        switch: Whether it is an on/off signal, which has nothing between its levels.
    """

    input: str
    levels: int
    switch: bool


class Experiment(NamedTuple):
    """The excitation of each input, and those that were under feedback."""

    excitation: list[Excitation]
    feedback: list[Feedback]

    @classmethod
    def of(cls, records: Sequence[IOData]) -> Experiment:
        """Examine recordings whose spikes are marked as missing."""
        inputs = range(records[0].n_u)
        return cls([_excitation(records, index) for index in inputs], find_feedback(records))

    @classmethod
    def from_lists(cls, lists: Any) -> Experiment:
        """From its JSON form."""
        return cls([Excitation(*row) for row in lists[0]], [Feedback(*row) for row in lists[1]])


def _excitation(records: Sequence[IOData], index: int) -> Excitation:
    samples, switchings, binary = [np.zeros(0)], 0, True
    for record in records:
        for span in spans(len(record)):
            block = as_array(record.u[span, index])
            block = block[~np.isnan(block)]
            if len(block):
                samples += [block[:: (len(block) // SAMPLED) | 1], np.r_[block.min(), block.max()]]
                switchings += int(np.count_nonzero(np.diff(block)))
                binary = binary and bool(((block == 0) | (block == 1)).all())
    levels = _count_levels(np.sort(np.concatenate(samples)))
    return Excitation(records[0].input_names[index], levels, binary and switchings >= SWITCHINGS)


def _count_levels(values: np.ndarray) -> int:
    """How many narrow intervals it takes to cover nearly all of the ascending values."""
    if not len(values) or np.ptp(values) <= 1e-12 * np.abs(values).max():
        return 1
    width, allowed, count = np.ptp(values) / RESOLUTION, (1 - COVERED) * len(values), 0
    while len(values) > allowed:
        ends = np.searchsorted(values, values + width, "right")
        fullest = int(np.argmax(ends - np.arange(len(values))))
        values, count = np.delete(values, slice(fullest, ends[fullest])), count + 1
    return max(count, 2)
