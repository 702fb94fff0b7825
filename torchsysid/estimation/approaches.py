"""Easier data to train on first, where a strong nonlinearity would trap the free-run error."""

from collections.abc import Sequence

import numpy as np

from torchsysid.data.pieces import cut
from torchsysid.data.record import IOData

LEVEL_PIECE = 4096  # samples over which the inputs' amplitude is measured
LOUDER = 2.0  # the ratio of amplitudes from one level to the next
SHORT_RUNS = (64, 256)  # samples; so short a run cannot drift far out of phase
SHORT_SAMPLES = 8192  # of all the short runs of one stage


def ever_louder(records: Sequence[IOData], lead_in: int) -> list[list[IOData]]:
    """The quietest pieces, then those and the next louder ones, and so on, short of all.

    There are none if the inputs keep to one level.
    """
    pieces = cut(records, lead_in, LEVEL_PIECE)
    variances = np.array([piece.u.var(0, correction=0).tolist() for piece in pieces])
    amplitudes = np.sqrt((variances / (variances.mean(0) + 1e-300)).mean(1))
    stages, limit = [], LOUDER * amplitudes[amplitudes > 0].min(initial=np.inf)
    while limit < amplitudes.max():
        stages.append([p for p, size in zip(pieces, amplitudes, strict=True) if size <= limit])
        limit = LOUDER * amplitudes[amplitudes > limit].min()
    return stages


def ever_longer(records: Sequence[IOData], lead_in: int) -> list[list[IOData]]:
    """Short runs, each from a state of its own, and then longer ones."""
    return [cut(records, lead_in, length, SHORT_SAMPLES) for length in SHORT_RUNS]
