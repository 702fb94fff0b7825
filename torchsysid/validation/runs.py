"""Running a model over records that have gaps, without raising if it diverges."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsysid.data.pieces import cut
from torchsysid.data.record import IOData
from torchsysid.dynamics.prediction import Predictor
from torchsysid.dynamics.runs import guarded_run
from torchsysid.errors import DivergenceError
from torchsysid.estimation.sensitivities import Stretch
from torchsysid.models.base import DynamicModel
from torchsysid.support.checks import as_array

WARMUP = 50
RUNAWAY = 1e3  # times the size of the measurements, from which a run has diverged
MOST_PIECES = 32


class Piece(NamedTuple):
    """A stretch without missing inputs, and where it starts in the records laid end to end."""

    start: int
    data: IOData


def default_warmup(model: DynamicModel, records: Sequence[IOData]) -> int:
    """50 samples, or a quarter of a typical stretch if that is less; at least `model.warmup`."""
    lengths = np.sort([0, *(s.stop - s.start for record in records for s in record.stretches())])
    typical = lengths[np.searchsorted(lengths.cumsum(), lengths.sum() / 2)]
    return max(model.warmup, min(WARMUP, int(typical) // 4))


def split(records: Sequence[IOData], warmup: int) -> list[Piece]:
    """The stretches that begin with a measured output, and have another after the warmup."""
    pieces, offset = [], 0
    for record in records:
        for stretch in record.stretches():
            measured = stretch.start + np.flatnonzero(~np.isnan(as_array(record.y[stretch])).all(1))
            if len(measured) and measured[-1] - measured[0] >= warmup:
                first = int(measured[0])
                pieces.append(Piece(offset + first, record[first : stretch.stop]))
        offset += len(record)
    return pieces


def excerpt(records: Sequence[IOData], samples: int, warmup: int) -> list[IOData]:
    """A few long pieces from all over the records, on the CPU, with about `samples` in all."""
    horizon = samples if sum(map(len, records)) <= samples else samples // 4
    spread = [
        IOData(
            u=piece.u.cpu(), y=piece.y.cpu(), inputs=piece.input_names, outputs=piece.output_names
        )
        for piece in cut(records, warmup, horizon, samples)
    ]
    return sorted((piece.data for piece in split(spread, warmup)), key=len)[-MOST_PIECES:]


def first_state(model: DynamicModel, piece: IOData, warmup: int) -> Tensor:
    """The state after a piece's first `warmup` samples; NaN if the model diverges on them."""
    try:
        return model.initial_state(*_startable(model, piece[:warmup], warmup))
    except DivergenceError:
        return model.mean.new_full(model.shifts.shape, torch.nan)


def stretch_of(model: DynamicModel, piece: IOData, warmup: int) -> Stretch:
    """That state, and the samples after it."""
    state = as_array(first_state(model, piece, warmup))
    return Stretch(state, as_array(piece.u[warmup:]), as_array(piece.y[warmup:]))


def run_through(model: DynamicModel, piece: IOData, warmup: int) -> tuple[np.ndarray, Stretch]:
    """The outputs after the warmup, infinite from where the run diverges, and what it ran on.

    The run is free, unless the plant is unstable and needs the measurements fed back.
    """
    state, u, y = stretch = stretch_of(model, piece, warmup)
    correction, bounds = model.disturbance.correction(y[None]), _bounds(model, piece)
    return guarded_run(model.transition(), state[None], u[None], *bounds, correction).y[0], stretch


def run_errors(model: DynamicModel, pieces: Sequence[IOData], warmup: int) -> np.ndarray:
    """The residuals of `run_through` on all pieces, end to end."""
    return np.concatenate(
        [as_array(p.y[warmup:]) - run_through(model, p, warmup)[0] for p in pieces]
    )


def ahead(
    model: DynamicModel, piece: IOData, warmup: int, steps: int, origins: int
) -> tuple[np.ndarray, np.ndarray]:
    """Errors of predictions from the measurements so far; infinite where they diverge.

    Returns:
        The one-step errors after the warmup, and the `(origin, steps, n_y)` errors of runs from
        up to `origins` evenly spread samples. They are NaN beyond the end of the piece.
    """
    u, y = _startable(model, piece, warmup)
    count, skipped = len(piece) - warmup, max(warmup - model.warmup, 0)
    predictor, (level, limit) = Predictor(model, u, y), _bounds(model, piece)
    measured = np.vstack([as_array(piece.y[warmup:]), np.full((steps, model.n_y), np.nan)])

    def errors(starts: np.ndarray, length: int) -> np.ndarray:
        at = starts[:, None] + np.arange(length)
        run = predictor.runs(skipped + starts, length)
        return measured[at] - np.where(np.abs(run - level) < limit, run, np.inf)

    some = np.linspace(0, count - 1, min(origins, count)).astype(int)
    return errors(np.arange(count), 1)[:, 0], errors(some, steps)


def _startable(model: DynamicModel, piece: IOData, warmup: int) -> tuple[Tensor, Tensor]:
    """The signals, extended backwards if the model needs a longer warmup than it is given."""
    u, y, short = piece.u.to(model.mean), piece.y.to(model.mean), max(model.warmup - warmup, 0)
    before = u[:1] if len(u) else model.mean[None, model.n_y :]
    u = torch.cat([before.expand(short, -1), u])
    y = torch.cat([y.new_full((short, model.n_y), torch.nan), y])
    # Outputs that the warmup does not show start from their training mean.
    absent = y[: short + warmup].isnan().all(0)
    if len(y) and model.warmup and (model.outputs_in_state or absent.all()):
        y[0] = torch.where(absent, model.mean[: model.n_y], y[0])
    return u, y


def _bounds(model: DynamicModel, piece: IOData) -> tuple[np.ndarray, np.ndarray]:
    """The outputs' level, and the distance from it at which a run has diverged."""
    level = model.output_level
    size = np.fmax(np.fmax.reduce(np.abs(as_array(piece.y) - level)), model.output_spread)
    return level, RUNAWAY * size
