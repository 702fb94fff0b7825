"""Regression rows, served a block at a time so that the whole matrix need never exist."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.lags import Tap
from torchsysid.data.record import IOData, spans
from torchsysid.data.scaling import Scaling
from torchsysid.errors import DataError
from torchsysid.support import ranks
from torchsysid.support.checks import as_columns, require_finite
from torchsysid.support.devices import require_float64

PREVIEW = 8192


class Block(NamedTuple):
    """Regressors `X`, targets `Y` and, for an IV fit, instruments `Z`."""

    X: Tensor
    Y: Tensor
    Z: Tensor | None = None

    def map(self, function: Any) -> Block:
        """Apply `function` to each matrix."""
        return Block(*(function(part) for part in self if part is not None))

    def complete(self) -> Tensor:
        """For each row, whether it holds no NaN."""
        return ~torch.cat([part for part in self if part is not None], 1).isnan().any(1)

    @staticmethod
    def join(blocks: Sequence[Block]) -> Block:
        """Stack blocks on top of each other."""
        if len(blocks) == 1:
            return blocks[0]
        return Block(*(torch.cat(p) for p in zip(*blocks, strict=True) if p[0] is not None))


class Rows(ABC):
    """This rank's rows. `len` counts incomplete ones too, which are never served.

    Attributes:
        names: The regressors' names, where they have any.
        feedback: How many of the leading regressors are past outputs.
    """

    names: Sequence[str] = ()
    feedback: int = 0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def blocks(self, size: int) -> Iterator[Block]:
        """All rows, at most `size` at a time."""

    @abstractmethod
    def take(self, positions: Tensor) -> Block:
        """The rows at ascending `positions`."""

    @cached_property
    def _counts(self) -> list[int]:
        return ranks.each(len(self))

    @property
    def total(self) -> int:
        """The number of rows on all ranks."""
        return sum(self._counts)

    def positions(self, size: int, seed: int = 0) -> Tensor:
        """This rank's part of a random draw of `size` rows, however the rows are shared out."""
        if size >= self.total:
            return torch.arange(len(self))
        drawn = np.sort(np.random.default_rng(seed).choice(self.total, size, replace=False))
        drawn -= sum(self._counts[: ranks.rank()])
        return torch.from_numpy(drawn[(drawn >= 0) & (drawn < len(self))])

    def sample(self, size: int, seed: int = 0) -> Block:
        """At most `size` rows in their order, the same on every rank."""
        block = self.take(self.positions(size, seed)).map(ranks.joined)
        if not len(block.X):
            raise DataError(
                "Every regressor row touches a missing sample. Use fewer lags or, if an output is "
                "measured more slowly than the rest, a model's own fit or tsi.identify."
            )
        return block

    @cached_property
    def preview(self) -> Block:
        """A sample that is large enough for statistics."""
        return self.sample(PREVIEW)

    def scaled(self, features: Scaling, targets: Scaling) -> Rows:
        """These rows in other units."""
        return _ScaledRows(self, features, targets)


class MatrixRows(Rows):
    """Rows held in memory."""

    def __init__(self, block: Block) -> None:
        self.block = block

    @classmethod
    def checked(cls, X: Any, Y: Any, Z: Any = None, device: Any = None) -> MatrixRows:
        """Rows from a caller's arrays."""
        require_float64(device, 'Pass device="cpu".')
        parts: list[Tensor] = []
        for name, values in (("X", X), ("Y", Y), ("instruments", Z))[: 2 if Z is None else 3]:
            part = as_columns(values, name).detach().to(parts[0].device if parts else device)
            require_finite(part, name)
            parts.append(part)
        shapes = [tuple(part.shape) for part in parts]
        if shapes[0][0] != shapes[1][0] or not parts[0].numel() or not parts[1].numel():
            raise DataError(
                f"X and Y must be (samples, features) and (samples, outputs), with equally many "
                f"samples, got {shapes[0]} and {shapes[1]}. Is one of them transposed or empty?"
            )
        if Z is not None and shapes[2] != shapes[0]:
            raise DataError(f"instruments must have X's shape {shapes[0]}, got {shapes[2]}.")
        return cls(Block(*parts))

    def __len__(self) -> int:
        return len(self.block.X)

    def blocks(self, size: int) -> Iterator[Block]:
        for span in spans(len(self), size):
            yield self.block.map(lambda part, span=span: part[span])

    def take(self, positions: Tensor) -> Block:
        if len(positions) == len(self):
            return self.block
        return self.block.map(lambda part: part[positions])


class LaggedRows(Rows):
    """Standardised rows cut from recordings; none spans two of them or touches a gap.

    Args:
        records: The recordings.
        taps: The regressors.
        scaling: Of the outputs, then the inputs.
        names: Of the regressors.
        instruments: For each recording, one whose regressors serve as instruments.
    """

    def __init__(
        self,
        records: Sequence[IOData],
        taps: Sequence[Tap],
        scaling: Scaling,
        names: Sequence[str] = (),
        instruments: Sequence[IOData] | None = None,
    ) -> None:
        self.taps, self.names = taps, names
        self.reach = max(tap.lag for tap in taps)
        self.feedback = sum(tap.channel < records[0].n_y for tap in taps)
        self.features = scaling.pick([tap.channel for tap in taps])
        self.targets = scaling.pick(slice(records[0].n_y))
        partners: Sequence[Any] = instruments or [None for _ in records]
        pairs = zip(records, partners, strict=True)
        self.pairs = [pair for pair in pairs if len(pair[0]) > self.reach]
        if not self.pairs:
            raise DataError(
                f"The record is shorter than the lags: a lag of {self.reach} needs at least "
                f"{self.reach + 1} samples, got {max(map(len, records))}. Use shorter lags, and "
                "check that the arrays are (time, channel)."
            )

    def __len__(self) -> int:
        return sum(len(record) - self.reach for record, _ in self.pairs)

    def blocks(self, size: int) -> Iterator[Block]:
        for record, instrument in self.pairs:
            for span in spans(len(record), size, self.reach):
                yield self._cut(record, instrument, span)

    def take(self, positions: Tensor) -> Block:
        if len(positions) == len(self):
            return Block.join(list(self.blocks(len(self))))
        blocks = []
        for record, instrument in self.pairs:
            count = len(record) - self.reach
            times = positions[(positions >= 0) & (positions < count)] + self.reach
            blocks.append(self._cut(record, instrument, times))
            positions = positions - count
        return Block.join(blocks)

    def sequence(self, index: int, size: int) -> Iterator[Block]:
        """One of the `pairs`' rows in the order of time, incomplete ones too, `size` at a time."""
        record, instrument = self.pairs[index]
        for span in spans(len(record), size, self.reach):
            yield self._with_gaps(record, instrument, span)

    def _with_gaps(self, record: IOData, instrument: IOData | None, times: slice | Tensor) -> Block:
        X = self.features.apply(lagged(record, self.taps, times))
        Z = self.features.apply(lagged(instrument, self.taps, times)) if instrument else None
        return Block(X, self.targets.apply(record.y[times]), Z)

    def _cut(self, record: IOData, instrument: IOData | None, times: slice | Tensor) -> Block:
        block = self._with_gaps(record, instrument, times)
        parts = [part for part in block if part is not None]
        if not torch.stack([part.sum() for part in parts]).sum().isnan():
            return block
        complete = block.complete()
        return block.map(lambda part: part[complete])


def lagged(record: IOData, taps: Sequence[Tap], times: slice | Tensor) -> Tensor:
    """The regressors of `record` at `times`, in physical units and with any NaN left in."""
    columns = []
    for channel, lag in taps:
        signal = record.y[:, channel] if channel < record.n_y else record.u[:, channel - record.n_y]
        at = slice(times.start - lag, times.stop - lag) if isinstance(times, slice) else times - lag
        columns.append(signal[at])
    return torch.stack(columns).T


class _ScaledRows(Rows):
    def __init__(self, rows: Rows, features: Scaling, targets: Scaling) -> None:
        self.rows, self.features, self.targets = rows, features, targets
        self.names, self.feedback = rows.names, rows.feedback

    def __len__(self) -> int:
        return len(self.rows)

    def blocks(self, size: int) -> Iterator[Block]:
        return map(self._convert, self.rows.blocks(size))

    def take(self, positions: Tensor) -> Block:
        return self._convert(self.rows.take(positions))

    def _convert(self, block: Block) -> Block:
        Z = None if block.Z is None else self.features.apply(block.Z)
        return Block(self.features.apply(block.X), self.targets.apply(block.Y), Z)
