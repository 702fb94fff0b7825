"""Saving and loading models.

A model file is a NumPy `.npz` archive, whatever its suffix: one array for each entry of the
`state_dict`, and a JSON `header` with the format version and the constructor's arguments.
Nothing in it is pickled, so loading cannot run code.
"""

import json
import os
from typing import Any

import numpy as np
import torch
from torch import nn

from torchsysid import kernels
from torchsysid.data.lags import Lags
from torchsysid.dynamics.iv4 import IV4LSSVM
from torchsysid.dynamics.model import DynamicModel
from torchsysid.dynamics.narx import NARX
from torchsysid.dynamics.statespace import StateSpace
from torchsysid.errors import ModelFileError, SettingError
from torchsysid.regressors.base import Regressor
from torchsysid.regressors.lssvm import LSSVM
from torchsysid.regressors.rbfn import RBFN
from torchsysid.regressors.svr import SVR
from torchsysid.support.codec import decode, encode
from torchsysid.support.files import replacing

FORMAT, VERSION = "torchsysid", 1
_REGRESSORS = (RBFN, LSSVM, SVR)
_MODELS = (NARX, IV4LSSVM, StateSpace, *_REGRESSORS)
_KERNELS = (kernels.Linear, kernels.Polynomial, kernels.Gaussian, kernels.Sum)
_CLASSES = (*_MODELS, *_KERNELS, kernels.Additive, kernels.Hammerstein, Lags)


def save(model: DynamicModel | Regressor, path: str | os.PathLike[str]) -> None:
    """Write a fitted model, with the summary of its training data that validation needs.

    An earlier file at `path` stays whole until the new one is.
    """
    if type(model) not in _MODELS:
        raise SettingError(
            f"save takes the package's own models, not {type(model).__name__}. Use its state_dict."
        )
    _ = model.info if isinstance(model, DynamicModel) else model.flat()  # refuses an unfitted one
    if isinstance(model, DynamicModel):
        from torchsysid.validation.summary import summarize  # loading does not pay for it

        summarize(model)
    settings = encode(model)
    if type(model) is NARX and type(model.regressor) not in _REGRESSORS:
        settings["regressor"] = None
    header = json.dumps({"format": FORMAT, "version": VERSION, "model": settings})
    arrays: dict[str, Any] = {k: v.numpy(force=True) for k, v in model.state_dict().items()}
    with replacing(path) as file:
        np.savez(file, header=np.frombuffer(header.encode(), np.uint8), **arrays)


def load(path: str | os.PathLike[str], regressor: nn.Module | None = None) -> Any:
    """Read a model, onto the CPU and in the dtype it was saved in.

    Args:
        path: A file written by `save`.
        regressor: If the model was a `NARX` around a module of your own, an instance of it to
            load the weights into.
    """
    with open(path, "rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            header = json.loads(arrays.pop("header").tobytes())
            version = {FORMAT: int(header["version"])}[header["format"]]
        except Exception as error:
            raise ModelFileError(f"{path} is not a torchsysid model, or is damaged.") from error
    if version > VERSION:
        raise ModelFileError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade torchsysid."
        )
    settings = header["model"]
    if settings.get("regressor", True) is None:
        if regressor is None:
            raise ModelFileError(f"{path} holds a module of your own. Pass one as regressor=.")
        settings["regressor"] = regressor
    try:
        with torch.random.fork_rng(devices=[]):  # a sized RBFN draws weights when it is built
            model = decode(settings, _CLASSES)
        model.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    except Exception as error:
        raise ModelFileError(f"{path} does not describe a valid model: {error}") from error
    return model
