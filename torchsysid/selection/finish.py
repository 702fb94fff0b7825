"""From the search's ranking to the model that `identify` returns."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle

import numpy as np
import torch

from torchsysid.data.gaps import with_slow_outputs_bridged
from torchsysid.data.record import IOData
from torchsysid.data.rest import with_longer_rest
from torchsysid.dynamics.freerun import FreeRunError, cut
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.rehearsal import rehearse
from torchsysid.dynamics.scenarios import FIT, SHORT, distance, scenarios
from torchsysid.errors import DataError, DivergenceError, SolverError, SysIdError
from torchsysid.selection import moves
from torchsysid.selection.choice import contenders
from torchsysid.selection.clock import Clock
from torchsysid.selection.committee import committee
from torchsysid.selection.labels import label
from torchsysid.selection.proposals import Proposer
from torchsysid.selection.recipe import Recipe
from torchsysid.selection.sweep import Sweep
from torchsysid.selection.trial import Candidate, epoch_work, parameter_count
from torchsysid.support.threads import spread
from torchsysid.validation.summary import keep_baseline

Entry = tuple[Candidate, DynamicModel]  # a model and the candidate that it comes from

MEMBER_EPOCHS, OUTSIDER_EPOCHS = 20, 40
BASELINE_EPOCHS = 10  # for a linear model that has converged on most of the data already
RUNAWAY = 30  # standard deviations of error at which a run has diverged
LESSONS, EXAMS = 8, 3  # scenarios to train on, and to choose by
PUPIL_CENTERS, PUPIL_PROJECTION = 12, 3


@dataclass
class Finisher:
    """Fits the best candidate that never diverges on the data to all of it, and labels it.

    Attributes:
        budget: The nominal core-seconds that it may spend.
        guides: The data, without spikes.
        log_dir: Where the last training writes TensorBoard logs.
        passed_over: Why each candidate that ranks above the chosen one was not taken.
    """

    proposer: Proposer
    budget: float
    guides: list[IOData]
    clock: Clock
    log_dir: str | os.PathLike[str] | None
    passed_over: dict[Candidate, str] = field(default_factory=dict)

    def finish(self, ranked: Sequence[Candidate]) -> DynamicModel:
        """The model to return."""
        chosen, model = self._choose(ranked)
        label(model, chosen, ranked, self.passed_over, self.proposer, self.guides)
        if chosen.recipe.family == "linear":
            keep_baseline(model, model)
        elif linear := self.proposer.ranked("linear"):
            keep_baseline(model, self._baseline(linear[0]))
        return model

    def _choose(self, ranked: Sequence[Candidate]) -> Entry:
        sweep, order = Sweep(ranked, self.proposer.holdout), contenders(ranked)
        ahead = [candidate for candidate in order if candidate.recipe.family != "linear"]
        for candidate in set(ranked) - set(order):
            self.passed_over[candidate] = "within chance of a linear model"
        for place, candidate in enumerate(order):
            if candidate in ahead and candidate is not order[-1] and sweep.odd(candidate.models[0]):
                self.passed_over[candidate] = "parts from its rivals at other amplitudes"
                continue
            options = [(candidate, model) for model in candidate.models]
            try:
                if not self.clock.expired():
                    options.insert(0, self._refit(ahead[place:] or order[place:]))
            except KeyboardInterrupt:
                self.clock.interrupted = True
            except SysIdError:
                pass
            for origin, model in options:
                sound = model in candidate.models or candidate not in ahead or not sweep.odd(model)
                if sound and _bounded(model, self.guides, self.proposer.holdout.window):
                    for other in order[place : order.index(origin)]:
                        self.passed_over[other] = "further from the average of the best models"
                    return origin, model
            self.passed_over[candidate] = "diverges on the data"
        raise SolverError("Every candidate diverges on the data. Pin fewer choices.")

    def _baseline(self, linear: Candidate) -> DynamicModel:
        """The best linear candidate, fitted to all the data that the search has used."""
        model, holdout = copy.deepcopy(linear.models[0]), self.proposer.holdout
        data = holdout.sample if holdout.excerpted else self.guides
        if model.n_u and not (holdout.excerpted or self.clock.expired()):
            rehearse(model, [*map(with_longer_rest, data)], BASELINE_EPOCHS, linear.recipe.prior)
        return model.trained_on(data)

    def _refit(self, ranked: Sequence[Candidate]) -> Entry:
        best, holdout = ranked[0], self.proposer.holdout
        model = copy.deepcopy(best.models[0])
        if not model.n_u:
            model.regressor.fit_rows(model.rows([*map(with_slow_outputs_bridged, self.guides)]))
            return best, model
        members = [best] if holdout.excerpted else committee(ranked)
        if len(members) > 1 or (holdout.short and best.recipe.network):
            return self._consensus(members)
        self._train([(best, model)], self.guides, 1.0, 150, last=True)
        return best, model

    def _consensus(self, members: Sequence[Candidate]) -> Entry:
        """One model that runs like the average of the members' models."""
        holdout, rng = self.proposer.holdout, self.proposer.rng
        entries = [(c, copy.deepcopy(model)) for c in members for model in c.models]
        affordable = 0.5 * self.budget / (MEMBER_EPOCHS * self._cost(entries, self.guides))
        entries = entries[: max(int(affordable * len(entries)), 8)]
        self._train(entries, self.guides, 0.5, MEMBER_EPOCHS)
        entries += self._outsiders(members)
        fits = np.array([self._fit(model) for _, model in entries])
        entries = [
            entry for entry, fit in zip(entries, fits, strict=True) if fit <= FIT * fits.min()
        ]
        if self.clock.expired(0.8):
            return entries[0]
        models = [model for _, model in entries]
        lessons, _ = scenarios(models, holdout.records, holdout.window, LESSONS, rng)
        exams, distances = scenarios(models, holdout.records, holdout.window, EXAMS, rng)

        typical: dict[Candidate, DynamicModel] = {}
        for i in distances.argsort(kind="stable"):
            typical.setdefault(*entries[i])
        largest = max(typical, key=lambda candidate: parameter_count(typical[candidate]))
        hidden = [candidate for candidate in typical if candidate.recipe.family == "statespace"]
        chosen = dict.fromkeys([next(iter(typical)), *hidden[:2], largest])
        pupils = [(c, self._enlarged(typical[c], c.recipe)) for c in chosen]
        self._train(pupils, [*self.guides, *lessons], 0.25, 25)
        pupil = min(pupils, key=lambda entry: distance(entry[1], exams))
        self._train([pupil], [*self.guides, *lessons], 0.25, 80, last=True)
        if distance(pupil[1], exams) > 0.4 * distances.min():  # too little gain for its size
            return entries[int(distances.argmin())]
        pupil[1].info["averaged"] = len(models)
        return pupil

    def _outsiders(self, members: Sequence[Candidate]) -> list[Entry]:
        """Fresh state-space models like the members, most of which share a few ancestors."""
        entries: list[Entry] = []
        hidden = [candidate for candidate in members if candidate.recipe.family == "statespace"]
        for member, projection in zip(cycle(hidden), [1, 2, 3] * 5):
            wanted = replace(member.recipe, size=PUPIL_CENTERS, projection=projection)
            job = self.proposer.from_linear(wanted)
            room = OUTSIDER_EPOCHS * self._cost(entries, self.guides) < 0.4 * self.budget
            if room and job and job.start and job.recipe.order == member.recipe.order:
                entries.append((member, job.start(len(entries) % len(member.models), self.guides)))
        self._train(entries, self.guides, 0.5, OUTSIDER_EPOCHS)
        return entries

    def _fit(self, model: DynamicModel) -> float:
        return FreeRunError(model, cut(self.guides, model.lead_in)).rmse()

    def _enlarged(self, model: DynamicModel, recipe: Recipe) -> DynamicModel:
        """A copy with room to imitate others, as far as the pins allow."""
        model, rng = copy.deepcopy(model), self.proposer.rng
        if recipe.network:
            held = dict(zip(("size", "projection"), model.flat().centers.shape, strict=True))
            recipe = replace(recipe, **held)  # type: ignore[arg-type]
            size = max(recipe.size, PUPIL_CENTERS)
            projection = max(recipe.projection, min(PUPIL_PROJECTION, len(model.features)))
            wanted = self.proposer.pins.apply(replace(recipe, size=size, projection=projection))
            for _ in range(wanted.projection - recipe.projection):
                moves.widen(model, self.guides, wanted, rng)
            moves.grow(model, self.guides, wanted, rng)
        return model

    def _cost(self, entries: list[Entry], data: list[IOData]) -> float:
        return sum(epoch_work(model, sum(map(len, data))) for _, model in entries)

    def _train(
        self, entries: list[Entry], data: list[IOData], share: float, most: int, last: bool = False
    ) -> None:
        """Train for at most `most` epochs, within a `share` of the budget."""
        data = [with_longer_rest(record) for record in data]
        epochs = int(np.clip(share * self.budget / (self._cost(entries, data) or 1), 2, most))

        # A long record drowns the prior, which alone shapes the model beyond the record's range.
        firmness = sum(map(len, data)) / SHORT if self.proposer.holdout.excerpted else 1

        def train(entry: Entry) -> None:
            log_dir = self.log_dir if last else None
            recipe = entry[0].recipe
            strength = recipe.prior * (firmness if recipe.network else 1)
            rehearse(entry[1], data, epochs, strength, self.clock.expired, log_dir)

        list(spread(train, entries))


@torch.no_grad()
def _bounded(model: DynamicModel, records: Sequence[IOData], window: int) -> bool:
    n = max(window, model.warmup)
    for run in (record[span] for record in records for span in record.stretches()):
        try:
            errors = (run.y[n:] - model.simulate(run.u, run.y[:n])) / model.std[: model.n_y]
        except DivergenceError:
            return False
        except DataError:  # too short, or nothing measured to start from
            continue
        if (errors.abs() > RUNAWAY).sum() > 0.001 * len(run):
            return False
    return True
