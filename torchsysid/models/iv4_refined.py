"""The refined instrumental-variable method, for coloured noise."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from torchsysid.data.pieces import cut
from torchsysid.data.record import IOData
from torchsysid.data.rows import Block
from torchsysid.data.scaling import Scaling
from torchsysid.dynamics.disturbance import MAX_ORDER
from torchsysid.estimation.disturbances import PIECE, SAMPLES
from torchsysid.estimation.instruments import simulated_records
from torchsysid.linear.arma import Arma, Whitening
from torchsysid.linear.arma_fit import choose_arma
from torchsysid.models.narx import NARX
from torchsysid.regressors.lssvm import DEFAULT_RANK, LSSVM
from torchsysid.solvers.filtered import Filters, solve_filtered
from torchsysid.solvers.lowrank import accumulate
from torchsysid.solvers.solution import LSSVMInfo
from torchsysid.support import ranks
from torchsysid.support.checks import as_array
from torchsysid.support.module import Snapshot

ITERATIONS = 3  # the estimates barely move after the second


class RefinedIV(NamedTuple):
    """Continues from Algorithm 1's `model`, whose `regressor` it changes in place.

    The equation error of a plant with output noise is that noise, filtered by the plant's own
    feedback. Each iteration fits an ARMA model to it, filters the kernel features, the instruments
    and the targets by that model's inverse, and solves the IV system again.

    Attributes:
        noise: The order of the output noise.
    """

    model: NARX
    regressor: LSSVM
    records: list[IOData]
    noise: int

    @torch.no_grad()
    def fit(self, simulated: list[IOData]) -> None:
        """Iterate, with the first instruments from the `simulated` records."""
        regressor = self.regressor
        kernel, info = regressor.fitted_kernel, regressor.fit_info
        assert isinstance(info, LSSVMInfo) and info.gamma is not None
        rows = self.model.rows(self.records, simulated)
        plain = accumulate(kernel, rows, info.gamma, info.max_rank or DEFAULT_RANK)
        assert plain is not None
        unscaled = Scaling.identity(len(self.model.taps), plain.moments)
        for _ in range(ITERATIONS):
            solution = solve_filtered(plain, rows, self._filters(), info.gamma, regressor.fit_bias)
            assert isinstance(solution.info, LSSVMInfo)
            solved = replace(solution.info, gamma=info.gamma, max_rank=info.max_rank)
            before = Snapshot(regressor)
            regressor.adopt_solution(kernel, replace(solution, info=solved), rows, unscaled)
            runs = simulated_records(self.model, self.records)
            if runs is None:  # an IV solve can be erratic; one whose free run diverges is not kept
                before.restore()
                return
            rows = self.model.rows(self.records, runs)

    def _filters(self) -> list[Filters]:
        """For each output, the inverse of an ARMA model of its present equation errors."""
        model, runs = self.model, []
        for piece in cut(self.records, model.lead_in, PIECE, SAMPLES):
            X, Y, _ = Block.join(list(model.rows(piece).sequence(0, PIECE)))
            runs.append(as_array(Y - self.regressor(X)))
        runs = [run for share in ranks.each(runs) for run in share]
        feedback = max((tap.lag for tap in model.taps if tap.channel < model.n_y), default=0)
        order = min(self.noise + feedback, MAX_ORDER)
        reflections = choose_arma(runs, order)
        if not reflections.size:  # white errors: this filter only leaves out incomplete rows
            reflections = np.zeros((model.n_y, 2, 1))
        return [partial(_filter, Arma.from_reflections(own[None])) for own in reflections]


def _filter(arma: Arma, complete: np.ndarray, columns: int) -> Callable[[np.ndarray], np.ndarray]:
    whiten = Whitening(arma, complete[:, None], columns)
    return lambda rows: whiten(rows[:, None])[:, 0]
