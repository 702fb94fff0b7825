"""Which candidate to try next: a survey of the families, then variations on the best."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from torchsysid.dynamics.growth import with_centers
from torchsysid.dynamics.model import DynamicModel
from torchsysid.selection import moves
from torchsysid.selection.holdout import Holdout
from torchsysid.selection.recipe import Pins, Recipe
from torchsysid.selection.trial import Candidate, Trial, epoch_work

ORDERS = (1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32)
MAX_CENTERS, MAX_PROJECTION, MAX_MONOMIALS = 40, 6, 170
LINEAR_SHARE, SURVEY_SHARE = 0.3, 0.6  # of the budget, by which these phases end


class Job(NamedTuple):
    """Train what `start` makes for some epochs."""

    recipe: Recipe
    start: Callable[[Trial], DynamicModel] = Trial.fresh
    epochs: int = 25


class Proposer:
    """An endless supply of jobs, which reads the results so far from `results`.

    `None` in the supply asks for all running jobs to be finished first.
    """

    def __init__(
        self, holdout: Holdout, pins: Pins, delays: tuple[int, ...], budget: float, seed: int
    ) -> None:
        self.holdout, self.pins, self.delays, self.budget = holdout, pins, delays, budget
        self.rng = np.random.default_rng(seed)
        self.results: list[Candidate] = []
        self.samples = sum(map(len, holdout.excerpt))
        self.n_u, self.n_y = holdout.records[0].n_u, holdout.records[0].n_y
        self.families = [f for f in pins.families() if self.n_u or f not in ("statespace", "iv4")]
        self._built: set[Recipe] = set()
        self._varied: set[tuple[int, Recipe]] = set()

    @property
    def spent(self) -> float:
        """The share of the budget that finished jobs have used."""
        return sum(result.work for result in self.results) / self.budget

    def ranked(self, where: Callable[[Recipe], bool] | None = None) -> list[Candidate]:
        """The usable results, best first; by default those of the families asked for."""
        keep = where or (lambda recipe: recipe.family in self.families)
        return sorted((c for c in self.results if c.model and keep(c.recipe)), key=lambda c: c.rank)

    def jobs(self) -> Iterator[Job | None]:
        """The supply."""
        yield from self._linear()
        for job in self._survey():
            if self.spent > SURVEY_SHARE and self.ranked():
                break
            yield job
        yield None
        while self.ranked():
            for _ in range(200):
                if job := self._variation(self._parent()):
                    break
            else:
                return
            yield job

    def _fresh(self, recipe: Recipe, epochs: int = 25) -> Iterator[Job]:
        """A job that builds the recipe from nothing, unless that is done or not allowed."""
        recipe = self.pins.apply(recipe)
        if recipe not in self._built and self._allowed(recipe):
            self._built.add(recipe)
            yield Job(recipe, epochs=epochs)

    def _allowed(self, recipe: Recipe) -> bool:
        if self.pins.lags:
            return not recipe.hidden
        limit = self.pins.max_warmup
        features = recipe.order * self.n_y + recipe.taps * self.n_u
        return (
            (limit is None or recipe.warmup <= limit)
            and features > 0
            and recipe.order >= recipe.hidden
            and (recipe.hidden or recipe.taps > 0)
            and (recipe.family != "polynomial" or self.pins.degree is not None
                 or math.comb(features + recipe.size, features) * self.n_y <= MAX_MONOMIALS)
            and (recipe.family not in ("additive", "iv4", "hammerstein") or features <= 8
                 or len(self.families) == 1)
        )  # fmt: skip

    def _state_delays(self) -> tuple[int, ...]:
        """A state-space model has a sample or two of dead time in its own equations."""
        return tuple(delay - 1 if delay > 2 else 0 for delay in self.delays)

    def _linear(self) -> Iterator[Job | None]:
        """ARX and state-space models of rising order, while that keeps paying."""
        yield from self._fresh(Recipe("linear", 0, self.delays, 1), 3)
        kinds = (
            [False, True] if {"linear", "statespace"} & {*self.families} and self.n_u else [False]
        )
        for step, order in enumerate(ORDERS):
            for hidden in kinds:
                tried = self.ranked(lambda r, hidden=hidden: r.hidden == hidden)  # type: ignore[misc]
                best = (
                    min(c.recipe.order for c in tried if c.rank < tried[0].rank + 0.01)
                    if tried
                    else 1
                )
                stalled = step > 3 and best <= ORDERS[step - 4]
                if (
                    step > 1 and (stalled or self.spent > LINEAR_SHARE)
                ) or 12 * order > self.samples:
                    continue
                if hidden:
                    yield from self._fresh(Recipe("linear", order, self._state_delays()), 0)
                elif order * self.n_y <= 12:
                    yield from self._fresh(Recipe("linear", order, self.delays, order + 1), 10)
            if step > 2:
                yield None
        yield None

    def _knee(self, hidden: bool) -> int:
        """The lowest order that does nearly as well as the best linear model of its kind."""
        tried = self.ranked(lambda r: r.family == "linear" and r.hidden == hidden)
        return max(
            min((c.recipe.order for c in tried if c.rank < tried[0].rank + 0.03), default=2), 1
        )

    def _survey(self) -> Iterator[Job]:
        """A first model of each family, the most often useful ones first."""
        lags, order = min(self._knee(False), 6), self._knee(True)
        prior = 10.0 if self.holdout.short else 1.0
        size = 5 if self.samples < 3000 else 10

        def narx(family: str, n: int, **more: Any) -> Iterator[Job]:
            if family in self.families:
                taps = n + 1 if self.n_u == 1 else max(n, 1)
                yield from self._fresh(Recipe(family, n, self.delays, taps, **more), 15)

        def hidden(n: int, projection: int) -> Iterator[Job]:
            recipe = Recipe("statespace", n, (), size=size, projection=projection, prior=prior)
            if "statespace" in self.families and (job := self._from_linear(recipe)):
                yield job

        yield from hidden(order, 1)
        yield from narx("rbfn", min(lags, 3), size=size, projection=2, prior=prior)
        yield from narx("polynomial", min(lags, 3), size=3)
        yield from hidden(order, 2)
        yield from narx("additive", min(lags, 2))
        yield from narx("polynomial", min(lags, 2), size=2)
        yield from narx("gaussian", min(lags, 2))
        yield from hidden(2, 2)
        yield from narx("hammerstein", min(lags, 3))
        yield from narx("iv4", min(lags, 2))
        yield from hidden(order + 1, 1)
        yield from narx("rbfn", 2, size=2 * size, projection=4, prior=prior)
        for n in (3, 4, 6, order + 1):
            yield from hidden(n, 1 if n > 3 else 3)
        for family in self.families:  # for pins that rule out everything above
            if (
                not self.ranked(lambda r, family=family: r.family == family)
                and family != "statespace"
            ):  # type: ignore[misc]
                yield from narx(
                    family,
                    1,
                    **{"rbfn": {"size": size, "projection": 2}, "polynomial": {"size": 2}}.get(
                        family, {}
                    ),
                )

    def _from_linear(self, recipe: Recipe) -> Job | None:
        """Put centres on the linear state-space model that is nearest in order, from above."""
        linear = self.ranked(lambda r: r.family == "linear" and r.hidden)
        if not linear:
            return None
        base: Any = min(linear, key=lambda c: abs(c.recipe.order - recipe.order - 0.25))
        recipe = self.pins.apply(
            replace(recipe, order=base.recipe.order, delays=base.recipe.delays)
        )
        (rng,), records = self.rng.spawn(1), self.holdout.excerpt

        def start(trial: Trial) -> DynamicModel:
            trial.work += 0.04
            return with_centers(base.model, records, recipe.size, recipe.projection, rng)

        return Job(recipe, start)

    def _parent(self) -> Candidate:
        """Mostly one of the best, counting each family and order once."""
        niches: dict[tuple[str, int], Candidate] = {}
        for candidate in self.ranked():
            niches.setdefault((candidate.recipe.family, candidate.recipe.order), candidate)
        leaders = list(niches.values())
        behind = np.array([c.rank - leaders[0].rank for c in leaders])
        odds = 0.6 ** np.arange(len(leaders)) * np.exp(-behind * 2 * self.spent)
        return leaders[self.rng.choice(len(leaders), p=odds / odds.sum())]

    def _variation(self, parent: Candidate) -> Job | None:
        """One random change to a candidate; `None` if it is pinned, done or too costly."""
        recipe, model, records = parent.recipe, parent.model, self.holdout.excerpt
        assert model is not None
        (rng,), sign = self.rng.spawn(1), int(self.rng.choice([-1, 1]))
        network = recipe.family in ("rbfn", "statespace") and self.n_u > 0
        odds = {
            "train": 4 * (not parent.converged and self.n_u > 0),
            "prior": (2 if self.holdout.short else 0.5) * (recipe.family != "linear"),
            "grow": 2 * network,
            "prune": (1.5 if self.holdout.short else 0.3) * network,
            "widen": 1.5 * network,
            "deepen": 1.5 * (recipe.family == "statespace"),
            "restart": 2.5 * (recipe.hidden and "statespace" in self.families),
            "restructure": (1.5 if network else 3) * (not recipe.hidden),
        }
        weights = np.array(list(odds.values())) + 1e-9
        move = self.rng.choice(list(odds), p=weights / weights.sum())
        if not odds[move]:
            return None
        if move == "restart":
            changes = {
                "size": int(rng.choice([3, 6, 10])),
                "projection": int(rng.choice([1, 1, 2, 2, 3])),
            }
            order = recipe.order + int(rng.choice([-1, 0, 0, 1, 2]))
            return self._from_linear(replace(recipe, family="statespace", order=order, **changes))
        if move == "restructure":
            return next(self._fresh(self._restructured(recipe, sign), 15), None)

        step = max(recipe.size // 2, 1)
        table: dict[str, tuple[dict[str, Any], Callable[[Trial], DynamicModel]]] = {
            "train": ({}, lambda _: copy.deepcopy(model)),
            "prior": ({"prior": recipe.prior * 10.0**sign}, lambda _: copy.deepcopy(model)),
            "grow": (
                {"size": recipe.size + step},
                lambda t: moves.more_centers(model, records, t.recipe.size, rng),
            ),
            "prune": (
                {"size": recipe.size - max(step // 2, 1)},
                lambda t: moves.fewer_centers(model, records, t.recipe.size),
            ),
            "widen": (
                {"projection": recipe.projection + 1},
                lambda _: moves.wider_projection(model, rng),
            ),
            "deepen": (
                {"order": recipe.order + 1},
                lambda _: moves.higher_order(model, records, rng),
            ),  # type: ignore[arg-type]
        }
        changes, start = table[move]
        child = replace(recipe, **changes)
        repeatable = move in ("grow", "widen", "deepen")
        if (
            child != self.pins.apply(child)
            or not self._allowed(child)
            or (network and not 0 < child.size <= max(MAX_CENTERS, recipe.size))
            or (move == "widen" and child.projection > min(MAX_PROJECTION, len(model.features)))
            or not min(1e-3, recipe.prior) <= child.prior <= max(1e5, recipe.prior)
            or (not repeatable and (id(parent), child) in self._varied)
        ):
            return None
        self._varied.add((id(parent), child))
        affordable = self.budget / 12 / epoch_work(model, self.samples)
        return Job(child, start, int(np.clip(affordable, 10, 50 if move == "train" else 30)))

    def _restructured(self, recipe: Recipe, sign: int) -> Recipe:
        """A NARX recipe with other lags or another size, or in another family."""
        change = self.rng.choice(["order", "taps", "both", "delay", "size", "family"])
        if change == "delay" and recipe.delays:
            moved = np.array(recipe.delays)
            moved[self.rng.integers(len(moved))] += sign
            taps = recipe.taps - sign * (self.n_u == 1)
            return replace(recipe, delays=tuple(moved.tolist()), taps=taps)
        if change == "size" and recipe.size:
            size = (
                recipe.size + sign if recipe.family == "polynomial" else int(recipe.size * 2**sign)
            )
            return replace(
                recipe, size=min(max(size, 2), 5 if recipe.family == "polynomial" else MAX_CENTERS)
            )
        if change == "family":
            family = str(self.rng.choice([f for f in self.families if f != "statespace"]))
            size, projection = {"rbfn": (8, 3), "polynomial": (3, 0)}.get(family, (0, 0))
            return replace(recipe, family=family, size=size, projection=projection, prior=1.0)
        taps = recipe.taps + sign * (change != "order" and self.n_u > 0)
        return replace(recipe, order=recipe.order + sign * (change != "taps"), taps=taps)
