"""Scores per output. Arguments are `(..., time, channel)`; missing measurements are left out."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsysid.errors import DataError
from torchsysid.support.checks import as_tensor


def rmse(measured: Any, modelled: Any) -> Tensor:
    """Root mean square error, in the output's units."""
    return _norms(measured, modelled)[0]


def nrmse(measured: Any, modelled: Any) -> Tensor:
    """RMSE over the measured output's standard deviation: 0 is perfect, 1 is the mean's score."""
    error, spread = _norms(measured, modelled)
    return torch.where(error == 0, 0.0, error / spread)


def bfr(measured: Any, modelled: Any) -> Tensor:
    """Best fit rate in percent, `100 max(1 - NRMSE, 0)`."""
    return 100 * (1 - nrmse(measured, modelled)).clamp(min=0)


def _norms(measured: Any, modelled: Any) -> tuple[Tensor, Tensor]:
    y = as_tensor(measured, "measured")
    y, fit = (v[:, None] if v.ndim == 1 else v for v in (y, as_tensor(modelled, "modelled", y)))
    if y.shape != fit.shape:
        raise DataError(
            f"Cannot score shape {tuple(fit.shape)} against measurements of shape "
            f"{tuple(y.shape)}. simulate() leaves out the samples of y0: compare with y[len(y0):]."
        )
    present = ~y.isnan()

    def size(deviation: Tensor) -> Tensor:
        return (torch.where(present, deviation, 0.0).square().sum(-2) / present.sum(-2)).sqrt()

    return size(y - fit), size(y - y.nanmean(-2, keepdim=True))


def rms(errors: np.ndarray, empty: float = np.nan) -> np.ndarray:
    """Along the first axis of an array, leaving out NaN; `empty` where nothing else is there."""
    count = (~np.isnan(errors)).sum(0)
    with np.errstate(all="ignore"):
        return np.where(count > 0, np.sqrt(np.nansum(errors**2, 0) / count), empty)
