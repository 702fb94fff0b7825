"""The search's last phase: random changes to the best candidates."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from torchsysid.data.record import IOData
from torchsysid.estimation import resizing
from torchsysid.selection import tuning
from torchsysid.selection.candidate import Candidate, Job
from torchsysid.selection.families import FED_BACK, STATE_SPACE
from torchsysid.selection.recipe import Form, Recipe
from torchsysid.selection.state import Jobs, SearchState


class Move(NamedTuple):
    """A change that keeps what a model has learnt.

    Attributes:
        recipe: The changed recipe.
        model: From a copy of a model, its data and the changed recipe, the model to train on.
        random: Whether a repeat gives another result.
    """

    recipe: Callable[[Recipe], Recipe]
    model: Callable[[Any, list[IOData], Recipe, Generator], Any] = lambda model, *_: model
    random: bool = False


MOVES = {
    "train": Move(lambda recipe: recipe),
    "strengthen prior": Move(lambda r: replace(r, prior=r.prior * tuning.PRIOR_STEP)),
    "weaken prior": Move(lambda r: replace(r, prior=r.prior / tuning.PRIOR_STEP)),
    "add centres": Move(
        lambda r: replace(r, size=r.size + max(r.size // 2, 2)),
        lambda model, records, recipe, rng: resizing.grow(model, records, recipe.size, rng),
        random=True,
    ),
    "remove centres": Move(
        lambda r: replace(r, size=r.size - max(r.size // 4, 1)),
        lambda model, records, recipe, rng: resizing.prune(model, records, recipe.size),
    ),
    "add direction": Move(
        lambda r: replace(r, projection=r.projection + 1),
        lambda model, records, recipe, rng: resizing.widen(model, rng),
        random=True,
    ),
    "add channel": Move(
        lambda r: replace(r, channels=r.channels + 1),
        lambda model, records, recipe, rng: resizing.add_channel(model, rng),
        random=True,
    ),
    "add tail": Move(
        lambda r: replace(r, tail=tuning.TAIL_DEGREE),
        lambda model, records, recipe, rng: resizing.add_tail(model, records, recipe.tail),
    ),
    "add state": Move(
        lambda r: replace(r, order=r.order + 1),
        lambda model, records, recipe, rng: model.with_another_state(rng),
        random=True,
    ),
}


class Variations:
    """An endless supply of jobs, until none is left that is new and allowed."""

    def __init__(self, state: SearchState) -> None:
        self.state, self.rng = state, state.rng
        self._done: set[tuple[Candidate, Recipe]] = set()

    def jobs(self) -> Jobs:
        """The supply."""
        while leaders := self.state.leaders():
            drawn = self.rng.choice(len(leaders), tuning.DRAWS, p=self._chances(leaders))
            job = next(filter(None, (self._variation(leaders[i]) for i in drawn)), None)
            if job is None:
                return
            yield job

    def _chances(self, leaders: list[Candidate]) -> np.ndarray:
        """Of each leader's being varied: the better it is, and the more lately it improved."""
        behind = np.array([candidate.score - leaders[0].score for candidate in leaders])
        failures = np.array([self._failures(candidate) for candidate in leaders])
        odds = tuning.RUNNER_UP ** np.arange(len(leaders))
        odds *= np.exp(-tuning.FOCUS * self.state.spent * behind)
        odds /= (1 + failures / tuning.PATIENCE) ** 2
        return odds / odds.sum()

    def _failures(self, leader: Candidate) -> int:
        """How many jobs its group has had since it last improved noticeably."""
        group = self.state.group
        scores = np.array([c.score for c in self.state.results if group(c) == group(leader)])
        return len(scores) - 1 - int(np.argmax(scores < leader.score + tuning.IMPROVEMENT))

    def _variation(self, parent: Candidate) -> Job | None:
        """One random change; `None` if it is pinned, done or not allowed."""
        odds = self._odds(parent)
        if not odds:
            return None
        chances = np.array([*odds.values()]) / sum(odds.values())
        change = str(self.rng.choice(list(odds), p=chances))
        if change == "restructure":
            return self.state.new_job(self._restructured(parent.recipe))
        if change == "restart":
            return self.state.new_job(self._restarted(parent.recipe))
        return self._moved(parent, MOVES[change])

    def _odds(self, parent: Candidate) -> dict[str, float]:
        """Of each change that suits the candidate."""
        family, driven = parent.family, self.state.n_u > 0  # only a free run is trained further
        regularised, network = driven and not family.linear, driven and family.network
        suits = {
            "train": not parent.converged,
            "strengthen prior": regularised,
            "weaken prior": regularised,
            "add centres": network,
            "remove centres": network and family is not FED_BACK,
            "add direction": network,
            "add channel": family is FED_BACK,
            "add tail": family in (STATE_SPACE, FED_BACK) and not parent.recipe.tail,
            "add state": family is STATE_SPACE,
            "restart": family.form is Form.STATES,
        }
        length = self.state.holdout.length
        odds = {change: tuning.ODDS[change][length] for change in suits if suits[change]}
        if family.form is Form.LAGS:
            odds["restructure"] = (
                tuning.NETWORK_RESTRUCTURE_ODDS if network else tuning.RESTRUCTURE_ODDS
            )
        return odds

    def _moved(self, parent: Candidate, move: Move) -> Job | None:
        state, child = self.state, move.recipe(parent.recipe)
        repeated = (parent, child) in self._done and not move.random
        pinned = child != state.pins.apply(child)
        if repeated or pinned or _out_of_range(parent, child) or not state.allows(child):
            return None
        self._done.add((parent, child))
        seed = self.rng.integers(1 << 32)

        def start(fold: int, records: list[IOData]) -> Any:
            model = copy.deepcopy(parent.models[fold])
            return move.model(model, records, child, np.random.default_rng(seed))

        epochs = tuning.MOST_EPOCHS[state.holdout.length]
        return Job(child, epochs, start, allowance=state.budget / tuning.VARIATIONS)

    def _restarted(self, recipe: Recipe) -> Recipe:
        """A nonlinear state-space recipe of about the same order."""
        order = recipe.order + int(self.rng.choice(tuning.RESTART_ORDERS))
        size = int(self.rng.choice(tuning.RESTART_CENTERS))
        projection = int(self.rng.choice(tuning.RESTART_PROJECTIONS))
        restarted = replace(recipe, order=order, size=size, projection=projection)
        if recipe.channels:  # a tail that was alone stays so
            return replace(restarted, size=size if recipe.size else 0, channels=projection)
        if recipe.many_modes:
            return replace(restarted, family=FED_BACK, channels=projection)
        return replace(restarted, family=STATE_SPACE)

    def _restructured(self, recipe: Recipe) -> Recipe:
        """A NARX recipe with other lags or another size, or in another family."""
        n_u, rng = self.state.n_u, self.rng
        change = rng.choice(["order", "taps", "taps", "both", "delay", "size", "family"])
        sign = int(rng.choice([-1, 1]))
        if change == "delay" and recipe.delays:
            delays = list(recipe.delays)
            delays[rng.integers(len(delays))] += sign
            taps = recipe.taps - sign if n_u == 1 else recipe.taps  # the oldest lag stays
            return replace(recipe, delays=tuple(delays), taps=taps)
        if change == "size" and recipe.family.size == "degree":
            return replace(recipe, size=min(max(recipe.size + sign, 2), tuning.MAX_DEGREE))
        if change == "size" and recipe.size:
            return replace(recipe, size=min(max(int(recipe.size * 2**sign), 2), tuning.MAX_CENTERS))
        if change == "family":
            others = [family for family in self.state.families if family.form is Form.LAGS]
            family = others[rng.choice(len(others))]
            return Recipe(family, recipe.order, recipe.delays, recipe.taps, **family.usual)  # type: ignore[arg-type]
        order = recipe.order if change == "taps" else recipe.order + sign
        taps = recipe.taps if change == "order" or not n_u else max(recipe.taps + sign, 1)
        return replace(recipe, order=order, taps=taps)


def _out_of_range(parent: Candidate, child: Recipe) -> bool:
    """Whether a changed field has left the range that the search keeps to."""
    widest = min(tuning.MAX_PROJECTION, len(parent.models[0].features))
    ranges = {
        "prior": tuning.PRIOR_RANGE,
        "size": (1, tuning.MAX_CENTERS),
        "projection": (1, widest),
        "channels": (1, tuning.MAX_CHANNELS),
    }
    for name, (low, high) in ranges.items():
        old, new = getattr(parent.recipe, name), getattr(child, name)
        if (new < old and new < low) or (new > old and new > high):
            return True
    return False
