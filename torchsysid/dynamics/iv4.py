"""IV4-LS-SVM: an LS-SVM whose bias under output noise is removed by instrumental variables."""

from collections import defaultdict
from itertools import product
from typing import Any

import numpy as np
import torch

from torchsysid.data.lags import Lags
from torchsysid.data.record import IOData, spans
from torchsysid.data.rows import PREVIEW, Rows
from torchsysid.data.scaling import Scaling
from torchsysid.dynamics.narx import NARX
from torchsysid.dynamics.stability import stabilize
from torchsysid.errors import SettingError
from torchsysid.kernels import Gaussian, Kernel, Linear, Sum
from torchsysid.regressors.lssvm import LSSVM
from torchsysid.solvers.tuning import unset_widths
from torchsysid.support import ranks
from torchsysid.support.checks import as_array, require_choice, require_positive

RUNAWAY = 20  # standard deviations from the mean at which a simulation has diverged
GAMMAS = [10.0**exponent for exponent in range(-1, 8)]


class IV4LSSVM(NARX):
    """Algorithm 1 of the IV paper.

    An LS-SVM is fitted and simulated. Its output, which is free of the measurement noise,
    replaces the measured one in the instruments of a second, IV solve. If that simulation
    diverges, a stable linear model's is used, and `info["instrument"]` says so.

    Args:
        kernel: As in `LSSVM`, which by default chooses one.
        lags: The regressors.
        gamma: Of the IV solve. Larger means less regularisation; it is not scikit-learn's
            `gamma`. A missing gamma or width is chosen by the free-run error on the last
            quarter of the data, held out, plus that of a fit to all of it.
        gamma_ls: Of the first LS-SVM; by default chosen by leave-one-out error.
        bias: As in `LSSVM`, like `solver` and `max_rank`.
        scale: As in `NARX`, like `despike`.
    """

    regressor: LSSVM

    def __init__(
        self,
        kernel: Kernel | None = None,
        lags: Lags | None = None,
        gamma: float | None = None,
        gamma_ls: float | None = None,
        *,
        bias: bool = True,
        scale: bool = True,
        solver: str = "auto",
        max_rank: int | None = None,
        despike: bool = True,
    ) -> None:
        require_positive("gamma_ls", gamma_ls)
        require_choice("solver", solver, ("auto", "dense", "lowrank"))
        if lags is None:
            raise SettingError("IV4LSSVM needs lags, such as lags=tsi.Lags(y=2, u=2).")
        regressor = LSSVM(kernel, gamma, bias=bias, solver=solver, max_rank=max_rank)
        super().__init__(regressor, lags, scale, despike=despike)
        self.kernel, self.gamma, self.gamma_ls = kernel, gamma, gamma_ls
        self.bias, self.solver, self.max_rank = bias, solver, max_rank

    @torch.no_grad()
    def _fit(self, records: list[IOData], **options: Any) -> None:
        final = self.regressor
        try:
            instruments, kernel, rank = self._instruments(records)
            kernel, gamma = self._settings(records, instruments, kernel)
        finally:
            self.regressor = final
        # The settings that were left open are filled in for this fit only.
        solved = LSSVM(kernel, gamma, bias=self.bias, solver=self.solver, max_rank=rank)
        final.load_state_dict(solved.fit_rows(self.rows(records, instruments)).state_dict())
        final.to(self.mean.device)

    def _instruments(self, records: list[IOData]) -> tuple[list[IOData], Sum, int | None]:
        """Steps 1 and 2; also the kernel and the rank limit that the LS-SVM settled on."""
        rows, kernel = self.rows(records), self.kernel or Linear() + Gaussian()
        first = LSSVM(
            kernel, self.gamma_ls, bias=self.bias, solver=self.solver, max_rank=self.max_rank
        )
        self.regressor = first.fit_rows(rows, search=self.kernel is None)
        instruments, self.info["instrument"] = self._simulated(records), "LS-SVM"
        if instruments is None:
            self.regressor, self.info["instrument"] = LSSVM(Linear(), 1e3).fit_rows(rows), "linear"
            stabilize(self, 0.99)
            instruments = self._simulated(records, limit=np.inf)
        assert instruments is not None
        rank = (
            first.info["max_rank"]
            if self.gamma is None or not first.info["exact"]
            else self.max_rank
        )
        return instruments, first.fitted_kernel, rank

    def _simulated(self, records: list[IOData], limit: float = RUNAWAY) -> list[IOData] | None:
        """The records with the present regressor's free run as outputs; `None` if it diverges."""
        n, results, bounded = self.warmup, [], True
        mean, std = (as_array(part[: self.n_y]) for part in (self.mean, self.std))
        for record in records:
            results.append(result := record.with_blank_outputs())
            result.y.copy_(record.y)
            for stretch in record.stretches():
                if stretch.stop - stretch.start <= n:
                    continue
                state = as_array(self.starting_states([record[stretch]]))
                for span in spans(stretch.stop, start=stretch.start + n):
                    y, state = self.advance(state, as_array(record.u[None, span]))
                    result.y[span] = torch.from_numpy(y[0])
                    bounded = bounded and bool((np.abs(y - mean) <= limit * std).all())
        return results if all(ranks.each(bounded)) else None

    def _settings(
        self, records: list[IOData], instruments: list[IOData], kernel: Sum
    ) -> tuple[Sum, float]:
        """The kernel and gamma of the IV solve; those left open, by free-run error."""
        trials = self._variants(kernel, self.rows(records))
        if self.gamma and len(trials) == 1:
            return kernel, self.gamma
        both = [[r[: 4 * PREVIEW] for r in side] for side in (records, instruments)]
        early = [[r[: len(r) * 3 // 4] for r in side] for side in both]
        late = [r[len(r) * 3 // 4 :] for r in both[0]]
        # An IV solve can be erratic, so settings must also do well when fitted to everything.
        tests = (self.rows(*early), late), (self.rows(*both), [r[:PREVIEW] for r in records])
        scores: dict[tuple[int, float], float] = defaultdict(float)
        for trial, (rows, test) in product(range(len(trials)), tests):
            self.regressor = LSSVM(trials[trial], bias=self.bias, max_rank=self.max_rank)
            for gamma in self.regressor.sweep(rows, [self.gamma] if self.gamma else GAMMAS):
                if scores[trial, gamma] < np.inf:
                    scores[trial, gamma] += self._error(test)
        best, gamma = min(scores, key=lambda key: scores[key])
        return trials[best], gamma

    def _variants(self, kernel: Sum, rows: Rows) -> list[Sum]:
        """The LS-SVM's kernel, and others that might suit the IV solve better."""

        def vary(chosen: list[int], width: float, weight: float = 1.0) -> Sum:
            return Sum(
                tuple(
                    t.changed(width=width * t.width) * weight if i in chosen else t
                    for i, t in enumerate(kernel.terms)
                )
            )

        if self.kernel is not None:
            free = unset_widths(self.kernel.resolve(len(self.taps), rows.names, rows.feedback))
            return [vary(free, width) for width in (1, 2, 0.5, 4)] if free else [kernel]
        # Noise in the past outputs makes a linear feedback look curved to the LS-SVM.
        fed = [i for i, t in enumerate(kernel.terms) if i and min(t.columns) < rows.feedback]
        changes = (1, 1), (2, 1), (1, 0.03), (1, 1e-6)
        return list(dict.fromkeys(vary(fed, *change) for change in changes))

    def _error(self, records: list[IOData]) -> float:
        runs = self._simulated(records)
        if runs is None:
            return np.inf
        units = Scaling(self.mean, self.std).pick(slice(self.n_y))
        errors = torch.cat([run.y - record.y for run, record in zip(runs, records, strict=True)])
        return float(ranks.total((errors / units.scale).square().nansum()))
