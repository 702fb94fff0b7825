"""Which candidate to try next: a survey of the families, then variations on the best."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from torchsysid.dynamics.growth import with_centers
from torchsysid.dynamics.stability import excess
from torchsysid.selection import moves
from torchsysid.selection.holdout import Holdout
from torchsysid.selection.recipe import Pins, Recipe
from torchsysid.selection.trial import Candidate, Job, epoch_work

ORDERS = (1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32)
MAX_CENTERS, MAX_PROJECTION, MAX_DEGREE, MAX_MONOMIALS, MAX_TERMS = 40, 6, 5, 170, 8
LINEAR_SHARE, SURVEY_SHARE = 0.3, 0.6  # of the budget, by which these phases end
PLAIN_DELAY = 10  # samples after a step, beyond which no lag is mistaken for a dead time
SIZES = {"rbfn": (6, 2), "polynomial": (3, 0)}  # the first `size` and `projection` of a family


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
        self.samples = sum(map(len, holdout.folds[0].excerpt))
        self.n_u, self.n_y = holdout.records[0].n_u, holdout.records[0].n_y
        self.families = [f for f in pins.families() if self.n_u or f not in ("statespace", "iv4")]
        self._built: set[Recipe] = set()
        self._varied: set[tuple[int, Recipe]] = set()

    @property
    def spent(self) -> float:
        """The share of the budget that finished jobs have used."""
        return sum(result.work for result in self.results) / self.budget

    def ranked(self, *families: str, hidden: bool | None = None) -> list[Candidate]:
        """The usable results, best first; by default those of the families asked for."""
        found = [c for c in self.results if c.recipe.family in (families or self.families)]
        usable = [c for c in found if c.models and hidden in (None, c.recipe.hidden)]
        return sorted(usable, key=lambda candidate: candidate.rank)

    def leaders(self) -> list[Candidate]:
        """The best candidate of each family, and of each state-space order, best first."""
        niches: dict[tuple[str, int], Candidate] = {}
        for candidate in self.ranked():
            niches.setdefault(self._niche(candidate), candidate)
        return list(niches.values())

    def _niche(self, candidate: Candidate) -> tuple[str, int]:
        family = candidate.recipe.family
        return family, candidate.recipe.order * (family == "statespace" or len(self.families) == 1)

    def _failures(self, leader: Candidate) -> int:
        """How many jobs its niche has had since it last improved noticeably."""
        ranks = [c.rank for c in self.results if self._niche(c) == self._niche(leader)]
        return len(ranks) - 1 - int(np.argmax(np.array(ranks) < leader.rank + 0.02))

    def jobs(self) -> Iterator[Job | None]:
        """The supply."""
        yield from self._linear()
        for job in self._survey():
            if self.spent > SURVEY_SHARE and self.ranked():
                break
            yield job
        yield None
        while leaders := self.leaders():
            behind = np.array([candidate.rank - leaders[0].rank for candidate in leaders])
            odds = 0.6 ** np.arange(len(leaders)) * np.exp(-2 * self.spent * behind)
            odds /= (1 + np.array([*map(self._failures, leaders)]) / 3) ** 2
            parents = self.rng.choice(len(leaders), 200, p=odds / odds.sum())
            variation = next(filter(None, (self._variation(leaders[i]) for i in parents)), None)
            if variation is None:
                return
            yield variation

    def _fresh(self, recipe: Recipe) -> Iterator[Job]:
        """A job that builds the recipe from nothing, unless that is done or not allowed."""
        recipe = self.pins.apply(recipe)
        if recipe not in self._built and self._allowed(recipe):
            self._built.add(recipe)
            yield Job(recipe, 6 if recipe.family == "linear" else 15)

    def _allowed(self, recipe: Recipe) -> bool:
        if self.pins.lags:
            return not recipe.hidden
        features, limit = recipe.order * self.n_y + recipe.taps * self.n_u, self.pins.max_warmup
        if recipe.order < recipe.hidden or (not recipe.hidden and recipe.taps < 1) or features < 1:
            return False
        if limit is not None and recipe.warmup > limit:
            return False
        if recipe.family == "polynomial" and len(self.families) > 1:
            return math.comb(features + recipe.size, features) * self.n_y <= MAX_MONOMIALS
        termwise = recipe.family in ("additive", "iv4", "hammerstein")
        return not termwise or features <= MAX_TERMS or len(self.families) == 1

    def _linear(self) -> Iterator[Job | None]:
        """ARX and state-space models of rising order, while that keeps paying."""
        yield from self._fresh(Recipe("linear", 0, self.delays, 1))
        if any(delay > 1 for delay in self.delays):
            yield from self._confirm_delays()
        # A state-space model holds some dead time in its own equations.
        delays = tuple(delay - 1 if delay > 3 else 0 for delay in self.delays)
        states = self.n_u > 0 and bool({"linear", "statespace"} & {*self.families})
        for step, order in enumerate(ORDERS):
            for hidden in (False, True)[: 1 + states]:
                stalled = step > 2 and self._knee(hidden, 0.01) <= ORDERS[step - 3 + (not hidden)]
                paying = step and self._knee(hidden, 0.15) >= ORDERS[step - 1]
                spent = step > 1 and self.spent > LINEAR_SHARE * (4 if paying else 1)
                if (stalled and step > 3) or spent or (step and 10 * order > self.samples):
                    continue
                if hidden:
                    yield from self._fresh(Recipe("linear", order, delays))
                elif order * self.n_y <= 12 or step == 0:
                    yield from self._fresh(Recipe("linear", order, self.delays, order + 1))
            if step > 2:
                yield None
        if self._drifts():
            for order in range(2, min(self._knee(True) + 1, 6) + 1):
                yield from self._fresh(Recipe("linear", order, delays, integrator=True))
            yield None

    def _drifts(self) -> bool:
        """Whether a simple linear model has a mode that outlasts much of the data."""
        models = [m for c in self.ranked("linear", hidden=True) for m in c.models if m.order <= 3]
        radius = 1 - 2 / max(map(len, self.holdout.sample))
        slow = [excess(model.loop(), radius)[0].size > 0 for model in models]
        return sum(slow) > len(slow) / 2

    def _confirm_delays(self) -> Iterator[Job | None]:
        """Under a slow input, lag looks like dead time. Keep it only if it is clearly better."""
        u = max(self.holdout.sample, key=len).u
        stepping = ((u[1:] == u[:-1]).double().mean(0) > 0.5).tolist()
        prompt = tuple(
            delay if steps and delay > PLAIN_DELAY else min(delay, 1)
            for delay, steps in zip(self.delays, stepping, strict=True)
        )
        for order in (1, 2, 3):
            for delays in (prompt, self.delays):
                yield from self._fresh(Recipe("linear", order, delays, order + 1))
        yield None
        tried = self.ranked("linear")
        if any(c.recipe.delays == prompt and c.rank < tried[0].rank + 0.05 + c.luck for c in tried):
            self.delays = prompt

    def _knee(self, hidden: bool, margin: float = 0.03) -> int:
        """The lowest order that does nearly as well as the best linear model of its kind."""
        tried = self.ranked("linear", hidden=hidden)
        orders = [c.recipe.order for c in tried if c.rank < tried[0].rank + margin]
        return max(min(orders, default=2), 1)

    def _survey(self) -> Iterator[Job]:
        """A first model of each family, the most often useful ones first."""
        lags, order = max(self._knee(False), 2), self._knee(True)
        size = 6 if self.holdout.short else 10

        def narx(family: str, n: int, **changes: Any) -> Iterator[Job]:
            if family in self.families:
                recipe = Recipe(family, n, self.delays, n + (self.n_u == 1), *SIZES.get(family, ()))
                yield from self._fresh(replace(recipe, **changes))

        def hidden(n: int, projection: int, integrator: bool = False) -> Iterator[Job]:
            recipe = Recipe("statespace", n, (), 0, size, projection, integrator=integrator)
            return filter(None, [self.from_linear(recipe)])

        for n, projection in ((2, 1), (order, 2)):
            yield from hidden(n, projection, integrator=True)
        yield from hidden(max(order, 2), 1)
        yield from narx("additive", 2, taps=1)
        yield from narx("additive", 2, taps=2)
        yield from narx("rbfn", min(lags, 3), size=size)
        yield from narx("polynomial", min(lags, 3))
        yield from hidden(2, 2)
        yield from hidden(order + 1, 1)
        yield from narx("polynomial", 2, size=2)
        yield from narx("gaussian", 2)
        yield from hidden(order, 3)
        yield from narx("hammerstein", min(lags, 3))
        yield from narx("iv4", 2)
        yield from hidden(4, 1)
        yield from narx("rbfn", 2, size=2 * size, projection=4)
        yield from hidden(3, 2)
        yield from hidden(6, 1)
        for family in self.families:  # a tight `max_warmup` may rule out everything above
            if family != "statespace" and not any(r.family == family for r in self._built):
                yield from narx(family, 1, taps=1)

    def from_linear(self, recipe: Recipe) -> Job | None:
        """Put centres on the linear state-space model that is nearest in order."""
        tried = self.ranked("linear", hidden=True)
        linear = [c for c in tried if c.recipe.integrator == recipe.integrator]
        if not linear or "statespace" not in self.families:
            return None
        base = min(linear, key=lambda candidate: abs(candidate.recipe.order - recipe.order - 0.25))
        new = self.pins.apply(replace(recipe, order=base.recipe.order, delays=base.recipe.delays))
        seed = self.rng.integers(1 << 32)

        def start(fold: int, records: Any) -> Any:
            rng = np.random.default_rng(seed)
            return with_centers(base.models[fold], records, new.size, new.projection, rng)

        return Job(new, 40 if self.holdout.short else 25, start)

    def _variation(self, parent: Candidate) -> Job | None:
        """One random change to a candidate; `None` if it is pinned, done or not allowed."""
        recipe, short, rng = parent.recipe, self.holdout.short, self.rng
        network = recipe.network and self.n_u > 0
        odds = {
            "train": (2 if short else 4) * (not parent.converged),
            "firm": (1.2 if short else 0.3) * (recipe.family != "linear" and self.n_u > 0),
            "relax": (0.5 if short else 0.3) * (recipe.family != "linear" and self.n_u > 0),
            "grow": 2 * network,
            "prune": (1 if short else 0.2) * network,
            "widen": 1.5 * network,
            "deepen": 1.5 * (recipe.family == "statespace"),
            "restart": (5 if short else 2.5) * recipe.hidden,
            "restructure": (1.5 if network else 4) * (not recipe.hidden),
        }
        move = str(rng.choice(list(odds), p=np.array([*odds.values()]) / sum(odds.values())))
        if move == "restructure":
            return next(self._fresh(self._restructured(recipe)), None)
        if move == "restart":
            order = recipe.order + int(rng.choice([-1, 0, 0, 1, 2]))
            size, projection = int(rng.choice([3, 6, 10])), int(rng.choice([1, 1, 2, 2, 3]))
            return self.from_linear(
                replace(recipe, family="statespace", order=order, size=size, projection=projection)
            )

        changes: dict[str, dict[str, Any]] = {
            "firm": {"prior": recipe.prior * 5},
            "relax": {"prior": recipe.prior / 5},
            "grow": {"size": recipe.size + max(recipe.size // 2, 2)},
            "prune": {"size": recipe.size - max(recipe.size // 4, 1)},
            "widen": {"projection": recipe.projection + 1},
            "deepen": {"order": recipe.order + 1},
        }
        child = replace(recipe, **changes.get(move, {}))
        widest = min(MAX_PROJECTION, len(parent.models[0].features))
        refused = {
            "firm": child.prior > 1e3,
            "relax": child.prior < 1e-2,
            "grow": child.size > MAX_CENTERS,
            "prune": child.size < 1,
            "widen": child.projection > widest,
        }.get(move, False)
        done = (id(parent), child) in self._varied and move not in ("grow", "widen", "deepen")
        if refused or done or child != self.pins.apply(child) or not self._allowed(child):
            return None
        self._varied.add((id(parent), child))
        seed = rng.integers(1 << 32)

        def start(fold: int, records: Any) -> Any:
            change: Callable[..., Any] | None = getattr(moves, move, None)
            model = copy.deepcopy(parent.models[fold])
            return change(model, records, child, np.random.default_rng(seed)) if change else model

        cost = len(parent.models) * epoch_work(parent.models[0], self.samples)
        return Job(child, int(np.clip(self.budget / 20 / cost, 10, 20 if short else 40)), start)

    def _restructured(self, recipe: Recipe) -> Recipe:
        """A NARX recipe with other lags or another size, or in another family."""
        change = self.rng.choice(["order", "taps", "taps", "both", "delay", "size", "family"])
        sign = int(self.rng.choice([-1, 1]))
        if change == "delay" and recipe.delays:
            moved = np.array(recipe.delays)
            moved[self.rng.integers(len(moved))] += sign
            taps = recipe.taps - sign * (self.n_u == 1)
            return replace(recipe, delays=tuple(moved.tolist()), taps=taps)
        if change == "size" and recipe.family == "polynomial":
            return replace(recipe, size=min(max(recipe.size + sign, 2), MAX_DEGREE))
        if change == "size" and recipe.size:
            return replace(recipe, size=min(max(int(recipe.size * 2**sign), 2), MAX_CENTERS))
        if change == "family":
            family = str(self.rng.choice([f for f in self.families if f != "statespace"]))
            return Recipe(family, recipe.order, recipe.delays, recipe.taps, *SIZES.get(family, ()))
        taps = max(recipe.taps + sign * (change != "order" and self.n_u > 0), 1)
        return replace(recipe, order=recipe.order + sign * (change != "taps"), taps=taps)
