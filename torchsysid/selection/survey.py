"""The search's second phase: a few first models of each family."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from torchsysid.data.record import IOData
from torchsysid.estimation.resizing import enlarge
from torchsysid.models.base import DynamicModel
from torchsysid.selection import tuning
from torchsysid.selection.candidate import Candidate, Job, within
from torchsysid.selection.families import ARX, FED_BACK, LINEAR_STATES, STATE_SPACE
from torchsysid.selection.orders import lowest_good_order
from torchsysid.selection.recipe import Family, Form, Hints, Recipe
from torchsysid.selection.state import Jobs, SearchState


def survey_jobs(state: SearchState) -> Jobs:
    """Each family's `first_tries`, in their turn, while this phase has work left."""
    for job in _first_tries(state):
        if state.modes_lead or (state.spent > tuning.SURVEY_SHARE and state.ranked()):
            break
        yield job
    yield None
    yield from _enlarged_feedback(state)
    yield None


def _enlarged_feedback(state: SearchState) -> Iterator[Job]:
    """The best feedback around a core, with room for detail, if it is not far behind.

    Small feedback finds the main nonlinearity, where large feedback often gets trapped. A tail that
    is fitted before the centres also carries the trend, and so holds outside the data.
    """
    near = [c for c in within(state.ranked(), tuning.WORTH_ENLARGING) if c.family is FED_BACK]
    for parent in near[:1]:
        shapes = tuning.STRUCTURE_SHAPES if parent.recipe.many_modes else tuning.ENLARGED_SHAPES
        for size, projection, channels in shapes:
            size = max(size, parent.recipe.size)
            projection = min(projection, len(parent.models[0].features))
            recipe = replace(parent.recipe, size=size, projection=projection, channels=channels)
            yield _enlarged(parent, state.pins.apply(recipe), state)


def _enlarged(parent: Candidate, recipe: Recipe, state: SearchState) -> Job:
    seed = state.rng.integers(1 << 32)

    def start(fold: int, records: list[IOData]) -> DynamicModel:
        model = copy.deepcopy(parent.models[fold])
        return enlarge(model, records, recipe.shape, np.random.default_rng(seed))

    epochs = tuning.CENTER_EPOCHS[state.holdout.length]
    return Job(recipe, epochs, start, allowance=tuning.FIRST_TRY_SHARE * state.budget)


def _first_tries(state: SearchState) -> Iterator[Job]:
    hints = Hints(
        lags=max(lowest_good_order(state, ARX), 2),
        order=lowest_good_order(state, LINEAR_STATES),
        centers=tuning.FIRST_CENTERS[state.holdout.length],
    )
    tries = [
        (turn, _recipe(state, family, fields))
        for family in state.families
        for turn, fields in family.first_tries(hints).items()
    ]
    recipes = [recipe for _, recipe in sorted(tries, key=lambda pair: pair[0])]
    if any(best.recipe.unstable for best in state.ranked(ARX, LINEAR_STATES)[:1]):
        unstable = [replace(r, unstable=True) for r in recipes if r.family is STATE_SPACE]
        recipes = unstable + recipes
    yield from state.new_jobs(*recipes)
    for family in state.families:  # a tight `max_warmup` may rule out everything above
        if family.form is Form.LAGS and all(recipe.family is not family for recipe in state.built):
            yield from state.new_jobs(_recipe(state, family, {"taps": 1}))


def _recipe(state: SearchState, family: Family, given: Mapping[str, int]) -> Recipe:
    fields: dict[str, Any] = {"order": 1, **family.usual, **given}
    if family.form is Form.LAGS:  # several inputs get a lag less each, to keep the features few
        fields.setdefault("taps", fields["order"] + (1 if state.n_u == 1 else 0))
    return Recipe(family, delays=state.delays, **fields)
