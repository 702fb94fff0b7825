"""IV4-LS-SVM: an LS-SVM whose bias under output noise is removed by instrumental variables."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from torchsysid.data.lags import Lags
from torchsysid.data.record import IOData
from torchsysid.errors import SettingError
from torchsysid.estimation.disturbances import (
    fit_predictor,
    is_unstable,
    train_with_disturbances,
)
from torchsysid.estimation.instruments import simulated_records
from torchsysid.kernels import Gaussian, Kernel, Linear
from torchsysid.models.iv4_refined import RefinedIV
from torchsysid.models.iv4_tuning import IVTuning
from torchsysid.models.narx import NARX
from torchsysid.regressors.lssvm import LSSVM
from torchsysid.support.checks import require_choice, require_positive

# The linear model that gives the instruments if the LS-SVM's run diverges.
LINEAR_GAMMA, LINEAR_RADIUS = 1e3, 0.99


class IV4LSSVM(NARX):
    """Algorithm 1 of the IV paper.

    An LS-SVM is fitted and simulated. Its output, which is free of the measurement noise,
    replaces the measured one in the instruments of a second, IV solve. If that simulation
    diverges, a stable linear model's is used, and `info["instrument"]` says so.

    `fit(data, noise=n)` goes on to the refined form for coloured noise, which is in `RefinedIV`.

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
        # 1. Fit an LS-SVM to the measured regressors (eq. 15).
        first = self._lssvm(self.kernel or Linear() + Gaussian(), self.gamma_ls, self.max_rank)
        first.fit_rows(self.rows(records), search=self.kernel is None)

        # 2. Simulate it, for outputs that are free of the measurement noise.
        simulated = self._simulated(first, records)

        # 3. The instruments are the regressors, with those outputs in place of the measured ones.
        rows = self.rows(records, instruments=simulated)

        # 4. Solve the IV system (eq. 24).
        tuning = IVTuning(self, self.kernel, self.gamma, self.bias, self.max_rank)
        kernel, gamma, max_rank = tuning.settings(first, records, simulated)
        final = self._lssvm(kernel, gamma, max_rank).fit_rows(rows)
        self.regressor.load_state_dict(final.state_dict())
        self.regressor.to(self.mean.device)

    def _fit_with_disturbances(self, records: list[IOData], noise: int, log_dir: Any) -> None:
        if is_unstable(self, records):  # it has no free run to take instruments from
            super()._fit_with_disturbances(records, noise, log_dir)
            return
        simulated = self._simulated(self.regressor, records)
        RefinedIV(self, self.regressor, records, noise).fit(simulated)
        self.fit_info = self.fit_info.updated(self.regressor.info)
        train_with_disturbances(self, noise)
        fit_predictor(self, records, noise)
        chosen = self.disturbance.reflections  # of a lower order, if the data supports no more
        self.disturbance.put("reflections", pad(chosen, (0, noise - self.disturbance.order)))

    def _lssvm(self, kernel: Kernel, gamma: float | None, max_rank: int | None) -> LSSVM:
        return LSSVM(kernel, gamma, bias=self.bias, solver=self.solver, max_rank=max_rank)

    def _simulated(self, first: LSSVM, records: list[IOData]) -> list[IOData]:
        """The first model's free runs or, if they diverge, a stable linear model's."""
        simulated = simulated_records(self.around(first), records)
        self.note(instrument="linear" if simulated is None else "LS-SVM")
        if simulated is None:
            linear = self.around(LSSVM(Linear(), LINEAR_GAMMA).fit_rows(self.rows(records)))
            linear.stabilize(LINEAR_RADIUS)
            simulated = simulated_records(linear, records, limit=np.inf)
        assert simulated is not None
        return simulated
