"""Choosing those settings of an IV solve that the user has left open."""

from collections import defaultdict
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from torchsysid.data.record import IOData
from torchsysid.data.rows import PREVIEW, Rows
from torchsysid.estimation.instruments import simulated_records
from torchsysid.kernels import Kernel, Sum
from torchsysid.models.narx import NARX
from torchsysid.regressors.lssvm import LSSVM
from torchsysid.solvers.solution import LSSVMInfo
from torchsysid.solvers.tuning import unset_widths
from torchsysid.support import ranks

GAMMAS = [10.0**exponent for exponent in range(-1, 8)]
WIDTH_FACTORS = (1, 2, 0.5, 4)  # on the LS-SVM's widths
# Noise in the past outputs makes a linear feedback look curved to the LS-SVM. So its terms in them
# are also tried wider and weaker, by these factors on the width and on the weight.
FEEDBACK_FACTORS = ((1, 1), (2, 1), (1, 0.03), (1, 1e-6))


class IVTuning(NamedTuple):
    """A `model` that has its channels, and the user's settings for it."""

    model: NARX
    kernel: Kernel | None
    gamma: float | None
    bias: bool
    max_rank: int | None

    def settings(
        self, first: LSSVM, records: list[IOData], simulated: list[IOData]
    ) -> tuple[Sum, float, int | None]:
        """The kernel, gamma and rank limit of the IV solve that follows the `first` LS-SVM."""
        solve = first.fit_info
        assert isinstance(solve, LSSVMInfo)
        max_rank = self.max_rank if self.gamma and solve.exact else solve.max_rank
        kernels = self._kernels(first.fitted_kernel, self.model.rows(records))
        if self.gamma and len(kernels) == 1:
            return kernels[0], self.gamma, max_rank
        return *self._best(kernels, records, simulated), max_rank

    def _best(
        self, kernels: list[Sum], records: list[IOData], simulated: list[IOData]
    ) -> tuple[Sum, float]:
        """By the free-run error on a held-out last quarter, plus that of a fit to everything."""
        whole = [[record[: 4 * PREVIEW] for record in side] for side in (records, simulated)]
        early = [[record[: len(record) * 3 // 4] for record in side] for side in whole]
        late = [record[len(record) * 3 // 4 :] for record in whole[0]]
        # An IV solve can be erratic, which is why the held-out error alone is not enough.
        tests = [
            (self.model.rows(*early), late),
            (self.model.rows(*whole), [record[:PREVIEW] for record in records]),
        ]
        scores: dict[tuple[int, float], float] = defaultdict(float)
        for index, (rows, test) in product(range(len(kernels)), tests):
            regressor = LSSVM(kernels[index], bias=self.bias, max_rank=self.max_rank)
            trial = self.model.around(regressor)
            for gamma in regressor.sweep(rows, [self.gamma] if self.gamma else GAMMAS):
                if scores[index, gamma] < np.inf:
                    scores[index, gamma] += _squared_error(trial, test)
        index, gamma = min(scores, key=scores.__getitem__)
        return kernels[index], gamma

    def _kernels(self, fitted: Sum, rows: Rows) -> list[Sum]:
        """The LS-SVM's kernel, and others that might suit the IV solve better."""

        def varied(chosen: list[int], width: float, weight: float = 1.0) -> Sum:
            terms = list(fitted.terms)
            for i in chosen:
                terms[i] = terms[i].changed(width=width * terms[i].width) * weight
            return Sum(tuple(terms))

        if self.kernel is not None:
            given = self.kernel.resolve(len(self.model.taps), rows.names, rows.feedback)
            free = unset_widths(given)
            return [varied(free, width) for width in WIDTH_FACTORS] if free else [fitted]
        curved = list(enumerate(fitted.terms))[1:]  # term 0 is linear
        fed_back = [i for i, term in curved if min(term.columns) < rows.feedback]
        return list(dict.fromkeys(varied(fed_back, *factors) for factors in FEEDBACK_FACTORS))


def _squared_error(model: NARX, records: list[IOData]) -> float:
    runs = simulated_records(model, records)
    if runs is None:
        return np.inf
    errors = torch.cat([run.y - record.y for run, record in zip(runs, records, strict=True)])
    return float(ranks.total(model.error_scaling().apply(errors).square().nansum()))
