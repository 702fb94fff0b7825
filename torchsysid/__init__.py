"""Nonlinear system identification in PyTorch.

Names load on first use, so that a program pays only for the libraries it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchsysid.errors import SysIdError

if TYPE_CHECKING:
    from torchsysid import errors as errors
    from torchsysid import export as export
    from torchsysid import kernels as kernels
    from torchsysid import metrics as metrics
    from torchsysid import validation as validation
    from torchsysid.data.lags import Lags as Lags
    from torchsysid.data.reading import read as read
    from torchsysid.data.record import IOData as IOData
    from torchsysid.lightning_modules.recordings import Recordings as Recordings
    from torchsysid.lightning_modules.refinement import Refinement as Refinement
    from torchsysid.lightning_modules.regression import Regression as Regression
    from torchsysid.lightning_modules.windows import FreeRun as FreeRun
    from torchsysid.lightning_modules.windows import Windows as Windows
    from torchsysid.metrics import bfr as bfr
    from torchsysid.metrics import nrmse as nrmse
    from torchsysid.metrics import rmse as rmse
    from torchsysid.models.iv4 import IV4LSSVM as IV4LSSVM
    from torchsysid.models.narx import NARX as NARX
    from torchsysid.models.refine import refine as refine
    from torchsysid.models.statespace import StateSpace as StateSpace
    from torchsysid.regressors.lssvm import LSSVM as LSSVM
    from torchsysid.regressors.rbfn import RBFN as RBFN
    from torchsysid.regressors.svr import SVR as SVR
    from torchsysid.selection.identify import identify as identify
    from torchsysid.storage import load as load
    from torchsysid.storage import save as save
    from torchsysid.support.ranks import across_ranks as across_ranks
    from torchsysid.training.arla import ARLA as ARLA
    from torchsysid.training.levenberg import LevenbergMarquardt as LevenbergMarquardt
    from torchsysid.updating.update import update as update
    from torchsysid.validation.comparison import compare as compare
    from torchsysid.validation.frf import frf as frf
    from torchsysid.validation.report import validate as validate
    from torchsysid.validation.summary import linear_baseline as linear_baseline

__version__ = "0.1.0"

_HOMES = {
    "IOData": "data.record",
    "Lags": "data.lags",
    "read": "data.reading",
    "rmse": "metrics",
    "nrmse": "metrics",
    "bfr": "metrics",
    "RBFN": "regressors.rbfn",
    "SVR": "regressors.svr",
    "LSSVM": "regressors.lssvm",
    "ARLA": "training.arla",
    "LevenbergMarquardt": "training.levenberg",
    "NARX": "models.narx",
    "IV4LSSVM": "models.iv4",
    "StateSpace": "models.statespace",
    "refine": "models.refine",
    "FreeRun": "lightning_modules.windows",
    "Windows": "lightning_modules.windows",
    "Regression": "lightning_modules.regression",
    "Refinement": "lightning_modules.refinement",
    "Recordings": "lightning_modules.recordings",
    "update": "updating.update",
    "identify": "selection.identify",
    "validate": "validation.report",
    "compare": "validation.comparison",
    "frf": "validation.frf",
    "linear_baseline": "validation.summary",
    "save": "storage",
    "load": "storage",
    "across_ranks": "support.ranks",
}
_MODULES = {"kernels", "metrics", "errors", "export", "validation"}

__all__ = ["SysIdError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]
