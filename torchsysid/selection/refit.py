"""Fitting the best candidate to all the data; on a short record, to the best few's average too."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import NamedTuple

import numpy as np

from torchsysid.data.gaps import with_slow_outputs_bridged
from torchsysid.data.pieces import cut
from torchsysid.data.record import IOData
from torchsysid.data.rest import with_longer_rest
from torchsysid.estimation import resizing
from torchsysid.estimation.brief import train_briefly
from torchsysid.estimation.criterion import FreeRunCriterion
from torchsysid.estimation.distilling import SHORT, Average, well_fitted
from torchsysid.estimation.disturbances import fit_predictor
from torchsysid.models.base import DynamicModel
from torchsysid.models.narx import NARX
from torchsysid.regressors.base import Regressor
from torchsysid.regressors.tail import gaussians
from torchsysid.selection import tuning
from torchsysid.selection.candidate import Candidate, best_first
from torchsysid.selection.choice import tail_does_most
from torchsysid.selection.clock import Clock
from torchsysid.selection.families import STATE_SPACE
from torchsysid.selection.members import members_to_average
from torchsysid.selection.state import SearchState
from torchsysid.selection.work import epoch_work
from torchsysid.support.threads import spread


class Entry(NamedTuple):
    """A model, and the candidate that it comes from."""

    origin: Candidate
    model: DynamicModel


@dataclass
class Refit:
    """The training that follows a search.

    Attributes:
        budget: The work that it may spend.
        records: All the data, without spikes.
        log_dir: Where the last training writes TensorBoard logs.
    """

    state: SearchState
    budget: float
    records: list[IOData]
    clock: Clock
    log_dir: str | os.PathLike[str] | None

    @property
    def predictor_order(self) -> int:
        """The highest order of the final disturbance model; 0 keeps the pinned one."""
        return tuning.PREDICTOR_ORDER if self.state.pins.noise is None and self.state.n_u else 0

    def of(self, ranked: Sequence[Candidate]) -> Entry:
        """The model to come of the first candidate, and of those that are nearly as good."""
        best, holdout = ranked[0], self.state.holdout
        model = copy.deepcopy(best.models[0])
        if not model.n_u:
            assert isinstance(model, NARX) and isinstance(model.regressor, Regressor)
            model.regressor.fit_rows(model.rows([*map(with_slow_outputs_bridged, self.records)]))
            return Entry(best, model)
        # An average with Gaussian models would fade outside the data, where a tail does not.
        unlike_others = best.recipe.channels and (
            best.recipe.many_modes or tail_does_most(best, best_first(self.state.results))
        )
        if not (holdout.excerpted or best.recipe.noise or unlike_others):
            members = members_to_average(ranked)
            if len(members) > 1 or (holdout.short and best.family.network):
                return self._distilled(self._models_to_average(members))
        entry = Entry(best, model)
        self._train([entry], self._final_data(entry), 1.0, tuning.FINAL_EPOCHS, last=True)
        return entry

    def _final_data(self, entry: Entry) -> list[IOData]:
        """All of it, unless repeats of a period would leave too few epochs."""
        period = self.state.holdout.period
        affordable = self.budget / _epoch_work([entry], self.records)
        if period and affordable < tuning.FEWEST_EPOCHS:
            samples = max(tuning.FINAL_PERIODS * period, tuning.LONG_EXCERPT // len(self.records))
            return [record[:samples] for record in self.records]
        return self.records

    def baseline(self, linear: Candidate) -> DynamicModel:
        """A linear candidate, fitted to all the data that the search has used."""
        model, holdout = copy.deepcopy(linear.models[0]), self.state.holdout
        data = holdout.sample if holdout.excerpted else self.records
        if model.n_u and not (holdout.excerpted or self.clock.expired()):
            rested = [*map(with_longer_rest, data)]
            train_briefly(model, rested, tuning.BASELINE_EPOCHS, linear.recipe.prior)
        fit_predictor(model.trained_on(data), data, self.predictor_order)
        return model

    def _models_to_average(self, members: Sequence[Candidate]) -> list[Entry]:
        """The members' models and some fresh ones, as far as they fit all the data well."""
        entries = [Entry(c, copy.deepcopy(model)) for c in members for model in c.models]
        cost = tuning.MEMBER_EPOCHS * _epoch_work(entries, self.records)
        affordable = int(tuning.MEMBER_SHARE * self.budget / cost * len(entries))
        entries = entries[: max(affordable, tuning.FEWEST_MODELS)]
        self._train(entries, self.records, tuning.MEMBER_SHARE, tuning.MEMBER_EPOCHS)
        entries += self._fresh_like(members)
        errors = [FreeRunCriterion(m, cut(self.records, m.lead_in)).rmse() for _, m in entries]
        return [entries[i] for i in well_fitted(errors)]

    def _fresh_like(self, members: Sequence[Candidate]) -> list[Entry]:
        """State-space models from new starts, as most members share a few ancestors."""
        entries: list[Entry] = []
        state_space = [candidate for candidate in members if candidate.family is STATE_SPACE]
        for member, projection in zip(cycle(state_space), tuning.FRESH_PROJECTIONS):
            wanted = replace(member.recipe, size=tuning.DISTILLED_CENTERS, projection=projection)
            job = self.state.new_job(wanted)
            cost = tuning.FRESH_EPOCHS * _epoch_work(entries, self.records)
            affordable = cost < tuning.FRESH_SHARE * self.budget
            if affordable and job and job.start and job.recipe.order == member.recipe.order:
                fold = len(entries) % len(member.models)
                entries.append(Entry(member, job.start(fold, self.records)))
        self._train(entries, self.records, tuning.MEMBER_SHARE, tuning.FRESH_EPOCHS)
        return entries

    def _distilled(self, entries: list[Entry]) -> Entry:
        """One model that runs like their average."""
        if self.clock.expired(tuning.AVERAGING_DEADLINE):
            return entries[0]
        holdout, models = self.state.holdout, [entry.model for entry in entries]
        training, checking = (
            Average.of(models, holdout.records, holdout.window, count, self.state.rng)
            for count in (tuning.TRAINING_RUNS, tuning.CHECKING_RUNS)
        )
        data, share = [*self.records, *training.records], tuning.DISTILLING_SHARE
        starts = [self._enlarged(entry) for entry in _typical(entries, checking.distances)]
        self._train(starts, data, share, tuning.CHOOSING_EPOCHS)
        best = min(starts, key=lambda entry: checking.distance(entry.model))
        self._train([best], data, share, tuning.DISTILLING_EPOCHS, last=True)
        if checking.distance(best.model) > tuning.DISTILLED_GAIN * checking.distances.min():
            return entries[checking.most_typical]
        best.model.note(averaged=len(models), simulated_records=len(training.records))
        return best

    def _enlarged(self, entry: Entry) -> Entry:
        """A copy with room to imitate others, as far as the pins allow."""
        model, rng = copy.deepcopy(entry.model), self.state.rng
        if entry.origin.family.network:
            flat = resizing.network_of(model).flat()
            centers, directions = gaussians(flat), flat.projection.shape[1]
            size = max(centers, tuning.DISTILLED_CENTERS)
            projection = max(directions, min(tuning.DISTILLED_PROJECTION, len(model.features)))
            wanted = self.state.pins.apply(
                replace(entry.origin.recipe, size=size, projection=projection)
            )
            resizing.enlarge(model, self.records, wanted.shape, rng)
        return Entry(entry.origin, model)

    def _train(
        self, entries: list[Entry], data: list[IOData], share: float, most: int, last: bool = False
    ) -> None:
        """Train for at most `most` epochs, within a `share` of the budget."""
        data = [with_longer_rest(record) for record in data]
        epochs = int(np.clip(share * self.budget / (_epoch_work(entries, data) or 1), 2, most))
        log_dir = self.log_dir if last else None
        # A long record drowns the prior, which alone shapes the model beyond the record's range.
        firmness = sum(map(len, data)) / SHORT if self.state.holdout.excerpted else 1

        def train(entry: Entry) -> None:
            recipe = entry.origin.recipe
            firm = recipe.family.network and not recipe.channels  # a core's gains are not to shrink
            strength = recipe.prior * (firmness if firm else 1)
            train_briefly(entry.model, data, epochs, strength, self.clock.expired, log_dir)

        list(spread(train, entries))


def _typical(entries: Sequence[Entry], distances: np.ndarray) -> list[Entry]:
    """The entry nearest to the average, the two nearest state-space ones, and the largest.

    Each candidate is represented by its nearest model only.
    """
    of_candidate: dict[Candidate, Entry] = {}
    for i in distances.argsort(kind="stable"):
        of_candidate.setdefault(entries[i].origin, entries[i])
    nearest = list(of_candidate.values())
    state_space = [entry for entry in nearest if entry.origin.family is STATE_SPACE]
    largest = max(nearest, key=lambda entry: entry.model.n_parameters)
    return list(dict.fromkeys([nearest[0], *state_space[:2], largest]))


def _epoch_work(entries: Sequence[Entry], data: Sequence[IOData]) -> float:
    return sum(epoch_work(entry.model, sum(map(len, data))) for entry in entries)
