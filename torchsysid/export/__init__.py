"""Taking a fitted model to C, ONNX, python-control, CasADi and scikit-learn.

Each third-party library is imported when it is first needed.
"""

from importlib import import_module
from typing import Any

from torchsysid.export.c import to_c
from torchsysid.export.casadi import to_casadi
from torchsysid.export.control import to_control
from torchsysid.export.onnx import to_onnx

__all__ = ["to_c", "to_casadi", "to_control", "to_onnx"]

_ESTIMATORS = ("LSSVMRegressor", "RBFNRegressor", "SVRRegressor")


def __getattr__(name: str) -> Any:
    if name in _ESTIMATORS:
        return getattr(import_module(f"{__name__}.sklearn"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
