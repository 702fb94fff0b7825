"""Cutting recordings into pieces that a free run can cover."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from torchsysid.data.record import IOData
from torchsysid.errors import DataError
from torchsysid.support import ranks

LONGEST = 32_768  # longer records are cut, so that their pieces can run side by side


def cut(
    records: Sequence[IOData], lead_in: int, horizon: int = LONGEST, samples: int | None = None
) -> list[IOData]:
    """Pieces without missing inputs that run for at most `horizon` samples after a `lead_in`.

    With `samples`, an evenly spread choice of them that holds about that many.
    """
    pieces = []
    for record in records:
        for stretch in record.stretches():
            start, stop = stretch.start + lead_in, stretch.stop
            count = max(math.ceil((stop - start) / horizon), 0)
            edges = np.linspace(start, stop, count + 1).astype(int)
            pieces += [record[a - lead_in : b] for a, b in pairwise(edges.tolist())]
    if not pieces:
        raise DataError(f"No stretch of the data without missing inputs is longer than {lead_in}.")

    lengths = ranks.each([len(piece) for piece in pieces])
    on_all_ranks = sum(map(len, lengths))
    if samples is None:
        return pieces
    count = round(on_all_ranks * samples / sum(map(sum, lengths)))
    if count >= on_all_ranks:
        return pieces
    count = max(count, 1)
    chosen = ((np.arange(count) + 0.5) * on_all_ranks / count).astype(int)
    chosen -= sum(map(len, lengths[: ranks.rank()]))
    return [pieces[i] for i in chosen if 0 <= i < len(pieces)]
