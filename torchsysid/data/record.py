"""One recording of a plant's inputs and outputs."""

import copy
import math
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.resampling import resampled
from torchsysid.errors import DataError, SettingError
from torchsysid.support.checks import as_columns, require_finite, require_positive
from torchsysid.support.devices import require_float64

Names = tuple[str, ...]
BLOCK = 1 << 18  # samples handled at once by a pass over a record


class IOData:
    """Evenly sampled inputs and outputs. NaN marks a missing sample.

    The arrays are copied, except `np.memmap` arrays, which stay on disk.

    Args:
        u: Inputs, `(T,)` or `(T, n_u)`, or `None` for a time series.
        y: Outputs, `(T,)` or `(T, n_y)`.
        dt: Sample time, if known.
        inputs: Input names. pandas objects bring their own.
        outputs: Output names.
    """

    def __init__(
        self,
        *,
        u: Any = None,
        y: Any,
        dt: float | None = None,
        inputs: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> None:
        require_positive("dt", dt)
        self.dt = None if dt is None else float(dt)
        self.on_disk = isinstance(y, np.memmap)
        self.y = _signal(y, "y")
        self.u = self.y.new_empty(len(self.y), 0) if u is None else _signal(u, "u")
        self.u = self.u.to(self.y.device)
        if len(self.u) != len(self.y):
            raise DataError(
                f"u and y differ in length: shapes {tuple(self.u.shape)} and "
                f"{tuple(self.y.shape)}. Both must be (time, channel) over the same samples; "
                "trim one, or transpose it if time runs along its columns."
            )
        if not self.y.numel():
            raise DataError(f"y is empty, with shape {tuple(self.y.shape)}.")
        self._name(
            labels(u) if inputs is None else inputs, labels(y) if outputs is None else outputs
        )
        require_finite(self.u, "u", self.input_names, allow_nan=True)
        require_finite(self.y, "y", self.output_names, allow_nan=True)

    def _name(self, inputs: Sequence[str] | None, outputs: Sequence[str] | None) -> None:
        self.input_names = _names(inputs, "u", self.n_u)
        self.output_names = _names(outputs, "y", self.n_y)
        names = self.input_names + self.output_names
        if len(set(names)) < len(names):
            raise DataError(f"Channel names must differ from each other, got {names}.")

    @property
    def n_u(self) -> int:
        """The number of inputs."""
        return self.u.shape[1]

    @property
    def n_y(self) -> int:
        """The number of outputs."""
        return self.y.shape[1]

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, samples: slice) -> Self:
        if not isinstance(samples, slice) or (samples.step or 1) < 0:
            raise DataError(f"Index IOData with a forward slice like data[:100], got {samples!r}.")
        part = self.with_signals(self.u[samples], self.y[samples])
        part.dt = self.dt and self.dt * (samples.step or 1)
        return part

    def __repr__(self) -> str:
        return (
            f"IOData({len(self)} samples, inputs={list(self.input_names)}, "
            f"outputs={list(self.output_names)}, dt={self.dt})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # nothing in the package writes to a record

    def with_signals(self, u: Tensor, y: Tensor) -> Self:
        """A record with these names and `dt` around other tensors, neither copied nor checked."""
        other = copy.copy(self)
        other.u, other.y = u, y
        return other

    def to(self, device: torch.device | str | None) -> Self:
        """The same record on another device."""
        if device is None:
            return self
        require_float64(device, 'Pass device="cpu".')
        other = self.with_signals(self.u.to(device), self.y.to(device))
        other.on_disk = self.on_disk and other.y.is_cpu
        return other

    def rename(
        self, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None
    ) -> Self:
        """The same record with its channels, in their present order, under other names."""
        other = copy.copy(self)
        other._name(inputs or self.input_names, outputs or self.output_names)
        return other

    def select(
        self, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None
    ) -> Self:
        """The record with only these channels, in this order. An output may become an input.

        A side that is left out keeps its channels, apart from those named on the other side.
        """
        named = [[side] if isinstance(side, str) else side for side in (inputs, outputs)]
        taken = [name for side in named if side is not None for name in side]
        inputs, outputs = (
            [name for name in present if name not in taken] if side is None else list(side)
            for side, present in zip(named, (self.input_names, self.output_names), strict=True)
        )
        names = self.input_names + self.output_names
        columns = dict(zip(names, [*self.u.T, *self.y.T], strict=True))
        if absent := [name for name in taken if name not in columns]:
            raise DataError(f"There is no channel {absent[0]!r}. The channels are {list(names)}.")
        if not outputs:
            raise DataError("A record needs at least one output. Name it with outputs=.")
        y = torch.stack([columns[name] for name in outputs], 1)
        u = torch.stack([columns[name] for name in inputs], 1) if inputs else y[:, :0]
        other = self.with_signals(u, y)
        other.on_disk = False
        other._name(inputs, outputs)
        return other

    def resample(self, dt: float) -> Self:
        """The record at another sample time, from the same first sample. Gaps stay missing.

        A longer `dt` first removes what would alias. Inputs and outputs pass the same filter,
        which shifts neither.
        """
        if dt is None or self.dt is None:
            raise SettingError("resample needs the new dt, and a record that was given its own.")
        require_positive("dt", dt)
        if math.isclose(dt, self.dt, rel_tol=1e-9):
            return self
        if dt > self.dt * (len(self) - 1):
            raise SettingError(
                f"dt={dt:g} is longer than the record, {len(self)} samples at dt={self.dt:g}."
            )
        signals = resampled(torch.cat([self.u, self.y], 1).numpy(force=True), dt / self.dt)
        names = {"inputs": self.input_names, "outputs": self.output_names}
        other = type(self)(u=signals[:, : self.n_u], y=signals[:, self.n_u :], dt=dt, **names)
        return other.to(self.y.device)

    def with_blank_outputs(self) -> Self:
        """The same inputs with outputs yet to be filled in; on disk if this record is."""
        if not self.on_disk:
            return self.with_signals(self.u, torch.empty_like(self.y))
        with tempfile.TemporaryFile() as file:
            return self.with_signals(
                self.u, torch.from_numpy(np.memmap(file, "f8", shape=self.y.shape))
            )

    def matched(self, inputs: Sequence[str], outputs: Sequence[str], dt: float | None) -> Self:
        """This record with its channels in the given order, after checking names and `dt`."""
        if self.dt and dt and not math.isclose(self.dt, dt, rel_tol=1e-3):
            raise DataError(
                f"Expected the sample time dt={dt:g}, got dt={self.dt:g}. "
                f"Resample it, with data.resample({dt:g})."
            )
        other = self.with_signals(
            by_name(self.u, self.input_names, inputs, "u"),
            by_name(self.y, self.output_names, outputs, "y"),
        )
        other.input_names, other.output_names = tuple(inputs), tuple(outputs)
        return other

    def stretches(self) -> list[slice]:
        """The runs of samples in which no input is missing."""
        if not self.u.sum().isnan():
            return [slice(0, len(self))]
        present = np.r_[False, ~self.u.isnan().any(1).numpy(force=True), False]
        edges = np.flatnonzero(np.diff(present)).tolist()
        return [slice(*pair) for pair in zip(edges[::2], edges[1::2], strict=True)]


Records = IOData | Sequence[IOData]


def as_records(data: Records) -> list[IOData]:
    """One or several recordings as a list, with channels in the order of the first."""
    records = list(data) if isinstance(data, list | tuple) else [data]
    checked = [record for record in records if isinstance(record, IOData)]
    if not checked or len(checked) < len(records):
        raise DataError(
            f"Expected IOData or a list of IOData, got {type(data).__name__}. "
            "Wrap arrays as tsi.IOData(u=u, y=y)."
        )
    dt = next((record.dt for record in checked if record.dt), None)
    return [r.matched(checked[0].input_names, checked[0].output_names, dt) for r in checked]


def spans(length: int, size: int = BLOCK, start: int = 0) -> Iterator[slice]:
    """Cut `start:length` into consecutive slices of at most `size`."""
    return (slice(at, min(at + size, length)) for at in range(start, length, size))


def labels(values: Any) -> Names | None:
    """The channel names that a pandas object carries."""
    if not hasattr(values, "to_numpy"):
        return None
    found = list(values.columns) if hasattr(values, "columns") else [getattr(values, "name", None)]
    return tuple(map(str, found)) if all(isinstance(name, str) for name in found) else None


def by_name(values: Tensor, have: Sequence[str] | None, want: Sequence[str], side: str) -> Tensor:
    """Order the channels of `values` as `want`. Unnamed channels go by position."""
    kind = "input" if side == "u" else "output"
    if values.shape[-1] != len(want):
        raise DataError(
            f"Expected {len(want)} {kind} channels {list(want)}, got shape {tuple(values.shape)}. "
            "Arrays are (time, channel); transpose if time runs along the columns."
        )
    if have is None or tuple(have) == tuple(want):
        return values
    if set(have) == set(want):
        return values[..., [list(have).index(name) for name in want]]
    if _names(None, side, len(want)) in (tuple(have), tuple(want)):
        return values
    raise DataError(
        f"Expected the {kind}s {list(want)}, got {list(have)}. If they are the same signals, "
        f"use data.rename({kind}s={list(want)})."
    )


def _signal(values: Any, what: str) -> Tensor:
    mapped = isinstance(values, np.memmap) and values.dtype in (np.float32, np.float64)
    if mapped and values.ndim in (1, 2) and values.flags.aligned and min(values.strides) > 0:
        with warnings.catch_warnings(action="ignore"):  # torch objects to read-only memory
            signal = torch.from_numpy(values if values.ndim == 2 else values[:, None])
    else:
        with torch.inference_mode(False):
            signal = as_columns(values, what).detach()
            if isinstance(values, Tensor):
                signal = signal.clone(memory_format=torch.contiguous_format)
    if signal.shape[1] > max(len(signal), 16):
        raise DataError(
            f"{what} has shape {tuple(signal.shape)}: more channels than samples. "
            f"Arrays are (time, channel); transpose it with {what}.T."
        )
    return signal


def _names(given: Sequence[str] | None, side: str, count: int) -> Names:
    if given is None:
        return (side,) if count == 1 else tuple(f"{side}{i + 1}" for i in range(count))
    names = (given,) if isinstance(given, str) else tuple(map(str, given))
    if len(names) != count:
        raise DataError(f"{side} has {count} channels, but {len(names)} names: {list(names)}.")
    return names
