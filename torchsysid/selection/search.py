"""Running the jobs of each phase until enough has been tried."""

import copy
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import Any

import numpy as np

from torchsysid.selection import tuning
from torchsysid.selection.candidate import Candidate, Job, best_first, within
from torchsysid.selection.clock import Clock
from torchsysid.selection.orders import linear_jobs
from torchsysid.selection.state import SearchState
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
        return best_first(self.finalists) + self.state.ranked()

    def explore(self) -> None:
        """Run jobs until the budget is spent or the errors are only noise."""
        state = self.state
        phases = chain(linear_jobs(state), survey_jobs(state), Variations(state).jobs())
        self._run(phases, state.results, self._enough)

    def _enough(self) -> bool:
        ranked, spent = self.state.ranked(), self.state.spent
        if not ranked:
            return False
        if spent >= 1:
            self.reason = "budget spent"
        elif spent > tuning.LEAST_SHARE and self._only_noise_is_left(ranked[0]):
            self.reason = "only noise is left"
        else:
            return self.clock.search_over()
        return True

    def _only_noise_is_left(self, best: Candidate) -> bool:
        """Whether its errors are white, and the last third of the jobs has gained nothing."""
        early = self.state.results[: len(self.state.results) * 2 // 3]
        stalled = any(candidate.score < best.score + best.standard_error for candidate in early)
        return stalled and (best.redundancy < tuning.WHITE or best.rmse.max() < tuning.EXACT)

    def play_off(self) -> None:
        """If the search saw only an excerpt, train its leaders on the rest and score them again."""
        if self.state.holdout.excerpted:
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
                leader, first = next(iter(self.ranked()), None), count % len(holdout.folds)
                trial = Trial(job, holdout, pins, self.clock.search_over, leader, first, whole)
                running.append(self.pool.submit(trial.run))
            collect(0 if job is None else tuning.IN_FLIGHT - 1)
        collect(0)

    def _show(self) -> None:
        for best in self.ranked()[:1]:
            text = f"best: {best.family.name}, held-out NRMSE {best.rmse.mean():.3g}"
            self.bar.set_postfix_str(text, refresh=False)
        self.bar.update(BAR_SHARE * min(self.state.spent, 1) - self.bar.n)
