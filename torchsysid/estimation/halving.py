"""Successive halving: train all starts for a few epochs, drop the worse ones, and repeat."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from torchsysid.support.threads import spread

SURVIVING = 4  # one start in so many goes on to the next round


def best_of[P](starts: Sequence[P], train: Callable[[P, int], float], rounds: Sequence[int]) -> P:
    """`train` works in place for each round's epochs, and returns the error."""
    for epochs in rounds:
        errors = list(spread(lambda job: train(*job), [(start, epochs) for start in starts]))
        kept = np.argsort(errors, kind="stable")[: math.ceil(len(starts) / SURVIVING)]
        starts = [starts[i] for i in kept]
    return starts[0]
