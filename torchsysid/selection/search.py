"""Running the proposed jobs until enough has been tried."""

import copy
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from torchsysid.selection.clock import Clock
from torchsysid.selection.proposals import Proposer
from torchsysid.selection.trial import Candidate, Job, Trial, epoch_work

IN_FLIGHT = 3  # jobs under way at once; fixed, so that the result does not depend on the cores
FINALISTS = 4


class Search:
    """Runs the proposer's jobs on the workers, and hands back their results in order."""

    def __init__(
        self, proposer: Proposer, clock: Clock, pool: ThreadPoolExecutor | None, bar: Any
    ) -> None:
        self.proposer, self.clock, self.pool, self.bar = proposer, clock, pool, bar
        self.finalists: list[Candidate] = []
        self.reason = "nothing left to try"

    def ranked(self) -> list[Candidate]:
        """The candidates, best first."""
        finalists = sorted((c for c in self.finalists if c.models), key=lambda c: c.rank)
        return finalists + self.proposer.ranked()

    def explore(self) -> None:
        """Run jobs until the budget is spent or the errors are only noise."""
        self._run(self.proposer.jobs(), self.proposer.results, self._enough)

    def _enough(self) -> bool:
        ranked, spent = self.proposer.ranked(), self.proposer.spent
        if not ranked:
            return False
        early = self.proposer.results[: len(self.proposer.results) * 2 // 3]
        settled = any(candidate.rank < ranked[0].rank + ranked[0].luck for candidate in early)
        noise = ranked[0].redundancy < 1.3 or ranked[0].rmse.max() < 1e-6
        if spent >= 1:
            self.reason = "budget spent"
        elif spent > 0.4 and settled and noise:
            self.reason = "only noise is left"
        return self.reason != "nothing left to try" or self.clock.search_over()

    def play_off(self) -> None:
        """If the search saw only an excerpt, train its leaders on the rest and score them again."""
        fold, leaders = self.proposer.holdout.folds[0], self.proposer.leaders()[:FINALISTS]
        if not self.proposer.holdout.excerpted:
            return
        jobs = []
        for leader in [c for c in leaders if c.rank < leaders[0].rank + 0.5]:
            cost = epoch_work(leader.models[0], sum(map(len, fold.train)))
            epochs = int(np.clip(self.proposer.budget / 10 / cost, 2, 40))
            jobs.append(Job(leader.recipe, epochs, lambda *_, c=leader: copy.deepcopy(c.models[0])))  # type: ignore[misc]
        self._run(jobs, self.finalists, self.clock.search_over, whole=True)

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

        holdout, pins = self.proposer.holdout, self.proposer.pins
        for count, job in enumerate(jobs):
            if enough():
                break
            if job is not None:
                leader, first = next(iter(self.ranked()), None), count % len(holdout.folds)
                trial = Trial(job, holdout, pins, self.clock.search_over, leader, first, whole)
                running.append(self.pool.submit(trial.run))
            collect(0 if job is None else IN_FLIGHT - 1)
        collect(0)

    def _show(self) -> None:
        for best in self.ranked()[:1]:
            text = f"best: {best.recipe.family}, held-out NRMSE {best.rmse.mean():.3g}"
            self.bar.set_postfix_str(text, refresh=False)
        self.bar.update(0.85 * min(self.proposer.spent, 1) - self.bar.n)
