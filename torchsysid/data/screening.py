"""The one place where samples are set aside as sensor faults.

A sample is a spike only if it has the shape of one, no event in the inputs or outputs explains it
at any lag, and the fitted model does not predict it either.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.coincidence import Place, explained
from torchsysid.data.gaps import count_missing
from torchsysid.data.marks import without_marks
from torchsysid.data.record import IOData, spans
from torchsysid.data.spikes import find_suspects
from torchsysid.errors import DataError, DivergenceError
from torchsysid.support import ranks
from torchsysid.support.checks import as_array

SPIKE = np.dtype([("record", int), ("row", int), ("output", int), ("exceeds", float)])
PREDICTED = 0.5  # a model explains a suspect if it predicts more than this share of its excess
REVIEWED, LEAD_IN = 16_384, 1024  # samples that are predicted at once, and that start each run


@dataclass(frozen=True)
class Screened:
    """Recordings, and the spikes in their outputs.

    Attributes:
        measured: The recordings, with their spikes but without a logger's marks.
        spikes: An array of `SPIKE`.
    """

    measured: list[IOData]
    spikes: np.ndarray

    @cached_property
    def clean(self) -> list[IOData]:
        """The recordings with the spikes as missing samples."""
        records = list(self.measured)
        for index in np.unique(self.spikes["record"]):
            own = self.spikes[self.spikes["record"] == index]
            records[index] = self.measured[index].with_blank_outputs()
            records[index].y.copy_(self.measured[index].y)
            records[index].y[own["row"].tolist(), own["output"].tolist()] = torch.nan
        return records

    def counts(self) -> dict[str, int]:
        """The `missing` samples and the `spikes` of all ranks, for a model's `info`."""
        own = {"missing": sum(map(count_missing, self.measured)), "spikes": len(self.spikes)}
        return {name: sum(ranks.each(count)) for name, count in own.items()}

    @torch.no_grad()
    def reviewed(self, predict: Callable[[IOData], Tensor]) -> Screened:
        """Without the suspects that a fitted model's `predict` explains."""
        misses = np.full(len(self.spikes), np.inf)
        rows, outputs = self.spikes["row"], self.spikes["output"]
        for index in np.unique(self.spikes["record"]):
            record, in_record = self.clean[index], self.spikes["record"] == index
            for stretch in record.stretches():
                for span in spans(stretch.stop, REVIEWED, stretch.start):
                    own = np.flatnonzero(in_record & (span.start <= rows) & (rows < span.stop))
                    if not len(own):
                        continue
                    with suppress(DataError, DivergenceError):  # then it explains nothing here
                        start = max(span.start - LEAD_IN, stretch.start)
                        predicted = as_array(predict(record[start : span.stop]))
                        first = span.stop - len(predicted)
                        own = own[rows[own] >= first]
                        errors = as_array(self.measured[index].y[first : span.stop]) - predicted
                        misses[own] = errors[rows[own] - first, outputs[own]]
        kept = np.abs(misses) > (1 - PREDICTED) * np.abs(self.spikes["exceeds"])
        return self if kept.all() else Screened(self.measured, self.spikes[kept])


def screen(records: Sequence[IOData], despike: bool = True) -> Screened:
    """Find the marks and the spikes; with `despike=False`, take the recordings as they are."""
    if not despike:
        return Screened(list(records), np.zeros(0, SPIKE))
    measured = [without_marks(record) for record in records]
    suspected = Screened(measured, _suspects(measured))
    suspects = suspected.spikes
    real = np.zeros(len(suspects), bool)
    for output in np.unique(suspects["output"]):
        own = suspects["output"] == output
        place = Place(suspects["record"][own], suspects["row"][own])
        real[own] = explained(suspected.clean, place, output)
    return Screened(measured, suspects[~real]) if real.any() else suspected


def _suspects(records: Sequence[IOData]) -> np.ndarray:
    found = []
    for index, record in enumerate(records):
        for stretch in record.stretches():
            for span in spans(stretch.stop, start=stretch.start):
                u, y = as_array(record.u[span]), as_array(record.y[span])
                for output in range(record.n_y):
                    rows, exceeds = find_suspects(y[:, output], u)
                    pairs = zip(rows + span.start, exceeds, strict=True)
                    found += [(index, row, output, excess) for row, excess in pairs]
    return np.array(found, SPIKE)
