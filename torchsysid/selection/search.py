"""Running the jobs of each phase until enough has been tried."""

import copy
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from torchsysid.selection import tuning
from torchsysid.selection.candidate import Candidate, Job, best_first, within
from torchsysid.selection.clock import Clock
from torchsysid.selection.drift import shows_disturbances, shows_drift
from torchsysid.selection.families import ARX, LINEAR_STATES
from torchsysid.selection.orders import linear_jobs
from torchsysid.selection.state import Jobs, SearchState
from torchsysid.selection.survey import survey_jobs
from torchsysid.selection.trial import Trial
from torchsysid.selection.variations import Variations
from torchsysid.selection.work import epoch_work

BAR_SHARE = 0.85  # of the progress bar; the rest is the final fit's


class Search:
    """Runs jobs on the workers, and takes their results in order.

    Attributes:
        reason: Why it ended.
    """

    def __init__(
        self, state: SearchState, clock: Clock, pool: ThreadPoolExecutor | None, bar: Any
    ) -> None:
        self.state, self.clock, self.pool, self.bar = state, clock, pool, bar
        self.finalists: list[Candidate] = []
        self.reason = "nothing left to try"

    def ranked(self) -> list[Candidate]:
        """The candidates, best first."""
        return best_first(self.finalists) + (self.state.ranked() or self.state.earlier)

    def explore(self) -> None:
        """Run jobs until the budget is spent or the errors are only noise."""
        self._run(self._jobs(), self.state.results, self._enough)

    def _jobs(self) -> Jobs:
        """The three phases. They begin again, with a disturbance model, if one is called for."""
        state = self.state
        yield from linear_jobs(state)
        if self._disturbed(closer_look=False):
            state.begin_again(tuning.NOISE_ORDER)
            yield from linear_jobs(state)
        yield from survey_jobs(state)
        if self._disturbed(closer_look=True):
            state.begin_again(tuning.NOISE_ORDER)
            yield from chain(linear_jobs(state), survey_jobs(state))
        yield from Variations(state).jobs()

    def _disturbed(self, closer_look: bool) -> bool:
        """Whether that is still to be decided, and the best candidate's errors say so."""
        state = self.state
        tried = state.ranked() or state.ranked(ARX, LINEAR_STATES)
        if state.noise or state.pins.noise is not None or not state.n_u or not tried:
            return False
        best = tried[0]
        if best.redundancy < tuning.WHITE or best.rmse.max() < tuning.EXACT:
            return False
        if shows_drift(best, state.holdout):
            return True
        if not closer_look or best.recipe.many_modes:
            return False
        recipe = replace(best.recipe, noise=tuning.NOISE_ORDER)
        job = Job(recipe, tuning.PROBE_EPOCHS, lambda fold, _: copy.deepcopy(best.models[fold]))
        whitened = Trial(job, state.holdout, state.pins, self.clock.search_over).run()
        return shows_disturbances(best, whitened, state.holdout)

    def _enough(self) -> bool:
        ranked, spent = self.state.ranked(), self.state.spent
        if not ranked:
            return False
        if self.state.only_modes_and_noise or self._only_noise_is_left(ranked[0]):
            self.reason = "only noise is left"
        elif spent >= 1:
            self.reason = "budget spent"
        else:
            return self.clock.search_over()
        return True

    def _only_noise_is_left(self, best: Candidate) -> bool:
        """Whether its errors are white, and the last third of the jobs has gained nothing."""
        early = self.state.results[: len(self.state.results) * 2 // 3]
        stalled = any(candidate.score < best.score + best.standard_error for candidate in early)
        return self.state.spent > tuning.LEAST_SHARE and stalled and best.white

    def play_off(self) -> None:
        """If the search saw only an excerpt, train its leaders on the rest and score them again."""
        if self.state.holdout.excerpted and not self.state.only_modes_and_noise:
            leaders = within(self.state.leaders()[: tuning.FINALISTS], tuning.FINALIST_BEHIND)
            jobs = map(self._continued, leaders)
            self._run(jobs, self.finalists, self.clock.search_over, whole=True)

    def _continued(self, leader: Candidate) -> Job:
        cost = epoch_work(leader.models[0], sum(map(len, self.state.holdout.folds[0].train)))
        affordable = self.state.budget / tuning.PLAY_OFF_SHARE / cost
        epochs = int(np.clip(affordable, *tuning.PLAY_OFF_EPOCHS))
        return Job(leader.recipe, epochs, lambda *_: copy.deepcopy(leader.models[0]))

    def _run(
        self,
        jobs: Iterable[Job | None],
        results: list[Candidate],
        enough: Callable[[], bool],
        whole: bool = False,
    ) -> None:
        assert self.pool is not None
        running: deque[Future[Candidate]] = deque()

        def collect(leave: int) -> None:
            while len(running) > leave:
                results.append(running.popleft().result())
                self._show()

        holdout, pins = self.state.holdout, self.state.pins
        for count, job in enumerate(jobs):
            if enough():
                break
            if job is not None:
                leader, first = next(iter(self.state.ranked()), None), count % len(holdout.folds)
                trial = Trial(job, holdout, pins, self.clock.search_over, leader, first, whole)
                if job.alone:
                    collect(0)
                    results.append(trial.run())
                else:
                    running.append(self.pool.submit(trial.run))
            collect(0 if job is None else tuning.IN_FLIGHT - 1)
        collect(0)

    def _show(self) -> None:
        for best in self.ranked()[:1]:
            text = f"best: {best.family.name}, held-out NRMSE {best.rmse.mean():.3g}"
            self.bar.set_postfix_str(text, refresh=False)
        self.bar.update(BAR_SHARE * min(self.state.spent, 1) - self.bar.n)
