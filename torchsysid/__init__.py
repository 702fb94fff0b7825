"""Nonlinear system identification in PyTorch.

Names load on first use, so that a program pays only for the libraries it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchsysid.errors import SysIdError

if TYPE_CHECKING:
    from torchsysid.data.lags import Lags as Lags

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
    "NARX": "dynamics.narx",
    "IV4LSSVM": "dynamics.iv4",
    "StateSpace": "dynamics.statespace",
    "refine": "dynamics.refine",
    "FreeRun": "dynamics.windows",
    "Windows": "dynamics.windows",
    "identify": "selection.search",
    "validate": "validation.report",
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
