"""What a search knows so far, and the jobs that it may still start."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from torchsysid.linear.fitting import LOW_ORDER, MAX_ORDER
from torchsysid.selection import tuning
from torchsysid.selection.candidate import Candidate, Job, best_first, within
from torchsysid.selection.families import FED_BACK, LINEAR_STATES, STATE_SPACE
from torchsysid.selection.from_linear import job_on, on_quietest_data
from torchsysid.selection.holdout import Holdout
from torchsysid.selection.pins import Pins
from torchsysid.selection.recipe import Family, Form, Recipe

# A supply of jobs. `None` in it asks for all running jobs to be finished first.
Jobs = Iterator[Job | None]


class SearchState:
    """The problem, and the `results` of finished jobs.

    Attributes:
        delays: The dead time of each input, as far as it is known.
        noise: The order of the disturbance model that candidates are trained with.
        controlled: For each input, whether it is under feedback. It then cannot act at once.
        budget: The work that the search may spend.
        families: Those that may win. Linear models are tried in any case, as others start there.
        earlier: The ranking before it began again, in case it is stopped before it has another.
        samples: That a model of one fold is trained on.
    """

    def __init__(
        self,
        holdout: Holdout,
        pins: Pins,
        delays: tuple[int, ...],
        budget: float,
        seed: int,
        noise: int,
        controlled: tuple[bool, ...],
    ) -> None:
        self.holdout, self.pins, self.delays, self.budget = holdout, pins, delays, budget
        self.noise, self.controlled = noise, controlled
        self.rng = np.random.default_rng(seed)
        self.results: list[Candidate] = []
        self.samples = sum(map(len, holdout.folds[0].excerpt))
        self.n_u, self.n_y = holdout.records[0].n_u, holdout.records[0].n_y
        self.families = [f for f in pins.families() if self.n_u or not f.needs_inputs]
        self.built: set[Recipe] = set()
        self.earlier: list[Candidate] = []
        self._found_delays = delays
        self._quiet: dict[Candidate, Candidate] = {}

    def begin_again(self, noise: int) -> None:
        """With a disturbance model. Scores with and without one cannot be compared."""
        self.earlier, self.noise, self.delays = self.ranked(), noise, self._found_delays
        self.budget *= 1 - tuning.CHARGED_SHARE * self.spent
        self.results.clear()
        self.built.clear()

    @property
    def spent(self) -> float:
        """The share of the budget that finished jobs have used."""
        return sum(result.work for result in self.results) / self.budget

    @property
    def one_family(self) -> bool:
        """Whether no other family competes for the budget."""
        return len({family.name for family in self.families}) == 1

    @property
    def only_modes_and_noise(self) -> bool:
        """Whether a linear model of many modes leaves white errors. A nonlinearity would ring."""
        return any(c.family.linear and c.recipe.many_modes and c.white for c in self.ranked()[:1])

    @property
    def modes_lead(self) -> bool:
        """Whether feedback around many modes is so far ahead that nothing else can catch up."""
        near = within(self.ranked(), tuning.MODES_MISSING)
        return bool(near) and all(c.recipe.many_modes and c.recipe.channels for c in near)

    def ranked(self, *families: Family) -> list[Candidate]:
        """The usable results, best first; by default those of the families that may win."""
        return best_first([c for c in self.results if c.family in (families or self.families)])

    def leaders(self) -> list[Candidate]:
        """The best candidate of each `group`, best first."""
        groups: dict[tuple[Family, int], Candidate] = {}
        ranked = self.ranked()
        for candidate in within(ranked, tuning.MODES_MISSING) if self.modes_lead else ranked:
            groups.setdefault(self.group(candidate), candidate)
        return list(groups.values())

    def group(self, candidate: Candidate) -> tuple[Family, int]:
        """Its family and, where each order is a search of its own, its order."""
        by_order = candidate.family in (STATE_SPACE, FED_BACK) or self.one_family
        family = LINEAR_STATES if candidate.family.linear else candidate.family
        return family, candidate.recipe.order if by_order else 0

    def highest_order(self, delays: tuple[int, ...]) -> int:
        """Of a state-space model with these dead times, as the data and the pins allow."""
        most = self.pins.order or min(MAX_ORDER, self.samples // tuning.SAMPLES_PER_ORDER)
        if self.pins.max_warmup is None:
            return most
        return min(most, self.pins.max_warmup - max(self.pins.delays(delays), default=0))

    def allows(self, recipe: Recipe) -> bool:
        """Whether the recipe describes a model, suits the pins and is not too costly."""
        form, limit = recipe.family.form, self.pins.max_warmup
        if self.pins.lags:
            return form is Form.LAGS
        if form is Form.LAGS and (recipe.order < 0 or recipe.taps < 1):
            return False
        features = recipe.order * self.n_y + recipe.taps * self.n_u
        if features < 1 or (limit is not None and recipe.warmup > limit):
            return False
        return self.one_family or recipe.family.affordable(recipe, features, self.n_y)

    def new_job(self, recipe: Recipe) -> Job | None:
        """One that builds the recipe from nothing, unless that is done or not allowed."""
        recipe = replace(recipe, noise=self.noise)
        if recipe.family.start is None:
            return self._job_from_linear(recipe)
        recipe = self.pins.apply(self._without_feedthrough(recipe))
        if recipe in self.built or not self.allows(recipe):
            return None
        self.built.add(recipe)
        return Job(recipe, tuning.LINEAR_EPOCHS if recipe.family.linear else tuning.FIRST_EPOCHS)

    def _without_feedthrough(self, recipe: Recipe) -> Recipe:
        """Through the present value of a controlled input, a model would learn the controller."""
        pairs = zip(recipe.delays, self.controlled, strict=False)  # pinned lags have no delays
        return replace(
            recipe, delays=tuple(max(delay, 1) if closed else delay for delay, closed in pairs)
        )

    def new_jobs(self, *recipes: Recipe) -> Iterator[Job]:
        """Each `new_job` that there is."""
        return filter(None, map(self.new_job, recipes))

    def _job_from_linear(self, recipe: Recipe) -> Job | None:
        """Put centres on the linear state-space model that is nearest in order, or next above."""
        linear = [c for c in self.ranked(LINEAR_STATES) if _suits(c.recipe, recipe)]
        if not linear or recipe.family not in self.families:
            return None
        base = min(linear, key=lambda candidate: abs(candidate.recipe.order - recipe.order - 0.25))
        best = self.ranked(LINEAR_STATES)[0]
        if best.recipe.many_modes and base.score > best.score + tuning.MODES_MISSING:
            return None
        seed = int(self.rng.integers(1 << 32))
        gradual = recipe.channels > 0 and np.random.default_rng(seed).random() < tuning.GRADUAL_ODDS
        if gradual or (recipe.channels and base.recipe.order >= LOW_ORDER):
            base = self._on_quietest_data(base)
        new = self.pins.apply(replace(recipe, order=base.recipe.order, delays=base.recipe.delays))
        if not new.size and not new.tail:
            return None
        job = job_on(base, new, self.holdout, gradual, seed)
        return job._replace(allowance=tuning.FIRST_TRY_SHARE * self.budget)

    def _on_quietest_data(self, linear: Candidate) -> Candidate:
        if linear not in self._quiet:
            own = linear.recipe.order
            least = self.pins.order or min(own, LOW_ORDER)
            most = min(max(own, tuning.QUIET_ORDER), self.highest_order(linear.recipe.delays))
            orders = {least, *(order for order in tuning.ORDERS if least < order < most), most}
            self._quiet[linear] = on_quietest_data(linear, self.holdout, sorted(orders))
        return self._quiet[linear]


def _suits(linear: Recipe, wanted: Recipe) -> bool:
    """Whether a linear model has the wanted kind of poles, and a form that takes the RBFN."""
    same_poles = (linear.integrator, linear.unstable) == (wanted.integrator, wanted.unstable)
    return same_poles and bool(wanted.channels or not linear.many_modes)
