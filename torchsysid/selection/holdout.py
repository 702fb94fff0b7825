"""Which parts of the training data are held out, and how a model is scored on them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from torchsysid.data.pieces import cut
from torchsysid.data.record import IOData
from torchsysid.data.scaling import Scaling
from torchsysid.errors import DataError
from torchsysid.estimation.criterion import FreeRunCriterion
from torchsysid.estimation.distilling import SHORT
from torchsysid.estimation.refining import CHARGE
from torchsysid.models.base import DynamicModel
from torchsysid.selection import tuning
from torchsysid.selection.recipe import Recipe
from torchsysid.support.checks import as_array

FEWEST_SAMPLES, FEWEST_IN_A_ROW = 24, 12  # that four folds can be made of
# An input repeats if its likeness to itself, after falling under one value, passes the other.
UNLIKE, LIKE = 0.3, 0.97


class Block(NamedTuple):
    """Samples `start:stop` of a record; a run is started from the samples before them."""

    record: IOData
    start: int
    stop: int


class Fold(NamedTuple):
    """Data to train on, the part of it that the search uses, and the blocks left out.

    Attributes:
        seen: Whether the blocks are trained on after all, because the inputs only move in them.
    """

    train: list[IOData]
    excerpt: list[IOData]
    held: list[Block]
    seen: bool


@dataclass(frozen=True)
class Holdout:
    """A long data set has one fold. A short one has several, which cover all of it.

    Under a periodic input, one period counts as the data set, and a block is held out of each.

    Attributes:
        records: The data, without spikes, missing inputs or surplus periods.
        folds: The ways to split it.
        window: The samples that start each scored run.
        scale: The outputs' standard deviations.
        period: Of the inputs, if they repeat.
    """

    records: list[IOData]
    folds: list[Fold]
    window: int
    scale: np.ndarray
    period: int | None

    @classmethod
    def of(cls, data: Sequence[IOData], max_warmup: int | None) -> Holdout:
        """Split the data."""
        records = [record[span] for record in data for span in record.stretches()]
        longest, total = max(map(len, records), default=0), sum(map(len, records))
        if longest < FEWEST_IN_A_ROW or total < FEWEST_SAMPLES:
            raise DataError(
                f"identify needs at least {FEWEST_SAMPLES} samples, {FEWEST_IN_A_ROW} of them "
                f"consecutive; got {total} and {longest}. Check that the arrays are "
                "(time, channel)."
            )
        period, whole = _common_period(records), records
        if period:  # repeats of a held-out stretch would give it away
            wanted = tuning.EXCERPT // len(records)
            records = [r[: period * max(min(len(r), wanted) // period, 1)] for r in records]
            total = sum(map(len, records))
        cycle = period or total
        if total <= (tuning.EXCERPT if period else SHORT):
            edges = np.linspace(0, cycle, tuning.FOLDS + 1).astype(int)
            blocks = [(at + a, at + b) for at in range(0, total, cycle) for a, b in pairwise(edges)]
            folds = [_fold(records, blocks[i :: tuning.FOLDS]) for i in range(tuning.FOLDS)]
        elif period:
            ends, size = range(period, total + 1, period), period // tuning.HELD_OF_PERIOD
            fold = _fold(records, [(end - size, end) for end in ends])
            full = {id(part): record for part, record in zip(records, whole, strict=True)}
            held = [_in_last_period(block, full[id(block.record)], period) for block in fold.held]
            folds = [fold._replace(held=held)]
        else:
            size, middle = min(total // 8, tuning.LONGEST_BLOCK), 3 * total // 8
            folds = [_fold(records, [(middle, middle + size), (total - size, total)])]
        window = min(tuning.WINDOW, longest // FEWEST_IN_A_ROW)
        window = window if max_warmup is None else min(window, max_warmup)
        scale = as_array(Scaling.of([r.y for r in records]).scale)
        return cls(records, folds, window, scale, period)

    @property
    def short(self) -> bool:
        """Whether there are several folds."""
        return len(self.folds) > 1

    @property
    def length(self) -> str:
        """`"short"` or `"long"`, by which some of the `tuning` is looked up."""
        return "short" if self.short else "long"

    @property
    def many_levels(self) -> bool:
        """Whether each input that moves takes enough values to show a curve."""
        counts = [len(u.unique()) for u in torch.cat([record.u for record in self.sample]).T]
        return all(count == 1 or count > tuning.FEW_LEVELS for count in counts)

    @property
    def excerpted(self) -> bool:
        """Whether the search sees only a part of the training data."""
        return self.folds[0].excerpt is not self.folds[0].train

    @property
    def sample(self) -> list[IOData]:
        """A bounded part of the data, for choices that are made once for all folds."""
        return self.records if self.short else self.folds[0].excerpt

    def data(self, fold: int, recipe: Recipe) -> list[IOData]:
        """What the search trains on. Weak modes need much, which a linear model affords in full."""
        train, excerpt, *_ = self.folds[fold]
        if not recipe.many_modes:
            return excerpt
        if recipe.family.linear and not recipe.noise:
            return train
        return cut(train, 0, tuning.LONG_PIECE, tuning.LONG_EXCERPT)

    @property
    def held_outputs(self) -> np.ndarray:
        """The measurements in the blocks, in the order of a candidate's errors."""
        blocks = [block for fold in self.folds for block in fold.held]
        return np.concatenate([as_array(record.y[start:stop]) for record, start, stop in blocks])

    @torch.no_grad()
    def errors(self, model: DynamicModel, fold: Fold) -> np.ndarray:
        """The standardised errors on a fold's blocks, of the kind that the model is trained on.

        They are NaN where a run is starting.
        """
        if model.disturbance.with_plant:
            errors = self.long_run_errors(model, fold, model.disturbance.arma().innovations)
        else:
            errors = self._free_run_errors(model, fold)
        if not fold.seen:
            return errors
        # Errors on training data flatter, by a share that grows with the parameters.
        values = model.n_y * sum(map(len, fold.excerpt))
        return errors * math.exp(min(CHARGE * model.n_parameters / values, 10) / 2)

    @torch.no_grad()
    def long_run_errors(
        self,
        model: DynamicModel,
        fold: Fold,
        filtered: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> np.ndarray:
        """Of runs that start well before each block, where no disturbance can mislead the state."""
        parts = []
        for record, start, stop in fold.held:
            parts.append(np.full((stop - start, model.n_y), np.nan))
            run = record[max(start - max(tuning.RUN_UP, model.ringing) - model.lead_in, 0) : stop]
            scored = min(stop - start, len(run) - max(self.window, model.warmup))
            if scored > 0:
                (errors,) = FreeRunCriterion(model, [run]).errors()
                parts[-1][-scored:] = filtered(errors)[-scored:] / self.scale
        return np.concatenate(parts)

    def _free_run_errors(self, model: DynamicModel, fold: Fold) -> np.ndarray:
        least, parts = max(self.window, model.warmup), []
        is_linear = model.transition().is_linear
        for record, start, stop in fold.held:
            # Modes that ring for long cannot be told apart in a short window.
            n = max(least, min(model.ringing, start))
            parts.append(np.full((stop - start, model.n_y), np.nan))
            # Feedback can pump them up so slowly that only a long run shows it.
            run_up = tuning.RINGING_RUN_UP if model.ringing and not is_linear else 0
            run = record[max(start - n - run_up, 0) : stop]
            too_short = len(run) <= (n if run.n_u else n + tuning.FORECAST)
            if too_short or (n and run.y[:n].isnan().all(0).any()):
                continue
            ahead = (
                model.simulate(run.u, run.y[:n]) if run.n_u else model.predict(run, tuning.FORECAST)
            )
            ahead = ahead[start - stop :]
            parts[-1][-len(ahead) :] = as_array(run.y[-len(ahead) :] - ahead) / self.scale
        return np.concatenate(parts)


def _in_last_period(block: Block, record: IOData, period: int) -> Block:
    """The same part of the period, as late as the untrimmed `record` has it."""
    later = (len(record) - len(block.record)) // period * period
    return Block(record, block.start + later, block.stop + later)


def _common_period(records: Sequence[IOData]) -> int | None:
    period = _period(records[0])
    return period if period and all(_period(r) == period for r in records[1:]) else None


def _period(record: IOData) -> int | None:
    """After how many samples the inputs repeat, if they do and the cycle is not too short."""
    from scipy.fft import irfft, rfft

    u = as_array(record.u[: 10 * tuning.EXCERPT])
    u, n = (u - u.mean(0)) / (u.std(0) + 1e-300), len(u)
    overlap = irfft(np.abs(rfft(u, 2 * n, axis=0)) ** 2, axis=0)[: 2 * n // 3].sum(1)
    power = np.square(u).sum(1)
    energy = (power.cumsum()[::-1] + power[::-1].cumsum()[::-1])[: len(overlap)] / 2
    likeness = overlap / (energy + 1e-9)
    again = np.flatnonzero((likeness > LIKE) & (np.minimum.accumulate(likeness) < UNLIKE))
    if not len(again) or again[0] < tuning.SHORTEST_CYCLE:
        return None
    return int(again[0] + likeness[again[0] : 3 * again[0] // 2].argmax())


def _fold(records: Sequence[IOData], ranges: Sequence[Sequence[int]]) -> Fold:
    """Hold out `ranges`, which count samples through all the records in turn."""
    train, held, offset = [], [], 0
    for record in records:
        at = 0
        for low, high in ranges:
            start, stop = max(low - offset, 0), min(high - offset, len(record))
            if start < stop:
                train.append(record[at:start])
                held.append(Block(record, start, stop))
                at = stop
        train.append(record[at:])
        offset += len(record)
    train = [piece for piece in train if len(piece) > 2]
    # No model could predict the effect of a step that it has never seen the like of.
    moves = _moves(records)
    seen = bool(moves.any() and (_moves(train) <= moves / tuning.MOVES_KEPT).all())
    train = list(records) if seen else train
    small = sum(map(len, train)) <= 2 * tuning.EXCERPT
    return Fold(train, train if small else cut(train, 0, tuning.PIECE, tuning.EXCERPT), held, seen)


def _moves(records: Sequence[IOData]) -> np.ndarray:
    """For each input, the widest range that it covers within one record."""
    return np.max([as_array(record.u.amax(0) - record.u.amin(0)) for record in records], 0)
